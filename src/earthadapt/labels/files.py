"""Reads a label file of any format, also from an archive, into a `LabelTable`.

`read_table` hands text and workbooks to `delimited`, and typed formats to `vectors`. GeoJSON is
parsed here, because GDAL silently skips a malformed feature.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from pyproj import CRS
from pyproj.exceptions import CRSError

from earthadapt.labels import delimited
from earthadapt.labels.positions import from_geojson, split_multipart_rows
from earthadapt.labels.settings import GRANULES, JSON, TEXT, VECTORS, WORKBOOKS, TablePoints
from earthadapt.labels.table import LabelTable, check_row_count, match_columns
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import NAME_THE_ENCODING, read_text
from earthadapt.tiles.settings import WGS84

# Keys that mark Esri JSON, TopoJSON or JSON-FG.
NON_GEOJSON_KEYS = {"geometryType", "spatialReference", "arcs", "coordRefSys"}
BETWEEN_FEATURES = re.compile(r"[\s\x1e]*")


def read_table(settings: TablePoints) -> LabelTable:
    """Read `settings.file`. A feature with several parts gets a row for each part."""
    path = settings.file
    try:
        if path.suffix.lower() in (*TEXT, *WORKBOOKS):  # these do without GDAL's slow import
            table = _read_by_suffix(path, settings)
        else:
            from earthadapt.tiles.vector_files import open_main_files

            with open_main_files(path) as files:
                table = replace(_read_best_member(files, settings), path=path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its rights.") from error
    return split_multipart_rows(table, settings)


def _read_best_member(files: list[Path], settings: TablePoints) -> LabelTable:
    """Read the only file, or the one that `sheet` names, or the only one with the labels."""
    if len(files) == 1:
        return _read_by_suffix(files[0], settings)
    names = delimited.select_sheets(settings.file, [file.stem for file in files], settings)
    no_sheet = settings.model_copy(update={"sheet": None})
    tables = [(file.stem, _read_by_suffix(file, no_sheet)) for file in files if file.stem in names]
    labelled = [(n, table) for n, table in tables if match_columns(settings.value, table.columns)]
    candidates = labelled or tables
    if len(candidates) > 1:
        raise delimited.ambiguous_sheet_error(settings.file, (name for name, _ in candidates))
    name, table = candidates[0]
    return replace(table, layout={**table.layout, "sheet": name})


def _read_by_suffix(path: Path, settings: TablePoints) -> LabelTable:
    suffix = path.suffix.lower()
    if suffix in TEXT:
        return delimited.read_delimited(path, settings)
    if suffix in WORKBOOKS:
        return delimited.read_workbook(path, settings)
    if suffix in JSON and (table := _read_geojson(path, settings.encoding)):
        return table
    from earthadapt.labels import vectors
    from earthadapt.tiles.vector_files import PARQUET

    if suffix in PARQUET:
        return vectors.read_parquet(path)
    if suffix in GRANULES:
        return vectors.read_gedi(path)
    if suffix in VECTORS or vectors.is_vector_file(path):
        return vectors.read_vector(path, settings)
    return delimited.read_delimited(path, settings)


def _read_geojson(path: Path, encoding: str | None) -> LabelTable | None:
    """Read GeoJSON, or a JSON list of records. Return None for a dialect that is left to GDAL."""
    delimited.check_file_size(path, "Save it as a GeoPackage")
    try:
        content = _parse_json(read_text(path, encoding, NAME_THE_ENCODING))
        root = content if isinstance(content, dict) else {"features": content}
        if root.keys() & NON_GEOJSON_KEYS:
            return None
        is_bare_geometry = "coordinates" in root
        features = root.get("features", [{"geometry": root} if is_bare_geometry else root])
        check_row_count(path, len(features))
        cells = [dict(f.get("properties", {} if "geometry" in f else f) or {}) for f in features]
        shapes = np.array([from_geojson(f.get("geometry")) for f in features], dtype=object)
        crs = CRS(((root.get("crs") or {}).get("properties") or {}).get("name") or WGS84)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not JSON ({error}). Correct it there.") from error
    except (TypeError, AttributeError, CRSError) as error:
        raise UserError(f"{path}: not GeoJSON, which lists features ({error}).") from error
    frame = pd.DataFrame(cells, range(1, len(cells) + 1), dtype=object)
    if shapely.is_missing(shapes).all():
        return LabelTable(path, frame)
    return LabelTable(path, frame, shapes, crs.to_wkt() if "crs" in root else None)


def _parse_json(text: str) -> Any:
    """Parse one JSON value, or a list of those that follow each other, as in GeoJSON lines."""
    values: list[Any] = []
    end, decoder = 0, json.JSONDecoder()
    while (gap := BETWEEN_FEATURES.match(text, end)) and (gap.end() < len(text) or not values):
        value, end = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values[0] if len(values) == 1 else values
