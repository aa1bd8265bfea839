"""Tables of features for `trees`, made from the modalities.

The table that `forest` learns from: the pixel under a point, its surroundings, and its tile.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy.ndimage import uniform_filter

from earthadapt.labels.columns import class_key
from earthadapt.tiles.memory import Patches, widest_radius
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import Moments, tile_moments
from earthadapt.tiles.subset import Tiles

NEIGHBOURHOOD = 5
MAX_TREE_CLASSES = 64  # beyond this, a class map such as ecoregions amounts to a location
PIXELS_IN_THE_CACHE = 65_536
_SUMMARIES: WeakKeyDictionary[Tiles, dict[str, np.ndarray]] = WeakKeyDictionary()


def usable(modalities: Mapping[str, StoredModality]) -> list[StoredModality]:
    return [
        modality
        for modality in modalities.values()
        if modality.encodes != "location"
        and not (modality.categorical and modality.channels > MAX_TREE_CLASSES)
    ]


def tile_summaries(modalities: list[StoredModality], batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """(tiles, features): class shares, and each band's mean and, per pixel, its deviation."""
    columns = []
    for modality in modalities:
        values = batch[modality.name]
        if modality.categorical:
            flat = values.reshape(len(values), -1)
            counts = np.stack([(flat == c).sum(axis=1) for c in range(modality.channels)], axis=1)
            columns.append(_divide(counts, counts.sum(axis=1, keepdims=True)))
        elif modality.per_pixel:
            count, mean, squares = np.moveaxis(tile_moments(values), 2, 0)
            columns += [np.where(count > 0, mean, np.nan), np.sqrt(_divide(squares, count))]
        else:
            columns.append(values)
    return np.concatenate(columns, axis=1)


