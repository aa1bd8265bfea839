"""Reading a tile store: one NetCDF-4 file that holds all the tiles of a task.

`writer` writes the file. Each tile of each variable has a checksum, so a job verifies the tiles
that it reads and never has to read the others. The store's digest is made from those checksums. A
store may also hold the splits that its source has defined.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self
from weakref import WeakValueDictionary, finalize
from zlib import crc32

import netCDF4
import numpy as np

from earthadapt.runtime.formats import require_known_format, unreadable_error
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import TRAIN, smallest_budgets
from earthadapt.tiles.task_kinds import TASK_KINDS

FORMAT_VERSION = 1
LABEL = "label"
CHUNK_CACHE_BYTES = 1 << 20
READ_ERRORS = (OSError, RuntimeError, AttributeError, KeyError, IndexError, ValueError)
IN_NO_SPLIT = -1
NO_ROWS = np.empty(0, dtype=int)  # a store that is only tested on has no training rows
CHECKSUM_GROUP = "checksums"
IGNORED_ATTRIBUTES = ("units", "_FillValue")  # no model depends on these, so the digest omits them
BYTES_PER_READ = 1 << 22
# HDF5 can loop for ever on a damaged table of strings. Those lie near the ends of the file, so the
# ends get a checksum that is read first. It follows HDF5's last byte, and other programs ignore it.
END_BYTES = 1 << 24
TRAILER_MARK = b"earthadapt-crc32"
TRAILER_BYTES = len(TRAILER_MARK) + 4
Checksums = Mapping[str, np.ndarray]  # by variable: (tile,)
_handles: WeakValueDictionary[tuple[int, int], "_Handle"] = WeakValueDictionary()  # by inode


class TileStore:
    """An open tile store, whose tiles are addressed by row.

    `modalities` and `label` describe the variables. `lon` and `lat` hold each tile's centre or
    point in WGS 84, and `date` its days since 1970. A damaged file raises a `UserError`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_errors():
            _verify_trailer(path)
            self._handle = _shared_handle(path)
            file = self._file
            require_known_format(path, "tile store", file.format_version, FORMAT_VERSION)
            self._checksums = _read_checksums(file)
            self.task_kind: str = file.task_kind
            self.kind = TASK_KINDS[self.task_kind]
            self.tile_size = len(file.dimensions["x"])
            self.lon: np.ndarray = file["lon"][:]
            self.lat: np.ndarray = file["lat"][:]
            self.date = file["date"][:] if "date" in file.variables else np.full(len(self), np.nan)
            self.modalities = {name: self._describe(name) for name in file.modalities.split()}
            self.label = self._describe(LABEL)

    def __len__(self) -> int:
        return len(self.lon)

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return a modality, of shape (rows, bands, y, x), or (rows, bands) if it is per tile.

        Numbers are float32 with NaN for no data, and classes are int64 indices with -1. Classes,
        `lon`, `lat` and `date` have no band axis.
        """
        if name not in self.modalities:
            return {"lon": self.lon, "lat": self.lat, "date": self.date}[name][rows].astype("f4")
        return decode_values(self.modalities[name], self._read_rows(name, rows))

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the labels, (rows, outputs, y, x) or (rows, outputs). Classes are one-hot."""
        values = self._read_rows(LABEL, rows)
        if self.label.categorical:
            hits = np.stack([values == code for code in self.label.codes], axis=1)
            return np.where(hits.any(axis=1, keepdims=True), hits, np.nan).astype(np.float32)
        return values if self.kind.has_several_classes else values[:, None]

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each tile's CRS, and its affine transform, of shape (tiles, 6)."""
        with self._translate_errors():
            return self._file["crs"][:], self._file["transform"][:]

    def ids(self) -> np.ndarray:
        """Return each tile's id in the file of points. Only tiles around points have ids."""
        with self._translate_errors():
            return self._file["id"][:]

    @property
    def source_bands(self) -> dict[str, list[str]] | None:
        """Each layer's bands as its rasters name them. Other stores, and old ones, have None."""
        return json.loads(getattr(self._file, "source_bands", "null"))

    def digest(self) -> str:
        """Return a hash of the store's values. A store without checksums is read in full for it."""
        file = self._file
        with self._translate_errors():
            if CHECKSUM_GROUP in file.groups:
                return file[CHECKSUM_GROUP].digest
            names = [*self.modalities, LABEL]
            return _compute_digest(file, {name: _compute_checksums(file[name]) for name in names})

    @property
    def holds_chips(self) -> bool:
        """Whether its tiles are whole image files, which the variable `chip` names."""
        return "chip" in self._file.variables and "chip" not in self.modalities

    @property
    def holds_plots(self) -> bool:
        """Whether a label describes a point of its tile, and not the whole tile."""
        return "id" in self._file.variables and not self.holds_chips

    @property
    def has_predefined_splits(self) -> bool:
        return "joins_at_budget" in self._file.variables

    def predefined_splits(self) -> "PredefinedSplits":
        return PredefinedSplits.read(self._file)

    def _read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        variable = self._file[name]
        unique, order = np.unique(rows, return_inverse=True)
        # One read for each run of consecutive rows.
        runs = np.split(unique, np.flatnonzero(np.diff(unique) > 1) + 1)
        with self._translate_errors(RuntimeError):
            values = np.concatenate([variable[run[0] : run[-1] + 1] for run in runs])
        if self._checksums and (tile_checksums(values) != self._checksums[name][unique]).any():
            raise unreadable_error(self.path, "tile store", f"values of {name} fail their checksum")
        return values[order]

    @contextmanager
    def _translate_errors(self, errors: Any = READ_ERRORS) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise unreadable_error(self.path, "tile store", error) from error

    @property
    def _file(self) -> netCDF4.Dataset:
        return self._handle.file

    def _describe(self, name: str) -> StoredModality:
        variable = self._file[name]
        codes = tuple(np.atleast_1d(getattr(variable, "flag_values", [])).tolist())
        if codes:
            class_names = json.loads(getattr(variable, "class_names", "[]"))
            bands = tuple(class_names or variable.flag_meanings.split())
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


