"""Score against label budget."""

from itertools import cycle
from typing import Any

from matplotlib.ticker import NullLocator

from earthadapt.report.content import Content, summarise
from earthadapt.report.figures.facets import task_by_split
from earthadapt.report.style import GREY, INK, Plate, add_legend, encoder_keys, key, look
from earthadapt.study.registry import NO_ENCODER

LINES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (5, 1, 1, 1, 1, 1)))
BASELINE_MARKERS = ("x", "*", "+", "1")


def draw(content: Content) -> Plate:
    means = summarise(content.scores, ["task", "split", "method", "encoder", "budget"])
    # A method at a single budget would be a lone point, and the next figure shows it better.
    budgets_of_method = means.groupby("method")["budget"].transform("nunique")
    means = means[budgets_of_method >= min(2, budgets_of_method.max())]
    is_baseline = means["encoder"] == NO_ENCODER
    # Reversed, so that the last of lp and ft gets the solid line.
    methods = means.loc[~is_baseline, "method"].unique()[::-1]
    styles: dict[str, dict[str, Any]] = {
        name: {"linestyle": line} for name, line in zip(methods, cycle(LINES))
    }
    baselines = zip(
        means.loc[is_baseline, "method"].unique(), cycle(BASELINE_MARKERS), cycle((GREY, INK))
    )
    styles |= {
        name: {"linestyle": "-", "marker": m, "color": c, "linewidth": 0.8}
        for name, m, c in baselines
    }

    figure, facets = task_by_split(content, row_height=1.8, share_scale=False)
    for (task, split), panel in facets.items():
        here = means[(means["task"] == task) & (means["split"] == split)]
        for (method, encoder), line in here.groupby(["method", "encoder"], sort=False):
            style = look(str(encoder), content.settings.encoders) | styles[method]
            panel.errorbar(line["budget"], line["mean"], line["sem"].fillna(0), **style)
        panel.set(
            xscale="log",
            xlim=(content.budgets[0] / 1.2, content.budgets[-1] * 1.2),
            ylabel=content.metric_title(task),
        )
        panel.set_xticks(content.budgets, map(str, content.budgets))
        panel.xaxis.set_minor_locator(NullLocator())
        if split == content.splits[-1]:
            panel.set_xlabel("Training labels (%)")
    shown = [name for name in content.encoders if name in set(means["encoder"])]
    keys = [key(name, **style) for name, style in styles.items()]
    add_legend(figure, encoder_keys(shown, content.settings.encoders) + keys)
    return Plate(
        figure,
        "Score against label budget. Colour gives the encoder and the line the method; baselines "
        "are black and grey. Smaller budgets nest in larger ones and train for as many epochs. "
        "Each panel has its own scale. " + content.seeds_note("with its standard error"),
    )
