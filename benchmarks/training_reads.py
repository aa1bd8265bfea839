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
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import EpochBatches, TileBatches
from tests.support.release import made_up_arrays, split_data, write_arrays

TARGET, BATCH_SIZE, EPOCHS = 5, 64, 3


def realistic_store(folder: Path) -> TileStore:
    arrays = made_up_arrays(TASK, TILES, SIZE) | realistic_maps()
    (folder / TASK).mkdir()
    write_arrays(folder / TASK / f"{TASK}.h5", arrays)
    (folder / TASK / f"{TASK}_split_data.json").write_text(json.dumps(split_data(arrays)))
    import_release(folder, TASK, folder / "store.nc")
    return TileStore(folder / "store.nc")


def loader_of(store: TileStore, workers: int, cached: bool) -> DataLoader:
    batches = TileBatches(LabelledTiles(store, np.arange(TILES)), list(store.modalities))
    if cached:
        batches.keep_uncompressed(sys.exit)
    return EpochBatches(batches, batches, BATCH_SIZE, 0, lambda: 0, workers).train_dataloader()


def seconds_of_an_epoch(loader: DataLoader) -> float:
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
            _, *later = ([*map(seconds_of_an_epoch, loaders)] for _ in range(1 + EPOCHS))
            slow, fast = (1e3 * median(each) / TILES for each in zip(*later, strict=True))
            equal = all(
                np.array_equal(theirs[name], ours[name], equal_nan=True)
                for theirs, ours in zip(*loaders, strict=True)
                for name in theirs
            )
            print(
                f"{workers} workers: {slow:.1f} ms a tile from the store, {fast:.2f} ms from the "
                f"cache: {slow / fast:.1f} times, with {'equal' if equal else 'other'} values"
            )
            missed |= slow / fast < TARGET or not equal
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
