"""Reading and writing an archive: a zip of single-band GeoTIFFs, with index.csv and a README."""

import csv
import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from io import StringIO
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import MemoryFile

from earthadapt.runtime.formats import require_known_format, unreadable

FORMAT_VERSION = 1
INDEX, README = "index.csv", "README.md"
LABELS, CLASSES = "labels/labels.tif", "labels/classes.json"


class Raster(NamedTuple):
    values: np.ndarray  # (y, x) float32, with NaN for no data
    crs: CRS
    transform: Affine


class ArchiveEntry(NamedTuple):
    sensor: str
    date: date
    band: str

    @property
    def file(self) -> str:
        return f"{self.sensor}/{self.date}_{self.band}.tif"


class Labels(NamedTuple):
    raster: Raster
    classes: dict[int, str]


@dataclass(frozen=True)
class Archive:
    """An archive that is unpacked in a folder."""

    folder: Path
    entries: tuple[ArchiveEntry, ...]  # by sensor, date and band

    @classmethod
    def unpack(cls, path: Path, folder: Path, with_labels: bool) -> Self:
        shutil.rmtree(folder, ignore_errors=True)
        try:
            with ZipFile(path) as packed:
                require_known_format(path, "archive", int(packed.comment), FORMAT_VERSION)
                hidden = () if with_labels else (LABELS, CLASSES)
                packed.extractall(
                    folder, [name for name in packed.namelist() if name not in hidden]
                )
            rows = list(csv.DictReader((folder / INDEX).read_text("utf-8").splitlines()))
        except (BadZipFile, ValueError, FileNotFoundError) as error:
            raise unreadable(path, "archive", error) from error
        entries = (
            ArchiveEntry(row["sensor"], date.fromisoformat(row["date"]), row["band"])
            for row in rows
        )
        return cls(folder, tuple(entries))

    def read(self, entry: ArchiveEntry) -> Raster:
        return _read(self.folder / entry.file)

    @property
    def readme(self) -> str:
        return (self.folder / README).read_text("utf-8")

    def labels(self) -> Labels | None:
        if not (self.folder / LABELS).exists():
            return None
        classes = json.loads((self.folder / CLASSES).read_bytes())
        return Labels(_read(self.folder / LABELS), {int(code): classes[code] for code in classes})


def write_archive(
    path: Path, readme: str, rasters: Iterable[tuple[ArchiveEntry, Raster]], labels: Labels | None
) -> list[ArchiveEntry]:
    with ZipFile(path, "w") as packed:

        def add(name: str, content: str | bytes) -> None:
            # Undated, so that nothing tells an altered file from its neighbours.
            member = ZipInfo(name)
            member.external_attr = 0o644 << 16
            packed.writestr(member, content)

        packed.comment, entries = str(FORMAT_VERSION).encode(), []
        for entry, raster in rasters:
            add(entry.file, _encoded(raster))
            entries.append(entry)
        index = StringIO()
        rows = [("file", *ArchiveEntry._fields), *((each.file, *each) for each in sorted(entries))]
        csv.writer(index, lineterminator="\n").writerows(rows)
        add(INDEX, index.getvalue())
        add(README, readme)
        if labels:
            add(LABELS, _encoded(labels.raster))
            add(CLASSES, json.dumps(labels.classes))
    return entries


def _read(path: Path) -> Raster:
    with rasterio.open(path) as raster:
        return Raster(raster.read(1), raster.crs, raster.transform)


def _encoded(raster: Raster) -> bytes:
    height, width = raster.values.shape
    grid: Mapping = {
        "width": width,
        "height": height,
        "crs": raster.crs,
        "transform": raster.transform,
    }
    with MemoryFile() as file:
        options = {"count": 1, "dtype": "float32", "nodata": np.nan, "compress": "deflate"}
        with file.open(driver="GTiff", **grid, **options) as written:
            written.write(raster.values.astype(np.float32), 1)
        return file.read()
