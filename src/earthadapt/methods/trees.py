"""`trees`: gradient-boosted trees on summaries of every modality but location."""

from collections.abc import Callable, Iterator

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.settings import TreeSettings
from earthadapt.methods.tree_features import pixel_features, tile_summaries, usable
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS

PIXELS_PER_BATCH = 65_536


def predictor(settings: TreeSettings, context: Context) -> Predictor:
    train, per_pixel = context.data.train, context.data.label.per_pixel
    modalities, tables, labels = usable(train.modalities), [], []
    for positions, pixels, values in training_rows(settings, context, batch_size(train)):
        tables.append(table_of(modalities, train, positions, per_pixel, pixels))
        labels.append(values)
    model = fit(np.concatenate(tables), np.concatenate(labels), settings, context)

    def predict(tiles: Tiles) -> Predictions:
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
    settings: TreeSettings, context: Context, tiles_a_batch: int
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
    observed = ~np.isnan(table).all(axis=0)
    models = [
        _fit_one(table[:, observed], column, settings, context, columns_per_split)
        for column in labels.T
    ]
    return lambda rows: np.stack([model(rows[:, observed]) for model in models], axis=1)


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
) -> Callable[[np.ndarray], np.ndarray]:
    if np.ptp(labels) == 0 or not table.size:
        return lambda rows: np.full(len(rows), labels.mean())
    options = {
        "max_iter": settings.iterations,
        # scikit-learn's 20 would leave a few dozen tiles with no split at all.
        "min_samples_leaf": min(20, max(1, len(table) // 4)),
        "max_features": float(columns_per_split),
        "early_stopping": False,
        "random_state": context.seed,
    }
    if not TASK_KINDS[context.data.task_kind].is_regression:
        classifier = HistGradientBoostingClassifier(**options).fit(table, labels)
        return lambda rows: classifier.predict_proba(rows)[:, 1]
    return HistGradientBoostingRegressor(**options).fit(table, labels).predict
