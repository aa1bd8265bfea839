"""GEO-Bench's m-EuroSAT: an HDF5 file a chip, without positions.

The files' attributes and task_specs.pkl are pickles, which could run any code. Neither is read.
"""

import json
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from earthadapt.sources.datasets.chip import Chip
from earthadapt.sources.datasets.files import damaged, reading
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

PARTITION = "0.20x_train_partition.json"  # EarthShift's: a fifth of the training chips
SPLITS = {"train": TRAIN, "valid": VAL, "test": RANDOM_TEST}
BANDS = {
    "image": ("04 - Red", "03 - Green", "02 - Blue"),
    "red_edge": ("05 - Vegetation Red Edge",),
}


def chips(folder: Path) -> list[Chip]:
    folder /= "m-eurosat"
    labels, partition = folder / "label_map.json", folder / PARTITION
    with reading(labels):
        by_class = json.loads(labels.read_bytes())
        code_of = {name: int(code) for code, names in by_class.items() for name in names}
    with reading(partition):
        by_split = json.loads(partition.read_bytes())
        listed = [(name, split) for key, split in SPLITS.items() for name in sorted(by_split[key])]
    if unlabelled := [name for name, _ in listed if name not in code_of]:
        name = unlabelled[0]
        raise damaged(labels, f"it gives no class for {name}")
    return [
        Chip(name, split, partial(_images, folder / f"{name}.hdf5"), [code_of[name]])
        for name, split in listed
    ]


def _images(path: Path) -> dict[str, np.ndarray]:
    # Without a lock, which read-only and network folders may refuse.
    with reading(path), h5py.File(path, "r", locking=False) as file:
        return {name: np.stack([file[band][:, :] for band in BANDS[name]]) for name in BANDS}
