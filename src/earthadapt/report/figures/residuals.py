"""Where along the label's range adaptation helps."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.metrics import mean_average_precision, mean_iou, score
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.runs import NO_ENCODER, Run
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import is_narrow, label_scale, task_by_split
from earthadapt.report.style import INK, Plate, add_legend, dodge, key, method_look

CLASS_GROUP_ENDS = (0, 0.4, 0.6, 0.8, 1)  # as shares of the classes, commonest first
SCALES = {"r2": "Residual", "miou": "IoU"}


@exhibit("residuals", when=lambda settings: settings.adapted_pairs)
def draw(content: Content) -> Plate:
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
    return Plate(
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
