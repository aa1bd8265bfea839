"""Some rows of a tile store, read in batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.views import ViewedStore

KEEP_IN_MEMORY_BYTES = 64_000_000  # a variable; larger ones are read batch by batch


class Tiles:
    """Gives modalities, never labels. Positions count from 0 within the subset."""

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
        return {
            name: self._fetch(name, partial(self._store.read, name), positions) for name in names
        }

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
