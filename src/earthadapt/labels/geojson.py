"""GeoJSON. GDAL would pass over a malformed feature without a word."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import shapely.geometry
from pyproj import CRS
from pyproj.exceptions import CRSError

from earthadapt.labels.shapes import from_geojson
from earthadapt.labels.table import LabelTable, require_few_enough
from earthadapt.labels.text import decoded
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.settings import WGS84

LARGEST_BYTES = 300_000_000


def read_geojson(path: Path) -> LabelTable:
    if path.stat().st_size > LARGEST_BYTES:
        raise UserError(f"{path}: the limit is {LARGEST_BYTES:,} bytes. Save it as a GeoPackage.")
    try:
        content = json.loads(decoded(path.read_bytes()))
        whole = content if isinstance(content, dict) else {"features": content}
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
