"""Polygons from any CRS into WGS 84, across the date line and around the poles."""

import numpy as np
import shapely
import shapely.affinity
from pyproj import CRS

from earthadapt.tiles.geography import from_degrees, is_geographic, is_same, near, transformer
from earthadapt.tiles.settings import WGS84

EDGES_A_SIDE = 2000  # a straight edge bends in another CRS, so it is cut into pieces first
LARGEST_ACROSS_THE_DATE_LINE = 60  # degrees; a larger box is taken to go around the world


def in_degrees(shapes: np.ndarray, crs: str) -> shapely.Geometry:
    """Return the polygons as one shape, cut at the date line, or raise a ValueError."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    polygons = parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]
    pieces = []
    for polygon in polygons[~shapely.is_empty(polygons)]:
        outer, *holes = (_enclosed_by(ring, crs) for ring in shapely.get_rings(polygon))
        pieces.append(outer.difference(shapely.union_all(holes)) if holes else outer)
    return shapely.union_all(pieces)


def _enclosed_by(ring: shapely.LinearRing, crs: str) -> shapely.Geometry:
    x, y = shapely.get_coordinates(ring).T
    if is_geographic(crs):
        x = _over_the_date_line(x, y)
    lon, lat = x, y
    if not is_same(crs, WGS84):
        longest = max(np.ptp(x), np.ptp(y)) / EDGES_A_SIDE or 1
        x, y = shapely.get_coordinates(shapely.linestrings(x, y).segmentize(longest)).T
        lon, lat = transformer(crs).transform(x, y)
        lon = np.unwrap(lon, period=360) if np.isfinite(lon).all() else lon
    if not (np.isfinite(lon).all() and np.abs(lat).max() <= 90.01 and np.abs(lon).max() <= 720):
        raise ValueError(f"some of its corners have no place in {CRS(crs).name}")
    if abs(lon[-1] - lon[0]) > 180:  # it has gone once around a pole
        pole = np.copysign(90, np.trapezoid(lat, lon) / (lon[-1] - lon[0]))
        if not is_geographic(crs):
            inside = shapely.contains_xy(
                shapely.Polygon(ring), *from_degrees(crs).transform(0, -pole)
            )
            pole = -pole if inside else pole
        lon, lat = np.append(lon, [lon[-1], lon[0]]), np.append(lat, [pole, pole])
    return _cut_at_the_date_line(shapely.make_valid(shapely.Polygon(np.column_stack([lon, lat]))))


def _over_the_date_line(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Take an edge such as 179 to -179 the short way. One along the world's rim stays as it is."""
    steps = np.abs(np.diff(lon))
    on_the_rim = np.isclose(np.abs(lon), 180) | np.isclose(lon, 360) | np.isclose(lon, 0)
    follows_the_rim = ((steps < 1e-6) & (np.diff(lat) != 0) & on_the_rim[1:]).any()
    is_a_tall_box = len(lon) <= 5 and np.ptp(lat) >= LARGEST_ACROSS_THE_DATE_LINE
    crosses = (steps > 360 - LARGEST_ACROSS_THE_DATE_LINE) & (np.abs(lat[1:]) < 90)
    crosses &= ~((steps > 360 - 1e-6) & follows_the_rim) & (not is_a_tall_box)
    return lon + np.append(0, np.cumsum(np.where(crosses, near(np.diff(lon), 0) - np.diff(lon), 0)))


def _cut_at_the_date_line(shape: shapely.Geometry) -> shapely.Geometry:
    west, _, east, _ = shape.bounds
    if west >= -180 and east <= 180:
        return shape
    turned = (shapely.affinity.translate(shape, turn) for turn in range(-720, 721, 360))
    return shapely.union_all(
        [each.intersection(shapely.box(-180, -91, 180, 91)) for each in turned]
    )
