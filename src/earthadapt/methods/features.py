"""The feature tables of the tree methods, with a row for each tile or pixel (`Samples`).

`summary_table` serves `trees` and `fused`: statistics of each modality over the whole tile.
`ForestFeatures` serves `forest`: the pixel under a point, windows around it, and the tile's values.
In both, a missing value is NaN.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy.ndimage import uniform_filter

from earthadapt.labels.columns import class_key
from earthadapt.methods.interface import Arrays, Context
from earthadapt.tiles.memory import Patches, max_radius
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import Moments, tile_moments
from earthadapt.tiles.subset import Tiles, TrainingData

PIXELS_PER_BATCH = 65_536
MISSING_DISTANCE = 3  # a missing value is as far as three standard deviations
# Of `summary_table`.
LOCAL_MEAN_SIZE = 5  # pixels a side
MAX_TREE_CLASSES = 64  # beyond this, a class map such as ecoregions amounts to a location
# Of `ForestFeatures`. Radii are in pixels around the one under the point.
MEAN_RADII = (1, 4, 12)
STD_RADII = (1, 4)
SHARE_RADII = (4,)
MAX_FOREST_CLASSES = 32  # of one layer; the commonest are kept
MAX_COUNTED_TILES = 5000  # to find the commonest classes
MIN_SERIES_BANDS = 4  # a per-tile modality with so many is also summarised across its bands
VARIANCE_TOLERANCE = 1e-14  # relative to the squared mean; a smaller variance is rounding error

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


class Column(NamedTuple):
    """What a column of `forest`'s table was computed from."""

    modality: str
    band: str  # empty for a class map, and for a summary across bands
    is_local: bool  # it is the pixel's own value or the tile's, and not a window's
    class_name: str = ""


ColumnBlocks = Iterator[tuple[list[Column], np.ndarray]]  # columns, with values as (columns, rows)


