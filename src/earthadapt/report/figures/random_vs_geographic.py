"""How much each method loses in the held-out region."""

from earthadapt.report.content import Content, summarise
from earthadapt.report.style import Plate, add_legend, dodge, encoder_keys, key, look, panels
from earthadapt.study.registry import NO_ENCODER
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST


def draw(content: Content) -> Plate:
    means = summarise(content.at_top_budget, ["task", "method", "encoder", "split"])
    methods, encoders = list(means["method"].unique()), content.encoders
    offsets = dict(zip(encoders, dodge(len(encoders), 0.75), strict=True)) | {NO_ENCODER: 0}
    row_height = 0.16 + 0.07 * len(encoders)
    figure, axes = panels(1, len(content.tasks), 1.1 + row_height * len(methods), sharey=True)
    for panel, task in zip(axes[0], content.tasks, strict=True):
        here = means[means["task"] == task]
        for (method, encoder), pair in here.groupby(["method", "encoder"], sort=False):
            score = pair.set_index("split")["mean"]
            y = methods.index(method) + offsets[str(encoder)]
            style = look(str(encoder), content.settings.encoders)
            panel.plot(
                score[[RANDOM_TEST, GEOGRAPHIC_TEST]], [y, y], color=style["color"], alpha=0.5
            )
            panel.plot(score[RANDOM_TEST], y, markerfacecolor="white", **style)
            panel.plot(score[GEOGRAPHIC_TEST], y, **style)
        panel.set(title=task, xlabel=content.metric_title(task))
        panel.grid(False, axis="y")
    axes[0, 0].set_yticks(range(len(methods)), methods)
    axes[0, 0].set_ylim(len(methods) - 0.4, -0.6)
    split_keys = [
        key(content.split_title(RANDOM_TEST), marker="o", markerfacecolor="white"),
        key(content.split_title(GEOGRAPHIC_TEST), marker="o"),
    ]
    add_legend(figure, split_keys + encoder_keys(encoders, content.settings.encoders), 4)
    return Plate(
        figure,
        f"Random test (hollow) against geographic test (filled) with {content.budgets[-1]}% of the "
        "labels. The line between them is the generalisation gap. Baselines are black. "
        + content.seeds_note("without error bars"),
    )
