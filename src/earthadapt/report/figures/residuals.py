"""Figures on where in the label's range adaptation helps: MMEarth-Bench's Figure 8.

`residuals` shows means and standard deviations, which every record holds. `residual_boxes` shows
the paper's box plots, for which a pixel task's records must also count their residuals. A task
with classes shows scores for groups of classes in place of residuals for bins of the label.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.metrics import mean_average_precision, mean_iou, score
from earthadapt.evaluation.records import Columns, Record
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report import style
from earthadapt.report.content import Content
from earthadapt.report.items import report_item
from earthadapt.report.names import Line
from earthadapt.report.style import INK, CaptionedFigure

CLASS_GROUP_ENDS = (0, 0.4, 0.6, 0.8, 1)  # as shares of the classes, commonest first
Y_LABELS = {"r2": "Residual", "miou": "IoU"}
BAR_COLOUR = "#E2E2E2"
WHISKER_REACH = 1.5  # interquartile ranges


class _Bin(NamedTuple):
    """The values of one box, each with how often it occurs."""

    values: np.ndarray
    counts: np.ndarray
    size: float  # how many labels the bin holds


@report_item("residuals", when=lambda settings: settings.adapted_pairs)
def draw_residuals(content: Content) -> CaptionedFigure:
    """Draw the mean and standard deviation of each method's residuals in each bin."""
    runs = _adaptation_runs(content)
    # The user's own tasks also show the baselines of the same budgets and seeds.
    slots = {run._replace(encoder=NO_ENCODER, method="") for run in runs}
    own = (run for run in content.settings.runs if run.task in content.settings.own_tasks)
    runs = runs + [run for run in own if run._replace(method="") in slots and run.method != "mean"]
    lines, styles = content.by_line(runs), style.line_styles(content)
    looks = [styles[line] for line in lines]
    figure, axes = _labelled_panels(content)
    for (task, split), panel in axes.items():
        summarise = _moments_by_label if content.metrics[task] == "r2" else _moments_by_class
        for index, records in _records_by_line(content, lines, task, split):
            bins = summarise(content, task, split, records)
            x = np.arange(len(bins)) + style.dodge(len(lines), 0.7)[index]
            panel.errorbar(x, bins["mean"], bins["std"], linestyle="none", **looks[index])
            _name_bins(panel, list(bins.index))
        panel.axhline(0, color=INK, linewidth=0.7)
        panel.grid(False, axis="x")
    names = map(content.names.line, lines)
    legend = [style.legend_entry(name, **look) for name, look in zip(names, looks, strict=True)]
    style.add_legend(figure, legend)
    return CaptionedFigure(
        figure,
        "Prediction minus label, in bins of the label: mean and standard deviation. A task with "
        "classes shows average precision or IoU instead, with its classes numbered from the "
        f"commonest. {_describe_pooling(runs)}",
    )


@report_item(
    "residual_boxes",
    when=lambda settings: settings.options.residual_boxes and settings.adapted_pairs,
    title="Residuals as box plots",
)
def draw_residual_boxes(content: Content) -> CaptionedFigure:
    """Draw a box of each method's residuals in each bin, over the bin's share of the labels."""
    runs = _adaptation_runs(content)
    lines, styles = content.by_line(runs), style.line_styles(content)
    colours = [styles[line]["color"] for line in lines]
    figure, axes = _labelled_panels(content)
    for (task, split), panel in axes.items():
        is_regression = content.metrics[task] == "r2"
        bins = {}
        for index, records in _records_by_line(content, lines, task, split):
            if records := [record for record in records if _has_single_values(record, split)]:
                if is_regression:
                    bins = _boxes_by_label(content, task, split, records)
                else:
                    bins = _boxes_by_class(split, records)
                offset = style.dodge(len(lines), 0.8)[index]
                _draw_boxes(panel, list(bins.values()), offset, 0.7 / len(lines), colours[index])
        _draw_shares(panel, list(bins.values()))
        _name_bins(panel, list(bins))
        panel.axhline(0 if is_regression else 1, color=INK, linewidth=0.7, linestyle="--")
        panel.grid(False)
    names = map(content.names.line, lines)
    legend = [Patch(color=colour, label=name) for name, colour in zip(names, colours, strict=True)]
    style.add_legend(figure, [*legend, Patch(color=BAR_COLOUR, label="Share of the labels")])
    return CaptionedFigure(
        figure,
        "Prediction minus label, in bins of the label that include their upper edge: median, "
        "quartiles and whiskers, without outliers. A grey bar as high as its panel would hold all "
        "labels. A task with classes shows their average precisions, with the classes numbered "
        f"from the commonest in that split. {_describe_pooling(runs)}",
    )


