"""The feature table of `forest`: the pixel under a point, windows around it, and the tile's values.

The same code reads a table's row, a tile around a plot and a window of a map, so all three give a
place the same features.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from earthadapt.methods import spectra
from earthadapt.methods.features import (
    Samples,
    non_location_modalities,
    summarise_bands,
    tile_summaries,
)
from earthadapt.methods.interface import Arrays, prefix_arrays, select_arrays
from earthadapt.tiles.memory import Patches, max_radius
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.subset import Tiles, TrainingData

# Radii are in pixels around the one under the point.
MEAN_RADII = (1, 4, 12)
STD_RADII = (1, 4)
SHARE_RADII = (4,)
MAX_FOREST_CLASSES = 32  # of one layer; the commonest are kept
MAX_SAMPLED_TILES = 5000  # to find the commonest classes and a spectrum's components
MIN_SERIES_BANDS = 4  # a per-tile modality with so many is also summarised across its bands
VARIANCE_TOLERANCE = 1e-14  # relative to the squared mean; a smaller variance is rounding error


class Column(NamedTuple):
    """What a column of `forest`'s table was computed from."""

    modality: str
    band: str  # empty for a class map, and for a summary across bands
    is_local: bool  # it is the pixel's own value or the tile's, and not a window's
    component: int = 0  # of a spectrum, counted from 1


ColumnBlocks = Iterator[tuple[list[Column], np.ndarray]]  # columns, with values as (columns, rows)


class ForestFeatures:
    """The table of `forest`, from every modality but location, which would draw lines on a map.

    A per-pixel modality gives its value under the point and, in square windows around it, means and
    deviations or class shares. A per-tile one gives its values.

    `fitted` is stored with the model, and holds:

    - `classes.NAME`: the classes of a categorical modality that get columns;
    - `spectrum.NAME.*`: the projection that replaces a spectrum's bands;
    - `summarised`: the per-tile modalities that are also summarised across their bands. A model
      without this entry summarises all, as z-scores by `series.NAME` if it has that;
    - `whole_tiles`: the per-pixel modalities that are also summarised over the whole tile;
    - `order` and `scales`, from `canonical_layout`.
    """

    def __init__(self, train: Tiles, fitted: Arrays) -> None:
        self._modalities = [m for m in train.modalities.values() if m.encodes != "location"]
        self._tile_size = train.tile_size
        self.fitted = fitted

    @classmethod
    def fit(cls, data: TrainingData) -> Self:
        """Fit all but the `order` and `scales`, which come from the table."""
        train, fitted = data.train, {}
        sample = train.subsample(MAX_SAMPLED_TILES)
        for name, modality in train.modalities.items():
            if modality.categorical:
                fitted[f"classes.{name}"] = _commonest_classes(sample, modality)
            elif len(bands := spectra.numbered_bands(modality.bands)):
                spectrum = spectra.fit_components(_values_at_points(sample, modality), bands)
                fitted |= prefix_arrays(spectrum, f"spectrum.{name}")
        # A mean across bands of unknown units means nothing, and a raster's bands would have none.
        fitted["summarised"] = np.array([n for n, m in train.modalities.items() if m.units], str)
        if not (data.label.per_pixel or train.are_plots):
            maps = [m.name for m in non_location_modalities(train.modalities) if m.per_pixel]
            fitted["whole_tiles"] = np.array(maps, str)
        return cls(train, fitted)

    def columns(self, tiles: Tiles) -> list[Column]:
        blocks = self._blocks(Samples(tiles.part(np.arange(1)), np.arange(1)))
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
            if name in self.fitted.get("whole_tiles", ()):
                summaries = tile_summaries(tiles, modality)[indices].T
                bands = [""] * len(summaries) if modality.categorical else 2 * modality.bands
                yield [Column(name, band, True) for band in bands], summaries

    def _tile_blocks(self, modality: StoredModality, values: np.ndarray) -> ColumnBlocks:
        name = modality.name
        if modality.categorical:
            classes = self.fitted[f"classes.{name}"]
            columns = [Column(name, "", True)] * len(classes)
            yield columns, np.where(values == MISSING_CLASS, np.nan, values == classes[:, None])
            return
        yield from self._point_blocks(modality, values.T)
        if modality.channels >= MIN_SERIES_BANDS and name in self.fitted.get("summarised", [name]):
            mean, std = self.fitted.get(f"series.{name}", (0, 1))
            summaries = summarise_bands((values.astype(np.float64) - mean) / std).T
            yield [Column(name, "", True)] * len(summaries), summaries

    def _point_blocks(self, modality: StoredModality, values: np.ndarray) -> ColumnBlocks:
        """Yield (bands, rows) as they are, but a spectrum's as its components."""
        name, plain = modality.name, self._plain_bands(modality)
        yield [Column(name, modality.bands[band], True) for band in plain], values[plain]
        if spectrum := select_arrays(self.fitted, f"spectrum.{name}"):
            components = spectra.components(spectrum, values.T).T
            yield [Column(name, "", True, n + 1) for n in range(len(components))], components

    def _plain_bands(self, modality: StoredModality) -> np.ndarray:
        """Return the indices of the bands that are no part of a spectrum."""
        spectral = self.fitted.get(f"spectrum.{modality.name}.bands", ())
        return np.setdiff1d(np.arange(modality.channels), spectral)

    def _window_blocks(self, modality: StoredModality, patches: Patches) -> ColumnBlocks:
        name = modality.name
        if modality.categorical:
            known = patches.replace_values(patches.known)
            classes = self.fitted[f"classes.{name}"]
            one_hot = patches.replace_values(patches.values == classes[:, None, None])
            for radius in (0, *self._limit_radii(SHARE_RADII)):
                columns = [Column(name, "", radius == 0)] * len(classes)
                yield columns, one_hot.sums(radius) / _count_known(known, radius)
            return
        yield from self._point_blocks(modality, patches.sums(0))
        if not len(plain := self._plain_bands(modality)):
            return
        columns = [Column(name, modality.bands[band], False) for band in plain]
        patches = patches.replace_values(patches.values[:, plain])
        known = patches.replace_values(patches.known)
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


def canonical_layout(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order of the columns, and their scales in it, that depend on their values alone.

    The trees' random draws then ignore the names, order and units of the bands. A scale is the
    power of two that brings the largest value to about 1,000, since scikit-learn's trees take
    values within 1e-7 of each other as equal.
    """
    sample = np.ma.masked_invalid(table[:MAX_SAMPLED_TILES].astype(np.float64))
    z_scores = ((sample - sample.mean(axis=0)) / sample.std(axis=0)).filled(0)
    signatures = np.random.default_rng(0).normal(size=len(sample)) @ z_scores
    order = np.argsort(signatures, kind="stable")
    exponents = np.frexp(np.nan_to_num(np.fmax.reduce(np.abs(table), axis=0)))[1]
    return order, np.ldexp(np.float32(1), (10 - exponents[order]).clip(-100, 100))


def _values_at_points(tiles: Tiles, modality: StoredModality) -> np.ndarray:
    """Return (tiles, bands): a modality's values under each point."""
    if not modality.per_pixel:
        return tiles.read([modality.name], np.arange(len(tiles)))[modality.name]
    batches = tiles.batches(max(1, tiles.patch_batch_size // spectra.MIN_BANDS))
    return np.hstack([tiles.patches(modality.name, indices, 0).sums(0) for indices in batches]).T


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
