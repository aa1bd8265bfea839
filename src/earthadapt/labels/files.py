"""GeoJSON. GDAL would pass over a malformed feature without a word.

Reading a label file of any kind into a table.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import shapely.geometry
from pyproj import CRS
from pyproj.exceptions import CRSError

from earthadapt.labels import delimited
from earthadapt.labels.positions import from_geojson, with_a_row_for_each_part
from earthadapt.labels.settings import GRANULES, JSON, TEXT, VECTORS, WORKBOOKS, TablePoints
from earthadapt.labels.table import LabelTable, matches, require_few_enough
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import NAME_THE_ENCODING, read_text
from earthadapt.tiles.settings import WGS84

LARGEST_BYTES = 300_000_000
OF_OTHER_KINDS = {
    "geometryType",
    "spatialReference",
    "arcs",
    "coordRefSys",
}  # Esri, TopoJSON, JSON-FG
BETWEEN_FEATURES = re.compile(r"[\s\x1e]*")


def read_geojson(path: Path, encoding: str | None) -> LabelTable | None:
    """Return None for another kind of JSON, which GDAL may know."""
    if path.stat().st_size > LARGEST_BYTES:
        raise UserError(f"{path}: the limit is {LARGEST_BYTES:,} bytes. Save it as a GeoPackage.")
    try:
        content = _parsed(read_text(path, encoding, NAME_THE_ENCODING))
        whole = content if isinstance(content, dict) else {"features": content}
        if whole.keys() & OF_OTHER_KINDS:
            return None
        bare = "coordinates" in whole
        features = whole.get("features", [{"geometry": whole} if bare else whole])
        require_few_enough(path, len(features))
        cells = [
            dict(each.get("properties", {} if "geometry" in each else each) or {})
            for each in features
        ]
        shapes = np.array([from_geojson(each.get("geometry")) for each in features], dtype=object)
        crs = CRS(((whole.get("crs") or {}).get("properties") or {}).get("name") or WGS84)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not JSON ({error}). Correct it there.") from error
    except (TypeError, AttributeError, CRSError) as error:
        raise UserError(f"{path}: not GeoJSON, which lists features ({error}).") from error
    frame = pd.DataFrame(cells, range(1, len(cells) + 1), dtype=object)
    if shapely.is_missing(shapes).all():
        return LabelTable(path, frame)
    return LabelTable(path, frame, shapes, crs.to_wkt() if "crs" in whole else None)


def _parsed(text: str) -> Any:
    """Parse one JSON value, or a list of those that follow each other, as in GeoJSON lines."""
    values: list[Any] = []
    end, decoder = 0, json.JSONDecoder()
    while (gap := BETWEEN_FEATURES.match(text, end)) and (gap.end() < len(text) or not values):
        value, end = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values[0] if len(values) == 1 else values


def read_table(settings: TablePoints) -> LabelTable:
    """Read the file, with a row for each part of a feature that has several."""
    return with_a_row_for_each_part(_read_file(settings), settings)


def _read_file(settings: TablePoints) -> LabelTable:
    path = settings.file
    try:
        if path.suffix.lower() in (*TEXT, *WORKBOOKS):  # these do without GDAL, which is slow
            return _read(path, settings)
        from earthadapt.tiles.vector_files import main_files

        with main_files(path) as files:
            table = _read(files[0], settings) if len(files) == 1 else _one_of(files, settings)
        return replace(table, path=path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its rights.") from error


def _one_of(files: list[Path], settings: TablePoints) -> LabelTable:
    """Read the file of an archive that is named as the sheet, or that alone has the labels."""
    names = [file.stem for file in files]
    chosen = delimited.chosen_sheets(settings.file, names, settings)
    within = settings.model_copy(update={"sheet": None})
    tables = [(file.stem, _read(file, within)) for file in files if file.stem in chosen]
    fitting = [each for each in tables if matches(settings.value, each[1].columns)] or tables
    if len(fitting) > 1:
        raise delimited.several_sheets(settings.file, (name for name, _ in fitting))
    name, table = fitting[0]
    return replace(table, layout={**table.layout, "sheet": name})


def _read(path: Path, settings: TablePoints) -> LabelTable:
    suffix = path.suffix.lower()
    if suffix in TEXT:
        return delimited.read_delimited(path, settings)
    if suffix in WORKBOOKS:
        return delimited.read_workbook(path, settings)
    if suffix in JSON and (table := read_geojson(path, settings.encoding)):
        return table
    from earthadapt.labels import vectors
    from earthadapt.tiles.vector_files import PARQUET

    if suffix in PARQUET:
        return vectors.read_parquet(path, settings)
    if suffix in GRANULES:
        return vectors.read_gedi(path, settings)
    if suffix in VECTORS or vectors.is_a_vector_file(path):
        return vectors.read_vector(path, settings)
    return delimited.read_delimited(path, settings)
