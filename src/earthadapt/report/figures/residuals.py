"""Where along the label's range adaptation helps.

The paper's Figure 8: box plots of residuals, over the share of the labels in each bin.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.metrics import mean_average_precision, mean_iou, score
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report.content import Content
from earthadapt.report.items import report_item
from earthadapt.report.style import (
    INK,
    CaptionedFigure,
    add_legend,
    dodge,
    is_narrow,
    key,
    label_scale,
    method_look,
    task_by_split,
)

CLASS_GROUP_ENDS = (0, 0.4, 0.6, 0.8, 1)  # as shares of the classes, commonest first
SCALES = {"r2": "Residual", "miou": "IoU"}


@report_item("residuals", when=lambda settings: settings.adapted_pairs)
def draw_residuals(content: Content) -> CaptionedFigure:
    runs = shown_runs(content)
    # Beside the user's own plots, the baselines are rivals.
    alike = {run._replace(encoder=NO_ENCODER, method="") for run in runs}
    own = (run for run in content.settings.runs if run.task in content.settings.own_tasks)
    runs = runs + [run for run in own if run._replace(method="") in alike and run.method != "mean"]
    methods = list(dict.fromkeys(run.method for run in runs))
    figure, facets = task_by_split(content, row_height=2 if is_narrow(content) else 1.7)
    for (task, split), panel in facets.items():
        by_classes = content.metrics[task] != "r2"
        for offset, method in zip(dodge(len(methods), 0.7), methods, strict=True):
            records = [
                content.results.records[r] for r in runs if (r.task, r.method) == (task, method)
            ]
            if not records or split not in records[0].splits:
                continue
            groups = (_by_frequency if by_classes else _by_label)(content, task, split, records)
            x, style = np.arange(len(groups)) + offset, method_look(methods.index(method))
            panel.errorbar(x, groups["mean"], groups["std"], linestyle="none", **style)
            panel.set_xticks(range(len(groups)), groups.index)
            panel.set_xlim(-0.5, len(groups) - 0.5)
        panel.axhline(0, color=INK, linewidth=0.7)
        panel.grid(False, axis="x")
        if is_narrow(content):
            panel.tick_params(axis="x", labelrotation=55, labelrotation_mode="xtick")
        label_scale(content, panel, task, SCALES.get(content.metrics[task], "Average precision"))
        if split == content.splits[-1]:
            panel.set_xlabel("Classes" if by_classes else "Label")
    figure.align_xlabels()
    names = map(content.names.method, methods)
    add_legend(figure, [key(name, **method_look(place)) for place, name in enumerate(names)])
    used = ", ".join(map(str, sorted({run.seed for run in runs})))
    return CaptionedFigure(
        figure,
        "Prediction minus label, in bins of the label: mean and standard deviation. A task with "
        "classes shows average precision or IoU instead, with its classes numbered from the "
        f"commonest. Encoders are pooled; seeds: {used}.",
    )


def shown_runs(content: Content) -> list[Run]:
    seeds = content.settings.options.residual_seeds or ()
    return [run for run in content.adaptation_runs if run.seed in seeds] or content.adaptation_runs


def label_edges(content: Content, task: str, split: str, labels: np.ndarray) -> tuple[float, ...]:
    return content.settings.options.label_bins.get(task, {}).get(split) or tuple(
        MaxNLocator(4, steps=[1, 2, 5]).tick_values(labels.min(), labels.max())[:-1]
    )


def class_groups(occurrences: np.ndarray) -> dict[str, np.ndarray]:
    """Return groups of classes, commonest first, each named by its places in that order."""
    order = np.argsort(-occurrences, kind="stable")
    ends = np.unique(np.round(np.multiply(CLASS_GROUP_ENDS, len(order)))).astype(int)
    return {
        f"{start + 1} to {end}" if end > start + 1 else f"{end}": order[start:end]
        for start, end in pairwise(ends)
    }


def _by_label(content: Content, task: str, split: str, records: Sequence[Record]) -> pd.DataFrame:
    labels, count, total, squares = np.concatenate([_sums(each, split) for each in records]).T
    edges = label_edges(content, task, split, labels)
    bins = np.searchsorted(edges, labels, side="right")
    sums = pd.DataFrame({"count": count, "total": total, "squares": squares}).groupby(bins).sum()
    names = [
        f"< {edges[0]:g}",
        *(f"{a:g} to {b:g}" for a, b in pairwise(edges)),
        f"≥ {edges[-1]:g}",
    ]
    mean = sums["total"] / sums["count"]
    std = (sums["squares"] / sums["count"] - mean**2).clip(lower=0) ** 0.5
    return pd.DataFrame({"mean": mean, "std": std}).rename(index=dict(enumerate(names)))


def _sums(record: Record, split: str) -> np.ndarray:
    """Rows of a label, a count, and the sums of residuals and of their squares."""
    columns = record.splits[split]
    if "label" not in columns:
        return np.reshape(record.summaries[split]["residuals"], (-1, 4))
    residuals = columns["prediction"].astype(np.float64) - columns["label"]
    return np.hstack([columns["label"], residuals**0, residuals, residuals**2])


def _by_frequency(
    content: Content, task: str, split: str, records: Sequence[Record]
) -> pd.DataFrame:
    summary, columns = content.summaries.get(task), records[0].splits[split]
    labels = summary.tile_labels if summary else columns.get("label", columns.get("labelled"))
    assert labels is not None
    metric = mean_iou if "hits" in columns else mean_average_precision
    groups = {}
    for name, classes in class_groups(np.nansum(labels, axis=0)).items():
        precisions = [
            score(metric, _one_class(record, split, column))
            for record in records
            for column in classes
        ]
        defined = pd.Series(precisions)  # a class that is absent and never predicted has no IoU
        groups[name] = {"mean": defined.mean(), "std": defined.std(ddof=0)}
    return pd.DataFrame(groups).T


def _one_class(record: Record, split: str, column: int) -> dict[str, np.ndarray]:
    columns = record.splits[split]
    return {name: each[:, [column]] if each.ndim > 1 else each for name, each in columns.items()}


BAR_COLOUR = "#E2E2E2"
WHISKER_REACH = 1.5  # interquartile ranges


class Bin(NamedTuple):
    values: np.ndarray
    weights: np.ndarray
    size: float  # how many labels it holds


@report_item(
    "residual_boxes",
    when=lambda settings: settings.options.residual_boxes and settings.adapted_pairs,
    title="Residuals as box plots",
)
def draw_residual_boxes(content: Content) -> CaptionedFigure:
    runs = shown_runs(content)
    methods = list(dict.fromkeys(run.method for run in runs))
    colours = [method_look(place)["color"] for place in range(len(methods))]
    figure, facets = task_by_split(content, row_height=2 if is_narrow(content) else 1.7)
    for (task, split), panel in facets.items():
        by_classes, bins = content.metrics[task] != "r2", {}
        for offset, method, colour in zip(dodge(len(methods), 0.8), methods, colours, strict=True):
            own = [content.results.records[r] for r in runs if (r.task, r.method) == (task, method)]
            records = [each for each in own if _can_be_binned(each, split)]
            if records:
                bins = (
                    _by_class(records, split)
                    if by_classes
                    else _boxes_by_label(content, task, split, records)
                )
                _draw_boxes(panel, list(bins.values()), offset, 0.7 / len(methods), colour)
        _draw_shares(panel, bins)
        panel.axhline(1 if by_classes else 0, color=INK, linewidth=0.7, linestyle="--")
        if is_narrow(content):
            panel.tick_params(axis="x", labelrotation=55, labelrotation_mode="xtick")
        label_scale(content, panel, task, "Average precision" if by_classes else "Residual")
        if split == content.splits[-1]:
            panel.set_xlabel("Classes" if by_classes else "Label")
    figure.align_xlabels()
    keys = [
        Patch(color=colour, label=content.names.method(method))
        for method, colour in zip(methods, colours, strict=True)
    ]
    add_legend(figure, [*keys, Patch(color=BAR_COLOUR, label="Share of the labels")])
    seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
    return CaptionedFigure(
        figure,
        "Prediction minus label, in bins of the label that include their upper edge: median, "
        "quartiles and whiskers, without outliers. A grey bar as high as its panel would hold all "
        "labels. A task with classes shows their average precisions, with the classes numbered "
        f"from the commonest in that split. Encoders are pooled; seeds: {seeds}.",
    )


def box_of(values: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Return the statistics of a box, as matplotlib finds them for values that are repeated so."""
    order = np.argsort(values)
    ordered, ends = values[order], np.cumsum(weights[order])
    places = np.array([0.25, 0.5, 0.75]) * (ends[-1] - 1)
    below, above = (ordered[np.searchsorted(ends, f(places), "right")] for f in (np.floor, np.ceil))
    low, median, high = below + (above - below) * (places % 1)
    reach = WHISKER_REACH * (high - low)
    near = [*ordered[(ordered >= low - reach) & (ordered <= high + reach)][[0, -1]], low, high]
    return {"whislo": min(near), "q1": low, "med": median, "q3": high, "whishi": max(near)}