def _adaptation_runs(content: Content) -> list[Run]:
    seeds = content.settings.options.residual_seeds or ()
    return [run for run in content.adaptation_runs if run.seed in seeds] or content.adaptation_runs


def _records_by_line(
    content: Content, lines: dict[Line, list[Run]], task: str, split: str
) -> Iterator[tuple[int, list[Record]]]:
    """Yield the index and the records of each line that has been scored on a task's split."""
    for index, runs in enumerate(lines.values()):
        records = [content.results.records[run] for run in runs if run.task == task]
        if records and split in records[0].splits:
            yield index, records


def _describe_pooling(runs: list[Run]) -> str:
    seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
    return f"A method's encoders are pooled, and those of these seeds that it has: {seeds}."


def _labelled_panels(content: Content) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    is_narrow = style.is_narrow(content)
    figure, axes = style.panels_by_task_and_split(content, row_height=2 if is_narrow else 1.7)
    for (task, split), panel in axes.items():
        metric = content.metrics[task]
        x = "Label" if metric == "r2" else "Classes"
        style.label_axes(content, panel, task, split, x, Y_LABELS.get(metric, "Average precision"))
        if is_narrow:
            panel.tick_params(axis="x", labelrotation=55, labelrotation_mode="xtick")
    figure.align_xlabels()
    return figure, axes


def _name_bins(panel: Axes, names: list[str]) -> None:
    panel.set_xticks(range(len(names)), names)
    panel.set_xlim(-0.5, max(len(names), 1) - 0.5)


def _bin_edges(content: Content, task: str, split: str, labels: np.ndarray) -> tuple[float, ...]:
    """Return the edges in `report.label_bins`, or else about four round ones."""
    return content.settings.options.label_bins.get(task, {}).get(split) or tuple(
        MaxNLocator(4, steps=[1, 2, 5]).tick_values(labels.min(), labels.max())[:-1]
    )


def _class_groups(occurrences: np.ndarray) -> dict[str, np.ndarray]:
    """Return groups of classes, commonest first, each named by its ranks in that order."""
    order = np.argsort(-occurrences, kind="stable")
    ends = np.unique(np.round(np.multiply(CLASS_GROUP_ENDS, len(order)))).astype(int)
    return {
        f"{start + 1} to {end}" if end > start + 1 else f"{end}": order[start:end]
        for start, end in pairwise(ends)
    }


def _one_class(columns: Columns, index: int) -> Columns:
    return {name: array[:, [index]] if array.ndim > 1 else array for name, array in columns.items()}


def _moments_by_label(
    content: Content, task: str, split: str, records: Sequence[Record]
) -> pd.DataFrame:
    """Return the `mean` and `std` of the residuals, indexed by the name of the bin."""
    labels, count, total, squares = np.concatenate([_residual_sums(r, split) for r in records]).T
    edges = _bin_edges(content, task, split, labels)
    bins = np.searchsorted(edges, labels, side="right")
    sums = pd.DataFrame({"count": count, "total": total, "squares": squares}).groupby(bins).sum()
    inner = [f"{low:g} to {high:g}" for low, high in pairwise(edges)]
    names = [f"< {edges[0]:g}", *inner, f"≥ {edges[-1]:g}"]
    mean = sums["total"] / sums["count"]
    std = (sums["squares"] / sums["count"] - mean**2).clip(lower=0) ** 0.5
    return pd.DataFrame({"mean": mean, "std": std}).rename(index=dict(enumerate(names)))


def _residual_sums(record: Record, split: str) -> np.ndarray:
    """Return (rows, 4): a label, a count, and the sums of residuals and of their squares."""
    if "label" not in record.splits[split]:
        return np.reshape(record.summaries[split]["residuals"], (-1, 4))
    labels, residuals, counts = _residual_counts(record, split).T
    return np.column_stack([labels, counts, residuals, residuals**2])


