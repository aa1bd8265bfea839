"""The ensemble of `forest`: four regressions on one table of features.

- `local`, a random forest on the values of the pixel and the tile alone;
- `wide`, extremely randomised trees that also see windows around the pixel;
- a ridge regression on the features' quantile ranks, which chooses its own penalty;
- a Gaussian process on those ranks and on position (`kriging`).

The prediction is their plain mean, unless weights do better in an inner cross-validation. A class
is an output of 0 or 1. The fitted model is a dict of arrays.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.recfunctions import require_fields
from scipy.linalg import eigh
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

# Private. The public `apply` needs a fitted estimator, and scikit-learn can keep one only as a
# pickle, which runs code when read. So the nodes are stored as arrays, and trees rebuilt from them.
from sklearn.tree._tree import NODE_DTYPE, Tree

from earthadapt.methods.interface import Arrays, prefix_arrays, select_arrays
from earthadapt.methods.kriging import Covariance, Process, fit_process

MEMBERS = ("local", "wide", "ridge", "process")
MAX_SAMPLES_PER_TREE = 20_000
MAX_STORED_VALUES = 40_000_000  # in one forest's nodes
ROWS_PER_CHUNK = 4096  # which stay in the processor's cache while all trees read them
QUANTILES = np.linspace(0, 1, 21)
RANK_GAIN = 3.5  # which gives ranks a variance of 1
# The ridge's penalties for each row, and a standard normal prior on their common logarithm.
PENALTIES = np.logspace(-4, 3, 22)
PENALTY_PRIOR = np.exp(-(np.log10(PENALTIES) ** 2) / 2)
MAX_PROCESS_FEATURES = 100  # the most important ones
CV_FOLDS = 5
CV_TREES = 20
MIN_CV_ROWS, MAX_CV_ROWS = 12, 6000
WEIGHT_EXPONENT = 6  # a member with 1.2 times the best one's error gets a third of its weight


class Rows(NamedTuple):
    """What the ensemble learns from."""

    table: np.ndarray  # (rows, features)
    positions: np.ndarray  # (rows, 3): unit vectors, or NaN
    labels: np.ndarray  # (rows, outputs)

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[rows] for values in self))


class Roles(NamedTuple):
    """How the members treat each feature. All three have the shape (features,)."""

    is_local: np.ndarray  # the `local` forest sees it
    is_minor: np.ndarray  # only the ridge sees it
    units: np.ndarray  # if not 0, the ridge takes its values in these units, and not its ranks


def fit_ensemble(rows: Rows, roles: Roles, groups: np.ndarray, trees: int, seed: int) -> Arrays:
    """Return the arrays of an `Ensemble`. The inner cross-validation keeps `groups` together."""
    rows = rows._replace(labels=rows.labels.astype(np.float64))
    sample = np.sort(np.random.default_rng(seed).permutation(len(groups))[:MAX_CV_ROWS])
    numbers = np.unique(groups[sample], return_inverse=True)[1]
    folds = (numbers if numbers.any() else np.arange(len(sample))) % CV_FOLDS
    trials = [
        (rows.select(sample[folds != fold]), rows.select(sample[folds == fold]))
        for fold in (np.unique(folds) if len(sample) >= MIN_CV_ROWS else ())
    ]
    knots, gains = _fit_ranks(rows.table, roles)
    members = _Members(roles, knots, gains, _weigh_penalties(trials, knots, gains), seed)
    arrays = members.fit(rows, trees)
    covariance = Covariance(*arrays["process.covariance"])
    errors = []
    for train, test in trials:
        trial = Ensemble(members.fit(train, CV_TREES, covariance))
        errors.append(trial.predict_members(test.table, test.positions)[0] - test.labels)
    return arrays | {"weights": _weigh_members(errors)}


def _weigh_members(errors: list[np.ndarray]) -> np.ndarray:
    """Return the members' weights, from their errors in each fold: (members, rows, outputs).

    They are equal, unless weights from the other folds beat the plain mean in each fold's place.
    """
    plain = np.full(len(MEMBERS), 1 / len(MEMBERS))
    squares = np.array([(fold**2).sum(axis=(1, 2)) for fold in errors])
    gain = 0.0
    for number, fold in enumerate(errors):
        weights = _favour_least(np.delete(squares, number, axis=0).sum(axis=0))
        gain += (np.tensordot(plain, fold, 1) ** 2 - np.tensordot(weights, fold, 1) ** 2).sum()
    return _favour_least(squares.sum(axis=0)) if gain > 0 else plain


def _favour_least(squared_errors: np.ndarray, prior: np.ndarray | float = 1) -> np.ndarray:
    squared_errors = np.maximum(squared_errors, np.finfo(float).tiny)
    weights = prior * (squared_errors.min() / squared_errors) ** WEIGHT_EXPONENT
    return weights / weights.sum()


def _fit_ranks(table: np.ndarray, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots of `_quantile_ranks`, and what the ridge multiplies each rank by."""
    varies = _varies(table)
    knots = np.nanquantile(np.where(varies, table, 0).astype(np.float64), QUANTILES, axis=0).T
    is_linear = roles.units > 0
    # Between evenly spaced knots, a rank is a linear function of the value.
    knots[is_linear] = np.linspace(knots[:, 0], knots[:, -1], len(QUANTILES), axis=1)[is_linear]
    gains = np.full(len(knots), RANK_GAIN)
    return knots, np.divide(np.ptp(knots, axis=1), roles.units, out=gains, where=is_linear)


