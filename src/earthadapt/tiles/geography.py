"""Geodesy for the whole package: CRS transforms, longitudes at the date line, and dates."""

from functools import cache
from math import floor, radians
from typing import Any

import numpy as np
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError

from earthadapt.tiles.settings import WGS84

EARTH = Geod(ellps="WGS84")
MEAN_RADIUS_KM = 6371.0088
# Both are rounded, and stored folds and the sizes of map pixels depend on their exact values.
KM_PER_DEGREE = round(radians(MEAN_RADIUS_KM), 1)
METRES_PER_EQUATORIAL_DEGREE = round(radians(EARTH.a), -1)


@cache
def transformer(source: Any, target: Any = WGS84) -> Transformer:
    """Return a cached transformer that takes x before y, and longitude before latitude."""
    return Transformer.from_crs(source, target, always_xy=True)


def transformer_from_wgs84(crs: str) -> Transformer:
    return transformer(WGS84, crs)


@cache
def is_geographic(crs: str) -> bool:
    return CRS(crs).is_geographic


@cache
def is_same_crs(crs: str, other: str) -> bool:
    return CRS(crs).equals(other, ignore_axis_order=True)


def utm_crs(lon: float, lat: float) -> str:
    zone = floor((lon + 180) / 6) % 60 + 1  # 180° east is 180° west
    return f"EPSG:{(32600 if lat >= 0 else 32700) + zone}"


def wrap_longitude(lon: np.ndarray) -> np.ndarray:
    """Return the longitudes in [-180, 180)."""
    return (lon + 180) % 360 - 180


def unwrap_longitude(lon: np.ndarray, reference: float | np.ndarray) -> np.ndarray:
    """Return the longitudes, moved by whole turns to within 180° of `reference`."""
    return lon + 360 * np.round((reference - lon) / 360)


def unit_vectors(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return the points on the unit sphere, of shape (points, 3)."""
    lon, lat = np.radians(lon), np.radians(lat)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)


def days_since_1970(dates: Any) -> np.ndarray:
    """Convert dates, or their ISO text, to numbers. A missing one gives NaN."""
    return (np.array(dates, "datetime64[D]") - np.datetime64(0, "D")) / np.timedelta64(1, "D")


@cache
def is_earth_crs(crs: str) -> bool:
    """Whether a CRS can be transformed to WGS 84, unlike the local one that stands for none."""
    try:
        transformer(crs)
    except ProjError:
        return False
    return CRS(crs).is_geographic or CRS(crs).is_projected


def encode_location(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return the `location` modality, of shape (points, 4): cosines and sines of both angles."""
    lon, lat = np.radians(lon), np.radians(lat)
    return np.stack([np.cos(lon), np.sin(lon), np.cos(lat), np.sin(lat)], axis=1)
