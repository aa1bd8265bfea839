"""Some rows of a tile store, read in batches, and those that a method may learn from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from earthadapt.tiles.memory import MemoryStore
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.patches import Patches, pixels_under
from earthadapt.tiles.splits import SPATIAL_CV, TUNING, VAL, Splits
from earthadapt.tiles.statistics import Moments, moments_of, pooled
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.views import ViewedStore
from earthadapt.tiles.wavelengths import SUFFIX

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
    tuning: LabelledTiles | None = None
    blocks: np.ndarray | None = None  # of the training tiles, in cross-validation

    @classmethod
    def of(cls, store: TileStore, splits: Splits, budget: int) -> Self:
        return cls(
            task_kind=store.task_kind,
            label=store.label,
            train=LabelledTiles(store, splits.training_rows(budget)),
            val=LabelledTiles(store, splits.rows[VAL]),
            statistics=splits.statistics(budget),
            tuning=LabelledTiles(store, splits.rows[TUNING]) if TUNING in splits.rows else None,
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