def decode_values(modality: StoredModality, values: np.ndarray) -> np.ndarray:
    """Convert stored values to float32, and class codes to class indices."""
    codes = np.array(modality.codes)
    if not len(codes):
        return values.astype(np.float32, copy=False)
    indices = np.searchsorted(codes, values).clip(max=len(codes) - 1)
    return np.where(codes[indices] == values, indices, MISSING_CLASS)


@dataclass(frozen=True)
class PredefinedSplits:
    """The splits and band statistics that come with a source, as its tile store holds them."""

    rows: dict[str, np.ndarray]
    joins_at_budget: np.ndarray  # for each training row
    budgets: np.ndarray
    # For each measured modality: (budget, mean or deviation, band). NaN where the source has none.
    moments: dict[str, np.ndarray]

    @classmethod
    def of(cls, rows: dict[str, np.ndarray], generator: np.random.Generator) -> Self:
        """Return splits of these rows, with every budget drawn at random, and no statistics."""
        ranks = generator.permutation(len(rows.get(TRAIN, NO_ROWS)))
        return cls(rows, smallest_budgets(ranks), np.empty(0, dtype=int), {})

    def write(self, file: netCDF4.Dataset) -> None:
        split, joins = np.full((2, len(file.dimensions["tile"])), IN_NO_SPLIT, dtype=np.int8)
        for code, rows in enumerate(self.rows.values()):
            split[rows] = code
        joins[self.rows.get(TRAIN, NO_ROWS)] = self.joins_at_budget
        for name, values in (("split", split), ("joins_at_budget", joins)):
            file.createVariable(name, "i1", ("tile",), fill_value=IN_NO_SPLIT)[:] = values
        file["split"].flag_values = np.arange(len(self.rows), dtype=np.int8)
        file["split"].flag_meanings = " ".join(self.rows)
        file.createDimension("budget", len(self.budgets))
        file.createVariable("budget", "i4", ("budget",))[:] = self.budgets
        for name, table in self.moments.items():
            shape = ("budget", f"{name}_band")
            file.createVariable(f"{name}_mean", "f8", shape, fill_value=np.nan)[:] = table[:, 0]
            file.createVariable(f"{name}_std", "f8", shape, fill_value=np.nan)[:] = table[:, 1]

    @classmethod
    def read(cls, file: netCDF4.Dataset) -> Self:
        split = file["split"][:]
        names = file["split"].flag_meanings.split()
        rows = {name: np.flatnonzero(split == code) for code, name in enumerate(names)}
        moments = {
            name: np.stack([file[f"{name}_mean"][:], file[f"{name}_std"][:]], axis=1)
            for name in file.modalities.split()
            if f"{name}_mean" in file.variables
        }
        joins = file["joins_at_budget"][:][rows.get(TRAIN, NO_ROWS)].astype(np.uint8)
        return cls(rows, joins, file["budget"][:], moments)


