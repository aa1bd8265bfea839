"""The data loaders of training.

A `TileDataset` reads whole batches from the tile store, and a `TileDataModule` gives them to
Lightning in a seeded order. Decompressing tiles in every epoch would starve a GPU, so tiles that
do not fit in memory are cached uncompressed on the local disk.
"""

import mmap
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np
import psutil
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from earthadapt.runtime.logs import Logger
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.subset import MAX_CACHED_BYTES, LabelledTiles

Arrays = dict[str, np.ndarray]  # by modality, with one row for each tile

MAX_DISK_FRACTION = 0.5  # of the free space, for a cache
SHARED_MEMORY = Path("/dev/shm")  # loader workers pass their batches through it
PREFETCH_FACTOR = 2


class TileDataset(Dataset):
    """The labels and `modalities` of some tiles. An array of indices gives a whole batch."""

    uses_workers = True
    cache: "_TileCache | None" = None

    def __init__(self, tiles: LabelledTiles, modalities: Sequence[str]) -> None:
        self.tiles, self.modalities = tiles, modalities

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        if self.cache and self.cache.holds(indices):
            return self.cache.read(indices)
        batch = self.tiles.read(self.modalities, indices) | {LABEL: self.tiles.labels(indices)}
        return self.cache.write(indices, batch) if self.cache else batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": None}  # only a forked worker can share it

    def cache_on_disk(self, log: Logger) -> None:
        """Cache the tiles on the local disk as they are read, unless they stay in memory."""
        one_tile = self[np.arange(1)]
        if all(values.nbytes * len(self) <= MAX_CACHED_BYTES for values in one_tile.values()):
            return
        if reason := _reason_not_to_cache(total_bytes(one_tile) * len(self)):
            log.info(f"tiles are decompressed in every epoch, because {reason}.")
        else:
            self.cache = _TileCache(one_tile, len(self))


@dataclass(eq=False)
class TileDataModule(LightningDataModule):
    """The loaders. Only the seed and the epoch decide the order, so a resumed run repeats it."""

    train: TileDataset
    val: TileDataset
    batch_size: int
    seed: int
    current_epoch: Callable[[], int]
    workers: int = 0
    start_method: str | None = None  # of the workers; None is the platform's
    pin_memory: bool = False

    def __post_init__(self) -> None:
        super().__init__()

    def train_dataloader(self) -> DataLoader:
        def shuffled() -> np.ndarray:
            rng = np.random.default_rng([self.seed, self.current_epoch()])
            return rng.permutation(len(self.train))

        return self._loader(self.train, shuffled)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val, lambda: np.arange(len(self.val)))

    def _loader(self, dataset: TileDataset, order: Callable[[], np.ndarray]) -> DataLoader:
        workers = self.workers if dataset.uses_workers else 0
        if workers:
            dataset[np.arange(1)]  # loads what stays in memory once, before the workers fork
        through_cache = workers and dataset.cache
        return (_CacheLoader if through_cache else DataLoader)(
            _CacheFiller(dataset) if through_cache else dataset,
            batch_size=None,
            sampler=_BatchSampler(order, self.batch_size),
            # Without its own generator, a loader would draw from the one that dropout uses.
            generator=torch.Generator(),
            pin_memory=self.pin_memory,
            num_workers=workers,
            persistent_workers=workers > 0,
            prefetch_factor=PREFETCH_FACTOR if workers else None,
            worker_init_fn=_ignore_sigterm,
            multiprocessing_context=self.start_method if workers else None,
        )


@dataclass(frozen=True)
class _BatchSampler:
    """Yields the indices of each batch. `order` is called anew for each epoch."""

    order: Callable[[], np.ndarray]
    batch_size: int

    def __len__(self) -> int:
        return ceil(len(self.order()) / self.batch_size)

    def __iter__(self) -> Iterator[np.ndarray]:
        order = self.order()
        return iter(np.split(order, range(self.batch_size, len(order), self.batch_size)))


