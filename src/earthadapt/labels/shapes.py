"""Geometries, and the point that stands for each."""

import json
from typing import Any

import numpy as np
import pandas as pd
import shapely
import shapely.geometry
from pyproj import CRS
from pyproj.exceptions import CRSError

from earthadapt.labels.table import LabelTable
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.polygons import LARGEST_ACROSS_THE_DATE_LINE


def from_geojson(geometry: Any) -> shapely.Geometry | None:
    """Return the shape, or None for one that cannot be read, whose row is then listed."""
    try:
        return shapely.geometry.shape(
            json.loads(geometry) if isinstance(geometry, str) else geometry
        )
    except (
        ValueError,
        TypeError,
        KeyError,
        IndexError,
        AttributeError,
        RecursionError,
        shapely.errors.ShapelyError,
    ):
        return None


def from_text(table: LabelTable, written: pd.Series) -> tuple[np.ndarray, str | None]:
    """Return the shapes of WKT or GeoJSON, and the CRS if PostGIS has put it first."""
    parts = written.str.extract(r"(?is)^(?:SRID=(\d+);)?(.*)")
    shapes = shapely.from_wkt(parts[1].to_numpy(object), on_invalid="ignore")
    is_json = written.str.startswith("{").to_numpy(bool)
    shapes[is_json] = [from_geojson(cell) for cell in written[is_json]]
    systems = [f"EPSG:{code}" for code in parts[0].dropna().unique()]
    if len(systems) > 1:
        raise UserError(
            f"{table.path}: it mixes {systems[0]} and {systems[1]}. Save it in one CRS."
        )
    try:
        return shapes, CRS(systems[0]).to_string() if systems else None
    except CRSError as error:
        raise UserError(f"{table.path}: {systems[0]} is no known CRS. Correct it there.") from error


def unwrapped(shapes: np.ndarray) -> np.ndarray:
    """Join shapes in degrees that are drawn across the date line. They then reach past 180."""
    shapes = shapes.copy()
    west, _, east, _ = shapely.bounds(shapes).T
    for position in np.flatnonzero(east - west > 180):
        turned = shapely.transform(shapes[position], lambda xy: xy + [360, 0] * (xy[:, :1] < 0))
        sides = np.ptp(np.reshape(turned.bounds, (2, 2)), axis=0)
        if sides[0] > 0 and sides.max() < LARGEST_ACROSS_THE_DATE_LINE:
            shapes[position] = shapely.make_valid(turned)
    return shapes


def separate_parts(
    shapes: np.ndarray, in_degrees: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each shape's first part, all further parts, and the position of the shape of each.

    Polygons that touch, as across the date line, are one part.
    """
    first, further, owners = shapes.copy(), [], []
    for position in np.flatnonzero(shapely.get_num_geometries(shapes) > 1):
        shape = shapes[position]
        if shapely.get_dimensions(shape) == 2:
            shape = unwrapped(shapes[[position]])[0] if in_degrees else shape
            shape = shapely.union_all(shapely.make_valid(shapely.get_parts(shape)))
        first[position], *others = shapely.get_parts(shape)
        further += others
        owners += [position] * len(others)
    return first, np.array(further, dtype=object), np.array(owners, dtype=int)


def inner_points(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centroid, or another point of the shape if that lies outside it."""
    points = shapely.centroid(shapes)
    outside = ~shapely.intersects(shapes, points)
    points[outside] = shapely.point_on_surface(shapes[outside])
    points[shapely.is_empty(points)] = None
    return shapely.get_x(points), shapely.get_y(points)