def _can_be_binned(record: Record, split: str) -> bool:
    return "label" in record.splits.get(split, {}) or "residual_counts" in record.summaries.get(
        split, {}
    )


def _boxes_by_label(
    content: Content, task: str, split: str, records: Sequence[Record]
) -> dict[str, Bin]:
    labels, residuals, counts = np.concatenate([_residuals(each, split) for each in records]).T
    edges = label_edges(content, task, split, labels)
    if labels.max() > edges[-1]:
        edges = (*edges, np.ceil(labels.max()))
    bins = {}
    for low, high in pairwise(edges):
        inside = (labels >= low if low == edges[0] else labels > low) & (labels <= high)
        bins[f"{low:g} to {high:g}"] = Bin(residuals[inside], counts[inside], counts[inside].sum())
    return bins


def _residuals(record: Record, split: str) -> np.ndarray:
    """Rows of a label, a residual, and how often the two occur."""
    columns = record.splits[split]
    if "label" not in columns:
        return np.reshape(record.summaries[split]["residual_counts"], (-1, 3))
    residuals = columns["prediction"].astype(np.float64) - columns["label"]
    return np.hstack([columns["label"], residuals, np.ones_like(residuals)])


def _by_class(records: Sequence[Record], split: str) -> dict[str, Bin]:
    pooled = {
        name: np.concatenate([record.splits[split][name] for record in records])
        for name in ("row", "label", "prediction")
    }
    occurrences, bins = np.nansum(pooled["label"], axis=0), {}
    for name, classes in class_groups(occurrences).items():
        precisions = [
            score(
                mean_average_precision,
                pooled | {part: pooled[part][:, [each]] for part in ("label", "prediction")},
            )
            for each in classes
        ]
        bins[name] = Bin(np.array(precisions), np.ones(len(classes)), occurrences[classes].sum())
    return bins


def _draw_boxes(panel: Axes, bins: list[Bin], offset: float, width: float, colour: str) -> None:
    if filled := {place: each for place, each in enumerate(bins) if len(each.values)}:
        line = {"color": colour, "linewidth": 0.7}
        panel.bxp(
            [box_of(each.values, each.weights) for each in filled.values()],
            positions=[place + offset for place in filled],
            widths=width,
            patch_artist=True,
            showfliers=False,
            showcaps=False,
            manage_ticks=False,
            boxprops={"facecolor": "white", "edgecolor": colour, "linewidth": 0.7},
            whiskerprops=line,
            medianprops=line | {"linewidth": 1.4},
        )


def _draw_shares(panel: Axes, bins: dict[str, Bin]) -> None:
    total = sum(each.size for each in bins.values()) or 1
    for place, each in enumerate(bins.values()):
        if each.size:
            top = each.size / total
            panel.axvspan(place - 0.46, place + 0.46, 0, top, color=BAR_COLOUR, lw=0, zorder=0)
    panel.set_xticks(range(len(bins)), list(bins))
    panel.set_xlim(-0.5, max(len(bins), 1) - 0.5)
    panel.grid(False)
