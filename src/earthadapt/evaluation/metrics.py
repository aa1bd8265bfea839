"""Metrics from a record's columns.

`weights` is (resamples, tiles), and says how often each tile counts. A metric gives one value a
resample, so a score and its bootstrap are the same code.

The spatial block bootstrap.

Scores across tasks, and within groups of tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from math import nan

import numpy as np

from earthadapt.evaluation.records import Columns, class_counts, regression_sums
from earthadapt.evaluation.settings import Bootstrap
from earthadapt.tiles.task_kinds import TASK_KINDS

Metric = Callable[[Columns, np.ndarray], np.ndarray]
THRESHOLD = 0.5  # of a multi-label probability


def r2(columns: Columns, weights: np.ndarray) -> np.ndarray:
    """R² about the split's own mean, over all labelled pixels. NaN if the labels do not vary."""
    sums = _sums(columns)
    count = sums["count"]
    # Centred first, or labels far from zero would cancel badly.
    offset = sums["label_mean"] - sums["label_mean"][0]
    around_first = weights @ (sums["label_squared_deviation"] + count * offset**2)
    variation = around_first - (weights @ (count * offset)) ** 2 / (weights @ count)
    varies = variation > 1e-12 * around_first
    return 1 - weights @ sums["squared_error"] / np.where(varies, variation, np.nan)


def rmse(columns: Columns, weights: np.ndarray) -> np.ndarray:
    sums = _sums(columns)
    return np.sqrt(weights @ sums["squared_error"] / (weights @ sums["count"]))


def mean_average_precision(columns: Columns, weights: np.ndarray) -> np.ndarray:
    """Macro mAP, not interpolated. A class without positives counts as 0, as in torchmetrics."""
    pairs = zip(columns["label"].T, columns["prediction"].T, strict=True)
    by_tile = np.ascontiguousarray(weights.T)
    return np.mean([_average_precision(*pair, by_tile) for pair in pairs], axis=0)


def _average_precision(labels: np.ndarray, scores: np.ndarray, by_tile: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array

    # Only the scores of positives are thresholds that count, and equal scores cross together.
    thresholds = np.unique(-scores[labels > 0])
    crossing = np.searchsorted(thresholds, -scores)
    crossed, hits = (
        csr_array(
            (np.ones(len(tiles)), (crossing[tiles], tiles)), shape=(len(thresholds), len(scores))
        )
        @ by_tile
        for tiles in (np.flatnonzero(crossing < len(thresholds)), np.flatnonzero(labels > 0))
    )
    precision = hits.cumsum(axis=0) / np.maximum(crossed.cumsum(axis=0), 1)
    return (hits * precision).sum(axis=0) / np.maximum(hits.sum(axis=0), 1)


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
    counts = _thresholded(columns).items()
    return macro_f1({name: each.sum(axis=1, keepdims=True) for name, each in counts}, weights)


def _thresholded(columns: Columns) -> Columns:
    truth, chosen = columns["label"] > 0, columns["prediction"] > THRESHOLD
    return {"hits": truth & chosen, "labelled": truth, "chosen": chosen}


def _confusion(columns: Columns, weights: np.ndarray) -> list[np.ndarray]:
    """Return the diagonal and the two margins of one confusion matrix over all tiles."""
    counts = columns if "hits" in columns else class_counts(columns["label"], columns["prediction"])
    return [weights @ counts[name] for name in ("hits", "labelled", "chosen")]


def _class_mean(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Average a ratio over the classes that occur or are predicted, as scikit-learn does."""
    counted = (below > 0).sum(axis=1)
    ratios = above / np.where(below > 0, below, 1)
    return ratios.sum(axis=1) / np.where(counted > 0, counted, np.nan)


def _sums(columns: Columns) -> Columns:
    if "count" in columns:
        return columns
    return regression_sums(columns["label"], columns["prediction"])


def metrics_of(task_kind: str) -> dict[str, Metric]:
    """Return a kind's metrics by name. The main one comes first."""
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


def main_metric(task_kind: str) -> str:
    return TASK_KINDS[task_kind].main_metric


def score(metric: Metric, columns: Columns) -> float:
    return metric(columns, np.ones((1, len(columns["row"])))).item()


RESAMPLES_AT_ONCE = 250


def spatial_blocks(lon: np.ndarray, lat: np.ndarray, degrees: float) -> np.ndarray:
    """Each tile's block, numbered from 0. Without positions, every tile is a block."""
    if not (np.isfinite(lon).all() and np.isfinite(lat).all()):
        return np.arange(len(lon))
    cells = np.floor(np.stack([lon, lat], axis=1) / degrees)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()


def block_weights(blocks: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield weights of shape (some resamples, tiles): how often each tile's block was drawn."""
    generator = np.random.default_rng(seed)
    count = blocks.max() + 1
    for start in range(0, resamples, RESAMPLES_AT_ONCE):
        size = min(RESAMPLES_AT_ONCE, resamples - start)
        draws = generator.multinomial(count, np.full(count, 1 / count), size)
        yield draws[:, blocks].astype(np.float64)


def percentile_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval, from the resamples on which the metric is defined."""
    defined = values[np.isfinite(values)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return float(low), float(high)


def interquartile_mean(
    scores_by_task: Sequence[np.ndarray], bootstrap: Bootstrap
) -> tuple[float, float, float]:
    """Return the mean with its 95% interval, from resampling each task's runs, if several."""
    from scipy.stats import trim_mean

    observed = float(trim_mean(np.concatenate(scores_by_task), 0.25))
    if max(map(len, scores_by_task)) == 1:
        return observed, nan, nan
    generator = np.random.default_rng(bootstrap.seed)
    drawn = [generator.choice(each, (bootstrap.resamples, len(each))) for each in scores_by_task]
    return observed, *percentile_interval(trim_mean(np.hstack(drawn), 0.25, axis=1))


def score_within(task_kind: str, columns: Columns, members: np.ndarray) -> float:
    """Score a group: by RMSE, as R² would reward it for varying, or by the classes' metric."""
    own = {name: values[members] for name, values in columns.items()}
    if TASK_KINDS[task_kind].is_regression:
        return score(rmse, own)
    if not TASK_KINDS[task_kind].has_several_classes:
        return score(metrics_of(task_kind)[main_metric(task_kind)], own)
    present = (own["label"] > 0).any(axis=0)
    own |= {name: own[name][:, present] for name in ("label", "prediction")}
    return score(mean_average_precision, own) if present.any() else nan
