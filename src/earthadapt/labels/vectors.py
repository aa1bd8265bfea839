"""Reads vector files, Parquet and GEDI L4A granules into a `LabelTable`.

`files` imports this module only when it is needed, because its libraries are slow to load.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import geopandas
import h5py
import pandas as pd
import pyogrio
from pyarrow import ArrowException, parquet

from earthadapt.labels.delimited import ambiguous_sheet_error, select_sheets
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import LabelTable, check_row_count, match_columns
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.vector_files import read_layer, translate_ogr_errors

GEDI_POSITION = "lon_lowestmode"


def is_vector_file(path: Path) -> bool:
    """Whether GDAL opens the file as a vector format other than CSV."""
    with suppress(UserError), translate_ogr_errors(path):
        return pyogrio.read_info(path, layer=0)["driver"] != "CSV"
    return False


def read_vector(path: Path, settings: TablePoints) -> LabelTable:
    """Read one layer of a vector file through GDAL."""
    with translate_ogr_errors(path):
        layer = _choose_layer(path, settings)
        check_row_count(path, pyogrio.read_info(path, layer=layer)["features"])
        table = table_from_frame(path, read_layer(path, layer, settings.encoding))
        return replace(table, layout={"sheet": layer} if len(pyogrio.list_layers(path)) > 1 else {})


def _choose_layer(path: Path, settings: TablePoints) -> str:
    """Return the one layer to read, preferring those with features, geometry and the labels."""
    names = select_sheets(path, list(pyogrio.list_layers(path)[:, 0]), settings)
    info = {n: pyogrio.read_info(path, layer=n, force_feature_count=True) for n in names}
    filled = [name for name in names if info[name]["features"]] or names
    spatial = [name for name in filled if info[name]["geometry_type"]] or filled
    labelled = [n for n in spatial if match_columns(settings.value, list(info[n]["fields"]))]
    fitting = labelled or spatial
    if len(fitting) != 1:
        raise ambiguous_sheet_error(path, fitting)
    return fitting[0]


def read_parquet(path: Path) -> LabelTable:
    """Read a Parquet file, with its geometries if it is GeoParquet."""
    try:
        metadata = parquet.read_metadata(path)
        check_row_count(path, metadata.num_rows)
        is_geographic = b"geo" in (metadata.metadata or {})
        return table_from_frame(path, (geopandas if is_geographic else pd).read_parquet(path))
    except (ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({error}).") from error


def read_gedi(path: Path) -> LabelTable:
    """Read a granule, with one row for each shot of each beam."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            groups = (group for name, group in file.items() if name.startswith("BEAM"))
            beams = [group for group in groups if GEDI_POSITION in group]
            if not beams:
                raise UserError(f"{path}: not a GEDI L4A granule: no beam has {GEDI_POSITION}.")
            check_row_count(path, sum(len(beam[GEDI_POSITION]) for beam in beams))
            return table_from_frame(path, pd.concat(map(_read_beam, beams)))
    except OSError as error:
        raise UserError(f"{path}: not an HDF5 file, or cut short ({error}).") from error


def _read_beam(beam: h5py.Group) -> pd.DataFrame:
    """Return the numeric fields that have a value for each shot, with those of land cover."""
    columns: dict[str, object] = {}
    for group in (beam, beam.get("land_cover_data", {})):
        for name, field in group.items():
            fits = isinstance(field, h5py.Dataset) and field.shape == beam[GEDI_POSITION].shape
            if fits and field.dtype.kind in "fiu":
                columns.setdefault(name, field[()])
    return pd.DataFrame(columns)


def table_from_frame(path: Path, frame: pd.DataFrame) -> LabelTable:
    """Convert a DataFrame or GeoDataFrame to a `LabelTable`, numbering its rows from 1."""
    frame = frame.set_axis(range(1, len(frame) + 1)).rename(columns=str)
    if not isinstance(frame, geopandas.GeoDataFrame) or frame.geometry.isna().all():
        return LabelTable(path, pd.DataFrame(frame))
    crs = frame.crs.to_wkt() if frame.crs else None
    cells = pd.DataFrame(frame.drop(columns=frame.geometry.name))
    return LabelTable(path, cells, frame.geometry.to_numpy(), crs)
