"""Paired gains of each method over its baseline."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from earthadapt.report.content import Content
from earthadapt.report.figures.facets import task_by_split
from earthadapt.report.style import INK, Plate, add_legend, dodge, encoder_keys, key, look
from earthadapt.study.grid import Run, paired_runs

FEWEST_PAIRS_FOR_A_BOX = 6
MEAN_OFFSET = 0.3


def draw(content: Content) -> Plate:
    figure, facets = task_by_split(content, row_height=1.45, share_scale=True)
    for (task, split), panel in facets.items():
        tests = content.tests[(content.tests["task"] == task) & (content.tests["split"] == split)]
        panel.axhline(0, color=INK, linewidth=0.7)
        for x, test in enumerate(tests.to_dict("records")):
            _draw_pairs(panel, x, _gains(content, test), content)
            panel.plot([x + MEAN_OFFSET] * 2, [test["ci_low"], test["ci_high"]], color=INK)
            panel.plot(x + MEAN_OFFSET, test["mean_gain"], marker="_", markersize=8, color=INK)
        panel.set_xticks(range(len(tests)), tests["method"] + " over " + tests["baseline"])
        panel.set(
            xlim=(-0.5, len(tests) - 0.4), xlabel="", ylabel=f"Gain in {content.metric_title(task)}"
        )
        panel.grid(False, axis="x")
        if len(tests) * len(content.tasks) > 5:
            panel.tick_params(axis="x", labelrotation=45, labelrotation_mode="xtick")
    mean_key = key("Mean, with 95% interval", marker="+", markersize=8)
    add_legend(figure, [*encoder_keys(content.encoders, content.settings.encoders), mean_key])
    return Plate(
        figure,
        "Gain of each method over its baseline with all labels: one point for each encoder and "
        "seed. The interval of the mean is a paired bootstrap over "
        f"{content.settings.bootstrap.block_degrees:g}° blocks of tiles, and covers test sampling "
        "only.",
    )


def _gains(content: Content, test: dict) -> pd.DataFrame:
    in_split = content.scores[content.scores["split"] == test["split"]]
    score = in_split.set_index(list(Run._fields))["value"].to_dict()
    pairs = paired_runs(content.results.records, test["task"], test["method"], test["baseline"])
    gains = [(run.encoder, score[run] - score[baseline]) for run, baseline in pairs]
    return pd.DataFrame(gains, columns=["encoder", "gain"])


def _draw_pairs(panel: Axes, x: int, gains: pd.DataFrame, content: Content) -> None:
    if len(gains) >= FEWEST_PAIRS_FOR_A_BOX:
        sns.boxplot(
            x=[x] * len(gains),
            y=gains["gain"],
            native_scale=True,
            width=0.45,
            color="#EEEEEE",
            showfliers=False,
            ax=panel,
        )
    groups = gains.groupby("encoder", sort=False)["gain"]
    for offset, (encoder, values) in zip(dodge(groups.ngroups, 0.35), groups, strict=True):
        style = look(str(encoder), content.settings.encoders)
        panel.plot([x + offset] * len(values), values, linestyle="none", zorder=3, **style)
