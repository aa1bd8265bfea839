"""`trees`: a baseline of gradient-boosted trees on summaries of every modality but location.

Each output, such as a class, gets its own scikit-learn model on `features.summary_table`. `fused`
fits the same kind of trees.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

# Private, as are `_predictors` and `_baseline_prediction` below. scikit-learn's only public way to
# keep a fitted model is a pickle, which runs code when read. So the nodes are stored as arrays.
from sklearn.ensemble._hist_gradient_boosting.common import PREDICTOR_RECORD_DTYPE
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor

from earthadapt.methods import features
from earthadapt.methods.interface import Arrays, Context, Predictions, Predictor
from earthadapt.methods.settings import TreeSettings
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS

ROWS_PER_CHUNK = 2048  # which stay in the processor's cache while all trees read them

Model = Callable[[np.ndarray], np.ndarray]  # from (rows, features) to (rows, outputs)


def predictor(settings: TreeSettings, context: Context) -> Predictor:
    """Fit the trees to the training tiles, or read them from the cache."""
    data = context.data
    modalities = features.non_location_modalities(data.train.modalities)
    batch_size = features.tiles_per_batch(data.train)

    def fit_training_tiles() -> Arrays:
        batches, labels = features.training_samples(context, batch_size, settings.pixels_per_tile)
        table = np.vstack([features.summary_table(modalities, samples) for samples in batches])
        return fit_boosted_trees(table, labels, settings, context, max_features=1.0)

    model = model_from_arrays(context.cached_fit("trees", fit_training_tiles))

    def predict(tiles: Tiles) -> Predictions:
        if not data.label.per_pixel:  # all at once, since each call of a tree has its cost
            table = np.hstack([features.tile_summaries(tiles, modality) for modality in modalities])
            yield np.arange(len(tiles)), features.shape_like_labels(model(table), data)
            return
        for indices in tiles.batches(features.tiles_per_batch(tiles)):
            samples = features.Samples.every(tiles, indices, per_pixel=True)
            table = features.summary_table(modalities, samples)
            yield indices, features.shape_like_labels(model(table), data)

    return Predictor(predict)


def fit_boosted_trees(
    table: np.ndarray,
    labels: np.ndarray,
    settings: TreeSettings,
    context: Context,
    max_features: float,
) -> Arrays:
    """Fit (rows, features) to (rows, outputs). Each split sees a share of `max_features`.

    The model is returned as arrays.
    `observed` masks the features that have a value. For each output, `starts` is its initial value
    and `is_logit` says whether it needs a sigmoid. `trees` has each tree's output and number of
    `nodes`.
    """
    is_regression = TASK_KINDS[context.data.task_kind].is_regression
    learner = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    options = {
        "max_iter": settings.iterations,
        # scikit-learn's 20 would leave a few dozen tiles with no split at all.
        "min_samples_leaf": min(20, max(1, len(table) // 4)),
        "max_features": max_features,
        "early_stopping": False,
        "random_state": context.seed,
    }
    observed = ~np.isnan(table).all(axis=0)
    fitted = [_fit_one(table[:, observed], column, learner(**options)) for column in labels.T]
    starts, by_output = zip(*fitted, strict=True)
    trees = [(output, nodes) for output, own in enumerate(by_output) for nodes in own]
    return {
        "observed": observed,
        "starts": np.array(starts),
        "is_logit": np.array([bool(own) and not is_regression for own in by_output]),
        "trees": np.array([(output, len(nodes)) for output, nodes in trees], int).reshape(-1, 2),
        "nodes": np.concatenate([nodes for _, nodes in trees] or [np.empty(0)]),
    }


def _fit_one(table: np.ndarray, labels: np.ndarray, model: Any) -> tuple[float, list[np.ndarray]]:
    """Return one output's initial value, and each tree's nodes. A constant needs no tree."""
    if np.ptp(labels) == 0 or not table.size:
        return float(labels.mean()), []
    model.fit(table, labels)
    return model._baseline_prediction.item(), [tree.nodes for (tree,) in model._predictors]


def model_from_arrays(arrays: Arrays) -> Model:
    """Return the function that predicts with the arrays of `fit_boosted_trees`."""
    outputs, sizes = arrays["trees"].T
    # No feature is categorical, so these arguments of scikit-learn's are empty.
    bitsets, bitset_indices = np.zeros((0, 8), np.uint32), np.zeros(0, np.uint32)
    # By name, since an exported model may come from another version of scikit-learn.
    all_nodes = require_fields(arrays["nodes"], PREDICTOR_RECORD_DTYPE) if len(sizes) else ()
    by_tree = np.split(np.asarray(all_nodes), np.cumsum(sizes))[:-1]
    trees = [TreePredictor(nodes, bitsets, bitsets) for nodes in by_tree]

    def model(table: np.ndarray) -> np.ndarray:
        sums = np.repeat(arrays["starts"][:, None], len(table), axis=1).astype(np.float64)
        for start in range(0, len(table), ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            chunk = np.ascontiguousarray(table[rows][:, arrays["observed"]], dtype=np.float64)
            for output, tree in zip(outputs, trees, strict=True):
                sums[output, rows] += tree.predict(chunk, bitsets, bitset_indices, n_threads=1)
        return np.where(arrays["is_logit"], expit(sums.T), sums.T)

    return model
