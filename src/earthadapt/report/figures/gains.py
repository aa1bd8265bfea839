"""Paired gains of each method over its baseline."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import is_narrow, label_scale, split_by_task, task_by_split
from earthadapt.report.style import (
    GREY,
    INK,
    Plate,
    add_legend,
    dodge,
    encoder_keys,
    key,
    look,
    mark_size,
)
from earthadapt.tiles.splits import SPATIAL_CV

FEWEST_ENCODERS_FOR_A_BOX = 5
MOST_COMPARISONS_IN_A_NARROW_PANEL = 4
MEAN_OFFSET = 0.4
BOX_STATISTICS = ("whislo", "q1", "med", "q3", "whishi")


@exhibit("gains", when=lambda settings: settings.has_tests)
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
    baselines = list(gains["baseline"].unique())
    names = [m if len(baselines) == 1 else f"{m} over {baseline}" for m, baseline in compared]
    crowded = is_narrow(content) and len(compared) > MOST_COMPARISONS_IN_A_NARROW_PANEL
    figure, facets = (split_by_task if crowded else task_by_split)(
        content, row_height=1.6, sharex=True, sharey=not is_narrow(content)
    )
    for (task, split), panel in facets.items():
        panel.axhline(0, color=INK, linewidth=0.7)
        for x, comparison in enumerate(compared):
            _draw_pairs(panel, x, _of(gains, task, split, *comparison), content)
            tests = _of(content.tests, task, split, *comparison).head(0 if relative else 1)
            for test in tests.to_dict("records"):
                panel.plot([x + MEAN_OFFSET] * 2, [test["ci_low"], test["ci_high"]], color=INK)
                panel.plot(x + MEAN_OFFSET, test["mean_gain"], marker="_", markersize=6, color=INK)
        panel.set_xticks(range(len(names)), names)
        panel.set_xlim(-0.5, len(names) - 0.4)
        panel.grid(False, axis="x")
        scale = "Relative gain (%)" if relative else f"Gain in {content.metric_title(task)}"
        if crowded:
            panel.set_ylabel(f"{task}\n{scale}" if split == content.splits[0] else "")
        elif not relative or task == content.tasks[0]:
            label_scale(content, panel, task, scale)
        if sum(map(len, names)) * len(content.tasks) > 60:
            panel.tick_params(axis="x", labelrotation=45, labelrotation_mode="xtick")
    keys = encoder_keys(list(gains["encoder"].unique()), content.settings.encoders)
    mean_key = key("Mean, 95% interval", marker="+", markersize=8)
    add_legend(figure, keys if relative else [*keys, mean_key])
    return Plate(figure, _caption(content, baselines, relative))


def _of(table: pd.DataFrame, *wanted: str) -> pd.DataFrame:
    return table[(table[["task", "split", "method", "baseline"]] == list(wanted)).all(axis=1)]


def _draw_pairs(panel: Axes, x: int, gains: pd.DataFrame, content: Content) -> None:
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
            [x],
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
        panel.plot([x + offset] * len(values), values, linestyle="none", zorder=3, **style)


def _caption(content: Content, baselines: list[str], relative: bool) -> str:
    over = baselines[0] if len(baselines) == 1 else "its baseline"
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