def _moments_by_class(
    content: Content, task: str, split: str, records: Sequence[Record]
) -> pd.DataFrame:
    """Return the `mean` and `std` of the classes' scores, indexed by the name of their group."""
    summary, columns = content.summaries.get(task), records[0].splits[split]
    labels = summary.tile_labels if summary else columns.get("label", columns.get("labelled"))
    assert labels is not None
    metric = mean_iou if "hits" in columns else mean_average_precision
    groups = {}
    for name, classes in _class_groups(np.nansum(labels, axis=0)).items():
        # A Series skips NaN: the IoU of a class that is absent and never predicted.
        scores = pd.Series(
            [score(metric, _one_class(r.splits[split], c)) for r in records for c in classes]
        )
        groups[name] = {"mean": scores.mean(), "std": scores.std(ddof=0)}
    return pd.DataFrame(groups).T


def _has_single_values(record: Record, split: str) -> bool:
    """Return whether a record holds more than sums, as a box needs."""
    return "label" in record.splits[split] or "residual_counts" in record.summaries.get(split, {})


def _residual_counts(record: Record, split: str) -> np.ndarray:
    """Return (rows, 3): a label, a residual, and how often the two occur."""
    columns = record.splits[split]
    if "label" not in columns:
        return np.reshape(record.summaries[split]["residual_counts"], (-1, 3))
    residuals = columns["prediction"].astype(np.float64) - columns["label"]
    return np.hstack([columns["label"], residuals, np.ones_like(residuals)])


def _boxes_by_label(
    content: Content, task: str, split: str, records: Sequence[Record]
) -> dict[str, _Bin]:
    labels, residuals, counts = np.concatenate([_residual_counts(r, split) for r in records]).T
    edges = _bin_edges(content, task, split, labels)
    if labels.max() > edges[-1]:
        edges = (*edges, np.ceil(labels.max()))
    bins = {}
    for low, high in pairwise(edges):
        inside = (labels >= low if low == edges[0] else labels > low) & (labels <= high)
        bins[f"{low:g} to {high:g}"] = _Bin(residuals[inside], counts[inside], counts[inside].sum())
    return bins


def _boxes_by_class(split: str, records: Sequence[Record]) -> dict[str, _Bin]:
    pooled = {
        name: np.concatenate([record.splits[split][name] for record in records])
        for name in ("row", "label", "prediction")
    }
    occurrences = np.nansum(pooled["label"], axis=0)
    bins = {}
    for name, classes in _class_groups(occurrences).items():
        precisions = [score(mean_average_precision, _one_class(pooled, c)) for c in classes]
        bins[name] = _Bin(np.array(precisions), np.ones(len(classes)), occurrences[classes].sum())
    return bins


def box_statistics(values: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    """Return matplotlib's `boxplot_stats` of `np.repeat(values, counts)`, without that array."""
    order = np.argsort(values)
    ordered, ends = values[order], np.cumsum(counts[order])
    ranks = np.array([0.25, 0.5, 0.75]) * (ends[-1] - 1)
    below = ordered[np.searchsorted(ends, np.floor(ranks), "right")]
    above = ordered[np.searchsorted(ends, np.ceil(ranks), "right")]
    q1, median, q3 = below + (above - below) * (ranks % 1)
    reach = WHISKER_REACH * (q3 - q1)
    near = [*ordered[(ordered >= q1 - reach) & (ordered <= q3 + reach)][[0, -1]], q1, q3]
    return {"whislo": min(near), "q1": q1, "med": median, "q3": q3, "whishi": max(near)}


def _draw_boxes(panel: Axes, bins: list[_Bin], offset: float, width: float, colour: str) -> None:
    if filled := [index for index, box in enumerate(bins) if len(box.values)]:
        panel.bxp(
            [box_statistics(bins[index].values, bins[index].counts) for index in filled],
            positions=[index + offset for index in filled],
            widths=width,
            patch_artist=True,
            showfliers=False,
            showcaps=False,
            manage_ticks=False,
            boxprops={"facecolor": "white", "edgecolor": colour, "linewidth": 0.7},
            whiskerprops={"color": colour, "linewidth": 0.7},
            medianprops={"color": colour, "linewidth": 1.4},
        )


def _draw_shares(panel: Axes, bins: list[_Bin]) -> None:
    total = sum(box.size for box in bins)
    for x, box in enumerate(bins):
        if box.size:
            panel.axvspan(x - 0.46, x + 0.46, 0, box.size / total, color=BAR_COLOUR, lw=0, zorder=0)
