"""Reading a tile store: one NetCDF-4 file a task."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from earthadapt.runtime.formats import require_known_format, unreadable
from earthadapt.tiles.handles import shared_handle
from earthadapt.tiles.integrity import check_trailer, checksums_of, digest_of_store, read_checksums
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.prescription import Prescription
from earthadapt.tiles.task_kinds import TASK_KINDS

FORMAT_VERSION = 1
LABEL = "label"
FAULTS = (OSError, RuntimeError, AttributeError, KeyError, IndexError, ValueError)


def as_read(modality: StoredModality, values: np.ndarray) -> np.ndarray:
    """Turn values in source units into float32, and class codes into positions."""
    codes = np.array(modality.codes)
    if not len(codes):
        return values.astype(np.float32, copy=False)
    positions = np.searchsorted(codes, values).clip(max=len(codes) - 1)
    return np.where(codes[positions] == values, positions, MISSING_CLASS)


class TileStore:
    """An open store. Values come as float32 with NaN, and classes as int64 positions with -1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._naming_damage():
            check_trailer(path)
            self._handle = shared_handle(path)
            file = self._file
            require_known_format(path, "tile store", file.format_version, FORMAT_VERSION)
            self._checksums = read_checksums(file)
            self.task_kind: str = file.task_kind
            self.kind = TASK_KINDS[self.task_kind]
            self.tile_size = len(file.dimensions["x"])
            self.lon: np.ndarray = file["lon"][:]
            self.lat: np.ndarray = file["lat"][:]
            # Days since 1970.
            self.date = file["date"][:] if "date" in file.variables else np.full(len(self), np.nan)
            self.modalities = {name: self._describe(name) for name in file.modalities.split()}
            self.label = self._describe(LABEL)

    def __len__(self) -> int:
        return len(self.lon)

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """(rows, bands, y, x) or (rows, bands); class maps, lon, lat and date have no band axis."""
        if name not in self.modalities:
            return {"lon": self.lon, "lat": self.lat, "date": self.date}[name][rows].astype("f4")
        values = self._read_rows(name, rows)
        return as_read(self.modalities[name], values)

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        """(rows, outputs, y, x) or (rows, outputs), whatever the kind. Classes are 0 or 1."""
        values = self._read_rows(LABEL, rows)
        if self.label.categorical:
            hits = np.stack([values == code for code in self.label.codes], axis=1)
            return np.where(hits.any(axis=1, keepdims=True), hits, np.nan).astype(np.float32)
        return values if self.kind.has_several_classes else values[:, None]

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        """Each tile's CRS, and the six coefficients of its affine transform."""
        with self._naming_damage():
            return self._file["crs"][:], self._file["transform"][:]

    def ids(self) -> np.ndarray:
        """For tiles around points: each one's row in the file of points."""
        with self._naming_damage():
            return self._file["id"][:]

    @property
    def source_bands(self) -> dict[str, list[str]] | None:
        """Each layer's bands as its files name them, if it was cut from rasters since 0.3.0."""
        return json.loads(getattr(self._file, "source_bands", "null"))

    def digest(self) -> str:
        with self._naming_damage():
            return digest_of_store(self._file, [*self.modalities, LABEL])

    @property
    def prescribes_splits(self) -> bool:
        return "joins_at_budget" in self._file.variables

    def prescription(self) -> Prescription:
        return Prescription.read(self._file)

    def _read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        variable = self._file[name]
        wanted, order = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        with self._naming_damage(RuntimeError):
            values = np.concatenate([variable[run[0] : run[-1] + 1] for run in runs])
        if self._checksums and (checksums_of(values) != self._checksums[name][wanted]).any():
            raise unreadable(self.path, "tile store", f"values of {name} fail their checksum")
        return values[order]

    @contextmanager
    def _naming_damage(self, faults: Any = FAULTS) -> Iterator[None]:
        try:
            yield
        except faults as error:
            raise unreadable(self.path, "tile store", error) from error

    @property
    def _file(self) -> netCDF4.Dataset:
        return self._handle.file

    def _describe(self, name: str) -> StoredModality:
        variable = self._file[name]
        codes = tuple(np.atleast_1d(getattr(variable, "flag_values", [])).tolist())
        if codes:
            exact = json.loads(getattr(variable, "class_names", "[]"))
            bands = tuple(exact or variable.flag_meanings.split())
        elif f"{name}_band" in variable.dimensions:
            bands = tuple(self._file[f"{name}_band"][:])
        else:
            bands = (name,)
        return StoredModality(
            name,
            channels=len(bands),
            per_pixel="x" in variable.dimensions,
            categorical=bool(codes),
            bands=bands,
            codes=codes,
            units=getattr(variable, "units", ""),
            encodes=getattr(variable, "encodes", ""),
        )
