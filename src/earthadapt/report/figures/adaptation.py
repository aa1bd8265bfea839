"""Paired gains of each method over its baseline.

What each method gains over joint training, and how long it takes.

What each modality adds to adaptation.
"""

from collections import Counter
from itertools import pairwise
from math import nan

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats

from earthadapt.report.content import Content, summarise
from earthadapt.report.items import report_item
from earthadapt.report.style import (
    GREY,
    INK,
    CaptionedFigure,
    add_legend,
    dodge,
    encoder_keys,
    is_narrow,
    key,
    look,
    mark_size,
    method_look,
    name_rows,
    panels,
    task_by_split,
    wrapped,
)
from earthadapt.tiles.splits import SPATIAL_CV

FEWEST_ENCODERS_FOR_A_BOX = 5
MEAN_OFFSET = 0.38
BOX_STATISTICS = ("whislo", "q1", "med", "q3", "whishi")


@report_item("gains", when=lambda settings: settings.has_tests, title="Gains of each method")
def draw_gains(content: Content) -> CaptionedFigure:
    return _draw(content, relative=False)


@report_item("relative_gains", when=lambda settings: settings.has_tests)
def draw_relative(content: Content) -> CaptionedFigure:
    return _draw(content, relative=True)


def _draw(content: Content, relative: bool) -> CaptionedFigure:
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
    return CaptionedFigure(figure, _caption(content, baselines, relative))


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


@report_item("cost", when=lambda settings: settings.adapted_pairs, title="Gain against time")
def draw_cost(content: Content) -> CaptionedFigure:
    records, methods = content.results.records, content.adaptation_methods
    pairs = pd.DataFrame(
        [
            (
                split,
                run.method,
                records[run].provenance.get("seconds", nan),
                content.score(run, split) - content.score(start, split),
            )
            for run, start in content.settings.adapted_pairs
            for split in records[run].splits
        ],
        columns=["split", "method", "seconds", "gain"],
    )
    looks = {m: method_look(methods.index(m)) | {"markersize": 5} for m in pairs["method"].unique()}
    figure, axes = panels(1, len(content.splits), 2.4, sharex=True, sharey=True)
    for panel, split in zip(axes[0], content.splits, strict=True):
        panel.axhline(0, color=INK, linewidth=0.7)
        for method, own in pairs[pairs["split"] == split].groupby("method", sort=False):
            seconds, gain = own["seconds"].median(), own["gain"]
            panel.errorbar(
                seconds, gain.mean(), gain.sem() if len(gain) > 1 else 0, **looks[method]
            )
        panel.set(title=content.split_title(split), xlabel="Seconds a run")
    longest = pairs.groupby("method")["seconds"].median().max()
    axes[0, 0].set(ylabel="Gain in the main metric", xlim=(0, 1.1 * longest if longest > 0 else 1))
    add_legend(
        figure, [key(content.names.method(method), **look) for method, look in looks.items()], 7
    )
    return CaptionedFigure(
        figure,
        "Gain over the joint training that each method starts from, against the median wall time "
        "of its choices and of all its test splits. Mean and standard error over tasks, encoders "
        "and seeds. Times are those of the machines that made the records.",
    )


@report_item(
    "leave_one_out", when=lambda settings: settings.ablated_pairs, title="Leaving a modality out"
)
def draw_leave_one_out(content: Content) -> CaptionedFigure:
    pairs, ablations = content.settings.ablated_pairs, content.settings.ablations
    names = content.names
    wholes = list(dict.fromkeys(names.phrase(whole.method) for _, whole in pairs))
    changes = pd.DataFrame(
        {
            **run._asdict(),
            "split": split,
            "row": ", ".join(map(names.of, ablations[run.method].without.split(", ")))
            + (f" ({names.method(whole.method)})" if len(wholes) > 1 else ""),
            "value": content.score(run, split) - content.score(whole, split),
        }
        for run, whole in pairs
        for split in content.results.records[run].splits
    )
    rows, encoders = list(changes["row"].unique()), list(changes["encoder"].unique())
    means = summarise(changes, ["task", "split", "encoder", "row"])
    offsets = dict(zip(encoders, dodge(len(encoders)), strict=True))
    labels = [wrapped(row, 32) for row in rows]
    lines = max(label.count("\n") + 1 for label in labels)
    figure, facets = task_by_split(content, max(1.1, 0.17 * len(rows) * lines), sharey=True)
    for (task, split), panel in facets.items():
        panel.axvline(0, color=INK, linewidth=0.7)
        here = means[(means["task"] == task) & (means["split"] == split)]
        for encoder, marks in here.groupby("encoder", sort=False):
            y = marks["row"].map(rows.index) + offsets[str(encoder)]
            style = look(str(encoder), content.settings.encoders) | mark_size(len(rows))
            panel.errorbar(marks["mean"], y, xerr=marks["sem"].fillna(0), linestyle="none", **style)
        name_rows(panel, labels)
        panel.ticklabel_format(axis="x", scilimits=(-3, 3))
        if split == content.splits[-1]:
            panel.set_xlabel(f"Change in {content.metric_title(task)}", labelpad=11)
    add_legend(figure, encoder_keys(content, encoders))
    return CaptionedFigure(
        figure,
        f"Change in the score of {', '.join(wholes)} when a modality is left out of the "
        "reconstruction loss; the encoder's input stays as it is. Below zero, the modality helped. "
        "Each panel has its own scale. " + content.seeds_note("with its standard error"),
    )
