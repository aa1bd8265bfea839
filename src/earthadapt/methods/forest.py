"""`forest`: an ensemble on the pixel under each point, its surroundings and its tile."""

from collections.abc import Iterator

import numpy as np

from earthadapt.methods import trees
from earthadapt.methods.ensemble import Ensemble, fit_ensemble
from earthadapt.methods.forest_features import Column, Features, scales_of
from earthadapt.methods.interface import Context, Explained, Predictions, Predictor, Shuffled
from earthadapt.methods.kept import Arrays
from earthadapt.methods.settings import ForestSettings
from earthadapt.tiles.subset import Tiles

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
