"""Writing a tile store, which `store` reads.

A source calls `write_store` with blocks of whole tiles, or uses `open_store_writer` to write one
variable or band at a time.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

import netCDF4
import numpy as np

from earthadapt.tiles import store
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS

SCALARS_PER_CHUNK = 1024


@dataclass(frozen=True)
class Placement:
    """Where the tiles lie: centres in WGS 84, and each tile's own CRS and affine transform."""

    tile_size: int
    lon: np.ndarray
    lat: np.ndarray
    crs: Sequence[str]
    transforms: np.ndarray
    date: np.ndarray | None = None  # days since 1970

    def of(self, rows: np.ndarray) -> "Placement":
        """Return the placement of the tiles at these rows."""
        lon, lat = self.lon[rows], self.lat[rows]
        crs = [self.crs[row] for row in rows]
        date = None if self.date is None else self.date[rows]
        return Placement(self.tile_size, lon, lat, crs, self.transforms[rows], date)


class StoreWriter:
    """Fills an open store's variables, and keeps their checksums and the count of values left."""

    def __init__(self, file: netCDF4.Dataset, variables: Mapping[str, netCDF4.Variable]) -> None:
        self.file, self._variables = file, variables
        self.unwritten = {name: prod(variable.shape) for name, variable in variables.items()}
        self.checksums = {name: np.zeros(len(file["lon"]), np.uint32) for name in variables}

    def put(self, name: str, start: int, values: np.ndarray, band: int | None = None) -> None:
        """Write consecutive tiles from row `start`, in source units with NaN for no data.

        With `band`, write that band alone. Bands must come in order, for the checksums.
        """
        variable = self._variables[name]
        rows = slice(start, start + len(values))
        if variable.dtype.kind == "i":
            values = np.where(np.isnan(values), np.iinfo(variable.dtype).min, values)
        values = store.normalise_nan(values.astype(variable.dtype, copy=False))
        self.checksums[name][rows] = store.tile_checksums(values, self.checksums[name][rows])
        if band is None:
            variable[rows] = values.reshape(len(values), *variable.shape[1:])
        else:
            variable[rows, band] = values
        self.unwritten[name] -= values.size


@contextmanager
def open_store_writer(
    path: Path,
    task_kind: str,
    placement: Placement,
    modalities: Sequence[StoredModality],
    label: StoredModality,
) -> Iterator[StoreWriter]:
    """Create a store and yield its writer. Every tile must be written exactly once."""
    with netCDF4.Dataset(path, "w") as file:
        file.format_version = store.FORMAT_VERSION
        file.task_kind = task_kind
        file.modalities = " ".join(modality.name for modality in modalities)
        _write_placement(file, placement)
        variables = {m.name: _add_variable(file, m, banded=not m.categorical) for m in modalities}
        variables[LABEL] = _add_variable(file, label, TASK_KINDS[task_kind].has_several_classes)
        writer = StoreWriter(file, variables)
        yield writer
        store.write_checksums(file, writer.checksums)
    store.write_trailer(path)
    # Tiles that were never written would read as missing data.
    if incomplete := [name for name, count in writer.unwritten.items() if count]:
        raise RuntimeError(f"not every tile of {', '.join(incomplete)} was written once")


def write_store(
    path: Path,
    task_kind: str,
    placement: Placement,
    modalities: Sequence[StoredModality],
    label: StoredModality,
    blocks: Iterable[Mapping[str, np.ndarray]],
    source_bands: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write `blocks` of consecutive tiles: every modality and `label`, in source units with NaN."""
    with open_store_writer(path, task_kind, placement, modalities, label) as writer:
        if source_bands is not None:
            writer.file.source_bands = json.dumps(source_bands)
        written = 0
        for block in blocks:
            for name in writer.unwritten:
                writer.put(name, written, block[name])
            written += len(block[LABEL])


def _write_placement(file: netCDF4.Dataset, placement: Placement) -> None:
    file.createDimension("tile", len(placement.lon))
    file.createDimension("y", placement.tile_size)
    file.createDimension("x", placement.tile_size)
    file.createDimension("affine", 6)
    for name, values, units in (
        ("lon", placement.lon, "degrees_east"),
        ("lat", placement.lat, "degrees_north"),
        ("date", placement.date, "days since 1970-01-01"),
    ):
        if values is not None:
            variable = file.createVariable(name, "f8", ("tile",), fill_value=np.nan)
            variable.units = units
            variable[:] = values
    file.createVariable("crs", str, ("tile",))[:] = np.array(placement.crs, dtype=object)
    file.createVariable("transform", "f8", ("tile", "affine"))[:] = placement.transforms


def _add_variable(
    file: netCDF4.Dataset, modality: StoredModality, banded: bool
) -> netCDF4.Variable:
    dimensions = ["tile"]
    if banded:
        band = f"{modality.name}_band"
        file.createDimension(band, modality.channels)
        file.createVariable(band, str, (band,))[:] = np.array(modality.bands, dtype=object)
        dimensions.append(band)
    if modality.per_pixel:  # one chunk for each tile and band, for fast random reads
        chunks = [1] * len(dimensions) + [len(file.dimensions["x"])] * 2
        dimensions += ["y", "x"]
    else:
        chunks = [min(len(file.dimensions[n]), SCALARS_PER_CHUNK) for n in dimensions]
    int_type = "i4" if all(abs(code) < 2**31 for code in modality.codes) else "i8"
    variable = file.createVariable(
        modality.name,
        int_type if modality.categorical else "f4",
        dimensions,
        compression="zlib",
        complevel=1,
        shuffle=True,
        chunksizes=chunks,
        fill_value=np.iinfo(int_type).min if modality.categorical else np.nan,
    )
    variable.set_var_chunk_cache(size=store.CHUNK_CACHE_BYTES)
    variable.coordinates = "lon lat"
    if modality.categorical:
        variable.flag_values = np.array(modality.codes, dtype=int_type)
        variable.flag_meanings = " ".join("_".join(n.split()) or "_" for n in modality.bands)
        if modality.name == LABEL:  # these come back to the user, so their spaces are kept
            variable.class_names = json.dumps(modality.bands)
    if modality.units:
        variable.units = modality.units
    if modality.encodes:
        variable.encodes = modality.encodes
    return variable
