"""A tile store as a shift shows it: with the modalities, bands and classes of the trained task.

Some rows of a tile store, read in batches, and those that a method may learn from.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from earthadapt.tiles.memory import MemoryStore, Patches, pixels_under
from earthadapt.tiles.modality import MISSING_CLASS, SUFFIX, StoredModality, wavelength_of
from earthadapt.tiles.shift_settings import StandIns
from earthadapt.tiles.splits import SPATIAL_CV, VAL, Moments, Splits, moments_of, pooled
from earthadapt.tiles.store import LABEL, TileStore

Statistics = Mapping[str, Moments]


@dataclass(frozen=True)
class BandView:
    stand_ins: StandIns
    coarsen: Mapping[str, int]
    rescale: bool = False
    classes: list[int] | None = None  # for each class of the other store, the trained one or -1


class ViewedStore:
    """A store that reads as `trained` does, from the tiles of `store`. What it lacks is missing."""

    def __init__(
        self,
        trained: TileStore,
        store: TileStore,
        view: BandView,
        statistics: tuple[Statistics, Statistics] = ({}, {}),  # of each, for rescaling
    ) -> None:
        self.modalities, self.label = trained.modalities, trained.label
        self.tile_size, self.lon, self.lat = store.tile_size, store.lon, store.lat
        self._store, self._view, self._statistics = store, view, statistics

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name not in self.modalities:
            return self._store.read(name, rows)
        modality = self.modalities[name]
        if modality.categorical:
            return self._classes(modality, rows)
        values = self._bands(modality, rows)
        return coarsened(values, factor) if (factor := self._view.coarsen.get(name)) else values

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        return self._store.grids()

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        labels = self._store.read_labels(rows)
        if self._view.classes is None:
            return labels
        targets = np.array(self._view.classes)
        members = (labels[:, targets == place] == 1 for place in range(self.label.channels))
        mapped = np.stack([each.any(axis=1) for each in members], axis=1)
        known = (mapped if self.label.categorical else ~np.isnan(labels)).any(axis=1, keepdims=True)
        return np.where(known, mapped, np.nan).astype(np.float32)

    def _origins(self, modality: StoredModality) -> list[tuple[str, str] | None]:
        theirs = self._alike(modality)
        shared = {band: (modality.name, band) for band in (theirs.bands if theirs else ())}
        pairs = {**shared, **self._view.stand_ins.get(modality.name, {})}
        return [pairs.get(band) for band in modality.bands]

    def _alike(self, modality: StoredModality) -> StoredModality | None:
        theirs = self._store.modalities.get(modality.name)
        form = modality.per_pixel, modality.categorical
        return theirs if theirs and (theirs.per_pixel, theirs.categorical) == form else None

    def _bands(self, modality: StoredModality, rows: np.ndarray) -> np.ndarray:
        origins = self._origins(modality)
        layers = {name: self._store.read(name, rows) for name in dict(filter(None, origins))}
        shape = len(rows), modality.channels, *self._pixels(modality)
        values, (ours, theirs) = np.full(shape, np.nan, np.float32), self._statistics
        for place, origin in enumerate(origins):
            if origin is None:
                continue
            name, band = origin[0], self._store.modalities[origin[0]].bands.index(origin[1])
            values[:, place] = layers[name][:, band]
            if self._view.rescale and modality.name in ours and name in theirs:
                scores = (values[:, place] - theirs[name].mean[band]) / theirs[name].std[band]
                wanted = ours[modality.name]
                values[:, place] = scores * wanted.std[place] + wanted.mean[place]
        return values

    def _classes(self, modality: StoredModality, rows: np.ndarray) -> np.ndarray:
        theirs = self._alike(modality)
        if not theirs:
            return np.full((len(rows), *self._pixels(modality)), MISSING_CLASS)
        values = self._store.read(modality.name, rows)
        if theirs.bands == modality.bands:
            return values
        places = {name: place for place, name in enumerate(modality.bands)}
        # The last entry is where a missing class, -1, leads.
        return np.array([*(places.get(n, MISSING_CLASS) for n in theirs.bands), MISSING_CLASS])[
            values
        ]

    def stand_in_wavelengths(self, modality: StoredModality) -> np.ndarray:
        """Return, for each band, the wavelength of the one in its place. NaN if it is itself."""
        pairs = zip(modality.bands, self._origins(modality), strict=True)
        found = [wavelength_of(o[1]) if o and o[1] != band else np.nan for band, o in pairs]
        return np.array(found, np.float32)

    def _pixels(self, modality: StoredModality) -> tuple[int, ...]:
        return (self.tile_size, self.tile_size) if modality.per_pixel else ()


def coarsened(values: np.ndarray, factor: int) -> np.ndarray:
    """Means of blocks of pixels, brought back bilinearly, as a coarser raster would be read."""
    from scipy.ndimage import zoom

    known = np.isfinite(values)
    side = values.shape[-1] // factor
    totals, counts = (
        part.reshape(-1, side, factor, side, factor).sum(axis=(2, 4), dtype=np.float64)
        for part in (np.where(known, values, 0), known)
    )
    spread = zoom(np.eye(side), (factor, 1), order=1, mode="nearest", grid_mode=True)
    blend, weight = (
        (spread @ part @ spread.T).reshape(values.shape)
        for part in (totals / np.maximum(counts, 1), counts > 0)
    )
    return np.where(known, blend / np.where(known, weight, 1), np.nan).astype(np.float32)


KEEP_IN_MEMORY_BYTES = 64_000_000  # a variable; larger ones are read batch by batch
PIXELS_PER_BATCH = 250_000


class Tiles:
    """A store's rows without their labels. Positions count from 0 within the subset."""

    def __init__(self, store: TileStore | ViewedStore | MemoryStore, rows: np.ndarray) -> None:
        self._store = store
        self.rows = rows
        self._in_memory: dict[str, np.ndarray] = {}
        self.modalities = store.modalities
        self.tile_size = store.tile_size

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lon(self) -> np.ndarray:
        return self._store.lon[self.rows]

    @cached_property
    def lat(self) -> np.ndarray:
        return self._store.lat[self.rows]

    def at_most(self, count: int) -> "Tiles":
        """Return evenly spaced tiles of these."""
        return self.part(np.arange(0, len(self), max(1, -(-len(self) // count))))

    def part(self, positions: np.ndarray) -> "Tiles":
        return Tiles(self._store, self.rows[positions])

    def batches(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self), size):
            yield np.arange(start, min(start + size, len(self)))

    def read(self, names: Iterable[str], positions: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self._fetch(name, partial(self._read, name), positions) for name in names}

    def patches(self, name: str, positions: np.ndarray, margin: int) -> Patches:
        """Return a per-pixel modality around the point of each tile."""
        if isinstance(self._store, MemoryStore) and self._store.windows:
            return self._store.patches(name, self.rows[positions], margin)
        values = self.read([name], positions)[name]
        maps = values.reshape(len(values), -1, self.tile_size, self.tile_size)
        return Patches.around(maps, self._own_pixels[positions], margin)

    @property
    def patches_at_once(self) -> int:
        """How many positions to ask patches for. A window serves all without a copy."""
        if isinstance(self._store, MemoryStore) and self._store.windows:
            return max(1, len(self))
        return max(1, PIXELS_PER_BATCH // self.tile_size**2)

    @cached_property
    def _own_pixels(self) -> np.ndarray:
        crs, transforms = (each[self.rows] for each in self._store.grids())
        return pixels_under(self.lon, self.lat, crs, transforms, self.tile_size)

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if not name.endswith(SUFFIX):
            return self._store.read(name, rows)
        modality = self.modalities[name.removesuffix(SUFFIX)]
        if isinstance(self._store, ViewedStore):
            return np.tile(self._store.stand_in_wavelengths(modality), (len(rows), 1))
        return np.full((len(rows), modality.channels), np.nan, np.float32)

    def _fetch(
        self, name: str, read: Callable[[np.ndarray], np.ndarray], positions: np.ndarray
    ) -> np.ndarray:
        if name in self._in_memory:
            return self._in_memory[name][positions]
        values = read(self.rows[positions])
        if len(positions) < len(self) and values[0].nbytes * len(self) <= KEEP_IN_MEMORY_BYTES:
            self._in_memory[name] = read(self.rows)
        return values


class LabelledTiles(Tiles):
    _store: TileStore | ViewedStore

    def labels(self, positions: np.ndarray) -> np.ndarray:
        return self._fetch(LABEL, self._store.read_labels, positions)


@dataclass(frozen=True)
class TrainingData:
    task_kind: str
    label: StoredModality
    train: LabelledTiles
    val: LabelledTiles
    statistics: dict[str, Moments]
    blocks: np.ndarray | None = None  # of the training tiles, in cross-validation

    @classmethod
    def of(cls, store: TileStore, splits: Splits, budget: int) -> Self:
        return cls(
            task_kind=store.task_kind,
            label=store.label,
            train=LabelledTiles(store, splits.training_rows(budget)),
            val=LabelledTiles(store, splits.rows[VAL]),
            statistics=splits.statistics(budget),
        )

    @classmethod
    def outside_the_test(cls, store: TileStore, splits: Splits, whole: Splits, budget: int) -> Self:
        """Train on the validation tiles too, and on those that overlap a fold's test tiles.

        `splits` are a fold's, or else the same as `whole`.
        """
        rows, data = whole.training_rows(budget), cls.of(store, splits, budget)
        if splits.folds is None:
            rows = np.setdiff1d(rows, splits.rows[SPATIAL_CV])
            rows = rows if len(rows) else splits.training_rows(budget)
            labels = pooled(moments_of(store.read_labels, rows))
            data = replace(data, statistics=data.statistics | {LABEL: labels})
        if whole.blocks is not None:
            data = replace(data, blocks=whole.blocks[np.searchsorted(whole.rows[SPATIAL_CV], rows)])
        return replace(data, train=LabelledTiles(store, rows))
