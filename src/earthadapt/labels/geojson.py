"""GeoJSON. GDAL would pass over a malformed feature without a word."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import shapely.geometry
from pyproj import CRS
from pyproj.exceptions import CRSError

from earthadapt.labels.shapes import from_geojson
from earthadapt.labels.table import LabelTable, require_few_enough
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
