"""What methods read: some rows of a tile store, in batches.

`Tiles` gives access to modalities alone, so that a method cannot see test labels, and
`TrainingData` holds the labelled tiles to learn from. *Rows* count within the store, and *indices*
within a `Tiles`. A `ViewedStore` stands in for the store where a shift alters the tiles.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import Self

import numpy as np

from earthadapt.tiles.memory import ArrayStore, MemoryStore, Patches, point_pixels
from earthadapt.tiles.modality import MISSING_CLASS, STAND_IN_SUFFIX, StoredModality, wavelength_of
from earthadapt.tiles.shift_settings import StandIns
from earthadapt.tiles.splits import SPATIAL_CV, VAL, Moments, Splits, pool_moments, read_moments
from earthadapt.tiles.store import LABEL, TileStore

MAX_CACHED_BYTES = 64_000_000  # for each variable; larger ones are read batch by batch
PIXELS_PER_BATCH = 250_000
Statistics = Mapping[str, Moments]  # by modality


class Tiles:
    """Some rows of a store, without their labels. Small variables are cached on the first read."""

    def __init__(
        self, store: "TileStore | ViewedStore | MemoryStore | ArrayStore", rows: np.ndarray
    ) -> None:
        self.rows = rows
        self.modalities = store.modalities
        self.tile_size = store.tile_size
        self.are_chips: bool = getattr(store, "holds_chips", False)
        self.are_plots: bool = getattr(store, "holds_plots", False)
        self._store = store
        self._cache: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lon(self) -> np.ndarray:
        return self._store.lon[self.rows]

    @cached_property
    def lat(self) -> np.ndarray:
        return self._store.lat[self.rows]

    def subsample(self, count: int) -> "Tiles":
        """Return at most `count` of these tiles, evenly spaced."""
        return self.part(np.arange(0, len(self), max(1, ceil(len(self) / count))))

    def part(self, indices: np.ndarray) -> "Tiles":
        """Return the tiles at these indices."""
        return Tiles(self._store, self.rows[indices])

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Yield the indices of consecutive batches."""
        for start in range(0, len(self), size):
            yield np.arange(start, min(start + size, len(self)))

    def read(self, names: Iterable[str], indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named modalities or coordinates, each shaped as by `TileStore.read`."""
        return {name: self._cached(name, partial(self._read, name), indices) for name in names}

    def patches(self, name: str, indices: np.ndarray, margin: int) -> Patches:
        """Return the pixels of a modality within `margin` of each tile's point."""
        if isinstance(self._store, MemoryStore) and self._store.windows:
            return self._store.patches(name, self.rows[indices], margin)
        values = self.read([name], indices)[name]
        maps = values.reshape(len(values), -1, self.tile_size, self.tile_size)
        return Patches.around(maps, self._point_pixels[indices], margin)

    @property
    def patch_batch_size(self) -> int:
        """The batch size for `patches`. A window in memory serves all tiles without a copy."""
        if isinstance(self._store, MemoryStore) and self._store.windows:
            return max(1, len(self))
        return max(1, PIXELS_PER_BATCH // self.tile_size**2)

    @cached_property
    def _point_pixels(self) -> np.ndarray:
        crs, transforms = (array[self.rows] for array in self._store.grids())
        return point_pixels(self.lon, self.lat, crs, transforms, self.tile_size)

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if not name.endswith(STAND_IN_SUFFIX):
            return self._store.read(name, rows)
        modality = self.modalities[name.removesuffix(STAND_IN_SUFFIX)]
        if isinstance(self._store, ViewedStore):
            return np.tile(self._store.stand_in_wavelengths(modality), (len(rows), 1))
        return np.full((len(rows), modality.channels), np.nan, np.float32)

    def _cached(self, name: str, read: Callable, indices: np.ndarray) -> np.ndarray:
        if name in self._cache:
            return self._cache[name][indices]
        values = read(self.rows[indices])
        if len(indices) < len(self) and values[0].nbytes * len(self) <= MAX_CACHED_BYTES:
            self._cache[name] = read(self.rows)
        return values


class LabelledTiles(Tiles):
    """Some rows of a store, with their labels."""

    _store: "TileStore | ViewedStore | ArrayStore"

    def labels(self, indices: np.ndarray) -> np.ndarray:
        return self._cached(LABEL, self._store.read_labels, indices)


@dataclass(frozen=True)
class TrainingData:
    """What a method may learn from: a budget's training and validation tiles, and statistics."""

    task_kind: str
    label: StoredModality
    train: LabelledTiles
    val: LabelledTiles
    statistics: dict[str, Moments]
    # The training tiles' folds or regions in the study, for a method's own cross-validation.
    inner_folds: np.ndarray | None = None

    @classmethod
    def of(
        cls, store: TileStore, splits: Splits, budget: int, whole_validation: bool = False
    ) -> Self:
        """Return `budget` percent of the training tiles and, by default, of the validation ones."""
        train = LabelledTiles(store, splits.training_rows(budget))
        val = LabelledTiles(
            store, splits.rows[VAL] if whole_validation else splits.validation_rows(budget)
        )
        return cls(store.task_kind, store.label, train, val, splits.statistics(budget))

    @classmethod
    def for_baseline(
        cls, store: TileStore, splits: Splits, task_splits: Splits, budget: int
    ) -> Self:
        """Return data whose `train` holds the validation tiles too, since a baseline needs none.

        Under cross-validation it holds all tiles outside the fold, even those that overlap it.
        `splits` are a fold's, or else the same as `task_splits`.
        """
        data = cls.of(store, splits, budget)
        rows = task_splits.training_rows(budget)
        if SPATIAL_CV not in splits.rows:
            rows = np.union1d(data.train.rows, data.val.rows)
        elif splits.folds is None:  # a single fold
            rows = np.setdiff1d(rows, splits.rows[SPATIAL_CV])
            rows = rows if len(rows) else splits.training_rows(budget)
        if splits.folds is None:
            label_moments = pool_moments(read_moments(store.read_labels, rows))
            data = replace(data, statistics=data.statistics | {LABEL: label_moments})
        folds = task_splits.folds_of(rows)
        return replace(data, train=LabelledTiles(store, rows), inner_folds=folds)

    def with_train(self, train: LabelledTiles) -> Self:
        """Return the data with other training tiles, which have no folds, and their mean label."""
        label_moments = pool_moments(read_moments(train.labels, np.arange(len(train))))
        statistics = self.statistics | {LABEL: label_moments}
        return replace(self, train=train, statistics=statistics, inner_folds=None)


@dataclass(frozen=True)
class BandView:
    """How a shift alters tiles as they are read. The first fields mirror those of `Shift`."""

    stand_ins: StandIns
    coarsen: Mapping[str, int]
    rescale: bool = False
    classes: list[int] | None = None  # for each class of the tested store, the trained one or -1


class ViewedStore:
    """The tiles of `tested`, with the modalities, bands and classes of `trained`.

    Whatever `tested` lacks reads as missing. `statistics` are those of `trained` and of `tested`,
    for rescaling. The two stores may be the same.
    """

    def __init__(
        self,
        trained: TileStore,
        tested: TileStore,
        view: BandView,
        statistics: tuple[Statistics, Statistics] = ({}, {}),
    ) -> None:
        self.modalities, self.label = trained.modalities, trained.label
        self.lon, self.lat = tested.lon, tested.lat
        self.tile_size = tested.tile_size
        self.grids = tested.grids
        self._store = tested
        self._view = view
        self._statistics = statistics

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name not in self.modalities:
            return self._store.read(name, rows)
        modality = self.modalities[name]
        if modality.categorical:
            return self._read_classes(modality, rows)
        values = self._read_bands(modality, rows)
        return coarsen(values, factor) if (factor := self._view.coarsen.get(name)) else values

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        labels = self._store.read_labels(rows)
        if self._view.classes is None:
            return labels
        targets = np.array(self._view.classes)
        merged = (labels[:, targets == index] == 1 for index in range(self.label.channels))
        mapped = np.stack([hits.any(axis=1) for hits in merged], axis=1)
        valid = (mapped if self.label.categorical else ~np.isnan(labels)).any(axis=1, keepdims=True)
        return np.where(valid, mapped, np.nan).astype(np.float32)

    def stand_in_wavelengths(self, modality: StoredModality) -> np.ndarray:
        """Return, for each band, the wavelength of the band that replaces it, or else NaN."""
        wavelengths = [
            wavelength_of(origin[1]) if origin and origin[1] != band else np.nan
            for band, origin in zip(modality.bands, self._origins(modality), strict=True)
        ]
        return np.array(wavelengths, np.float32)

    def _origins(self, modality: StoredModality) -> list[tuple[str, str] | None]:
        """Return, for each trained band, the tested modality and band to read, if there is one."""
        counterpart = self._counterpart(modality)
        shared = {band: (modality.name, band) for band in counterpart.bands} if counterpart else {}
        origins = {**shared, **self._view.stand_ins.get(modality.name, {})}
        return [origins.get(band) for band in modality.bands]

    def _counterpart(self, modality: StoredModality) -> StoredModality | None:
        """Return the tested store's modality of the same name and form, if there is one."""
        other = self._store.modalities.get(modality.name)
        form = modality.per_pixel, modality.categorical
        return other if other and (other.per_pixel, other.categorical) == form else None

    def _read_bands(self, modality: StoredModality, rows: np.ndarray) -> np.ndarray:
        origins = self._origins(modality)
        layers = {name: self._store.read(name, rows) for name in dict(filter(None, origins))}
        values = np.full((len(rows), modality.channels, *self._pixels(modality)), np.nan, "f4")
        trained, tested = self._statistics
        for index, origin in enumerate(origins):
            if origin is None:
                continue
            name, band_name = origin
            band = self._store.modalities[name].bands.index(band_name)
            values[:, index] = layers[name][:, band]
            if self._view.rescale and modality.name in trained and name in tested:
                z_scores = (values[:, index] - tested[name].mean[band]) / tested[name].std[band]
                target = trained[modality.name]
                values[:, index] = z_scores * target.std[index] + target.mean[index]
        return values

    def _read_classes(self, modality: StoredModality, rows: np.ndarray) -> np.ndarray:
        counterpart = self._counterpart(modality)
        if not counterpart:
            return np.full((len(rows), *self._pixels(modality)), MISSING_CLASS)
        values = self._store.read(modality.name, rows)
        if counterpart.bands == modality.bands:
            return values
        index_of = {name: index for index, name in enumerate(modality.bands)}
        lookup = [index_of.get(name, MISSING_CLASS) for name in counterpart.bands]
        return np.array([*lookup, MISSING_CLASS])[values]  # a missing class, -1, takes the last

    def _pixels(self, modality: StoredModality) -> tuple[int, ...]:
        return (self.tile_size, self.tile_size) if modality.per_pixel else ()


def coarsen(values: np.ndarray, factor: int) -> np.ndarray:
    """Average (..., y, x) over blocks of `factor` pixels a side, and upsample it bilinearly.

    This is what GDAL would read from a coarser raster. Missing pixels stay missing.
    """
    from scipy.ndimage import zoom

    valid = np.isfinite(values)
    side = values.shape[-1] // factor
    totals, counts = (
        part.reshape(-1, side, factor, side, factor).sum(axis=(2, 4), dtype=np.float64)
        for part in (np.where(valid, values, 0), valid)
    )
    upsample = zoom(np.eye(side), (factor, 1), order=1, mode="nearest", grid_mode=True)
    blend, weight = (
        (upsample @ part @ upsample.T).reshape(values.shape)
        for part in (totals / np.maximum(counts, 1), counts > 0)
    )
    return np.where(valid, blend / np.where(valid, weight, 1), np.nan).astype(np.float32)
