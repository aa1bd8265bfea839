"""GEO-Bench-2's subset of BigEarthNet v2: one file in the Tortilla format.

A Tortilla starts with two magic bytes, then the offset and length of a Parquet table of its
members. Here each member is a Tortilla again, with a GeoTIFF from each satellite.
"""

from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from affine import Affine
from pyarrow import BufferReader, parquet

from earthadapt.sources.datasets.chip import Chip, Footprint
from earthadapt.sources.datasets.files import decode_bands, reading
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

FILE = "geobench_benv2.tortilla"
MAGIC = (b"#y", b"WX")
SPLITS = {"train": TRAIN, "validation": VAL, "test": RANDOM_TEST}
# Each modality's member, its number of bands, and those to keep. B01 and B09 are left out.
# The radar is written as VH, VV, although GEO-Bench-2's loader names the two the other way round.
MEMBERS = {"image": ("s2", 12, [1, 2, 3, 4, 5, 6, 7, 8, 10, 11]), "radar": ("s1", 2, [1, 0])}


def chips(folder: Path) -> list[Chip]:
    path = folder / FILE
    with reading(path), path.open("rb") as file:
        rows = (row for row in _members(file, 0) if row["tortilla:data_split"] in SPLITS)
        return [_chip(path, row) for row in rows]


def _chip(path: Path, row: dict[str, Any]) -> Chip:
    # The optical GeoTIFF keeps the transform of its 60 m band, so the table's is used.
    transform = Affine.from_gdal(*row["stac:geotransform"])
    day = row["patch_id"].split("_")[2]
    return Chip(
        row["patch_id"],
        SPLITS[row["tortilla:data_split"]],
        partial(_images, path, row["tortilla:offset"]),
        row["labels"],
        footprint=Footprint(row["stac:crs"], transform, *row["stac:raster_shape"]),
        date=float(days_since_1970(f"{day[:4]}-{day[4:6]}-{day[6:8]}")),
    )


def _images(path: Path, start: int) -> dict[str, np.ndarray]:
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
