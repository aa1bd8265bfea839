"""Reads each row's longitude and latitude from a `LabelTable`.

`PositionReader` finds the columns by their usual names, or takes the file's geometries. It reads
decimal degrees, degrees with minutes and seconds, projected coordinates, WKT and GeoJSON, and
converts them to WGS 84. A line or polygon is represented by a point within it.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import nan
from typing import Any

import numpy as np
import pandas as pd
import shapely
import shapely.geometry
from pyproj import CRS
from pyproj.exceptions import CRSError
from shapely.errors import ShapelyError

from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import (
    LabelTable,
    NumberParser,
    cell_texts,
    check_row_count,
    match_columns,
    normalise_name,
    option,
    without_units,
)
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import is_earth_crs, transformer
from earthadapt.tiles.regions import MAX_DATE_LINE_SPAN
from earthadapt.tiles.settings import WGS84

_PREFIXES = ("", "gps", "decimal", "site", "plot", "point", "center", "centre", "centroid", "dd")
_SUFFIXES = ("", "dd", "dec", "decimal", "deg", "degrees", "dms", "wgs84", "lowestmode", "d")
GEOMETRY = ("geometry", "geom", "wkt", "thegeom", "wktgeom", "geo", "geojson")
_PART = r"(\d+(?:[.,]\d+)?)"
_MINUTE = r"['\u2032\u2019\u00b4m]"
_SECOND = r"""(?:["\u2033\u201d]|['\u2032\u2019\u00b4]{2})"""
_ANGLE = re.compile(
    rf"([NSEW]?)\s*([-+\u2212]?){_PART}\s*(?:[°º\u02da:*]|deg|d)?"
    rf"(?:\s*(?<![\d.,]){_PART}\s*(?:{_MINUTE}|:)?"
    rf"(?:\s*(?<![\d.,]){_PART}\s*(?:{_SECOND})?)?)?\s*([NSEW]?)",
    re.IGNORECASE,
)
MINUTES = ("min", "mins", "minute", "minutes", "m")
SECONDS = ("sec", "secs", "second", "seconds", "s")
ANGLE_MARKS = "'\"\u2032\u2033\u2019\u201d "


@dataclass(frozen=True)
class Axis:
    """The usual names, in normalised form, of a column of longitude or of latitude."""

    setting: str
    directions: tuple[str, str]  # the positive one first
    stems: tuple[str, ...]
    generic: tuple[str, ...]
    projected: tuple[str, ...]

    @cached_property
    def names(self) -> list[set[str]]:
        """All its names, in tiers from the likeliest to the least likely."""
        positive, negative = (
            {stem + end for stem in self.stems for end in (direction[0], direction)}
            for direction in self.directions
        )
        variants = {"".join(parts) for parts in product(_PREFIXES, self.stems, _SUFFIXES)}
        stems, generic, projected = map(set, (self.stems, self.generic, self.projected))
        return [stems, variants | positive, negative, generic, projected]

    @property
    def hemispheres(self) -> str:
        return "".join(direction[0] for direction in self.directions).upper()


LON = Axis(
    "lon",
    ("east", "west"),
    ("lon", "long", "longitude", "lng", "longitud", "lange", "langengrad", "longitudine"),
    ("x", "pointx", "xcoord", "coordx", "xcoordinate", "xlondd", "gpsx"),
    ("easting", "eastings", "east", "utmx", "xutm", "utme", "utmeasting", "rechtswert"),
)
LAT = Axis(
    "lat",
    ("north", "south"),
    ("lat", "latitude", "latitud", "breite", "breitengrad", "latitudine"),
    ("y", "pointy", "ycoord", "coordy", "ycoordinate", "ylatdd", "gpsy"),
    ("northing", "northings", "north", "utmy", "yutm", "utmn", "utmnorthing", "hochwert"),
)


class _NoPositions(UserError):
    """The table has no columns of positions."""


class PositionReader:
    """Finds where a table keeps its positions, and reads them.

    `columns` holds the columns of x and y, or one of geometries as text, or none if the table has
    its own shapes. `numbers` parses any of the table's columns.
    """

    def __init__(self, table: LabelTable, settings: TablePoints) -> None:
        self._table, self._settings = table, settings
        has_shapes = table.shapes is not None and not (settings.lon or settings.lat)
        self.columns = [] if has_shapes or not settings.positions else self._find_columns()
        self.numbers = NumberParser(table, settings.decimal, self.columns)

    def read(self, table: LabelTable) -> tuple[np.ndarray, np.ndarray, pd.Series]:
        """Return longitudes, latitudes and the positions as written, for some of the table's rows.

        A position that is absent or cannot be read is NaN.
        """
        rows = table.cells.index
        columns = [column[rows] for column in self.columns]
        text = cell_texts(columns[0]) if len(columns) == 1 else pd.Series("", rows)
        if not self._settings.positions:
            return np.full(len(rows), np.nan), np.full(len(rows), np.nan), text
        shapes, declared = self.geometries(table)
        crs = CRS(declared or WGS84)
        if not is_earth_crs(crs.to_wkt()):
            raise UserError(
                f"{table.path}: its CRS, {crs.name!r}, does not say where on the Earth it lies. "
                f"Give the true one, such as EPSG:4326 for degrees, with {option('crs')}."
            )
        if shapes is not None:
            x, y = _inner_points(_unwrap_date_line(shapes) if crs.is_geographic else shapes)
        else:
            if crs.is_geographic:
                x, x_text = _read_degrees(table, LON, columns[0], self.numbers)
                y, y_text = _read_degrees(table, LAT, columns[1], self.numbers)
            else:
                x, y = map(self.numbers.of, columns)
                x_text, y_text = map(cell_texts, columns)
            text = (x_text + " " + y_text).where((x_text != "") & (y_text != ""), "")
        at_zero = (x == 0) & (y == 0)  # devices and forms write this for want of a position
        known = np.isfinite(x) & np.isfinite(y) & ~at_zero
        if crs.is_geographic:
            _check_degrees(table, x, y, declared=bool(declared))
        elif self._settings.crs:
            _check_projected(table, x[known], y[known], crs)
        if not crs.equals(WGS84, ignore_axis_order=True):
            x, y = np.array(transformer(crs).transform(x.tolist(), y.tolist()))
        if len(outside := rows[known & ~(np.isfinite(x) & np.isfinite(y))]):
            cause = f"the position is not in {crs.name}. Check {option('crs')}."
            raise table.row_error(outside[0], cause)
        x = np.where(x > 180, np.round(x - 360, 12), x)
        return np.where(known, x, np.nan), np.where(known, y, np.nan), text.where(~at_zero, "0, 0")

    def geometries(self, table: LabelTable) -> tuple[np.ndarray | None, str | None]:
        """Return the geometries of some rows, if they have any, and the CRS that is declared."""
        shapes, file_crs = (None, None) if self.columns else (table.shapes, table.crs)
        if len(self.columns) == 1:
            cells = cell_texts(self.columns[0][table.cells.index])
            shapes, file_crs = _parse_geometries(table, cells)
        return shapes, self._settings.crs or file_crs

    def _find_columns(self) -> list[pd.Series]:
        table, settings = self._table, self._settings
        is_projected = settings.crs and not CRS(settings.crs).is_geographic
        columns = []
        for axis, stated in ((LON, settings.lon), (LAT, settings.lat)):
            tiers = axis.names[::-1] if is_projected else axis.names
            names = [stated] if stated else next(filter(None, map(table.columns_named, tiers)), [])
            names = [n for n in names if not _is_axis_column(n, axis, MINUTES + SECONDS)] or names
            if len(names) > 1:
                raise UserError(
                    f"{table.path}: {' and '.join(map(repr, names))} could each be {axis.setting}. "
                    f"Choose with {option(axis.setting)}."
                )
            columns += [table.column(name, axis.setting) for name in names]
            if names and without_units(names[0]) in axis.projected and not settings.crs:
                raise UserError(
                    f"{table.path}: {names[0]!r} suggests projected coordinates, and no CRS is "
                    f"given. Give it, such as EPSG:32633, with {option('crs')}."
                )
        if len(columns) == 2:
            return columns
        if geometry_names := table.columns_named(GEOMETRY):
            return [table.column(geometry_names[0], "lon")]
        listed = ", ".join(repr(name[:30]) for name in table.columns[:20])
        raise _NoPositions(
            f"{table.path}: no columns of longitude and latitude were found among {listed}. Name "
            f"them with {option('lon')} and {option('lat')}. A study of the file's own columns "
            "needs none: see --columns, or points.positions."
        )


def has_positions(table: LabelTable, settings: TablePoints) -> bool:
    """Whether the settings ask for positions, and the table has them."""
    try:
        PositionReader(table, settings)
    except _NoPositions:
        return False
    return settings.positions


def has_position_header(cells: Sequence[str], settings: TablePoints) -> bool:
    """Whether a row's cells name a column of geometries, or columns of both axes."""
    names = {without_units(cell) for cell in cells}
    return bool(names.intersection(GEOMETRY)) or all(
        match_columns(stated, cells) if stated else any(names & tier for tier in axis.names)
        for axis, stated in ((LON, settings.lon), (LAT, settings.lat))
    )


def _check_projected(table: LabelTable, x: np.ndarray, y: np.ndarray, crs: CRS) -> None:
    if x.any() and np.abs(x).max() <= 360 and np.abs(y).max() <= 90:
        raise UserError(
            f"{table.path}: every position looks like degrees, but {crs.name} is projected. "
            f"{option('crs')} is the CRS of the file's own positions: leave it out for WGS 84."
        )


def _check_degrees(table: LabelTable, x: np.ndarray, y: np.ndarray, declared: bool) -> None:
    """Refuse the first position that is out of range. `declared` is whether a CRS was given."""
    if not len(outside := np.flatnonzero((x > 360) | (x < -180) | (np.abs(y) > 90))):
        return
    row, lon, lat = table.cells.index[outside[0]], x[outside[0]], y[outside[0]]
    if max(abs(lon), abs(lat)) > 360:
        about_crs = "although the CRS is in degrees" if declared else "and no CRS is given"
        raise table.row_error(
            row,
            f"{lon:.10g}, {lat:.10g} are not degrees, {about_crs}. If they are projected, give "
            f"their CRS, such as EPSG:32633, with {option('crs')}.",
        )
    cause = "the latitude is beyond 90" if abs(lat) > 90 else "the longitude is below -180"
    raise table.row_error(
        row,
        f"{lon:.10g}, {lat:.10g}: {cause}. If the columns are swapped, name them with "
        f"{option('lon')} and {option('lat')}; if they are projected, give --crs; or else correct "
        "the row.",
    )


def _read_degrees(
    table: LabelTable, axis: Axis, column: pd.Series, numbers: NumberParser
) -> tuple[np.ndarray, pd.Series]:
    """Return an axis in degrees, and as written, with any columns of minutes, seconds or side."""
    values, text = numbers.of(column, degrees=True), cell_texts(column)
    unparsed = np.isnan(values) & ~text.str.fullmatch(r"[-\d.,]*").to_numpy(bool)
    values[unparsed] = [parse_angle(cell, axis.hemispheres) for cell in text[unparsed]]
    are_integers = (np.nan_to_num(values) % 1 == 0).all()
    parts = _minutes_and_seconds(table, axis, str(column.name)) if are_integers else []
    sides = _read_hemispheres(table, axis, str(column.name), values)
    if not parts and not (sides != "").any():
        return values, text
    dms = np.zeros((len(values), 3))
    dms[:, 0] = values
    for index, part in enumerate(parts, start=1):
        dms[:, index] = np.where(part == "", 0, numbers.of(part, degrees=True))
    rows = zip(dms.tolist(), np.signbit(values), sides, strict=True)
    angles = [_combine_dms(row, minus, side[:1], axis.hemispheres) for row, minus, side in rows]
    cells = zip(text, *parts, sides, strict=True)
    joined = [" ".join(filter(None, row)) if row[0] else "" for row in cells]
    return np.array(angles, dtype=float), pd.Series(joined, text.index, object)


def parse_angle(text: str, hemispheres: str) -> float:
    """Return text such as 50°15'N in degrees, or NaN. `hemispheres` is "NS" or "EW"."""
    # An s is the mark of seconds only where m is that of minutes.
    match = _ANGLE.fullmatch(re.sub(r"(?<=m)(\s*[\d.,]+)s", r'\1"', text))
    if not match:
        return nan
    before, sign, *fields, after = match.groups("")
    parts = [float(part.replace(",", ".") or 0) for part in fields]
    return _combine_dms(parts, sign not in ("", "+"), before + after, hemispheres)


def _combine_dms(parts: Sequence[float], negative: bool, side: str, hemispheres: str) -> float:
    """Add degrees, minutes and seconds. Return NaN if they, the sign and the `side` do not fit."""
    degrees, minutes, seconds = parts
    side = side.upper()
    is_in_range = 0 <= minutes < 60 and 0 <= seconds < 60
    if not is_in_range or side not in ("", *hemispheres) or (negative and side == hemispheres[0]):
        return nan
    angle = abs(degrees) + minutes / 60 + seconds / 3600
    return -angle if negative or side == hemispheres[1] else angle


def _is_axis_column(name: str, axis: Axis, endings: tuple[str, ...]) -> bool:
    """Whether a name is one of the axis's stems with one of these endings, as in lat_min."""
    spellings = {stem + end for stem in axis.stems for end in endings}
    return not spellings.isdisjoint((normalise_name(name), without_units(name)))


def _minutes_and_seconds(table: LabelTable, axis: Axis, name: str) -> list[pd.Series]:
    """Return the columns of minutes and seconds that go with the column of degrees `name`."""
    others = [other for other in table.columns if other != name]
    minutes = [other for other in others if _is_axis_column(other, axis, MINUTES)]
    seconds = [other for other in others if _is_axis_column(other, axis, SECONDS)]
    has_maximum = any(_is_axis_column(other, axis, ("max",)) for other in others)
    if has_maximum or not minutes:  # beside lat_max, lat_min is a bound
        return []
    columns = (table.column(other, axis.setting) for other in minutes[:1] + seconds[:1])
    return [cell_texts(column).str.rstrip(ANGLE_MARKS) for column in columns]


def _read_hemispheres(table: LabelTable, axis: Axis, name: str, values: np.ndarray) -> pd.Series:
    """Return each row's hemisphere or "", from a column of them or from the axis's `name`."""
    spellings = [*axis.hemispheres, *map(str.upper, axis.directions)]
    prefixes = axis.setting, axis.hemispheres.lower(), "".join(axis.directions), "hem"
    for index, other in enumerate(table.columns):
        if other != name and normalise_name(other).startswith(prefixes):
            cells = cell_texts(table.cells.iloc[:, index]).str.upper()
            if 2 * cells.isin(spellings).sum() > (cells != "").sum():
                return cells
    # A name such as Latitude (°S) gives the side. One with both, as in (N/S), does not.
    words = set(re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])|º", " ", name).upper()))
    names_negative_side = bool(words & set(spellings[1::2])) and not words & set(spellings[::2])
    if names_negative_side and (values < 0).any() and (values > 0).any():
        raise UserError(
            f"{table.path}: {name!r} says {axis.directions[1]}, and has both signs. If "
            f"{axis.directions[1]} is negative, as usual, rename the column to {axis.setting}."
        )
    return pd.Series(axis.hemispheres[1] if names_negative_side else "", table.cells.index, object)


def split_multipart_rows(table: LabelTable, settings: TablePoints) -> LabelTable:
    """Give each part of a multi-part feature a row. The new rows are numbered after the last."""
    has_geometries = table.shapes is not None or table.columns_named(GEOMETRY)
    if not (has_geometries and has_positions(table, settings)):
        return table
    shapes, crs = PositionReader(table, settings).geometries(table)
    if shapes is None or not (shapely.get_num_geometries(shapes) > 1).any():
        return table
    first, extra, owners = _separate_parts(shapes, CRS(crs or WGS84).is_geographic)
    added = table.cells.iloc[owners].set_axis(table.cells.index.max() + 1 + np.arange(len(owners)))
    check_row_count(table.path, len(shapes) + len(owners))
    cells = pd.concat([table.cells, added])
    return replace(table, cells=cells, shapes=np.concatenate([first, extra]), crs=crs)


def from_geojson(geometry: Any) -> shapely.Geometry | None:
    """Return a GeoJSON geometry, text or parsed, as a shape; or None if it is malformed."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError, ShapelyError):
        parsed = json.loads(geometry) if isinstance(geometry, str) else geometry
        return shapely.geometry.shape(parsed)
    return None


def _parse_geometries(table: LabelTable, cells: pd.Series) -> tuple[np.ndarray, str | None]:
    """Return the shapes in cells of WKT or GeoJSON, and the CRS of any prefix `SRID=...;`."""
    parts = cells.str.extract(r"(?is)^(?:SRID=(\d+);)?(.*)")
    shapes = shapely.from_wkt(parts[1].to_numpy(object), on_invalid="ignore")
    is_json = cells.str.startswith("{").to_numpy(bool)
    shapes[is_json] = [from_geojson(cell) for cell in cells[is_json]]
    codes = [f"EPSG:{srid}" for srid in parts[0].dropna().unique()]
    if len(codes) > 1:
        raise UserError(f"{table.path}: it mixes {codes[0]} and {codes[1]}. Save it in one CRS.")
    try:
        return shapes, CRS(codes[0]).to_string() if codes else None
    except CRSError as error:
        raise UserError(f"{table.path}: {codes[0]} is no known CRS. Correct it there.") from error


def _unwrap_date_line(shapes: np.ndarray) -> np.ndarray:
    """Join shapes in degrees that are drawn across the date line. They then reach past 180."""
    shapes = shapes.copy()
    west, _, east, _ = shapely.bounds(shapes).T
    for index in np.flatnonzero(east - west > 180):
        shifted = shapely.transform(shapes[index], lambda xy: xy + [360, 0] * (xy[:, :1] < 0))
        sides = np.ptp(np.reshape(shifted.bounds, (2, 2)), axis=0)
        if sides[0] > 0 and sides.max() < MAX_DATE_LINE_SPAN:
            shapes[index] = shapely.make_valid(shifted)
    return shapes


def _separate_parts(
    shapes: np.ndarray, in_degrees: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each shape's first part, all other parts, and the index of each other part's shape.

    Polygons that touch, as across the date line, are one part.
    """
    first = shapes.copy()
    extra, owners = [], []
    for index in np.flatnonzero(shapely.get_num_geometries(shapes) > 1):
        shape = shapes[index]
        if shapely.get_dimensions(shape) == 2:
            shape = _unwrap_date_line(shapes[[index]])[0] if in_degrees else shape
            shape = shapely.union_all(shapely.make_valid(shapely.get_parts(shape)))
        first[index], *others = shapely.get_parts(shape)
        extra += others
        owners += [index] * len(others)
    return first, np.array(extra, dtype=object), np.array(owners, dtype=int)


def _inner_points(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return x and y of each centroid, or of another point of the shape if that lies outside."""
    points = shapely.centroid(shapes)
    outside = ~shapely.intersects(shapes, points)
    points[outside] = shapely.point_on_surface(shapes[outside])
    points[shapely.is_empty(points)] = None
    return shapely.get_x(points), shapely.get_y(points)
