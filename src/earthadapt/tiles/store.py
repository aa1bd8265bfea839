"""Reading a tile store: one NetCDF-4 file a task."""

import os
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from earthadapt.runtime.formats import require_known_format, unreadable
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality

FORMAT_VERSION = 1
LABEL = "label"


class TileStore:
    """Continuous values come as float32 with NaN, classes as int64 positions with -1."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle: tuple[int, netCDF4.Dataset] | None = None
        try:
            file = self._file
            require_known_format(path, "tile store", file.format_version, FORMAT_VERSION)
            self.task_kind: str = file.task_kind
            self.tile_size = len(file.dimensions["x"])
            self.lon: np.ndarray = file["lon"][:]
            self.lat: np.ndarray = file["lat"][:]
            self.modalities = {name: self._describe(name) for name in file.modalities.split()}
            self.label = self._describe(LABEL)
        except (OSError, AttributeError, KeyError, IndexError) as error:
            raise unreadable(path, "tile store", error) from error

    def __len__(self) -> int:
        return len(self.lon)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None}

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """(rows, bands, y, x) or (rows, bands); class maps have no band axis."""
        values = self._read_rows(name, rows)
        codes = np.array(self.modalities[name].codes)
        if not len(codes):
            return values
        positions = np.searchsorted(codes, values).clip(max=len(codes) - 1)
        return np.where(codes[positions] == values, positions, MISSING_CLASS)

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        """(rows, outputs, y, x) or (rows, outputs), whatever the task's kind."""
        values = self._read_rows(LABEL, rows)
        return values if self.task_kind == "multilabel" else values[:, None]

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        """Each tile's CRS, and the six coefficients of its affine transform."""
        return self._file["crs"][:], self._file["transform"][:]

    def _read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        variable = self._file[name]
        wanted, order = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        return np.concatenate([variable[run[0] : run[-1] + 1] for run in runs])[order]

    @property
    def _file(self) -> netCDF4.Dataset:
        # An HDF5 handle inherited across a fork gives wrong values.
        if self._handle is None or self._handle[0] != os.getpid():
            file = netCDF4.Dataset(self.path)
            file.set_auto_mask(False)
            self._handle = os.getpid(), file
        return self._handle[1]

    def _describe(self, name: str) -> StoredModality:
        variable = self._file[name]
        codes = tuple(np.atleast_1d(getattr(variable, "flag_values", [])).tolist())
        if codes:
            bands = tuple(variable.flag_meanings.split())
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
