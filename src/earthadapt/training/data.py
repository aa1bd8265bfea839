"""Tiles kept uncompressed on the local disk. Decompressing them every epoch would starve a GPU.

Batches for Lightning.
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

from earthadapt.tiles.store import LABEL
from earthadapt.tiles.subset import KEEP_IN_MEMORY_BYTES, LabelledTiles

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


SHARED_MEMORY = Path("/dev/shm")  # workers hand their batches over through it
BATCHES_AHEAD = 2  # of each worker


class TileBatches(Dataset):
    """A data set that is indexed by an array of positions, so that one item is a whole batch."""

    worth_workers = True
    cache: TileCache | None = None

    def __init__(self, tiles: LabelledTiles, modalities: Sequence[str]) -> None:
        self.tiles, self.modalities = tiles, modalities

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, positions: np.ndarray) -> Arrays:
        if self.cache:
            return self.cache.read(positions, self._from_store)
        return self._from_store(positions)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": None}  # only a forked worker can share it

    def keep_uncompressed(self, say: Callable[[str], None]) -> None:
        """Keep the tiles on the local disk once they are read, unless they stay in memory."""
        one_tile = self._from_store(np.arange(1))
        if all(each.nbytes * len(self) <= KEEP_IN_MEMORY_BYTES for each in one_tile.values()):
            return
        if obstacle := obstacle_to_caching(bytes_of(one_tile) * len(self)):
            say(f"tiles are decompressed in every epoch, because {obstacle}.")
        else:
            self.cache = TileCache(one_tile, len(self))

    def _from_store(self, positions: np.ndarray) -> Arrays:
        return self.tiles.read(self.modalities, positions) | {LABEL: self.tiles.labels(positions)}


@dataclass(frozen=True)
class CacheFilling(Dataset):
    """For workers, which then hand over positions. Handing over tiles takes longer than reading."""

    batches: TileBatches

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        if self.batches.cache and not self.batches.cache.holds(positions):
            self.batches[positions]
        return positions


class LoaderOfCachedTiles(DataLoader):
    """Reads the batches that its workers have put into the cache, in a thread and one ahead."""

    dataset: CacheFilling

    def __iter__(self) -> Any:
        with ThreadPoolExecutor(1) as thread:
            waiting = None
            for positions in super().__iter__():
                ready, waiting = waiting, thread.submit(self._read, positions.numpy())
                if ready:
                    yield ready.result()
            if waiting:
                yield waiting.result()

    def _read(self, positions: np.ndarray) -> dict[str, torch.Tensor]:
        batch = {name: torch.from_numpy(a) for name, a in self.dataset.batches[positions].items()}
        return {name: t.pin_memory() for name, t in batch.items()} if self.pin_memory else batch


@dataclass(frozen=True)
class Positions:
    """The positions of each batch, in the order that holds when an epoch begins."""

    order: Callable[[], np.ndarray]
    batch_size: int

    def __len__(self) -> int:
        return ceil(len(self.order()) / self.batch_size)

    def __iter__(self) -> Iterator[np.ndarray]:
        order = self.order()
        return iter(np.split(order, range(self.batch_size, len(order), self.batch_size)))


@dataclass(eq=False)
class EpochBatches(LightningDataModule):
    """Each epoch's batches. Only the seed and epoch decide them, so a resumed run repeats them."""

    train: TileBatches
    val: TileBatches
    batch_size: int
    seed: int
    current_epoch: Callable[[], int]
    workers: int = 0
    start_method: str | None = None  # of the workers; None is the platform's
    pinned: bool = False

    def __post_init__(self) -> None:
        super().__init__()

    def train_dataloader(self) -> DataLoader:
        def shuffled() -> np.ndarray:
            shuffler = np.random.default_rng([self.seed, self.current_epoch()])
            return shuffler.permutation(len(self.train))

        return self._loader(self.train, shuffled)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val, lambda: np.arange(len(self.val)))

    def _loader(self, dataset: TileBatches, order: Callable[[], np.ndarray]) -> DataLoader:
        workers = self.workers if dataset.worth_workers else 0
        if workers:
            dataset[np.arange(1)]  # what stays in memory is read now, and not by each worker
        through_cache = workers and dataset.cache
        return (LoaderOfCachedTiles if through_cache else DataLoader)(
            CacheFilling(dataset) if through_cache else dataset,
            batch_size=None,
            sampler=Positions(order, self.batch_size),
            # Its own, or every loader would draw from the stream that dropout uses.
            generator=torch.Generator(),
            pin_memory=self.pinned,
            num_workers=workers,
            persistent_workers=workers > 0,
            prefetch_factor=BATCHES_AHEAD if workers else None,
            worker_init_fn=_outlast_a_sigterm,
            multiprocessing_context=self.start_method if workers else None,
        )


def workers_that_fit(wanted: int, dataset: TileBatches, batch_size: int) -> int:
    """Return as many of the wanted workers as the shared memory has room for."""
    if not wanted or dataset.cache or not dataset.worth_workers or not SHARED_MEMORY.is_dir():
        return wanted
    batch_bytes = bytes_of(dataset[np.arange(1)]) * min(batch_size, len(dataset))
    waiting = shutil.disk_usage(SHARED_MEMORY).free // batch_bytes - 2  # two are in use
    return min(wanted, max(0, waiting // BATCHES_AHEAD))


def _outlast_a_sigterm(_: int) -> None:
    """Slurm signals every process, and a worker's death would keep the job from saving."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
