"""`forest`: the mapper's baseline, on the pixel under each point and its surroundings.

It is a weighted mean of three regressions on `features.ForestFeatures`:

- `local`, a random forest on the values of the pixel and the tile alone;
- `wide`, extremely randomised trees that also see windows around the pixel;
- a ridge regression on the features' quantile ranks.

Their weights come from their errors in a small spatial cross-validation. A class is an output of 0
or 1. The fitted model is a dict of arrays, which `Context.cached_fit` stores.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge

# Private. The public `apply` needs a fitted estimator, and scikit-learn can keep one only as a
# pickle, which runs code when read. So the nodes are stored as arrays, and trees rebuilt from them.
from sklearn.tree._tree import NODE_DTYPE, Tree

from earthadapt.methods import features, interface
from earthadapt.methods.features import Column, ForestFeatures, Samples, shape_like_labels
from earthadapt.methods.interface import Arrays, Context, Predictions, Predictor
from earthadapt.methods.settings import ForestSettings
from earthadapt.tiles.subset import Tiles

MAX_SAMPLES_PER_TREE = 20_000
MAX_STORED_VALUES = 40_000_000  # in one forest's nodes
QUANTILES = np.linspace(0, 1, 21)
RIDGE_ALPHA_PER_SAMPLE = 0.03
CV_FOLDS = 3
CV_TREES = 20
MIN_CV_ROWS, MAX_CV_ROWS = 12, 6000
WEIGHT_EXPONENT = 6  # a member with 1.2 times the best one's error gets a third of its weight
ROWS_PER_CHUNK = 4096  # which stay in the processor's cache while all trees read them
MIN_SHUFFLED_ROWS = 1000  # a smaller fold is shuffled several times
MAX_SHUFFLED_BANDS = 40  # with more, only whole layers are shuffled


def predictor(settings: ForestSettings, context: Context) -> Predictor:
    """Fit the ensemble, or read it from the cache. Only a tile task can be explained."""
    data = context.data
    arrays = context.cached_fit("forest", lambda: _fit(settings, context))
    extractor = ForestFeatures(data.train, arrays)
    ensemble = Ensemble(arrays)

    def predict_maps(tiles: Tiles) -> Predictions:
        for indices in tiles.batches(features.tiles_per_batch(tiles)):
            table = extractor.table(Samples.every(tiles, indices, per_pixel=True))
            yield indices, shape_like_labels(ensemble.predict(table)[0], data)

    def point_tables(tiles: Tiles) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for indices in tiles.batches(tiles.patch_batch_size):
            yield indices, extractor.table(Samples(tiles, indices))

    def predict_points(tiles: Tiles) -> Predictions:
        for indices, table in point_tables(tiles):
            yield indices, shape_like_labels(ensemble.predict(table)[0], data)

    def explain(tiles: Tiles) -> interface.Explained:
        batches = []
        for _, table in point_tables(tiles):
            values, spread = ensemble.predict(table)
            weighted = _weight_features(table, arrays["moments"], ensemble.importances)
            batches.append((shape_like_labels(values, data), spread, weighted))
        return interface.Explained(*map(np.concatenate, zip(*batches, strict=True)))

    def shuffled(tiles: Tiles) -> Iterator[interface.Shuffled]:
        table = np.concatenate([table for _, table in point_tables(tiles)])
        generator = np.random.default_rng(context.seed)
        repeats = ceil(MIN_SHUFFLED_ROWS / len(table))
        indices = np.tile(np.arange(len(table)), repeats)
        donors = np.concatenate([generator.permutation(len(table)) for _ in range(repeats)])
        for (layer, band), columns in _group_columns(extractor.columns(tiles)).items():
            permuted = table[indices]
            permuted[:, columns] = table[:, columns][donors]
            values = shape_like_labels(ensemble.predict(permuted)[0], data)
            yield interface.Shuffled(layer, band, indices, values)

    if data.label.per_pixel:
        return Predictor(predict_maps)
    return Predictor(predict_points, explain=explain, shuffled=shuffled)


def _fit(settings: ForestSettings, context: Context) -> Arrays:
    """Return the arrays of the features and the ensemble, and the table's `moments`."""
    data = context.data
    extractor = ForestFeatures.fit(data.train, data.statistics)
    batch_size = features.tiles_per_batch(data.train)
    batches, labels = features.training_samples(context, batch_size, settings.pixels_per_tile)
    table = np.concatenate([extractor.table(samples) for samples in batches])
    scales = features.column_scales(table)
    table *= scales
    is_local = np.array([column.is_local for column in extractor.columns(data.train)])
    tiles = np.concatenate([samples.indices[samples.tile_of_row] for samples in batches])
    blocks = tiles if data.blocks is None else data.blocks[tiles]
    arrays = fit_ensemble(table, labels, is_local, blocks, settings.trees, context.seed)
    known = np.ma.masked_invalid(table.astype(np.float64))
    mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    arrays["moments"] = np.array([mean, np.where(std > 1e-30, std, 1)], np.float32)
    return arrays | {**extractor.fitted, "scales": scales}


