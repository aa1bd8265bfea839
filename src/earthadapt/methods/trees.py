"""`trees`: gradient-boosted trees on summaries of every modality but location."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor

from earthadapt.methods.features import pixel_features, summaries_of, tile_summaries, usable
from earthadapt.methods.interface import Arrays, Context, Predictions, Predictor
from earthadapt.methods.settings import ForestSettings, TreeSettings
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS

PIXELS_PER_BATCH = 65_536
ROWS_IN_THE_CACHE = 2048  # every tree walks these before the next are read


def predictor(settings: TreeSettings, context: Context) -> Predictor:
    train, per_pixel = context.data.train, context.data.label.per_pixel
    modalities = usable(train.modalities)

    def fit_to_the_tiles() -> Arrays:
        tables, labels = [], []
        for positions, pixels, values in training_rows(settings, context, batch_size(train)):
            tables.append(table_of(modalities, train, positions, per_pixel, pixels))
            labels.append(values)
        return _fit_arrays(np.concatenate(tables), np.concatenate(labels), settings, context, 1)

    model = _model_of(context.kept("trees", fit_to_the_tiles))

    def predict(tiles: Tiles) -> Predictions:
        if not per_pixel:  # all at once, since each call of a tree has its cost
            values = model(np.hstack([summaries_of(tiles, each) for each in modalities]))
            yield np.arange(len(tiles)), shaped_like_labels(values, len(tiles), context)
            return
        for positions in tiles.batches(batch_size(tiles)):
            values = model(table_of(modalities, tiles, positions, per_pixel))
            yield positions, shaped_like_labels(values, len(positions), context)

    return Predictor(predict)


def batch_size(tiles: Tiles) -> int:
    return max(1, PIXELS_PER_BATCH // tiles.tile_size**2)


def shaped_like_labels(values: np.ndarray, count: int, context: Context) -> np.ndarray:
    """Reshape (rows, outputs) to the labels' shape, for `count` tiles."""
    label, size = context.data.label, context.data.train.tile_size
    if label.categorical:  # each class stood against the rest
        values = values / values.sum(axis=1, keepdims=True)
    return np.moveaxis(values.reshape(count, size, size, -1), 3, 1) if label.per_pixel else values


def table_of(
    modalities: list[StoredModality],
    tiles: Tiles,
    positions: np.ndarray,
    per_pixel: bool,
    pixels: np.ndarray | None = None,
) -> np.ndarray:
    """A row a tile, or a row a pixel: all of them, or those at the flat indices `pixels`."""
    batch = tiles.read([modality.name for modality in modalities], positions)
    summaries = tile_summaries(modalities, batch)
    if not per_pixel:
        return summaries
    if pixels is None:
        pixels = np.arange(len(positions) * tiles.tile_size**2)
    tile, pixel = np.divmod(pixels, tiles.tile_size**2)
    if not any(modality.per_pixel for modality in modalities):
        return summaries[tile]
    return np.concatenate([pixel_features(modalities, batch)[tile, pixel], summaries[tile]], axis=1)


def training_rows(
    settings: TreeSettings | ForestSettings, context: Context, tiles_a_batch: int
) -> Iterator[tuple[np.ndarray, np.ndarray | None, np.ndarray]]:
    """Batch by batch: the tiles' positions, the pixels that are sampled of maps, and the labels."""
    train, generator = context.data.train, np.random.default_rng(context.seed)
    for positions in train.batches(tiles_a_batch):
        labels, pixels = train.labels(positions), None
        if context.data.label.per_pixel:
            pixels = _sample_labelled(labels[:, 0], settings.pixels_per_tile, generator)
            labels = np.moveaxis(labels, 1, 3).reshape(-1, labels.shape[1])[pixels]
        yield positions, pixels, labels


def fit(
    table: np.ndarray,
    labels: np.ndarray,
    settings: TreeSettings,
    context: Context,
    columns_per_split: float = 1,
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit each output on its own. The model that is returned gives (rows, outputs)."""
    return _model_of(_fit_arrays(table, labels, settings, context, columns_per_split))


def _fit_arrays(
    table: np.ndarray,
    labels: np.ndarray,
    settings: TreeSettings,
    context: Context,
    columns_per_split: float,
) -> Arrays:
    """Return each output's starting value, and all trees' nodes with the output of each."""
    observed = ~np.isnan(table).all(axis=0)
    fitted = [
        _fit_one(table[:, observed], column, settings, context, columns_per_split)
        for column in labels.T
    ]
    trees = [(output, nodes) for output, (_, own) in enumerate(fitted) for nodes in own]
    is_regression = TASK_KINDS[context.data.task_kind].is_regression
    return {
        "observed": observed,
        "starts": np.array([start for start, _ in fitted]),
        "is_logit": np.array([bool(own) and not is_regression for _, own in fitted]),
        "trees": np.array([(output, len(nodes)) for output, nodes in trees], int).reshape(-1, 2),
        "nodes": np.concatenate([nodes for _, nodes in trees] or [np.empty(0)]),
    }


def _model_of(arrays: Arrays) -> Callable[[np.ndarray], np.ndarray]:
    outputs, sizes = arrays["trees"].T
    no_classes, no_columns = np.zeros((0, 8), np.uint32), np.zeros(0, np.uint32)
    nodes = np.split(arrays["nodes"], np.cumsum(sizes))[:-1]
    trees = [TreePredictor(each, no_classes, no_classes) for each in nodes]

    def model(rows: np.ndarray) -> np.ndarray:
        sums = np.repeat(arrays["starts"][:, None], len(rows), axis=1).astype(np.float64)
        for start in range(0, len(rows), ROWS_IN_THE_CACHE):
            part = slice(start, start + ROWS_IN_THE_CACHE)
            block = np.ascontiguousarray(rows[part][:, arrays["observed"]], dtype=np.float64)
            for output, tree in zip(outputs, trees, strict=True):
                sums[output, part] += tree.predict(block, no_classes, no_columns, n_threads=1)
        return np.where(arrays["is_logit"], expit(sums.T), sums.T)

    return model


def _sample_labelled(labels: np.ndarray, most: int, generator: np.random.Generator) -> np.ndarray:
    return np.concatenate(
        [
            index * tile.size + generator.permutation(np.flatnonzero(np.isfinite(tile)))[:most]
            for index, tile in enumerate(labels)
        ]
    )


def _fit_one(
    table: np.ndarray,
    labels: np.ndarray,
    settings: TreeSettings,
    context: Context,
    columns_per_split: float,
) -> tuple[float, list[np.ndarray]]:
    if np.ptp(labels) == 0 or not table.size:
        return float(labels.mean()), []
    options = {
        "max_iter": settings.iterations,
        # scikit-learn's 20 would leave a few dozen tiles with no split at all.
        "min_samples_leaf": min(20, max(1, len(table) // 4)),
        "max_features": float(columns_per_split),
        "early_stopping": False,
        "random_state": context.seed,
    }
    is_regression = TASK_KINDS[context.data.task_kind].is_regression
    learner = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    model = learner(**options).fit(table, labels)
    return model._baseline_prediction.item(), [tree.nodes for (tree,) in model._predictors]
