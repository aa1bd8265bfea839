"""The readers of GEO-Bench's m-EuroSAT and GEO-Bench-2's subset of BigEarthNet v2.

m-EuroSAT has an HDF5 file for each chip. Their attributes and task_specs.pkl are pickles, which
could run any code, so neither is read. BigEarthNet is one file in the Tortilla format, whose
members are Tortillas again, with a GeoTIFF from each satellite.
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

from earthadapt.sources.datasets.chips import Chip, Footprint, blame_file, damage_error, read_bands
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

EUROSAT_PARTITION = "0.20x_train_partition.json"  # a fifth of training, as in EarthShift
EUROSAT_SPLITS = {"train": TRAIN, "valid": VAL, "test": RANDOM_TEST}
EUROSAT_BANDS = {
    "image": ("04 - Red", "03 - Green", "02 - Blue"),
    "red_edge": ("05 - Vegetation Red Edge",),
}

BIGEARTHNET_FILE = "geobench_benv2.tortilla"
TORTILLA_MAGIC = (b"#y", b"WX")
BIGEARTHNET_SPLITS = {"train": TRAIN, "validation": VAL, "test": RANDOM_TEST}
# Each modality's member, its number of bands, and those to keep. B01 and B09 are left out.
# The radar is written as VH, VV, although GEO-Bench-2's loader names the two the other way round.
MEMBERS = {"image": ("s2", 12, [1, 2, 3, 4, 5, 6, 7, 8, 10, 11]), "radar": ("s1", 2, [1, 0])}


def eurosat_chips(folder: Path) -> list[Chip]:
    """List m-EuroSAT's chips, which have one class each and no positions."""
    folder /= "m-eurosat"
    labels, partition = folder / "label_map.json", folder / EUROSAT_PARTITION
    with blame_file(labels):
        by_class = json.loads(labels.read_bytes())
        code_of = {name: int(code) for code, names in by_class.items() for name in names}
    with blame_file(partition):
        by_split = json.loads(partition.read_bytes())
        names = {split: sorted(by_split[key]) for key, split in EUROSAT_SPLITS.items()}
    chips = []
    for split in names:
        for name in names[split]:
            if name not in code_of:
                raise damage_error(labels, f"it gives no class for {name}")
            images = partial(_eurosat_images, folder / f"{name}.hdf5")
            chips.append(Chip(name, split, images, [code_of[name]]))
    return chips


def _eurosat_images(path: Path) -> dict[str, np.ndarray]:
    # Without a lock, which read-only and network folders may refuse.
    with blame_file(path), h5py.File(path, "r", locking=False) as file:
        return {
            name: np.stack([file[band][:, :] for band in bands])
            for name, bands in EUROSAT_BANDS.items()
        }


def bigearthnet_chips(folder: Path) -> list[Chip]:
    """List BigEarthNet's chips, which have several classes each."""
    path = folder / BIGEARTHNET_FILE
    with blame_file(path), path.open("rb") as file:
        return [
            _bigearthnet_chip(path, row)
            for row in _read_members(file, 0)
            if row["tortilla:data_split"] in BIGEARTHNET_SPLITS
        ]


def _bigearthnet_chip(path: Path, row: dict[str, Any]) -> Chip:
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
    with blame_file(path), path.open("rb") as file:
        members = {row["tortilla:id"]: row for row in _read_members(file, start)}
        for name, (member, count, bands) in MEMBERS.items():
            row = members[member]
            content = _read_range(file, start + row["tortilla:offset"], row["tortilla:length"])
            images[name] = read_bands(BytesIO(content), count)[bands]
    return images


def _read_members(file: BinaryIO, start: int) -> list[dict[str, Any]]:
    """Return the table of members of the Tortilla at byte `start`.

    A Tortilla begins with two magic bytes, then the offset and length of that Parquet table.
    """
    header = _read_range(file, start, 18)
    if header[:2] not in TORTILLA_MAGIC:
        raise ValueError(f"no Tortilla starts at byte {start}")
    offset, length = (int.from_bytes(part, "little") for part in (header[2:10], header[10:]))
    table = parquet.ParquetFile(BufferReader(_read_range(file, start + offset, length)))
    return table.read(use_threads=False).to_pylist()


def _read_range(file: BinaryIO, start: int, length: int) -> bytes:
    if start + length > file.seek(0, 2):
        raise ValueError("the file is cut short")
    file.seek(start)
    return file.read(length)
