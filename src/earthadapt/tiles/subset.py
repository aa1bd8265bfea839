"""Some rows of a tile store, read in batches, and those that a method may learn from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import TUNING, VAL, Splits
from earthadapt.tiles.statistics import Moments
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.views import ViewedStore
from earthadapt.tiles.wavelengths import SUFFIX

KEEP_IN_MEMORY_BYTES = 64_000_000  # a variable; larger ones are read batch by batch


class Tiles:
    """A store's rows without their labels. Positions count from 0 within the subset."""

    def __init__(self, store: TileStore | ViewedStore, rows: np.ndarray) -> None:
        self._store = store
        self._rows = rows
        self._in_memory: dict[str, np.ndarray] = {}
        self.modalities = store.modalities
        self.tile_size = store.tile_size
        self.lon = store.lon[rows]
        self.lat = store.lat[rows]

    def __len__(self) -> int:
        return len(self._rows)

    def part(self, positions: np.ndarray) -> "Tiles":
        return Tiles(self._store, self._rows[positions])

    def batches(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self), size):
            yield np.arange(start, min(start + size, len(self)))

    def read(self, names: Iterable[str], positions: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self._fetch(name, partial(self._read, name), positions) for name in names}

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
        values = read(self._rows[positions])
        if len(positions) < len(self) and values[0].nbytes * len(self) <= KEEP_IN_MEMORY_BYTES:
            self._in_memory[name] = read(self._rows)
        return values


class LabelledTiles(Tiles):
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
