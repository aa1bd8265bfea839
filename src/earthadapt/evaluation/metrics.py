"""Metrics of a record's columns, and the spatial block bootstrap that gives their intervals.

A metric is a function `(columns, weights)`. `weights` has shape (resamples, tiles), and says how
often each tile counts. The result has shape (resamples,), so a score and its bootstrap are the same
code. They are written in NumPy, because the report starts without torch.
"""

from collections.abc import Callable, Iterator
from math import nan

import numpy as np

from earthadapt.evaluation.records import Columns, class_counts, regression_sums
from earthadapt.tiles.task_kinds import TASK_KINDS

THRESHOLD = 0.5  # of a multi-label probability
RESAMPLES_PER_CHUNK = 250

Metric = Callable[[Columns, np.ndarray], np.ndarray]


def r2(columns: Columns, weights: np.ndarray) -> np.ndarray:
    """R² about the split's group mean, over all labelled pixels. NaN if the labels do not vary."""
    sums = _regression_sums(columns)
    count = sums["count"]
    # Centred first, or labels far from zero would cancel badly.
    offset = sums["label_mean"] - sums["label_mean"][0]
    around_first = weights @ (sums["label_squared_deviation"] + count * offset**2)
    variation = around_first - (weights @ (count * offset)) ** 2 / (weights @ count)
    varies = variation > 1e-12 * around_first
    return 1 - weights @ sums["squared_error"] / np.where(varies, variation, np.nan)


def rmse(columns: Columns, weights: np.ndarray) -> np.ndarray:
    sums = _regression_sums(columns)
    return np.sqrt(weights @ sums["squared_error"] / (weights @ sums["count"]))


def _regression_sums(columns: Columns) -> Columns:
    is_map = "count" in columns
    return columns if is_map else regression_sums(columns["label"], columns["prediction"])


def mean_average_precision(columns: Columns, weights: np.ndarray) -> np.ndarray:
    """Macro mAP, not interpolated. A class without positives counts as 0, as in torchmetrics."""
    pairs = zip(columns["label"].T, columns["prediction"].T, strict=True)
    by_tile = np.ascontiguousarray(weights.T)
    return np.mean([_average_precision(*pair, by_tile) for pair in pairs], axis=0)


def _average_precision(labels: np.ndarray, scores: np.ndarray, by_tile: np.ndarray) -> np.ndarray:
    """Return one class's average precision in each resample. `by_tile` is (tiles, resamples)."""
    from scipy.sparse import csr_array

    # Recall changes only at the score of a positive, so those are the thresholds.
    thresholds = np.unique(-scores[labels > 0])
    crossing = np.searchsorted(thresholds, -scores)  # the first threshold that each tile passes

    def weight_by_threshold(mask: np.ndarray) -> np.ndarray:
        tiles = np.flatnonzero(mask)
        entries = np.ones(len(tiles)), (crossing[tiles], tiles)
        return csr_array(entries, shape=(len(thresholds), len(scores))) @ by_tile

    crossed = weight_by_threshold(crossing < len(thresholds))
    hits = weight_by_threshold(labels > 0)
    precision = hits.cumsum(axis=0) / np.maximum(crossed.cumsum(axis=0), 1)
    return (hits * precision).sum(axis=0) / np.maximum(hits.sum(axis=0), 1)


def area_under_roc(columns: Columns, weights: np.ndarray) -> np.ndarray:
    """The AUC of two classes, in which a tie counts as half. NaN if only one class occurs."""
    levels = np.unique(columns["prediction"][:, 1], return_inverse=True)[1]
    first, second = (
        np.array([np.bincount(levels, resample * is_member) for resample in weights])
        for is_member in columns["label"].T
    )
    ordered = (second * (first.cumsum(axis=1) - first / 2)).sum(axis=1)
    pairs = first.sum(axis=1) * second.sum(axis=1)
    return ordered / np.where(pairs > 0, pairs, np.nan)


def accuracy(columns: Columns, weights: np.ndarray) -> np.ndarray:
    hits, labelled, _ = _confusion(columns, weights)
    return hits.sum(axis=1) / labelled.sum(axis=1)


def macro_f1(columns: Columns, weights: np.ndarray) -> np.ndarray:
    hits, labelled, chosen = _confusion(columns, weights)
    return _class_mean(2 * hits, labelled + chosen)


