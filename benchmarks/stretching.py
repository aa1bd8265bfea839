"""A made-up release with more tiles than would fit in memory."""

import json
from pathlib import Path

import h5py
import numpy as np

from tests.support.release import split_lists, write_release


def write_long_release(folder: Path, task: str, count: int, sparse_chunks: int = 0) -> Path:
    """Write a release of `count` tiles, which repeat 20 made-up ones.

    With `sparse_chunks`, images are stored in HDF5 chunks of that many tiles. Only the first band
    of the first such tiles is written, and the rest reads as zeros.
    """
    path = write_release(folder, [task], count=20) / task / f"{task}.h5"
    with h5py.File(path) as file:
        arrays = {name: (dataset[:], dataset.dtype) for name, dataset in file.items()}
    rows = np.arange(count) % 20
    with h5py.File(path, "w") as file:
        for name, (values, dtype) in arrays.items():
            shape = (count, *values.shape[1:])
            if values.ndim < 4:
                file.create_dataset(name, data=values[rows], dtype=dtype, compression="gzip")
            elif sparse_chunks:
                chunks = (sparse_chunks, 1, 8, 8)
                dataset = file.create_dataset(name, shape, dtype, chunks=chunks, compression="gzip")
                dataset[:sparse_chunks, 0] = values[rows[:sparse_chunks], 0]
            else:
                dataset = file.create_dataset(name, shape, dtype)
                for row, source in enumerate(rows):
                    dataset[row] = values[source]
    splits = path.with_name(f"{task}_split_data.json")
    splits.write_text(json.dumps(json.loads(splits.read_text()) | split_lists(count)))
    return folder
