"""Paired gains of each method over its baseline."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import encoder_keys, is_narrow, name_rows, task_by_split
from earthadapt.report.style import (
    GREY,
    INK,
    Plate,
    add_legend,
    dodge,
    key,
    look,
    mark_size,
    wrapped,
)
from earthadapt.tiles.splits import SPATIAL_CV

FEWEST_ENCODERS_FOR_A_BOX = 5
MEAN_OFFSET = 0.38
BOX_STATISTICS = ("whislo", "q1", "med", "q3", "whishi")


@exhibit("gains", when=lambda settings: settings.has_tests, title="Gains of each method")
def draw(content: Content) -> Plate:
    return _draw(content, relative=False)


@exhibit("relative_gains", when=lambda settings: settings.has_tests)
def draw_relative(content: Content) -> Plate:
    return _draw(content, relative=True)


def _draw(content: Content, relative: bool) -> Plate:
    gains = (
        content.gains.assign(gain=100 * content.gains["relative"]) if relative else content.gains
    )
    compared = list(dict.fromkeys(zip(gains["method"], gains["baseline"], strict=True)))
    baselines = [name for name, _ in Counter(baseline for _, baseline in compared).most_common()]
    rows = [_row_name(content, *comparison, usual=baselines[0]) for comparison in compared]
    lines = [row.count("\n") + 1 for row in rows]
    neighbours = max(map(sum, pairwise([0, *lines])))
    row_height = max(0.065 * neighbours + 0.08, 0.22 + 0.04 * gains["encoder"].nunique())
    figure, facets = task_by_split(
        content, max(1.2, 0.25 + row_height * len(rows)), sharex=not is_narrow(content), sharey=True
    )
    for (task, split), panel in facets.items():
        panel.axvline(0, color=INK, linewidth=0.7)
        for y, comparison in enumerate(compared):
            _draw_pairs(panel, y, _of(gains, task, split, *comparison), content)
            tests = _of(content.tests, task, split, *comparison).head(0 if relative else 1)
            for test in tests.to_dict("records"):
                panel.plot([test["ci_low"], test["ci_high"]], [y + MEAN_OFFSET] * 2, color=INK)
                panel.plot(test["mean_gain"], y + MEAN_OFFSET, marker="|", markersize=6, color=INK)
        name_rows(panel, rows)
        if split == content.splits[-1]:
            metric = content.metric_title(task)
            panel.set_xlabel("Relative gain (%)" if relative else f"Gain in {metric}")
    keys = encoder_keys(content, list(gains["encoder"].unique()))
    mean_key = key("Mean, 95% interval", marker="+", markersize=8)
    add_legend(figure, keys if relative else [*keys, mean_key])
    return Plate(figure, _caption(content, baselines, relative))


def _row_name(content: Content, method: str, baseline: str, usual: str) -> str:
    name = wrapped(content.names.method(method))
    over = wrapped(f"(over {content.names.phrase(baseline)})", 25)
    return name if baseline == usual else f"{name}\n{over}"


def _of(table: pd.DataFrame, *wanted: str) -> pd.DataFrame:
    return table[(table[["task", "split", "method", "baseline"]] == list(wanted)).all(axis=1)]


def _draw_pairs(panel: Axes, y: int, gains: pd.DataFrame, content: Content) -> None:
    groups = gains.dropna(subset="gain").groupby("encoder", sort=False)["gain"]
    if groups.ngroups >= FEWEST_ENCODERS_FOR_A_BOX:
        seeds = [
            values.to_numpy() for _, values in gains.dropna(subset="gain").groupby("seed")["gain"]
        ]
        box = {
            name: np.mean([each[name] for each in boxplot_stats(seeds)]) for name in BOX_STATISTICS
        }
        lines = {f"{part}props": {"color": GREY, "linewidth": 0.7} for part in ("whisker", "cap")}
        panel.bxp(
            [box],
            [y],
            orientation="horizontal",
            widths=0.6,
            showfliers=False,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": "#EEEEEE", "edgecolor": GREY, "linewidth": 0.7},
            medianprops={"color": INK},
            **lines,  # type: ignore[arg-type]
        )
    for offset, (encoder, values) in zip(dodge(groups.ngroups, 0.5), groups, strict=True):
        style = look(str(encoder), content.settings.encoders) | mark_size(groups.ngroups, 2.2)
        panel.plot(values, [y + offset] * len(values), linestyle="none", zorder=3, **style)


def _caption(content: Content, baselines: list[str], relative: bool) -> str:
    over = content.names.phrase(baselines[0])
    if len(baselines) > 1:
        over += ", or over the baseline that its row names,"
    text = f"Gain of each method over {over} with all labels: one point for each encoder and seed."
    if content.gains["encoder"].nunique() >= FEWEST_ENCODERS_FOR_A_BOX:
        text += " Boxes are made over the encoders for each seed, and then averaged."
    if relative:
        return f"{text} Here it is a share of what the baseline left to a perfect score."
    blocks = dict.fromkeys(
        f"the folds' {splits.blocks_in_words}"
        if name == SPATIAL_CV
        else f"{content.settings.bootstrap.block_degrees:g}° blocks of tiles"
        for splits in content.results.splits.values()
        for name in splits.test_splits
    )
    return (
        f"{text} The interval of the mean is a paired bootstrap over {' or '.join(blocks)}, and "
        "covers test sampling only."
    )