class ForestFeatures:
    """The table of `forest`, from every modality but location, which would draw lines on a map.

    A per-pixel modality gives its value under the point and, in square windows around it, means and
    deviations or class shares. A per-tile one gives its values.

    `fitted` is stored with the model, and holds:

    - `classes.NAME`: the classes of a categorical modality that get columns;
    - `series.NAME`: the means and deviations of a per-tile modality's bands;
    - `order` and `scales`, which make the table independent of the bands' order and units.
    """

    def __init__(self, train: Tiles, fitted: Mapping[str, np.ndarray]) -> None:
        self._modalities = [m for m in train.modalities.values() if m.encodes != "location"]
        self._tile_size = train.tile_size
        self.fitted = fitted

    @classmethod
    def fit(cls, train: Tiles, statistics: Mapping[str, Moments]) -> Self:
        """Fit all but the `scales`, which `column_scales` computes from the table."""
        sample = train.subsample(MAX_COUNTED_TILES)
        fitted = {}
        for name, modality in train.modalities.items():
            if modality.categorical:
                fitted[f"classes.{name}"] = _commonest_classes(sample, modality)
            elif not (modality.per_pixel or modality.units) and name in statistics:
                fitted[f"series.{name}"] = np.array([statistics[name].mean, statistics[name].std])
        keys = [
            (class_key(column.modality), class_key(column.band), class_key(column.class_name))
            for column in cls(train, fitted).columns(train)
        ]
        fitted["order"] = np.array(sorted(range(len(keys)), key=lambda index: keys[index]))
        return cls(train, fitted)

    def columns(self, tiles: Tiles) -> list[Column]:
        blocks = self._blocks(Samples(tiles, np.arange(1)))
        return self._in_order([column for columns, _ in blocks for column in columns])

    def table(self, samples: Samples) -> np.ndarray:
        """Return (rows, columns). A tile's row describes the pixel under its point."""
        columns = [column for _, values in self._blocks(samples) for column in values]
        table = np.array(self._in_order(columns), dtype=np.float32).T
        table *= self.fitted.get("scales", 1)
        return table

    def _in_order(self, columns: list) -> list:
        return [columns[index] for index in self.fitted.get("order", range(len(columns)))]

    def _blocks(self, samples: Samples) -> ColumnBlocks:
        tiles, indices, pixels = samples
        margin = max(self._limit_radii(MEAN_RADII), default=0)
        for modality in self._modalities:
            name = modality.name
            if not modality.per_pixel:
                values = tiles.read([name], indices)[name]
                rows = values if pixels is None else values[samples.tile_of_row]
                yield from self._tile_blocks(modality, rows)
            elif pixels is None:
                yield from self._window_blocks(modality, tiles.patches(name, indices, margin))
            else:
                values = tiles.read([name], indices)[name]
                maps = values.reshape(len(indices), -1, self._tile_size, self._tile_size)
                patches = Patches.from_all_pixels(maps, margin, pixels)
                yield from self._window_blocks(modality, patches)

    def _tile_blocks(self, modality: StoredModality, values: np.ndarray) -> ColumnBlocks:
        name = modality.name
        if modality.categorical:
            classes = self.fitted[f"classes.{name}"]
            columns = [Column(name, "", True, modality.bands[code]) for code in classes]
            yield columns, np.where(values == MISSING_CLASS, np.nan, values == classes[:, None])
            return
        yield [Column(name, band, True) for band in modality.bands], values.T
        if modality.channels >= MIN_SERIES_BANDS:
            # Bands that are not known to share their units are summarised as z-scores.
            mean, std = self.fitted.get(f"series.{name}", (0, 1))
            summaries = summarise_bands((values.astype(np.float64) - mean) / std).T
            yield [Column(name, "", True)] * len(summaries), summaries

    def _window_blocks(self, modality: StoredModality, patches: Patches) -> ColumnBlocks:
        name = modality.name
        known = patches.replace_values(patches.known)
        if modality.categorical:
            classes = self.fitted[f"classes.{name}"]
            one_hot = patches.replace_values(patches.values == classes[:, None, None])
            for radius in (0, *self._limit_radii(SHARE_RADII)):
                columns = [Column(name, "", radius == 0, modality.bands[code]) for code in classes]
                yield columns, one_hot.sums(radius) / _count_known(known, radius)
            return
        yield [Column(name, band, True) for band in modality.bands], patches.sums(0)
        columns = [Column(name, band, False) for band in modality.bands]
        values = patches.replace_values(np.where(known.values, patches.values, np.float64(0)))
        squares = patches.replace_values(values.values**2)
        for radius in self._limit_radii(MEAN_RADII):
            counts = _count_known(known, radius)
            means = values.sums(radius) / counts
            yield columns, means
            if radius in self._limit_radii(STD_RADII):
                variances = squares.sums(radius) / counts - means**2
                is_constant = variances < VARIANCE_TOLERANCE * means**2
                yield columns, np.sqrt(np.where(is_constant, 0, variances))

    def _limit_radii(self, radii: tuple[int, ...]) -> list[int]:
        """Shrink the radii to what fits in a tile, and drop repeats."""
        return sorted({min(radius, max_radius(self._tile_size)) for radius in radii} - {0})


def column_scales(table: np.ndarray) -> np.ndarray:
    """Return the power of two that brings each column's largest value to about 1,000.

    scikit-learn's trees take values within 1e-7 of each other as equal. A power of two is exact.
    """
    exponents = np.frexp(np.nan_to_num(np.fmax.reduce(np.abs(table), axis=0)))[1]
    return np.ldexp(np.float32(1), (10 - exponents).clip(-100, 100))


def _count_known(known: Patches, radius: int) -> np.ndarray | int:
    """Return how many pixels of each window have a value, with NaN in place of 0."""
    if known.values.all():
        return (2 * radius + 1) ** 2
    counts = known.sums(radius)
    return np.where(counts > 0, counts, np.nan)


def _commonest_classes(tiles: Tiles, modality: StoredModality) -> np.ndarray:
    counts = np.zeros(modality.channels, dtype=int)
    for indices in tiles.batches(tiles.patch_batch_size):
        values = tiles.read([modality.name], indices)[modality.name]
        counts += np.bincount(values[values != MISSING_CLASS], minlength=modality.channels)
    commonest = np.argsort(-counts, kind="stable")[:MAX_FOREST_CLASSES]
    return np.sort(commonest[: max(1, np.count_nonzero(counts))])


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