def workers_that_fit(workers: int, dataset: TileDataset, batch_size: int) -> int:
    """Return `workers`, or fewer if the shared memory has no room for all their batches."""
    if not workers or dataset.cache or not dataset.uses_workers or not SHARED_MEMORY.is_dir():
        return workers
    batch_bytes = total_bytes(dataset[np.arange(1)]) * min(batch_size, len(dataset))
    spare_batches = shutil.disk_usage(SHARED_MEMORY).free // batch_bytes - 2  # two are in use
    return min(workers, max(0, spare_batches // PREFETCH_FACTOR))


def total_bytes(arrays: Arrays) -> int:
    return sum(values.nbytes for values in arrays.values())


def _ignore_sigterm(worker_id: int) -> None:
    """Slurm signals every process, and a worker's death would keep the job from saving."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class _TileCache:
    """A file for `count` uncompressed tiles like `one_tile`, shared with forked workers.

    The file has no name, so the system frees it however the job ends.
    """

    def __init__(self, one_tile: Arrays, count: int) -> None:
        self._example = one_tile
        self._tile_bytes = total_bytes(one_tile)
        self._file = TemporaryFile()  # noqa: SIM115
        # Reserve the space at once, so that parallel jobs see what is really free.
        os.posix_fallocate(self._file.fileno(), 0, self._tile_bytes * count)
        self._is_cached = np.frombuffer(mmap.mmap(-1, count), dtype=bool)

    def holds(self, indices: np.ndarray) -> bool:
        return bool(self._is_cached[indices].all())

    def read(self, indices: np.ndarray) -> Arrays:
        batch = {
            name: np.empty((len(indices), *values.shape[1:]), values.dtype)
            for name, values in self._example.items()
        }
        for row, index in enumerate(indices):
            os.preadv(self._file.fileno(), _buffers(batch, row), index * self._tile_bytes)
        return batch

    def write(self, indices: np.ndarray, batch: Arrays) -> Arrays:
        """Store a batch, and return it in the contiguous layout that `read` gives."""
        batch = {name: np.ascontiguousarray(values) for name, values in batch.items()}
        for row, index in enumerate(indices):
            size = os.pwritev(self._file.fileno(), _buffers(batch, row), index * self._tile_bytes)
            self._is_cached[index] = size == self._tile_bytes
        return batch


def _buffers(batch: Arrays, row: int) -> list[memoryview]:
    return [values[row : row + 1].data for values in batch.values()]


def _reason_not_to_cache(size: int) -> str | None:
    """Return why the folder for temporary files cannot take `size` bytes, or None if it can."""
    folder = Path(gettempdir()).resolve()
    if not hasattr(os, "posix_fallocate"):
        return "this system cannot reserve a file"
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype == "tmpfs":
        return f"{folder} lies in memory. Set TMPDIR to a local disk"
    if size > MAX_DISK_FRACTION * shutil.disk_usage(folder).free:
        return f"{folder} has no room for {size / 1e9:.1f} GB. Set TMPDIR to a larger local disk"
    return None


@dataclass(frozen=True)
class _CacheFiller(Dataset):
    """What workers run if there is a cache: they fill it, and return only the indices.

    Reading a batch from the cache is quicker than passing it between processes.
    """

    tiles: TileDataset

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        if self.tiles.cache and not self.tiles.cache.holds(indices):
            self.tiles[indices]
        return indices


class _CacheLoader(DataLoader):
    """Reads the batches that its workers have cached, in a thread that stays one batch ahead."""

    dataset: _CacheFiller

    def __iter__(self) -> Any:
        with ThreadPoolExecutor(1) as thread:
            pending = None
            for indices in super().__iter__():
                previous, pending = pending, thread.submit(self._read, indices.numpy())
                if previous:
                    yield previous.result()
            if pending:
                yield pending.result()

    def _read(self, indices: np.ndarray) -> dict[str, torch.Tensor]:
        batch = {name: torch.from_numpy(a) for name, a in self.dataset.tiles[indices].items()}
        return {name: t.pin_memory() for name, t in batch.items()} if self.pin_memory else batch
