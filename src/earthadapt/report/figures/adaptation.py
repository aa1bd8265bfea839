"""Figures on adaptation: each method's gain, its cost in time, and what each modality adds."""

from collections import Counter
from itertools import pairwise
from math import nan

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats

from earthadapt.report import style
from earthadapt.report.content import Content, select, summarise
from earthadapt.report.items import report_item
from earthadapt.report.style import GREY, INK, CaptionedFigure

MIN_ENCODERS_FOR_A_BOX = 5
INTERVAL_OFFSET = 0.38  # below the points, in rows


@report_item("gains", when=lambda settings: settings.has_tests, title="Gains of each method")
def draw_gains(content: Content) -> CaptionedFigure:
    """Draw MMEarth-Bench's Figure 7: the paired gains of each method over its baseline."""
    return _draw_gains(content, relative=False)


@report_item(
    "relative_gains", when=lambda settings: settings.has_tests and settings.compares_encoders
)
def draw_relative_gains(content: Content) -> CaptionedFigure:
    """Draw the same gains as shares of 1 minus the baseline's score."""
    return _draw_gains(content, relative=True)


def _draw_gains(content: Content, relative: bool) -> CaptionedFigure:
    gains = content.gains
    if relative:
        gains = gains.assign(gain=100 * gains["relative"])
    compared = list(dict.fromkeys(zip(gains["method"], gains["baseline"], strict=True)))
    baselines = [name for name, _ in Counter(baseline for _, baseline in compared).most_common()]
    rows = [_row_name(content, *comparison, usual=baselines[0]) for comparison in compared]
    lines = [row.count("\n") + 1 for row in rows]
    adjacent_lines = max(map(sum, pairwise([0, *lines])))  # of two names that must not collide
    row_height = max(0.065 * adjacent_lines + 0.08, 0.22 + 0.04 * gains["encoder"].nunique())
    height = max(1.2, 0.25 + row_height * len(rows))
    is_wide = not style.is_narrow(content)
    figure, axes = style.panels_by_task_and_split(content, height, sharex=is_wide, sharey=True)
    for (task, split), panel in axes.items():
        panel.axvline(0, color=INK, linewidth=0.7)
        for y, (method, baseline) in enumerate(compared):
            comparison = {"task": task, "split": split, "method": method, "baseline": baseline}
            _draw_row(content, panel, y, select(gains, **comparison).dropna(subset="gain"))
            tests = select(content.tests, **comparison)
            if len(tests) and not relative:
                test, below = tests.iloc[0], y + INTERVAL_OFFSET
                panel.plot([test["ci_low"], test["ci_high"]], [below, below], color=INK)
                panel.plot(test["mean_gain"], below, marker="|", markersize=6, color=INK)
        style.label_rows(panel, rows)
        if split == content.splits[-1]:
            metric = content.metric_phrase(task)
            panel.set_xlabel("Relative gain (%)" if relative else f"Gain in {metric}")
    legend = style.encoder_entries(content, gains["encoder"].unique())
    if not relative:
        legend.append(style.legend_entry("Mean, 95% interval", marker="+", markersize=8))
    style.add_legend(figure, legend)
    return CaptionedFigure(figure, _gains_caption(content, baselines, relative))


def _row_name(content: Content, method: str, baseline: str, usual: str) -> str:
    name = style.wrap_name(content.names.method(method))
    over = style.wrap_name(f"(over {content.names.phrase(baseline)})", 25)
    return name if baseline == usual else f"{name}\n{over}"


def _draw_row(content: Content, panel: Axes, y: int, gains: pd.DataFrame) -> None:
    """Draw a point for each gain. Many encoders get a box too, averaged over the seeds' boxes."""
    groups = gains.groupby("encoder", sort=False)["gain"]
    if groups.ngroups >= MIN_ENCODERS_FOR_A_BOX:
        boxes = boxplot_stats([values.to_numpy() for _, values in gains.groupby("seed")["gain"]])
        box = pd.DataFrame(boxes)[["whislo", "q1", "med", "q3", "whishi"]].mean().to_dict()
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
            whiskerprops={"color": GREY, "linewidth": 0.7},
            capprops={"color": GREY, "linewidth": 0.7},
        )
    for offset, (encoder, values) in zip(style.dodge(groups.ngroups, 0.5), groups, strict=True):
        look = style.encoder_style(content, str(encoder)) | style.marker_size(groups.ngroups, 2.2)
        panel.plot(values, [y + offset] * len(values), linestyle="none", zorder=3, **look)


