"""GEO-Bench's m-EuroSAT: an HDF5 file a chip, without positions.

The files' attributes and task_specs.pkl are pickles, which could run any code. Neither is read.

GEO-Bench-2's subset of BigEarthNet v2: one file in the Tortilla format.

A Tortilla starts with two magic bytes, then the offset and length of a Parquet table of its
members. Here each member is a Tortilla again, with a GeoTIFF from each satellite.
"""

import json
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from affine import Affine
from pyarrow import BufferReader, parquet

from earthadapt.sources.datasets.chips import Chip, Footprint, damaged, decode_bands, reading
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

PARTITION = "0.20x_train_partition.json"  # EarthShift's: a fifth of the training chips
EUROSAT_SPLITS = {"train": TRAIN, "valid": VAL, "test": RANDOM_TEST}
BANDS = {
    "image": ("04 - Red", "03 - Green", "02 - Blue"),
    "red_edge": ("05 - Vegetation Red Edge",),
}


def eurosat_chips(folder: Path) -> list[Chip]:
    folder /= "m-eurosat"
    labels, partition = folder / "label_map.json", folder / PARTITION
    with reading(labels):
        by_class = json.loads(labels.read_bytes())
        code_of = {name: int(code) for code, names in by_class.items() for name in names}
    with reading(partition):
        by_split = json.loads(partition.read_bytes())
        listed = [
            (name, split) for key, split in EUROSAT_SPLITS.items() for name in sorted(by_split[key])
        ]
    if unlabelled := [name for name, _ in listed if name not in code_of]:
        name = unlabelled[0]
        raise damaged(labels, f"it gives no class for {name}")
    return [
        Chip(name, split, partial(_eurosat_images, folder / f"{name}.hdf5"), [code_of[name]])
        for name, split in listed
    ]


def _eurosat_images(path: Path) -> dict[str, np.ndarray]:
    # Without a lock, which read-only and network folders may refuse.
    with reading(path), h5py.File(path, "r", locking=False) as file:
        return {name: np.stack([file[band][:, :] for band in BANDS[name]]) for name in BANDS}


FILE = "geobench_benv2.tortilla"
MAGIC = (b"#y", b"WX")
BIGEARTHNET_SPLITS = {"train": TRAIN, "validation": VAL, "test": RANDOM_TEST}
# Each modality's member, its number of bands, and those to keep. B01 and B09 are left out.
# The radar is written as VH, VV, although GEO-Bench-2's loader names the two the other way round.
MEMBERS = {"image": ("s2", 12, [1, 2, 3, 4, 5, 6, 7, 8, 10, 11]), "radar": ("s1", 2, [1, 0])}


def bigearthnet_chips(folder: Path) -> list[Chip]:
    path = folder / FILE
    with reading(path), path.open("rb") as file:
        rows = (
            row for row in _members(file, 0) if row["tortilla:data_split"] in BIGEARTHNET_SPLITS
        )
        return [_chip(path, row) for row in rows]


def _chip(path: Path, row: dict[str, Any]) -> Chip:
    # The optical GeoTIFF keeps the transform of its 60 m band, so the table's is used.
    transform = Affine.from_gdal(*row["stac:geotransform"])
    day = row["patch_id"].split("_")[2]
    return Chip(
        row["patch_id"],
        BIGEARTHNET_SPLITS[row["tortilla:data_split"]],
        partial(_bigearthnet_images, path, row["tortilla:offset"]),
        row["labels"],
        footprint=Footprint(row["stac:crs"], transform, *row["stac:raster_shape"]),
        date=float(days_since_1970(f"{day[:4]}-{day[4:6]}-{day[6:8]}")),
    )


def _bigearthnet_images(path: Path, start: int) -> dict[str, np.ndarray]:
    images = {}
    with reading(path), path.open("rb") as file:
        members = {row["tortilla:id"]: row for row in _members(file, start)}
        for name, (member, count, kept) in MEMBERS.items():
            row = members[member]
            content = _bytes(file, start + row["tortilla:offset"], row["tortilla:length"])
            images[name] = decode_bands(BytesIO(content), count)[kept]
    return images


def _members(file: BinaryIO, start: int) -> list[dict[str, Any]]:
    header = _bytes(file, start, 18)
    if header[:2] not in MAGIC:
        raise ValueError(f"no Tortilla starts at byte {start}")
    offset, length = (int.from_bytes(part, "little") for part in (header[2:10], header[10:]))
    table = parquet.ParquetFile(BufferReader(_bytes(file, start + offset, length)))
    return table.read(use_threads=False).to_pylist()


def _bytes(file: BinaryIO, start: int, length: int) -> bytes:
    if start + length > file.seek(0, 2):
        raise ValueError("the file is cut short")
    file.seek(start)
    return file.read(length)