def mean_iou(columns: Columns, weights: np.ndarray) -> np.ndarray:
    hits, labelled, chosen = _confusion(columns, weights)
    return _class_mean(hits, labelled + chosen - hits)


def multilabel_macro_f1(columns: Columns, weights: np.ndarray) -> np.ndarray:
    return macro_f1(_thresholded(columns), weights)


def multilabel_micro_f1(columns: Columns, weights: np.ndarray) -> np.ndarray:
    pooled = {name: n.sum(axis=1, keepdims=True) for name, n in _thresholded(columns).items()}
    return macro_f1(pooled, weights)


def _thresholded(columns: Columns) -> Columns:
    truth, chosen = columns["label"] > 0, columns["prediction"] > THRESHOLD
    return {"hits": truth & chosen, "labelled": truth, "chosen": chosen}


def _confusion(columns: Columns, weights: np.ndarray) -> list[np.ndarray]:
    """Return the confusion matrix's diagonal, row sums and column sums: (resamples, classes)."""
    counts = columns if "hits" in columns else class_counts(columns["label"], columns["prediction"])
    return [weights @ counts[name] for name in ("hits", "labelled", "chosen")]


def _class_mean(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Average a ratio over the classes that occur or are predicted, as scikit-learn does."""
    counted = (denominator > 0).sum(axis=1)
    ratios = numerator / np.where(denominator > 0, denominator, 1)
    return ratios.sum(axis=1) / np.where(counted > 0, counted, np.nan)


def task_metrics(task_kind: str) -> dict[str, Metric]:
    """Return the metrics of a kind of task, by name. The main one comes first."""
    kind = TASK_KINDS[task_kind]
    by_name: dict[str, Metric] = {
        "r2": r2,
        "rmse": rmse,
        "map": mean_average_precision,
        "accuracy": accuracy,
        "miou": mean_iou,
        "f1": multilabel_macro_f1 if kind.has_several_classes else macro_f1,
        "f1_micro": multilabel_micro_f1,
    }
    return {name: by_name[name] for name in (*kind.metrics, *kind.errors)}


def metrics_of(task_kind: str, columns: Columns) -> dict[str, Metric]:
    """Return the `task_metrics`, and AUC if each of these tiles has one of two classes."""
    has_two = "label" in columns and columns["label"].shape[1] == 2
    is_binary = has_two and TASK_KINDS[task_kind].has_one_class
    return task_metrics(task_kind) | ({"auc": area_under_roc} if is_binary else {})


def main_metric(task_kind: str) -> str:
    return TASK_KINDS[task_kind].main_metric


def score(metric: Metric, columns: Columns) -> float:
    """Return the metric with every tile counted once."""
    return metric(columns, np.ones((1, len(columns["row"])))).item()


def spatial_blocks(lon: np.ndarray, lat: np.ndarray, degrees: float) -> np.ndarray:
    """Return each tile's square block, numbered from 0. Without positions, a tile is a block."""
    if not (np.isfinite(lon).all() and np.isfinite(lat).all()):
        return np.arange(len(lon))
    cells = np.floor(np.stack([lon, lat], axis=1) / degrees)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()


def block_weights(blocks: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield the bootstrap's `weights` in chunks: how often each tile's block was drawn."""
    generator = np.random.default_rng(seed)
    count = blocks.max() + 1
    for start in range(0, resamples, RESAMPLES_PER_CHUNK):
        size = min(RESAMPLES_PER_CHUNK, resamples - start)
        draws = generator.multinomial(count, np.full(count, 1 / count), size)
        yield draws.astype(np.float64).take(blocks, axis=1)


def percentile_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval, from the resamples on which the metric is defined."""
    defined = values[np.isfinite(values)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return float(low), float(high)


def score_group(task_kind: str, columns: Columns, members: np.ndarray) -> float:
    """Score only the tiles in the mask `members`.

    A regression gets its RMSE, since R² would favour a group whose labels vary more. A multi-label
    task gets the mAP of the classes that occur in the group.
    """
    group = {name: values[members] for name, values in columns.items()}
    if TASK_KINDS[task_kind].is_regression:
        return score(rmse, group)
    if not TASK_KINDS[task_kind].has_several_classes:
        return score(task_metrics(task_kind)[main_metric(task_kind)], group)
    present = (group["label"] > 0).any(axis=0)
    group |= {name: group[name][:, present] for name in ("label", "prediction")}
    return score(mean_average_precision, group) if present.any() else nan
