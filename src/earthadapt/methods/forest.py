"""The model of `forest`: two forests and a ridge regression, held as plain arrays.

`forest`: an ensemble on the pixel under each point, its surroundings and its tile.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.tree._tree import Tree

from earthadapt.methods import trees
from earthadapt.methods.features import Column, Features, scales_of
from earthadapt.methods.interface import (
    Arrays,
    Context,
    Explained,
    Predictions,
    Predictor,
    Shuffled,
)
from earthadapt.methods.settings import ForestSettings
from earthadapt.tiles.subset import Tiles

MOST_ROWS_A_TREE = 20_000
MOST_STORED_VALUES = 40_000_000  # in one forest's nodes
QUANTILES = np.linspace(0, 1, 21)
PENALTY_A_ROW = 0.03
INNER_FOLDS, TRIAL_TREES, MOST_TRIAL_ROWS, FEWEST_TRIAL_ROWS = 3, 20, 6000, 12
# A member with 1.2 times the best one's error keeps a third of the best's weight.
STRICTNESS = 6
ROWS_AT_ONCE = 4096  # which stay in the processor's cache while all trees read them


def fit_ensemble(
    table: np.ndarray,
    labels: np.ndarray,
    is_local: np.ndarray,
    blocks: np.ndarray,
    trees: int,
    seed: int,
) -> Arrays:
    """Fit (rows, outputs) of labels. Classes are outputs of 0 or 1.

    The members are weighed by their errors on blocks of rows that a trial fit has not seen.
    """
    weights = _weights(table, labels, is_local, blocks, seed)
    return _fit_members(table, labels, is_local, trees, seed) | {"weights": weights}


class Ensemble:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._forests = [_Forest(arrays, name) for name in ("local", "wide")]
        self.importances = np.sum([forest.importances for forest in self._forests], axis=0)

    def predict(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows, outputs), and the spread of the first output's labels in like places."""
        members, variance = self.members(table)
        mean = np.tensordot(self._arrays["weights"], members, axes=1)
        disagreement = self._arrays["weights"] @ (members[..., 0] - mean[:, 0]) ** 2
        return mean, np.sqrt(variance + disagreement)

    def members(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (members, rows, outputs), and the variance within the forests."""
        arrays = self._arrays
        (local, within_local), (wide, within_wide) = (f.predict(table) for f in self._forests)
        linear = _ranks(table, arrays["knots"]) @ arrays["slopes"].T + arrays["intercepts"]
        linear = linear.clip(*arrays["range"])
        return np.stack([local, wide, linear]), (within_local + within_wide) / 2


class _Forest:
    """scikit-learn's trees, built again from their nodes, so that nothing is pickled."""

    def __init__(self, arrays: Mapping[str, np.ndarray], name: str) -> None:
        self.importances, self._columns = arrays[f"{name}.importances"], arrays[f"{name}.columns"]
        self._centre, ends = arrays["centre"], arrays[f"{name}.ends"]
        self._trees = []
        for nodes, values in zip(
            *(np.split(arrays[f"{name}.{part}"], ends) for part in ("nodes", "values")), strict=True
        ):
            tree = Tree(len(self._columns), np.ones(1, np.intp), 1)
            empty = np.zeros((len(nodes), 1, 1))
            tree.__setstate__(
                {"max_depth": 0, "node_count": len(nodes), "nodes": nodes, "values": empty}
            )
            self._trees.append((tree, values))

    def predict(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        totals = np.zeros((len(table), len(self._centre) + 1), dtype=np.float32)
        for start in range(0, len(table), ROWS_AT_ONCE):
            rows = np.ascontiguousarray(table[start : start + ROWS_AT_ONCE, self._columns])
            total = totals[start : start + ROWS_AT_ONCE]
            for tree, values in self._trees:
                total += values.take(tree.apply(rows), axis=0)
        means = totals.astype(np.float64) / len(self._trees)
        return means[:, :-1] + self._centre, (means[:, -1] - means[:, 0] ** 2).clip(min=0)


def _fit_members(
    table: np.ndarray, labels: np.ndarray, is_local: np.ndarray, trees: int, seed: int
) -> Arrays:
    labels = labels.astype(np.float64)
    centre, has_classes = labels.mean(axis=0), labels.shape[1] > 1
    options: dict[str, Any] = {
        "n_estimators": trees,
        "max_features": "sqrt" if has_classes else 1 / 3,
        "min_samples_leaf": 1 if has_classes else 2,
        "random_state": seed,
    }
    if len(table) > MOST_ROWS_A_TREE:
        options |= {"bootstrap": True, "max_samples": MOST_ROWS_A_TREE}
    most_leaves = max(2, MOST_STORED_VALUES // (2 * trees * labels.shape[1]))
    if most_leaves < min(len(table), MOST_ROWS_A_TREE):
        options["max_leaf_nodes"] = most_leaves
    arrays = {"centre": centre, "range": np.stack([labels.min(axis=0), labels.max(axis=0)])}
    varies = np.fmax.reduce(table, axis=0) > np.fmin.reduce(table, axis=0)
    for name, forest, usable in (
        ("local", RandomForestRegressor(**options), varies & is_local),
        ("wide", ExtraTreesRegressor(**options), varies),
    ):
        columns = np.flatnonzero(usable) if usable.any() else np.arange(1)
        rows = table[:, columns] if usable.any() else np.zeros((len(table), 1))
        # Scaled, because a tree takes an impurity below 1e-16 for none.
        scale = labels.std() or 1
        forest.fit(rows, (labels - centre if has_classes else labels[:, 0] - centre) / scale)
        stored = _as_arrays(forest, scale, columns, table.shape[1])
        arrays |= {f"{name}.{part}": values for part, values in stored.items()}
    knots = np.nanquantile(np.where(varies, table, 0).astype(np.float64), QUANTILES, axis=0).T
    ridge = Ridge(PENALTY_A_ROW * len(table)).fit(_ranks(table, knots), labels)
    slopes = ridge.coef_.reshape(labels.shape[1], -1)
    return arrays | {"knots": knots, "slopes": slopes, "intercepts": ridge.intercept_}


def _as_arrays(forest: Any, scale: float, columns: np.ndarray, width: int) -> Arrays:
    """Each node's values are its means, and then the mean square of the first output."""
    trees = [each.tree_ for each in forest.estimators_]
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


def _ranks(table: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return each value's place among the training values, from -0.5 to 0.5. A gap gets 0."""
    places = (rankdata(knots, axis=1) - 1) / (len(QUANTILES) - 1) - 0.5
    ranks = np.array([*map(np.interp, table.T, knots, places)])
    ranks[np.isnan(ranks)] = 0
    return ranks.T


def _weights(
    table: np.ndarray, labels: np.ndarray, is_local: np.ndarray, blocks: np.ndarray, seed: int
) -> np.ndarray:
    if len(table) < FEWEST_TRIAL_ROWS:
        return np.full(3, 1 / 3)
    rows = np.random.default_rng(seed).permutation(len(table))[:MOST_TRIAL_ROWS]
    numbers = np.unique(blocks[rows], return_inverse=True)[1]
    folds = (numbers if numbers.max() + 1 >= INNER_FOLDS else np.arange(len(rows))) % INNER_FOLDS
    errors = np.full(3, 1e-300)
    for fold in range(INNER_FOLDS):
        seen, unseen = rows[folds != fold], rows[folds == fold]
        trial = Ensemble(_fit_members(table[seen], labels[seen], is_local, TRIAL_TREES, seed))
        errors += ((trial.members(table[unseen])[0] - labels[unseen]) ** 2).sum(axis=(1, 2))
    weights = (errors.min() / errors) ** STRICTNESS
    return weights / weights.sum()


ABSENCE = 3  # a missing value is as far as three standard deviations
ROWS_TO_SHUFFLE = 1000  # a small fold is shuffled several times
MOST_SHUFFLED_BANDS = 40


def predictor(settings: ForestSettings, context: Context) -> Predictor:
    forest = Forest(settings, context)
    if context.data.label.per_pixel:
        return Predictor(forest.predict)
    return Predictor(forest.predict, explain=forest.explain, shuffled=forest.shuffled)


class Forest:
    def __init__(self, settings: ForestSettings, context: Context) -> None:
        self._context, train = context, context.data.train
        self._arrays = context.kept("forest", lambda: _fit(settings, context))
        self._features = Features.with_fitted(train, self._arrays)
        self._ensemble = Ensemble(self._arrays)

    def predict(self, tiles: Tiles) -> Predictions:
        per_pixel = self._context.data.label.per_pixel
        at_once = trees.batch_size(tiles) if per_pixel else tiles.patches_at_once
        for positions in tiles.batches(at_once):
            pixels = np.arange(len(positions) * tiles.tile_size**2) if per_pixel else None
            values, _ = self._ensemble.predict(self._features.table(tiles, positions, pixels))
            yield positions, trees.shaped_like_labels(values, len(positions), self._context)

    def explain(self, tiles: Tiles) -> Explained:
        parts = []
        for positions in tiles.batches(tiles.patches_at_once):
            table = self._features.table(tiles, positions)
            values, spread = self._ensemble.predict(table)
            shaped = trees.shaped_like_labels(values, len(positions), self._context)
            parts.append((shaped, spread, self._place_among_plots(table)))
        return Explained(*map(np.concatenate, zip(*parts, strict=True)))

    def shuffled(self, tiles: Tiles) -> Iterator[Shuffled]:
        """Predict with each layer, and each band of a layer, shuffled among the tiles in turn."""
        batches = tiles.batches(tiles.patches_at_once)
        table = np.concatenate([self._features.table(tiles, each) for each in batches])
        generator = np.random.default_rng(self._context.seed)
        repeats = -(-ROWS_TO_SHUFFLE // len(table))
        positions = np.tile(np.arange(len(table)), repeats)
        donors = np.concatenate([generator.permutation(len(table)) for _ in range(repeats)])
        for (layer, band), columns in _groups(self._features.columns(tiles)).items():
            changed = table[positions]
            changed[:, columns] = table[:, columns][donors]
            values = self._ensemble.predict(changed)[0]
            shaped = trees.shaped_like_labels(values, len(positions), self._context)
            yield Shuffled(layer, band, positions, shaped)

    def _place_among_plots(self, table: np.ndarray) -> np.ndarray:
        """Standardise the features and weigh them by their importance. Absence is one more."""
        weights = np.float32(self._ensemble.importances / (self._ensemble.importances.sum() or 1))
        mean, deviation = self._arrays["moments"]
        places = np.empty((table.shape[1] + 1, len(table)), np.float32)
        places[:-1] = (table.T - mean[:, None]) * (weights / deviation)[:, None]
        absent = np.isnan(places[:-1])
        places[:-1][absent] = 0
        places[-1] = ABSENCE * np.sqrt(weights**2 @ absent)
        return places.T


def _fit(settings: ForestSettings, context: Context) -> Arrays:
    data, features = context.data, Features.of(context.data.train, context.data.statistics)
    tables, labels, owners = [], [], []
    for positions, pixels, values in trees.training_rows(
        settings, context, trees.batch_size(data.train)
    ):
        tables.append(features.table(data.train, positions, pixels))
        labels.append(values)
        owners.append(positions if pixels is None else positions[pixels // features.tile_size**2])
    table, tiles = np.concatenate(tables), np.concatenate(owners)
    table *= (scales := scales_of(table))
    is_local = np.array([column.is_local for column in features.columns(data.train)])
    blocks = tiles if data.blocks is None else data.blocks[tiles]
    arrays = fit_ensemble(
        table, np.concatenate(labels), is_local, blocks, settings.trees, context.seed
    )
    known = np.ma.masked_invalid(table.astype(np.float64))
    mean, deviation = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    arrays["moments"] = np.array([mean, np.where(deviation > 1e-30, deviation, 1)], np.float32)
    return arrays | {**features.fitted, "scales": scales}


def _groups(columns: list[Column]) -> dict[tuple[str, str], list[int]]:
    """Return the columns of each layer, under an empty band, and those of each of its bands."""
    layers: dict[tuple[str, str], list[int]] = {}
    bands: dict[tuple[str, str], list[int]] = {}
    for number, column in enumerate(columns):
        layers.setdefault((column.modality, ""), []).append(number)
        if column.band:
            bands.setdefault((column.modality, column.band), []).append(number)
    bands = {name: each for name, each in bands.items() if each != layers[name[0], ""]}
    return layers | (bands if len(bands) <= MOST_SHUFFLED_BANDS else {})
