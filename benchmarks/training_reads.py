"""Reading an epoch of `jt` batches: from the uncompressed cache against the tile store.

Run `python -m benchmarks.training_reads`. It exits with 1 if the ratio misses its target, or a
value differs.
"""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.store_reads import SIZE, TASK, TILES, realistic_maps
from earthadapt.cli.app import import_release
from earthadapt.runtime.logs import logger
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import TileDataModule, TileDataset
from tests.support.release import made_up_arrays, split_data, write_arrays

TARGET = 5
BATCH_SIZE = 64
EPOCHS = 3


def realistic_store(folder: Path) -> TileStore:
    arrays = made_up_arrays(TASK, TILES, SIZE) | realistic_maps()
    (folder / TASK).mkdir()
    write_arrays(folder / TASK / f"{TASK}.h5", arrays)
    (folder / TASK / f"{TASK}_split_data.json").write_text(json.dumps(split_data(arrays)))
    import_release(folder, TASK, folder / "store.nc")
    return TileStore(folder / "store.nc")


def loader_of(store: TileStore, workers: int, cached: bool) -> DataLoader:
    batches = TileDataset(LabelledTiles(store, np.arange(TILES)), list(store.modalities))
    if cached:
        batches.cache_on_disk(logger)
        if not batches.cache:
            sys.exit("The tiles could not be cached. Set TMPDIR to a large local disk.")
    return TileDataModule(batches, batches, BATCH_SIZE, 0, lambda: 0, workers).train_dataloader()


def time_epoch(loader: DataLoader) -> float:
    started = perf_counter()
    for _ in loader:
        pass
    return perf_counter() - started


def main() -> int:
    missed = False
    with TemporaryDirectory() as folder:
        store = realistic_store(Path(folder))
        for workers in (0, 4):
            loaders = [loader_of(store, workers, cached) for cached in (False, True)]
            epochs = [[time_epoch(loader) for loader in loaders] for _ in range(1 + EPOCHS)]
            # The first epoch fills the cache.
            slow, fast = (1e3 * median(times) / TILES for times in zip(*epochs[1:], strict=True))
            equal = all(
                np.array_equal(from_store[name], from_cache[name], equal_nan=True)
                for from_store, from_cache in zip(*loaders, strict=True)
                for name in from_store
            )
            print(
                f"{workers} workers: {slow:.1f} ms a tile from the store, {fast:.2f} ms from the "
                f"cache: {slow / fast:.1f} times, with {'equal' if equal else 'other'} values"
            )
            missed |= slow / fast < TARGET or not equal
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