class _Handle:
    """The one open NetCDF handle of a file in this process. It is reopened after a fork.

    With two handles, closing the first makes HDF5 crash on the next opening. A handle that is
    inherited across a fork gives wrong values.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._open()

    def __reduce__(self) -> tuple[object, ...]:
        return _shared_handle, (self._path,)

    @property
    def file(self) -> netCDF4.Dataset:
        if self._process != os.getpid():
            self._close()
            self._open()
        return self._file

    def _open(self) -> None:
        self._process = os.getpid()
        self._file = netCDF4.Dataset(self._path)
        self._close = finalize(self, self._file.close)
        self._file.set_auto_mask(False)
        for variable in self._file.variables.values():
            # A tile is read once an epoch, so the default cache only takes memory.
            variable.set_var_chunk_cache(size=CHUNK_CACHE_BYTES)


def _shared_handle(path: Path) -> _Handle:
    status = path.stat()
    inode = status.st_dev, status.st_ino
    handle = _handles[inode] = _handles.get(inode) or _Handle(path)
    return handle


def tile_checksums(values: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """Return each tile's CRC-32. With `previous`, continue those of the tiles' earlier bands."""
    tiles = np.ascontiguousarray(values).reshape(len(values), -1)
    starts = [0] * len(tiles) if previous is None else previous.tolist()
    return np.array([crc32(tile.data, crc) for tile, crc in zip(tiles, starts, strict=True)], "u4")


def normalise_nan(values: np.ndarray) -> np.ndarray:
    """Give every NaN one bit pattern. Which one a computation gives depends on the processor."""
    if values.dtype.kind != "f":
        return values
    return np.where(np.isnan(values), values.dtype.type(np.nan), values)


def write_checksums(file: netCDF4.Dataset, checksums: Checksums) -> None:
    file.set_auto_mask(False)
    # In a group, so that xarray does not carry them over into a changed copy.
    group = file.createGroup(CHECKSUM_GROUP)
    group.digest = _compute_digest(file, checksums)
    for name, values in checksums.items():
        group.createVariable(name, "u4", ("tile",), fill_value=False)[:] = values


def _read_checksums(file: netCDF4.Dataset) -> Checksums:
    """Return the tiles' checksums, if the store has any, and verify all else by its digest."""
    if CHECKSUM_GROUP not in file.groups:
        return {}
    checksums = {name: variable[:] for name, variable in file[CHECKSUM_GROUP].variables.items()}
    if _compute_digest(file, checksums) != file[CHECKSUM_GROUP].digest:
        raise ValueError("its positions, names or checksums are not those that were written")
    return checksums


def _compute_checksums(variable: netCDF4.Variable) -> np.ndarray:
    step = max(1, BYTES_PER_READ // variable[:1].nbytes)
    blocks = (variable[start : start + step] for start in range(0, len(variable), step))
    return np.concatenate([tile_checksums(normalise_nan(block)) for block in blocks])


def _compute_digest(file: netCDF4.Dataset, checksums: Checksums) -> str:
    digest = hashlib.sha256(json.dumps([file.task_kind, file.modalities]).encode())
    for name, variable in sorted(file.variables.items()):
        attributes = {
            key: np.asarray(variable.getncattr(key)).tolist()
            for key in variable.ncattrs()
            if key not in IGNORED_ATTRIBUTES
        }
        digest.update(json.dumps([name, variable.shape, attributes], sort_keys=True).encode())
        values = np.asarray(checksums[name] if name in checksums else variable[:])
        if values.dtype.kind == "O":  # text
            digest.update(json.dumps(values.tolist()).encode())
        else:
            digest.update(normalise_nan(values).tobytes())
    return digest.hexdigest()


def write_trailer(path: Path) -> None:
    """Append the checksum of the file's two ends, after netCDF4 has closed it."""
    with path.open("rb+") as file:
        trailer = _compute_trailer(file, file.seek(0, os.SEEK_END))
        file.seek(0, os.SEEK_END)
        file.write(trailer)


def _verify_trailer(path: Path) -> None:
    with path.open("rb") as file:
        size = file.seek(max(0, path.stat().st_size - TRAILER_BYTES))
        trailer = file.read()
        if trailer.startswith(TRAILER_MARK) and trailer != _compute_trailer(file, size):
            raise ValueError("its bytes are not those that were written")


def _compute_trailer(file: BinaryIO, size: int) -> bytes:
    checksum = 0
    for start in range(0, size, BYTES_PER_READ):
        if start < END_BYTES or start + BYTES_PER_READ > size - END_BYTES:
            file.seek(start)
            checksum = crc32(file.read(min(BYTES_PER_READ, size - start)), checksum)
    return TRAILER_MARK + checksum.to_bytes(4)
