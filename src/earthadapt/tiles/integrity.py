"""A store's checksums, one for each tile of each variable, and the digest that is made from them.

A job checks the tiles that it reads, and never has to read the others.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import netCDF4
import numpy as np

GROUP = "checksums"
Checksums = Mapping[str, np.ndarray]  # by variable: (tile,)
# No model depends on these, so a change to them trains nothing.
IGNORED_ATTRIBUTES = ("units", "_FillValue")
BYTES_PER_READ = 1 << 22
# HDF5 can loop for ever on a damaged table of strings. Those lie near the ends of the file, so the
# ends get a checksum that is read first. It follows HDF5's last byte, and other programs ignore it.
END_BYTES = 1 << 24
TRAILER_MARK = b"earthadapt-crc32"
TRAILER_BYTES = len(TRAILER_MARK) + 4


def checksums_of(values: np.ndarray, so_far: np.ndarray | None = None) -> np.ndarray:
    """Return each tile's CRC-32. With `so_far`, the values are the tiles' next band."""
    tiles = np.ascontiguousarray(values).reshape(len(values), -1)
    starts = [0] * len(tiles) if so_far is None else so_far.tolist()
    return np.array([crc32(tile.data, s) for tile, s in zip(tiles, starts, strict=True)], np.uint32)


def with_plain_nan(values: np.ndarray) -> np.ndarray:
    """Give every NaN one bit pattern. Which one a computation gives depends on the processor."""
    if values.dtype.kind != "f":
        return values
    return np.where(np.isnan(values), values.dtype.type(np.nan), values)


def write_checksums(file: netCDF4.Dataset, checksums: Checksums) -> None:
    file.set_auto_mask(False)
    # In a group, so that xarray does not carry them over into a changed copy.
    group = file.createGroup(GROUP)
    group.digest = _digest(file, checksums)
    for name, values in checksums.items():
        group.createVariable(name, "u4", ("tile",), fill_value=False)[:] = values


def read_checksums(file: netCDF4.Dataset) -> Checksums:
    """Read the tiles' checksums, and check all else. A store of the first release has none."""
    if GROUP not in file.groups:
        return {}
    checksums = {name: variable[:] for name, variable in file[GROUP].variables.items()}
    if _digest(file, checksums) != file[GROUP].digest:
        raise ValueError("its positions, names or checksums are not those that were written")
    return checksums


def write_trailer(path: Path) -> None:
    with path.open("rb+") as file:
        trailer = _trailer_of(file, file.seek(0, os.SEEK_END))
        file.seek(0, os.SEEK_END)
        file.write(trailer)


def check_trailer(path: Path) -> None:
    with path.open("rb") as file:
        size = file.seek(max(0, path.stat().st_size - TRAILER_BYTES))
        trailer = file.read()
        if trailer.startswith(TRAILER_MARK) and trailer != _trailer_of(file, size):
            raise ValueError("its bytes are not those that were written")


def _trailer_of(file: BinaryIO, size: int) -> bytes:
    checksum = 0
    for start in range(0, size, BYTES_PER_READ):
        if start < END_BYTES or start + BYTES_PER_READ > size - END_BYTES:
            file.seek(start)
            checksum = crc32(file.read(min(BYTES_PER_READ, size - start)), checksum)
    return TRAILER_MARK + checksum.to_bytes(4)


def digest_of_store(file: netCDF4.Dataset, variables: list[str]) -> str:
    """Return the digest. A store without one is read whole, and gets the one it would have had."""
    if GROUP in file.groups:
        return file[GROUP].digest
    return _digest(file, {name: _read_through(file[name]) for name in variables})


def _read_through(variable: netCDF4.Variable) -> np.ndarray:
    step = max(1, BYTES_PER_READ // variable[:1].nbytes)
    blocks = (variable[start : start + step] for start in range(0, len(variable), step))
    return np.concatenate([checksums_of(with_plain_nan(block)) for block in blocks])


def _digest(file: netCDF4.Dataset, checksums: Checksums) -> str:
    digest = hashlib.sha256(json.dumps([file.task_kind, file.modalities]).encode())
    for name, variable in sorted(file.variables.items()):
        attributes = {
            key: np.asarray(variable.getncattr(key)).tolist()
            for key in variable.ncattrs()
            if key not in IGNORED_ATTRIBUTES
        }
        digest.update(json.dumps([name, variable.shape, attributes], sort_keys=True).encode())
        values = np.asarray(checksums[name] if name in checksums else variable[:])
        is_text = values.dtype.kind == "O"
        digest.update(
            json.dumps(values.tolist()).encode() if is_text else with_plain_nan(values).tobytes()
        )
    return digest.hexdigest()