def fit_ensemble(
    table: np.ndarray,
    labels: np.ndarray,
    is_local: np.ndarray,
    blocks: np.ndarray,
    trees: int,
    seed: int,
) -> Arrays:
    """Fit `table`, (rows, features), to `labels`, (rows, outputs), and return `Ensemble`'s arrays.

    `is_local` masks the features of the `local` forest. `blocks` gives each row's spatial block,
    which the cross-validation keeps together.
    """
    arrays = _fit_members(table, labels, is_local, trees, seed)
    if len(table) < MIN_CV_ROWS:
        return arrays | {"weights": np.full(3, 1 / 3)}
    rows = np.random.default_rng(seed).permutation(len(table))[:MAX_CV_ROWS]
    groups = np.unique(blocks[rows], return_inverse=True)[1]
    folds = (groups if groups.max() + 1 >= CV_FOLDS else np.arange(len(rows))) % CV_FOLDS
    errors = np.full(3, 1e-300)
    for fold in range(CV_FOLDS):
        train, test = rows[folds != fold], rows[folds == fold]
        trial = Ensemble(_fit_members(table[train], labels[train], is_local, CV_TREES, seed))
        errors += ((trial.predict_members(table[test])[0] - labels[test]) ** 2).sum(axis=(1, 2))
    weights = (errors.min() / errors) ** WEIGHT_EXPONENT
    return arrays | {"weights": weights / weights.sum()}


