"""The feature tables of the tree methods, with a row for each tile or pixel (`Samples`).

`summary_table` serves `trees` and `fused`: statistics of each modality over the whole tile.
`forest` has its own table, in `forest_features`. In both, a missing value is NaN.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy.ndimage import uniform_filter

from earthadapt.methods.interface import Arrays, Context
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import tile_moments
from earthadapt.tiles.subset import Tiles, TrainingData

PIXELS_PER_BATCH = 65_536
MISSING_DISTANCE = 3  # a missing value is as far as three standard deviations
LOCAL_MEAN_SIZE = 5  # pixels a side
MAX_TREE_CLASSES = 64  # beyond this, a class map such as ecoregions amounts to a location

_SUMMARY_CACHE: WeakKeyDictionary[Tiles, dict[str, np.ndarray]] = WeakKeyDictionary()


class Samples(NamedTuple):
    """The rows of a table: the tiles at `indices`, or, if `pixels` is given, those pixels of them.

    `pixels` are flat indices into an array of shape (len(indices), H, W).
    """

    tiles: Tiles
    indices: np.ndarray
    pixels: np.ndarray | None = None

    @classmethod
    def every(cls, tiles: Tiles, indices: np.ndarray, per_pixel: bool) -> Self:
        """Return a row for each of these tiles, or for each of their pixels."""
        pixels = np.arange(len(indices) * tiles.tile_size**2) if per_pixel else None
        return cls(tiles, indices, pixels)

    @property
    def tile_of_row(self) -> np.ndarray:
        """Each row's tile, as an index into `indices`."""
        if self.pixels is None:
            return np.arange(len(self.indices))
        return self.pixels // self.tiles.tile_size**2


