"""The paper's Figure 8: box plots of residuals, over the share of the labels in each bin."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from earthadapt.evaluation.metrics import mean_average_precision, score
from earthadapt.evaluation.records import Record
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import is_narrow, label_scale, task_by_split
from earthadapt.report.figures.residuals import class_groups, label_edges, shown_runs
from earthadapt.report.style import INK, Plate, add_legend, dodge, method_look

BAR_COLOUR = "#E2E2E2"
WHISKER_REACH = 1.5  # interquartile ranges


class Bin(NamedTuple):
    values: np.ndarray
    weights: np.ndarray
    size: float  # how many labels it holds


@exhibit(
    "residual_boxes",
    when=lambda settings: settings.options.residual_boxes and settings.adapted_pairs,
    title="Residuals as box plots",
)
def draw(content: Content) -> Plate:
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
                    else _by_label(content, task, split, records)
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
    return Plate(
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


def _by_label(content: Content, task: str, split: str, records: Sequence[Record]) -> dict[str, Bin]:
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