def _weigh_penalties(
    trials: list[tuple[Rows, Rows]], knots: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """Return the weight of each of the ridge's `PENALTIES`, from its cross-validated error."""
    squares = np.zeros(len(PENALTIES))
    for train, test in trials:
        slopes, intercepts = _ridge_path(_quantile_ranks(train.table, knots), gains, train.labels)
        predictions = _quantile_ranks(test.table, knots) @ slopes + intercepts[:, None]
        predictions = predictions.clip(train.labels.min(axis=0), train.labels.max(axis=0))
        squares += ((predictions - test.labels) ** 2).sum(axis=(1, 2))
    return _favour_least(squares, PENALTY_PRIOR)


def _ridge_path(
    ranks: np.ndarray, gains: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each penalty's slopes, (penalties, features, outputs), and intercepts."""
    centre = ranks.mean(axis=0, dtype=np.float64)
    inputs = (ranks - centre) * gains
    centred = labels - labels.mean(axis=0)
    if len(inputs) < len(gains):  # the dual form is smaller
        values, of_rows = eigh(inputs @ inputs.T)
        vectors, projected = inputs.T @ of_rows, of_rows.T @ centred
    else:
        values, vectors = eigh(inputs.T @ inputs)
        projected = vectors.T @ (inputs.T @ centred)
    inverse = 1 / (values.clip(min=0) + len(ranks) * PENALTIES[:, None])
    slopes = gains[:, None] * (vectors @ (inverse[..., None] * projected))
    return slopes, labels.mean(axis=0) - centre @ slopes


class _Members(NamedTuple):
    """What the final fit of the members shares with those of the inner cross-validation."""

    roles: Roles
    knots: np.ndarray
    gains: np.ndarray
    penalty_weights: np.ndarray
    seed: int

    def fit(self, rows: Rows, trees: int, covariance: Covariance | None = None) -> Arrays:
        """Return the members' arrays. Without a `covariance`, the process fits its own."""
        labels = rows.labels
        centre = labels.mean(axis=0)
        scale = (labels - centre).std() or 1  # a tree treats an impurity below 1e-16 as 0
        standardised = (labels - centre) / scale
        arrays = {"centre": centre, "range": np.stack([labels.min(axis=0), labels.max(axis=0)])}
        arrays |= self._fit_forests(rows.table, standardised, scale, trees)
        ranks = _quantile_ranks(rows.table, self.knots)
        slopes, intercepts = _ridge_path(ranks, self.gains, labels)
        arrays["knots"], arrays["intercepts"] = self.knots, self.penalty_weights @ intercepts
        arrays["slopes"] = np.tensordot(self.penalty_weights, slopes, axes=1).T
        # The process weighs each feature by its importance to the extra trees.
        importances = arrays["wide.importances"]
        columns = np.sort(np.argsort(-importances, kind="stable")[:MAX_PROCESS_FEATURES])
        weights = np.sqrt(importances[columns])
        weights /= np.sqrt((ranks[:, columns] * weights).var(axis=0).sum()) or 1
        moments = np.array([ranks[:, columns].mean(axis=0), weights], np.float32)
        inputs = (ranks[:, columns] - moments[0]) * moments[1], rows.positions, standardised
        process = fit_process(covariance or Covariance.fit(*inputs), *inputs)
        process |= {"columns": columns, "moments": moments, "scale": np.array(scale)}
        return arrays | prefix_arrays(process, "process")

    def _fit_forests(
        self, table: np.ndarray, labels: np.ndarray, scale: float, trees: int
    ) -> Arrays:
        has_classes = labels.shape[1] > 1
        options: dict[str, Any] = {
            "n_estimators": trees,
            "max_features": "sqrt" if has_classes else 1 / 3,
            "min_samples_leaf": 1 if has_classes else 2,
            "random_state": self.seed,
        }
        if len(table) > MAX_SAMPLES_PER_TREE:
            options |= {"bootstrap": True, "max_samples": MAX_SAMPLES_PER_TREE}
        max_leaves = max(2, MAX_STORED_VALUES // (2 * trees * labels.shape[1]))
        if max_leaves < min(len(table), MAX_SAMPLES_PER_TREE):
            options["max_leaf_nodes"] = max_leaves
        arrays: Arrays = {}
        is_seen = _varies(table) & ~self.roles.is_minor
        for name, forest, usable in (
            ("local", RandomForestRegressor(**options), is_seen & self.roles.is_local),
            ("wide", ExtraTreesRegressor(**options), is_seen),
        ):
            # Without a usable feature, one of zeros makes the forest a constant.
            columns = np.flatnonzero(usable) if usable.any() else np.arange(1)
            inputs = table[:, columns] if usable.any() else np.zeros((len(table), 1))
            forest.fit(inputs, labels if has_classes else labels[:, 0])
            arrays |= prefix_arrays(_forest_to_arrays(forest, scale, columns, table.shape[1]), name)
        return arrays


def _varies(table: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(table, axis=0) > np.fmin.reduce(table, axis=0)


def _forest_to_arrays(forest: Any, scale: float, columns: np.ndarray, width: int) -> Arrays:
    """Return all trees' nodes, end to end. The forest was fitted to `columns` of `width` features.

    A node's `values` are the means of the centred outputs, and then the mean square of the first.
    """
    trees = [estimator.tree_ for estimator in forest.estimators_]
    means = np.concatenate([tree.value[:, :, 0] for tree in trees]) * scale
    variances = np.concatenate([tree.impurity for tree in trees]) * scale**2
    importances = np.zeros(width)
    totals = np.sum([tree.compute_feature_importances() for tree in trees], axis=0).clip(min=0)
    importances[columns] = totals / (totals.sum() or 1)
    return {
        "nodes": np.concatenate([tree.__getstate__()["nodes"] for tree in trees]),
        "values": np.column_stack([means, variances + means[:, 0] ** 2]).astype(np.float32),
        "ends": np.cumsum([tree.node_count for tree in trees])[:-1],
        "columns": columns,
        "importances": importances,
    }


class Ensemble:
    """The members, rebuilt from the arrays of `fit_ensemble`.

    Models that were stored before the process existed have three members and three weights.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._trees = {name: _rebuild_trees(arrays, name) for name in ("local", "wide")}
        process = select_arrays(arrays, "process")
        self._process = Process(process) if process else None
        self.importances = arrays["local.importances"] + arrays["wide.importances"]
        self.reads_positions = "positions" in process

    def predict(self, table: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions, (rows, outputs), and the first output's spread, (rows,).

        The spread combines the labels' variance in the leaves with the members' disagreement.
        """
        members, variance = self.predict_members(table, positions)
        mean = np.tensordot(self._arrays["weights"], members, axes=1)
        disagreement = self._arrays["weights"] @ (members[..., 0] - mean[:, 0]) ** 2
        return mean, np.sqrt(variance + disagreement)

    def predict_members(
        self, table: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (members, rows, outputs), and the first output's variance in the leaves."""
        arrays = self._arrays
        local, local_variance = self._predict_forest("local", table)
        wide, wide_variance = self._predict_forest("wide", table)
        ranks = _quantile_ranks(table, arrays["knots"])
        smooth = [ranks @ arrays["slopes"].T + arrays["intercepts"]]
        if self._process:
            mean, weights = arrays["process.moments"]
            means = self._process((ranks[:, arrays["process.columns"]] - mean) * weights, positions)
            smooth.append(arrays["centre"] + arrays["process.scale"] * means)
        members = np.stack([local, wide, *np.clip(smooth, *arrays["range"])])
        return members, (local_variance + wide_variance) / 2

    def _predict_forest(self, name: str, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centre, trees = self._arrays["centre"], self._trees[name]
        inputs = np.ascontiguousarray(table[:, self._arrays[f"{name}.columns"]])
        # Rows that follow a similar one take the branches that the processor expects.
        order = np.lexsort([tree.apply(inputs) for tree, _ in trees[:2]])
        means = np.empty((len(table), len(centre) + 1))
        for start in range(0, len(table), ROWS_PER_CHUNK):
            rows = order[start : start + ROWS_PER_CHUNK]
            chunk, totals = inputs[rows], np.zeros((len(rows), len(centre) + 1), np.float32)
            for tree, values in trees:
                totals += values.take(tree.apply(chunk), axis=0)
            means[rows] = totals
        means /= len(trees)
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
    # Equal knots share the mean of their ranks.
    knot_ranks = np.sign(knots[..., None] - knots[:, None]).sum(axis=2) / (2 * len(QUANTILES) - 2)
    ranks = np.empty(table.T.shape, np.float32)
    for feature, values in enumerate(table.T):
        ranks[feature] = np.interp(values, knots[feature], knot_ranks[feature])
    ranks[np.isnan(ranks)] = 0
    return ranks.T