def _fit_members(
    table: np.ndarray, labels: np.ndarray, is_local: np.ndarray, trees: int, seed: int
) -> Arrays:
    """Fit the two forests and the ridge regression, and return their arrays."""
    labels = labels.astype(np.float64)
    centre = labels.mean(axis=0)
    scale = labels.std() or 1  # a tree treats an impurity below 1e-16 as 0
    has_classes = labels.shape[1] > 1
    options: dict[str, Any] = {
        "n_estimators": trees,
        "max_features": "sqrt" if has_classes else 1 / 3,
        "min_samples_leaf": 1 if has_classes else 2,
        "random_state": seed,
    }
    if len(table) > MAX_SAMPLES_PER_TREE:
        options |= {"bootstrap": True, "max_samples": MAX_SAMPLES_PER_TREE}
    max_leaves = max(2, MAX_STORED_VALUES // (2 * trees * labels.shape[1]))
    if max_leaves < min(len(table), MAX_SAMPLES_PER_TREE):
        options["max_leaf_nodes"] = max_leaves
    arrays = {"centre": centre, "range": np.stack([labels.min(axis=0), labels.max(axis=0)])}
    varies = np.fmax.reduce(table, axis=0) > np.fmin.reduce(table, axis=0)
    for name, forest, usable in (
        ("local", RandomForestRegressor(**options), varies & is_local),
        ("wide", ExtraTreesRegressor(**options), varies),
    ):
        # Without a usable feature, one of zeros makes the forest a constant.
        columns = np.flatnonzero(usable) if usable.any() else np.arange(1)
        inputs = table[:, columns] if usable.any() else np.zeros((len(table), 1))
        forest.fit(inputs, (labels - centre if has_classes else labels[:, 0] - centre) / scale)
        stored = _forest_to_arrays(forest, scale, columns, table.shape[1])
        arrays |= {f"{name}.{part}": values for part, values in stored.items()}
    knots = np.nanquantile(np.where(varies, table, 0).astype(np.float64), QUANTILES, axis=0).T
    ridge = Ridge(RIDGE_ALPHA_PER_SAMPLE * len(table)).fit(_quantile_ranks(table, knots), labels)
    slopes = ridge.coef_.reshape(labels.shape[1], -1)
    return arrays | {"knots": knots, "slopes": slopes, "intercepts": ridge.intercept_}


def _forest_to_arrays(forest: Any, scale: float, columns: np.ndarray, width: int) -> Arrays:
    """Return all trees' nodes, end to end. The forest was fitted to `columns` of `width` features.

    A node's `values` are the means of the centred outputs, and then the mean square of the first.
    """
    trees = [estimator.tree_ for estimator in forest.estimators_]
    means = np.concatenate([tree.value[:, :, 0] for tree in trees]) * scale
    variances = np.concatenate([tree.impurity for tree in trees]) * scale**2
    importances = np.zeros(width)
    importances[columns] = forest.feature_importances_
    return {
        "nodes": np.concatenate([tree.__getstate__()["nodes"] for tree in trees]),
        "values": np.column_stack([means, variances + means[:, 0] ** 2]).astype(np.float32),
        "ends": np.cumsum([tree.node_count for tree in trees])[:-1],
        "columns": columns,
        "importances": importances,
    }


class Ensemble:
    """The two forests and the ridge regression, rebuilt from the arrays of `fit_ensemble`."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._trees = {name: _rebuild_trees(arrays, name) for name in ("local", "wide")}
        self.importances = arrays["local.importances"] + arrays["wide.importances"]

    def predict(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions, (rows, outputs), and the first output's spread, (rows,).

        The spread combines the labels' variance in the leaves with the members' disagreement.
        """
        members, variance = self.predict_members(table)
        mean = np.tensordot(self._arrays["weights"], members, axes=1)
        disagreement = self._arrays["weights"] @ (members[..., 0] - mean[:, 0]) ** 2
        return mean, np.sqrt(variance + disagreement)

    def predict_members(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (3, rows, outputs), and the first output's variance in the leaves, (rows,)."""
        arrays = self._arrays
        local, local_variance = self._predict_forest("local", table)
        wide, wide_variance = self._predict_forest("wide", table)
        linear = _quantile_ranks(table, arrays["knots"]) @ arrays["slopes"].T + arrays["intercepts"]
        members = np.stack([local, wide, linear.clip(*arrays["range"])])
        return members, (local_variance + wide_variance) / 2

    def _predict_forest(self, name: str, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centre = self._arrays["centre"]
        totals = np.zeros((len(table), len(centre) + 1), dtype=np.float32)
        for start in range(0, len(table), ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            chunk = np.ascontiguousarray(table[rows, self._arrays[f"{name}.columns"]])
            for tree, values in self._trees[name]:
                totals[rows] += values.take(tree.apply(chunk), axis=0)
        means = totals.astype(np.float64) / len(self._trees[name])
        return means[:, :-1] + centre, (means[:, -1] - means[:, 0] ** 2).clip(min=0)


def _rebuild_trees(arrays: Arrays, name: str) -> list[tuple[Tree, np.ndarray]]:
    """Return each tree of a forest, which only finds a row's leaf, with its nodes' values."""
    ends = arrays[f"{name}.ends"]
    trees = []
    for nodes in np.split(require_fields(arrays[f"{name}.nodes"], NODE_DTYPE), ends):
        tree = Tree(len(arrays[f"{name}.columns"]), np.ones(1, np.intp), 1)
        state = {"max_depth": 0, "node_count": len(nodes), "nodes": nodes}
        tree.__setstate__(state | {"values": np.zeros((len(nodes), 1, 1))})
        trees.append(tree)
    return list(zip(trees, np.split(arrays[f"{name}.values"], ends), strict=True))


def _quantile_ranks(table: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return each value's rank, from -0.5 to 0.5, among its feature's `knots`. NaN gets 0."""
    knot_ranks = (rankdata(knots, axis=1) - 1) / (len(QUANTILES) - 1) - 0.5
    ranks = np.array([np.interp(*args) for args in zip(table.T, knots, knot_ranks, strict=True)])
    ranks[np.isnan(ranks)] = 0
    return ranks.T


def _weight_features(table: np.ndarray, moments: np.ndarray, importances: np.ndarray) -> np.ndarray:
    """Return (rows, features + 1): z-scores times importances, and a term for missing values."""
    weights = np.float32(importances / (importances.sum() or 1))
    mean, std = moments
    weighted = np.empty((table.shape[1] + 1, len(table)), np.float32)
    weighted[:-1] = (table.T - mean[:, None]) * (weights / std)[:, None]
    missing = np.isnan(weighted[:-1])
    weighted[:-1][missing] = 0
    weighted[-1] = features.MISSING_DISTANCE * np.sqrt(weights**2 @ missing)
    return weighted.T


def _group_columns(columns: list[Column]) -> dict[tuple[str, str], list[int]]:
    """Return the indices of the columns to shuffle together, by (layer, "") and (layer, band)."""
    layers = defaultdict(list)
    bands = defaultdict(list)
    for index, column in enumerate(columns):
        layers[column.modality, ""].append(index)
        if column.band:
            bands[column.modality, column.band].append(index)
    distinct = {key: indices for key, indices in bands.items() if indices != layers[key[0], ""]}
    return layers | (distinct if len(distinct) <= MAX_SHUFFLED_BANDS else {})
