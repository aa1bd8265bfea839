"""Tiles kept uncompressed on the local disk. Decompressing them every epoch would starve a GPU."""

import mmap
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import numpy as np
import psutil

Arrays = dict[str, np.ndarray]  # each has one row a tile
SHARE_OF_FREE_DISK = 0.5


class TileCache:
    """A file that is filled as tiles are first read, by this process and by its forks.

    It has no name, so it goes with the job, however that ends.
    """

    def __init__(self, one_tile: Arrays, count: int) -> None:
        self._example, self._tile_bytes = one_tile, bytes_of(one_tile)
        self._file = TemporaryFile()  # noqa: SIM115
        # Reserved now, so that the jobs beside this one see what is really free.
        os.posix_fallocate(self._file.fileno(), 0, self._tile_bytes * count)
        self._is_kept = np.frombuffer(mmap.mmap(-1, count), dtype=bool)

    def holds(self, positions: np.ndarray) -> bool:
        return bool(self._is_kept[positions].all())

    def read(self, positions: np.ndarray, from_store: Callable[[np.ndarray], Arrays]) -> Arrays:
        descriptor = self._file.fileno()
        if self.holds(positions):
            batch = {
                name: np.empty((len(positions), *values.shape[1:]), values.dtype)
                for name, values in self._example.items()
            }
            for row, position in enumerate(positions):
                os.preadv(descriptor, _buffers(batch, row), position * self._tile_bytes)
            return batch
        batch = {name: np.ascontiguousarray(each) for name, each in from_store(positions).items()}
        for row, position in enumerate(positions):
            written = os.pwritev(descriptor, _buffers(batch, row), position * self._tile_bytes)
            self._is_kept[position] = written == self._tile_bytes
        return batch


def bytes_of(arrays: Arrays) -> int:
    return sum(values.nbytes for values in arrays.values())


def obstacle_to_caching(size: int) -> str | None:
    """Say why `size` bytes cannot be kept in the folder for temporary files, if they cannot."""
    folder = Path(gettempdir()).resolve()
    if not hasattr(os, "posix_fallocate"):
        return "this system cannot reserve a file"
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype == "tmpfs":
        return f"{folder} lies in memory. Set TMPDIR to a local disk"
    if size > SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free:
        return f"{folder} has no room for {size / 1e9:.1f} GB. Set TMPDIR to a larger local disk"
    return None


def _buffers(batch: Arrays, row: int) -> list[memoryview]:
    return [values[row : row + 1].data for values in batch.values()]