def summaries_of(tiles: Tiles, modality: StoredModality) -> np.ndarray:
    """Return one modality's `tile_summaries` for all tiles. A map asks for them twice."""
    known = _SUMMARIES.setdefault(tiles, {})
    if modality.name not in known:
        batches = tiles.batches(max(1, PIXELS_IN_THE_CACHE // tiles.tile_size**2))
        parts = (tile_summaries([modality], tiles.read([modality.name], b)) for b in batches)
        known[modality.name] = np.concatenate(list(parts))
    return known[modality.name]


def pixel_features(modalities: list[StoredModality], batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """(tiles, pixels, features): each pixel's classes and bands, and the bands' local means."""
    layers = []
    for modality in (each for each in modalities if each.per_pixel):
        values = batch[modality.name]
        if modality.categorical:
            layers.append(np.where(values == MISSING_CLASS, np.nan, values)[:, None])
            continue
        valid = np.isfinite(values)
        total, share = (
            uniform_filter(part.astype(np.float64), NEIGHBOURHOOD, mode="constant", axes=(2, 3))
            for part in (np.where(valid, values, 0), valid)
        )
        layers += [values, _divide(total, share.round(6))]
    stacked = np.concatenate(layers, axis=1)
    return stacked.reshape(*stacked.shape[:2], -1).transpose(0, 2, 1)


def across_bands(values: np.ndarray) -> np.ndarray:
    """Summarise (tiles, bands) across the bands. For months, that is alike in both hemispheres."""
    return np.stack([summary(values, axis=1) for summary in (np.mean, np.std, np.min, np.max)], 1)


def _divide(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0)


# In pixels around the one under the point, as far as the tile reaches.
MEAN_RADII, DEVIATION_RADII, SHARE_RADII = (1, 4, 12), (1, 4), (4,)
MAX_FOREST_CLASSES = 32  # of one layer; the commonest on the tiles count
MOST_COUNTED_TILES = 5000
FEWEST_BANDS_OF_A_SERIES = 4
ROUNDING = 1e-14  # of a squared mean; a smaller variance is none


class Column(NamedTuple):
    modality: str
    band: str  # empty for a class map, and for a summary across bands
    is_local: bool  # it does not look beyond the pixel, or is the whole tile's
    class_name: str = ""


class Features(NamedTuple):
    modalities: list[StoredModality]
    tile_size: int
    # What was fitted, by name. `classes.NAME` are the positions of a class map's classes that get a
    # column, and `series.NAME` the means and deviations of a modality's bands. `order` and `scales`
    # make the table the same whatever the order and the units of the bands.
    fitted: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, train: Tiles, statistics: Mapping[str, Moments]) -> Self:
        """Fit all but the `scales`, which need the table."""
        sample, fitted = train.at_most(MOST_COUNTED_TILES), {}
        for name, modality in train.modalities.items():
            if modality.categorical:
                fitted[f"classes.{name}"] = _commonest_classes(sample, modality)
            elif not (modality.per_pixel or modality.units) and name in statistics:
                fitted[f"series.{name}"] = np.array([statistics[name].mean, statistics[name].std])
        columns = cls.with_fitted(train, fitted).columns(train)
        names = [[*map(class_key, (c.modality, c.band, c.class_name))] for c in columns]
        fitted["order"] = np.array(sorted(range(len(columns)), key=names.__getitem__))
        return cls.with_fitted(train, fitted)

    @classmethod
    def with_fitted(cls, train: Tiles, fitted: Mapping[str, np.ndarray]) -> Self:
        # Location would draw straight lines across a map.
        modalities = [each for each in train.modalities.values() if each.encodes != "location"]
        return cls(modalities, train.tile_size, fitted)

    def columns(self, tiles: Tiles) -> list[Column]:
        columns = [name for names, _ in self._parts(tiles, np.arange(1), None) for name in names]
        return [columns[place] for place in self.fitted.get("order", range(len(columns)))]

    def table(
        self, tiles: Tiles, positions: np.ndarray, pixels: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a row a point; or, with flat indices as `pixels`, a row for each of those."""
        columns = [
            column for _, values in self._parts(tiles, positions, pixels) for column in values
        ]
        order = self.fitted.get("order", range(len(columns)))
        table = np.array([columns[place] for place in order], dtype=np.float32).T
        table *= self.fitted.get("scales", 1)
        return table

    def _parts(
        self, tiles: Tiles, positions: np.ndarray, pixels: np.ndarray | None
    ) -> Iterator[tuple[list[Column], np.ndarray]]:
        """Yield some columns' names, and their values as (columns, rows)."""
        margin = max(self._fitting(MEAN_RADII), default=0)
        for modality in self.modalities:
            name = modality.name
            if modality.per_pixel and pixels is None:
                yield from self._of_patches(modality, tiles.patches(name, positions, margin))
                continue
            values = tiles.read([name], positions)[name]
            if modality.per_pixel:
                maps = values.reshape(len(values), -1, self.tile_size, self.tile_size)
                yield from self._of_patches(modality, Patches.of_every_pixel(maps, margin, pixels))
            else:
                rows = values if pixels is None else values[pixels // self.tile_size**2]
                yield from self._of_tiles(modality, rows)

    def _of_tiles(
        self, modality: StoredModality, values: np.ndarray
    ) -> Iterator[tuple[list[Column], np.ndarray]]:
        whole = Column(modality.name, "", True)
        if modality.categorical:
            classes = self.fitted[f"classes.{modality.name}"]
            names = [whole._replace(class_name=modality.bands[code]) for code in classes]
            hits = values == classes[:, None]
            yield names, np.where(values == MISSING_CLASS, np.nan, hits)
            return
        yield [whole._replace(band=band) for band in modality.bands], values.T
        if modality.channels >= FEWEST_BANDS_OF_A_SERIES:
            # Bands that are not known to share their units are summarised as z-scores.
            mean, deviation = self.fitted.get(f"series.{modality.name}", (0, 1))
            summaries = across_bands((values.astype(np.float64) - mean) / deviation).T
            yield [whole] * len(summaries), summaries

    def _of_patches(
        self, modality: StoredModality, patches: Patches
    ) -> Iterator[tuple[list[Column], np.ndarray]]:
        known = patches.holding(patches.known)
        if modality.categorical:
            classes = self.fitted[f"classes.{modality.name}"]
            hits = patches.holding(patches.values == classes[:, None, None])
            for radius in (0, *self._fitting(SHARE_RADII)):
                names = [Column(modality.name, "", radius == 0, modality.bands[c]) for c in classes]
                yield names, hits.sums(radius) / _counts(known, radius)
            return
        names = [Column(modality.name, band, False) for band in modality.bands]
        yield [name._replace(is_local=True) for name in names], patches.sums(0)
        values = patches.holding(np.where(known.values, patches.values, np.float64(0)))
        squares = patches.holding(values.values**2)
        for radius in self._fitting(MEAN_RADII):
            counts = _counts(known, radius)
            yield names, (means := values.sums(radius) / counts)
            if radius in self._fitting(DEVIATION_RADII):
                variances = squares.sums(radius) / counts - means**2
                yield names, np.sqrt(np.where(variances < ROUNDING * means**2, 0, variances))

    def _fitting(self, radii: tuple[int, ...]) -> list[int]:
        return sorted({min(radius, widest_radius(self.tile_size)) for radius in radii} - {0})


def scales_of(table: np.ndarray) -> np.ndarray:
    """Return the power of two that brings each column to about 1,000, which rounds nothing.

    scikit-learn's trees take values within 1e-7 of each other as equal.
    """
    exponents = np.frexp(np.nan_to_num(np.fmax.reduce(np.abs(table), axis=0)))[1]
    return np.ldexp(np.float32(1), (10 - exponents).clip(-100, 100))


def _counts(known: Patches, radius: int) -> np.ndarray | int:
    """Return how many pixels have a value, and NaN in place of 0."""
    if known.values.all():
        return (2 * radius + 1) ** 2
    counts = known.sums(radius)
    return np.where(counts > 0, counts, np.nan)


def _commonest_classes(tiles: Tiles, modality: StoredModality) -> np.ndarray:
    counts = np.zeros(modality.channels, dtype=int)
    for positions in tiles.batches(tiles.patches_at_once):
        values = tiles.read([modality.name], positions)[modality.name]
        counts += np.bincount(values[values != MISSING_CLASS], minlength=modality.channels)
    commonest = np.argsort(-counts, kind="stable")[:MAX_FOREST_CLASSES]
    return np.sort(commonest[: max(1, np.count_nonzero(counts))])
