"""Geometries are shapely's, in degrees. One on the date line reaches past 180."""

from functools import cache

import numpy as np
import shapely
from pyproj import Geod, Transformer
from shapely.affinity import translate

DEGREES = "EPSG:4326"
EARTH = Geod(ellps="WGS84")


@cache
def transformer(source, target):
    return Transformer.from_crs(source, target, always_xy=True)


def near(lon, reference):
    return (np.asarray(lon) - reference + 180) % 360 - 180 + reference


def ring(lon, lat):
    return shapely.Polygon(np.column_stack([near(lon, lon[0]), lat]))


def rectangle(bounds, crs):
    if crs == DEGREES:
        return shapely.box(*bounds)
    return ring(*transformer(crs, DEGREES).transform(*shapely.box(*bounds).exterior.xy))


def disc(point, metres):
    bearings = np.arange(0, 360, 5.0)
    lon, lat, _ = EARTH.fwd(*np.broadcast_arrays(point.x, point.y, bearings, metres))
    return ring(lon, lat)


def relates(predicate, one, other):
    (west, _, east, _), (other_west, _, other_east, _) = one.bounds, other.bounds
    turn = 360 * round((west + east - other_west - other_east) / 720)
    return bool(predicate(one, other) or (turn and predicate(one, translate(other, turn))))
