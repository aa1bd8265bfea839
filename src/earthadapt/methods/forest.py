"""`forest`: the mapper's baseline, on the pixel under each point, its surroundings and position.

It fits an `ensemble.Ensemble` to the table of `forest_features.ForestFeatures`. The fitted model is
a dict of arrays, which `Context.cached_fit` stores.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil

import numpy as np

from earthadapt.methods import features, interface
from earthadapt.methods.ensemble import Ensemble, Roles, Rows, fit_ensemble
from earthadapt.methods.features import Samples, shape_like_labels
from earthadapt.methods.forest_features import Column, ForestFeatures, canonical_layout
from earthadapt.methods.interface import Arrays, Context, Predictions, Predictor
from earthadapt.methods.settings import ForestSettings
from earthadapt.tiles.geography import unit_vectors
from earthadapt.tiles.subset import Tiles

MAJOR_COMPONENTS = 20  # of a spectrum; only the ridge sees more
MIN_SHUFFLED_ROWS = 1000  # a smaller fold is shuffled several times
MAX_SHUFFLED_BANDS = 40  # with more, only whole layers are shuffled


def predictor(settings: ForestSettings, context: Context) -> Predictor:
    """Fit the ensemble, or read it from the cache. Only a tile task can be explained."""
    data = context.data
    arrays = context.cached_fit("forest", lambda: _fit(settings, context))
    extractor = ForestFeatures(data.train, arrays)
    ensemble = Ensemble(arrays)

    def inputs(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        return extractor.table(samples), _positions(samples, ensemble.reads_positions)

    def batches(tiles: Tiles) -> Iterator[Samples]:
        per_pixel = data.label.per_pixel
        size = features.tiles_per_batch(tiles) if per_pixel else tiles.patch_batch_size
        return (Samples.every(tiles, indices, per_pixel) for indices in tiles.batches(size))

    def predict(tiles: Tiles) -> Predictions:
        for samples in batches(tiles):
            yield samples.indices, shape_like_labels(ensemble.predict(*inputs(samples))[0], data)

    def explain(tiles: Tiles) -> interface.Explained:
        parts = []
        for table, positions in map(inputs, batches(tiles)):
            values, spread = ensemble.predict(table, positions)
            weighted = _weight_features(table, arrays["moments"], ensemble.importances)
            parts.append((shape_like_labels(values, data), spread, weighted))
        return interface.Explained(*map(np.concatenate, zip(*parts, strict=True)))

    def shuffled(tiles: Tiles) -> Iterator[interface.Shuffled]:
        table, positions = map(np.concatenate, zip(*map(inputs, batches(tiles)), strict=True))
        generator = np.random.default_rng(context.seed)
        repeats = ceil(MIN_SHUFFLED_ROWS / len(table))
        indices = np.tile(np.arange(len(table)), repeats)
        donors = np.concatenate([generator.permutation(len(table)) for _ in range(repeats)])
        for (layer, band), columns in _group_columns(extractor.columns(tiles)).items():
            permuted = table[indices]
            permuted[:, columns] = table[:, columns][donors]
            values = shape_like_labels(ensemble.predict(permuted, positions[indices])[0], data)
            yield interface.Shuffled(layer, band, indices, values)

    if data.label.per_pixel:
        return Predictor(predict)
    return Predictor(
        predict, explain=explain, shuffled=shuffled, reads_positions=ensemble.reads_positions
    )


def _fit(settings: ForestSettings, context: Context) -> Arrays:
    """Return the arrays of the features and the ensemble, and the table's `moments`."""
    data = context.data
    extractor = ForestFeatures.fit(data)
    batch_size = features.tiles_per_batch(data.train)
    batches, labels = features.training_samples(context, batch_size, settings.pixels_per_tile)
    table = np.concatenate([extractor.table(samples) for samples in batches])
    order, scales = canonical_layout(table)
    table = table[:, order] * scales
    extractor = ForestFeatures(data.train, {**extractor.fitted, "order": order, "scales": scales})
    columns = extractor.columns(data.train)
    components = np.array([column.component for column in columns])
    is_local = np.array([column.is_local for column in columns])
    roles = Roles(is_local, components > MAJOR_COMPONENTS, scales * (components > 0))
    # A pixel's own position is not known here, and its tile's would draw squares on a map.
    is_placed = settings.position and not data.label.per_pixel
    positions = np.concatenate([_positions(samples, is_placed) for samples in batches])
    tiles = np.concatenate([samples.indices[samples.tile_of_row] for samples in batches])
    groups = tiles if data.inner_folds is None else data.inner_folds[tiles]
    rows = Rows(table, positions, labels)
    arrays = fit_ensemble(rows, roles, groups, settings.trees, context.seed)
    known = np.ma.masked_invalid(table.astype(np.float64))
    mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    arrays["moments"] = np.array([mean, np.where(std > 1e-30, std, 1)], np.float32)
    return arrays | dict(extractor.fitted)


def _positions(samples: Samples, are_needed: bool) -> np.ndarray:
    """Return each row's unit vector, or NaN."""
    if not are_needed:
        return np.full((len(samples.tile_of_row), 3), np.nan)
    return unit_vectors(samples.tiles.lon[samples.indices], samples.tiles.lat[samples.indices])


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