def _gains_caption(content: Content, baselines: list[str], relative: bool) -> str:
    over = content.names.phrase(baselines[0])
    if len(baselines) > 1:
        over += ", or over the baseline that its row names,"
    text = f"Gain of each method over {over} with all labels: one point for each encoder and seed."
    if content.gains["encoder"].nunique() >= MIN_ENCODERS_FOR_A_BOX:
        text += " Boxes are made over the encoders for each seed, and then averaged."
    if relative:
        return f"{text} Here it is a share of what the baseline left to a perfect score."
    return f"{text} The mean pools the encoders. {content.describe_intervals()}"


@report_item("cost", when=lambda settings: settings.adapted_pairs, title="Gain against time")
def draw_cost(content: Content) -> CaptionedFigure:
    """Draw each adaptation method's mean gain against its running time."""
    records, looks = content.results.records, style.line_styles(content)
    lines = content.by_line(content.start_of)
    metrics = list(dict.fromkeys(content.metric_phrase(run.task) for run in content.start_of))
    figure, axes = style.create_panels(
        len(metrics), len(content.splits), 0.6 + 1.8 * len(metrics), sharex=True, sharey="row"
    )
    for (row, column), panel in np.ndenumerate(axes):
        metric, split = metrics[row], content.splits[column]
        panel.axhline(0, color=INK, linewidth=0.7)
        tasks = [task for task in content.tasks if content.metric_phrase(task) == metric]
        for line, runs in lines.items():
            pairs = content.adapted_pairs(run for run in runs if run.task in tasks)
            pairs = [pair for pair in pairs if split in records[pair[0]].splits]
            seconds = pd.Series([records[run].provenance.get("seconds", nan) for run, _ in pairs])
            gains = pd.Series([content.score(a, split) - content.score(b, split) for a, b in pairs])
            error = gains.sem() if len(pairs) > 1 else 0
            panel.errorbar(seconds.median(), gains.mean(), error, **looks[line] | {"markersize": 5})
        panel.set(
            title="" if row else content.names.split(split),
            ylabel=f"Gain in {metric}",
            xlabel="Seconds a run",
        )
        panel.label_outer()
    axes[0, 0].set_xlim(left=0)
    legend = [style.legend_entry(content.names.line(line), **looks[line]) for line in lines]
    style.add_legend(figure, legend, 7)
    return CaptionedFigure(
        figure,
        "Gain over the model that each method starts from, against the median wall time of its "
        "choices and of its test splits. With folds or regions in turn, only the final model is "
        "timed, which takes over their choices. Tasks and encoders are pooled. Times are those of "
        "the machines that made the records. "
        + content.describe_seeds("with the standard error of all runs"),
    )


@report_item(
    "leave_one_out", when=lambda settings: settings.ablated_pairs, title="Leaving a modality out"
)
def draw_leave_one_out(content: Content) -> CaptionedFigure:
    """Draw how the score changes when adaptation does not reconstruct a modality."""
    names, settings = content.names, content.settings
    methods = list(dict.fromkeys(names.phrase(full.method) for _, full in settings.ablated_pairs))
    changes = []
    for run, full in settings.ablated_pairs:
        row = ", ".join(map(names.readable, settings.ablations[run.method].without.split(", ")))
        if len(methods) > 1:
            row += f" ({names.method(full.method)})"
        for split in content.results.records[run].splits:
            change = content.score(run, split) - content.score(full, split)
            changes.append({**run._asdict(), "split": split, "row": row, "value": change})
    means = summarise(pd.DataFrame(changes), ["task", "split", "encoder", "row"])
    rows, encoders = list(means["row"].unique()), list(means["encoder"].unique())
    offsets = dict(zip(encoders, style.dodge(len(encoders)), strict=True))
    labels = [style.wrap_name(row, 32) for row in rows]
    row_height = max(1.1, 0.17 * len(rows) * max(label.count("\n") + 1 for label in labels))
    figure, axes = style.panels_by_task_and_split(content, row_height, sharey=True)
    for (task, split), panel in axes.items():
        panel.axvline(0, color=INK, linewidth=0.7)
        for encoder, marks in select(means, task=task, split=split).groupby("encoder", sort=False):
            y = marks["row"].map(rows.index) + offsets[str(encoder)]
            look = style.encoder_style(content, str(encoder)) | style.marker_size(len(rows))
            panel.errorbar(marks["mean"], y, xerr=marks["sem"].fillna(0), linestyle="none", **look)
        style.label_rows(panel, labels)
        panel.ticklabel_format(axis="x", scilimits=(-3, 3))
        if split == content.splits[-1]:
            panel.set_xlabel(f"Change in {content.metric_phrase(task)}", labelpad=11)
    style.add_legend(figure, style.encoder_entries(content, encoders))
    return CaptionedFigure(
        figure,
        f"Change in the score of {', '.join(methods)} when a modality is left out of the "
        "reconstruction loss; the encoder's input stays as it is. Below zero, the modality helped. "
        "Each panel has its own scale. " + content.describe_seeds("with its standard error"),
    )
