"""The archive format: a zip of single-band GeoTIFFs, with index.csv, a README and perhaps labels.

`building.py` writes archives. The jobs of both benchmarks unpack them.
"""

import csv
import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple, Self
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np
import rasterio
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import MemoryFile

from earthadapt.runtime.formats import require_known_format, unreadable_error

FORMAT_VERSION = 1
INDEX = "index.csv"
README = "README.md"
LABELS, CLASSES = "labels/labels.tif", "labels/classes.json"


class Raster(NamedTuple):
    """One band, with its georeferencing."""

    values: np.ndarray  # (y, x) float32, with NaN for no data
    crs: CRS
    transform: Affine


class ArchiveEntry(NamedTuple):
    """The name of one raster. The fields are columns of index.csv."""

    sensor: str
    date: date
    band: str

    @property
    def scene(self) -> tuple[Any, ...]:
        return self.sensor, self.date

    @property
    def file(self) -> str:
        return f"{self.sensor}/{self.date}_{self.band}.tif"


class Labels(NamedTuple):
    """A class map of the site, with the name of each code."""

    raster: Raster
    classes: dict[int, str]


@dataclass(frozen=True)
class Archive:
    """An archive that is unpacked in a folder."""

    folder: Path
    entries: tuple[ArchiveEntry, ...]  # sorted by sensor, date and band

    @classmethod
    def unpack(cls, path: Path, folder: Path, with_labels: bool) -> Self:
        """Unpack the zip file at `path` into `folder`, which is emptied first."""
        shutil.rmtree(folder, ignore_errors=True)
        try:
            with ZipFile(path) as zip_file:
                require_known_format(path, "archive", int(zip_file.comment), FORMAT_VERSION)
                hidden = () if with_labels else (LABELS, CLASSES)
                names = [name for name in zip_file.namelist() if name not in hidden]
                zip_file.extractall(folder, names)
            rows = list(csv.DictReader((folder / INDEX).read_text("utf-8").splitlines()))
        except (BadZipFile, ValueError, FileNotFoundError) as error:
            raise unreadable_error(path, "archive", error) from error
        entries = (
            ArchiveEntry(row["sensor"], date.fromisoformat(row["date"]), row["band"])
            for row in rows
        )
        return cls(folder, tuple(entries))

    def read(self, entry: ArchiveEntry) -> Raster:
        return _read_geotiff(self.folder / entry.file)

    @property
    def readme(self) -> str:
        return (self.folder / README).read_text("utf-8")

    def labels(self) -> Labels | None:
        if not (self.folder / LABELS).exists():
            return None
        classes = json.loads((self.folder / CLASSES).read_bytes())
        raster = _read_geotiff(self.folder / LABELS)
        return Labels(raster, {int(code): name for code, name in classes.items()})


def write_archive(
    path: Path, readme: str, rasters: Iterable[tuple[ArchiveEntry, Raster]], labels: Labels | None
) -> list[ArchiveEntry]:
    """Write an archive, one raster at a time, and return its entries."""
    with ZipFile(path, "w") as zip_file:

        def add(name: str, content: str | bytes) -> None:
            # Undated, so that nothing tells an altered file from its neighbours.
            member = ZipInfo(name)
            member.external_attr = 0o644 << 16
            zip_file.writestr(member, content)

        zip_file.comment = str(FORMAT_VERSION).encode()
        entries = []
        for entry, raster in rasters:
            add(entry.file, _to_geotiff(raster))
            entries.append(entry)
        index = StringIO()
        rows = [(entry.file, *entry) for entry in sorted(entries)]
        csv.writer(index, lineterminator="\n").writerows([("file", *ArchiveEntry._fields), *rows])
        add(INDEX, index.getvalue())
        add(README, readme)
        if labels:
            add(LABELS, _to_geotiff(labels.raster))
            add(CLASSES, json.dumps(labels.classes))
    return entries


def _read_geotiff(path: Path) -> Raster:
    with rasterio.open(path) as raster:
        return Raster(raster.read(1), raster.crs, raster.transform)


def _to_geotiff(raster: Raster) -> bytes:
    height, width = raster.values.shape
    grid = {"width": width, "height": height, "crs": raster.crs, "transform": raster.transform}
    options = {"count": 1, "dtype": "float32", "nodata": np.nan, "compress": "deflate"}
    with MemoryFile() as file:
        with file.open(driver="GTiff", **grid, **options) as dataset:
            dataset.write(raster.values.astype(np.float32), 1)
        return file.read()