def tiles_per_batch(tiles: Tiles) -> int:
    return max(1, PIXELS_PER_BATCH // tiles.tile_size**2)


def training_samples(
    context: Context, batch_size: int, pixels_per_tile: int
) -> tuple[list[Samples], np.ndarray]:
    """Return the training rows in batches, and all their labels, of shape (rows, outputs).

    For a pixel task, the rows are up to `pixels_per_tile` random labelled pixels of each tile.
    """
    train = context.data.train
    generator = np.random.default_rng(context.seed)
    batches, labels = [], []
    for indices in train.batches(batch_size):
        values = train.labels(indices)
        pixels = None
        if context.data.label.per_pixel:
            pixels = _draw_labelled_pixels(values[:, 0], pixels_per_tile, generator)
            values = np.moveaxis(values, 1, 3).reshape(-1, values.shape[1])[pixels]
        batches.append(Samples(train, indices, pixels))
        labels.append(values)
    return batches, np.concatenate(labels)


def _draw_labelled_pixels(maps: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    by_tile = [rng.permutation(np.flatnonzero(np.isfinite(tile)))[:count] for tile in maps]
    return np.concatenate([number * maps[0].size + pixels for number, pixels in enumerate(by_tile)])


def shape_like_labels(values: np.ndarray, data: TrainingData) -> np.ndarray:
    """Turn predictions of shape (rows, outputs) into (tiles, outputs) or (tiles, outputs, H, W)."""
    if data.label.categorical:  # each class was fitted against the rest
        values = values / values.sum(axis=1, keepdims=True)
    if not data.label.per_pixel:
        return values
    size = data.train.tile_size
    return np.moveaxis(values.reshape(-1, size, size, values.shape[1]), 3, 1)


def non_location_modalities(modalities: Mapping[str, StoredModality]) -> list[StoredModality]:
    """Return the modalities that do not give away a tile's location."""
    return [
        modality
        for modality in modalities.values()
        if modality.encodes != "location"
        and not (modality.categorical and modality.channels > MAX_TREE_CLASSES)
    ]


def summary_table(modalities: list[StoredModality], samples: Samples) -> np.ndarray:
    """Return (rows, features): a pixel's own features, if rows are pixels, then its tile's."""
    tiles, indices, pixels = samples
    batch = tiles.read([modality.name for modality in modalities], indices)
    summaries = np.hstack([_summarise(modality, batch[modality.name]) for modality in modalities])
    if pixels is None:
        return summaries
    tile, pixel = np.divmod(pixels, tiles.tile_size**2)
    maps = [_pixel_features(m, batch[m.name]) for m in modalities if m.per_pixel]
    columns = [values.reshape(*values.shape[:2], -1)[tile, :, pixel] for values in maps]
    return np.hstack([*columns, summaries[tile]])


def tile_summaries(tiles: Tiles, modality: StoredModality) -> np.ndarray:
    """Return one modality's `summary_table` for all tiles. It is cached, as a map asks twice."""
    cache = _SUMMARY_CACHE.setdefault(tiles, {})
    if modality.name not in cache:
        batches = (Samples(tiles, indices) for indices in tiles.batches(tiles_per_batch(tiles)))
        cache[modality.name] = np.vstack([summary_table([modality], batch) for batch in batches])
    return cache[modality.name]


def summarise_bands(values: np.ndarray) -> np.ndarray:
    """Return (tiles, 4) from (tiles, bands). For months, these are alike in both hemispheres."""
    return np.stack([summary(values, axis=1) for summary in (np.mean, np.std, np.min, np.max)], 1)


def _summarise(modality: StoredModality, values: np.ndarray) -> np.ndarray:
    """Return (tiles, features): class shares, a map's means and deviations, or else the values."""
    if modality.categorical:
        flat = values.reshape(len(values), -1)
        counts = np.stack([(flat == c).sum(axis=1) for c in range(modality.channels)], axis=1)
        return _divide(counts, counts.sum(axis=1, keepdims=True))
    if not modality.per_pixel:
        return values
    count, mean, squares = np.moveaxis(tile_moments(values), 2, 0)
    return np.hstack([np.where(count > 0, mean, np.nan), np.sqrt(_divide(squares, count))])


def _pixel_features(modality: StoredModality, values: np.ndarray) -> np.ndarray:
    """Return (tiles, features, H, W): each pixel's class, or its bands and their local means."""
    if modality.categorical:
        return np.where(values == MISSING_CLASS, np.nan, values)[:, None]
    valid = np.isfinite(values)
    total, share = (
        uniform_filter(part.astype(np.float64), LOCAL_MEAN_SIZE, mode="constant", axes=(2, 3))
        for part in (np.where(valid, values, 0), valid)
    )
    return np.hstack([values, _divide(total, share.round(6))])


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    undefined = np.full(numerator.shape, np.nan)
    return np.divide(numerator, denominator, out=undefined, where=denominator > 0)


def fit_summary_scales(references: Tiles) -> Arrays:
    """Return, for each modality, the means and scales with which `scaled_summaries` works."""
    scales = {}
    for modality in non_location_modalities(references.modalities):
        summary = np.ma.masked_invalid(tile_summaries(references, modality))
        scale = np.ones(summary.shape[1])  # class shares stay unscaled
        if not modality.categorical:
            std = summary.std(axis=0).filled(0)
            varies = std > 1e-9 * np.abs(summary.filled(0)).max(axis=0)
            # The root of the number of features gives each modality the same weight.
            scale = np.where(varies, std, 1) * np.sqrt(summary.shape[1])
        scales[modality.name] = np.array([summary.mean(axis=0).filled(0), scale])
    return scales


def scaled_summaries(scales: Arrays, tiles: Tiles) -> np.ndarray:
    """Return (tiles, features): standardised summaries, then each modality's missing share."""
    scaled, missing = [], []
    for name, (mean, scale) in scales.items():
        summary = tile_summaries(tiles, tiles.modalities[name])
        scaled.append(np.nan_to_num((summary - mean) / scale))
        missing.append(MISSING_DISTANCE * np.isnan(summary).mean(axis=1, keepdims=True))
    return np.concatenate([*scaled, *missing], axis=1)
