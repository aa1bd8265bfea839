"""The usual names of the columns that hold a position.

Angles in degrees, minutes and seconds, in one cell or spread over several columns.

Geometries, and the point that stands for each.

Each row's longitude and latitude.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import nan
from typing import Any

import numpy as np
import pandas as pd
import shapely
import shapely.geometry
from pyproj import CRS
from pyproj.exceptions import CRSError

from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import (
    LabelTable,
    Numbers,
    matches,
    option,
    plain,
    require_few_enough,
    texts,
    without_units,
)
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import lies_on_the_earth, transformer
from earthadapt.tiles.regions import LARGEST_ACROSS_THE_DATE_LINE
from earthadapt.tiles.settings import WGS84

_BEFORE = ("", "gps", "decimal", "site", "plot", "point", "center", "centre", "centroid", "dd")
_AFTER = ("", "dd", "dec", "decimal", "deg", "degrees", "dms", "wgs84", "lowestmode", "d")
GEOMETRY = ("geometry", "geom", "wkt", "thegeom", "wktgeom", "geo", "geojson")


def _spelt(*stems: str) -> set[str]:
    return {"".join(parts) for parts in product(_BEFORE, stems, _AFTER)}


@dataclass(frozen=True)
class Axis:
    setting: str
    sides: tuple[str, str]  # the positive one first
    stems: tuple[str, ...]
    others: tuple[str, ...]
    projected: tuple[str, ...]

    @property
    def names(self) -> list[set[str]]:
        """The usual names of its column, the likeliest first."""
        positive, negative = (
            {stem + end for stem in self.stems for end in (side[0], side)} for side in self.sides
        )
        spelt = _spelt(*self.stems) | positive
        return [set(self.stems), spelt, negative, set(self.others), set(self.projected)]

    @property
    def hemispheres(self) -> str:
        return "".join(side[0] for side in self.sides).upper()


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
_EVERY_NAME = {axis: set().union(*axis.names) for axis in (LON, LAT)}


def names_a_position(cells: Sequence[str], settings: TablePoints) -> bool:
    found = {without_units(cell) for cell in cells}
    return bool(found.intersection(GEOMETRY)) or all(
        matches(given, cells) if given else found & _EVERY_NAME[axis]
        for axis, given in ((LON, settings.lon), (LAT, settings.lat))
    )


_PART = r"(\d+(?:[.,]\d+)?)"
_MINUTE, _SECOND = r"['\u2032\u2019\u00b4m]", r"""(?:["\u2033\u201d]|['\u2032\u2019\u00b4]{2})"""
_ANGLE = re.compile(
    rf"([NSEW]?)\s*([-+\u2212]?){_PART}\s*(?:[°º\u02da:*]|deg|d)?"
    rf"(?:\s*(?<![\d.,]){_PART}\s*(?:{_MINUTE}|:)?"
    rf"(?:\s*(?<![\d.,]){_PART}\s*(?:{_SECOND})?)?)?\s*([NSEW]?)",
    re.IGNORECASE,
)
MINUTES, SECONDS = (
    ("min", "mins", "minute", "minutes", "m"),
    ("sec", "secs", "second", "seconds", "s"),
)
MARKS = "'\"\u2032\u2033\u2019\u201d "


def parse_angle(text: str, hemispheres: str) -> float:
    """Return degrees, or NaN for text that is no such angle. `hemispheres` is "NS" or "EW"."""
    # An s is the mark of seconds only where m is that of minutes.
    match = _ANGLE.fullmatch(re.sub(r"(?<=m)(\s*[\d.,]+)s", r'\1"', text))
    if not match:
        return nan
    before, sign, *written, after = match.groups("")
    parts = [float(part.replace(",", ".") or 0) for part in written]
    return from_parts(parts, sign not in "+", before + after, hemispheres)


def from_parts(parts: Sequence[float], negative: bool, side: str, hemispheres: str) -> float:
    (degrees, minutes, seconds), side = parts, side.upper()
    contradicts = negative and side == hemispheres[0]
    if (
        not (0 <= minutes < 60 and 0 <= seconds < 60)
        or side not in ("", *hemispheres)
        or contradicts
    ):
        return nan
    angle = abs(degrees) + minutes / 60 + seconds / 3600
    return -angle if negative or side == hemispheres[1] else angle


def is_a_part(name: str, axis: Axis) -> bool:
    return _ends_in(name, axis, (*MINUTES, *SECONDS))


def read_degrees(
    table: LabelTable, axis: Axis, column: pd.Series, numbers: Numbers
) -> tuple[np.ndarray, pd.Series]:
    """Return a column in degrees, and its cells as written."""
    values, text = numbers.of(column, degrees=True), texts(column)
    unread = np.isnan(values) & ~text.str.fullmatch(r"[-\d.,]*").to_numpy(bool)
    values[unread] = [parse_angle(cell, axis.hemispheres) for cell in text[unread]]
    name = str(column.name)
    parts = (
        _minutes_and_seconds(table, axis, name) if (np.nan_to_num(values) % 1 == 0).all() else []
    )
    sides = _sides(table, axis, name, values)
    if not parts and not (sides != "").any():
        return values, text
    table_of_parts = np.zeros((len(values), 3))
    table_of_parts[:, 0] = values
    for place, part in enumerate(parts, start=1):
        table_of_parts[:, place] = np.where(part == "", 0, numbers.of(part, degrees=True))
    rows = zip(table_of_parts.tolist(), np.signbit(values), sides, strict=True)
    angles = [
        from_parts(each, negative, side[:1], axis.hemispheres) for each, negative, side in rows
    ]
    written = [
        " ".join(filter(None, cells)) if cells[0] else ""
        for cells in zip(text, *parts, sides, strict=True)
    ]
    return np.array(angles, dtype=float), pd.Series(written, text.index, object)


def _ends_in(name: str, axis: Axis, endings: tuple[str, ...]) -> bool:
    spellings = {stem + end for stem in axis.stems for end in endings}
    return not spellings.isdisjoint((plain(name), without_units(name)))


def _minutes_and_seconds(table: LabelTable, axis: Axis, name: str) -> list[pd.Series]:
    minutes, seconds, maxima = (
        [other for other in table.columns if other != name and _ends_in(other, axis, endings)]
        for endings in (MINUTES, SECONDS, ("max",))
    )
    if maxima or not minutes:  # beside lat_max, lat_min is a bound
        return []
    return [
        texts(table.column(each, axis.setting)).str.rstrip(MARKS)
        for each in minutes[:1] + seconds[:1]
    ]


def _sides(table: LabelTable, axis: Axis, name: str, values: np.ndarray) -> pd.Series:
    """Each row's hemisphere, or ""."""
    spellings = [*axis.hemispheres, *map(str.upper, axis.sides)]
    titles = axis.setting, axis.hemispheres.lower(), "".join(axis.sides), "hem"
    for position, other in enumerate(table.columns):
        if other != name and plain(other).startswith(titles):
            cells = texts(table.cells.iloc[:, position]).str.upper()
            if 2 * cells.isin(spellings).sum() > (cells != "").sum():
                return cells
    # Such as Latitude (°S). One that names both sides, as in (N/S), says nothing.
    words = set(re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])|º", " ", name).upper()))
    counts_down = bool(words & set(spellings[1::2])) and not words & set(spellings[::2])
    if counts_down and (values < 0).any() and (values > 0).any():
        raise UserError(
            f"{table.path}: {name!r} says {axis.sides[1]}, and has both signs. If {axis.sides[1]} "
            f"is negative, as usual, rename the column to {axis.setting}."
        )
    return pd.Series(axis.hemispheres[1] * counts_down, table.cells.index, object)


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


class NoPositions(UserError):
    """The table has no columns of positions."""


def has_positions(table: LabelTable, settings: TablePoints) -> bool:
    try:
        Positions(table, settings)
    except NoPositions:
        return False
    return settings.positions


def with_a_row_for_each_part(table: LabelTable, settings: TablePoints) -> LabelTable:
    """Split each multi-part feature. Its further parts are numbered on from the last row."""
    if not (table.shapes is not None or table.usual(GEOMETRY)) or not has_positions(
        table, settings
    ):
        return table
    shapes, crs = Positions(table, settings).shapes_in(table)
    if shapes is None or not (shapely.get_num_geometries(shapes) > 1).any():
        return table
    first, further, owners = separate_parts(shapes, CRS(crs or WGS84).is_geographic)
    added = table.cells.iloc[owners].set_axis(table.cells.index.max() + 1 + np.arange(len(owners)))
    require_few_enough(table.path, len(shapes) + len(owners))
    cells = pd.concat([table.cells, added])
    return replace(table, cells=cells, shapes=np.concatenate([first, further]), crs=crs)


class Positions:
    """A table's positions, with NaN where a row has none, or one that cannot be read."""

    def __init__(self, table: LabelTable, settings: TablePoints) -> None:
        self._table, self._settings = table, settings
        has_shapes = table.shapes is not None and not (settings.lon or settings.lat)
        self.columns = [] if has_shapes or not settings.positions else self._find_columns()
        self.numbers = Numbers(table, settings.decimal, self.columns)

    def read(self, table: LabelTable) -> tuple[np.ndarray, np.ndarray, pd.Series]:
        """For some rows of the table: longitudes, latitudes, and the positions as written."""
        columns = [column[table.cells.index] for column in self.columns]
        written = texts(columns[0]) if len(columns) == 1 else pd.Series("", table.cells.index)
        if not self._settings.positions:
            return np.full(len(written), np.nan), np.full(len(written), np.nan), written
        shapes, declared = self.shapes_in(table)
        crs = CRS(declared or WGS84)
        if not lies_on_the_earth(crs.to_wkt()):
            raise UserError(
                f"{table.path}: its CRS, {crs.name!r}, does not say where on the Earth it lies. "
                f"Give the true one, such as EPSG:4326 for degrees, with {option('crs')}."
            )
        if len(columns) == 2:
            (x, x_text), (y, y_text) = (
                read_degrees(table, axis, column, self.numbers)
                if crs.is_geographic
                else (self.numbers.of(column), texts(column))
                for axis, column in zip((LON, LAT), columns, strict=True)
            )
            written = (x_text + " " + y_text).where((x_text != "") & (y_text != ""), "")
        else:
            assert shapes is not None
            x, y = inner_points(unwrapped(shapes) if crs.is_geographic else shapes)
        if crs.is_geographic:
            _require_degrees(table, x, y, declared=bool(declared))
        # Devices and forms write 0, 0 for want of a position.
        at_zero = (x == 0) & (y == 0)
        written, known = written.where(~at_zero, "0, 0"), np.isfinite(x) & np.isfinite(y) & ~at_zero
        if self._settings.crs and not crs.is_geographic:
            _require_projected(table, x[known], y[known], crs)
        if not crs.equals(WGS84, ignore_axis_order=True):
            x, y = (np.array(each) for each in transformer(crs).transform(x.tolist(), y.tolist()))
        if len(outside := table.cells.index[known & ~(np.isfinite(x) & np.isfinite(y))]):
            row = outside[0]
            raise table.fault(row, f"the position is not in {crs.name}. Check {option('crs')}.")
        x = np.where(x > 180, np.round(x - 360, 12), x)
        return np.where(known, x, np.nan), np.where(known, y, np.nan), written

    def shapes_in(self, table: LabelTable) -> tuple[np.ndarray | None, str | None]:
        """Return the geometries of some rows, if they have any, and the CRS that is declared."""
        shapes, own_crs = (None, None) if self.columns else (table.shapes, table.crs)
        if len(self.columns) == 1:
            shapes, own_crs = from_text(table, texts(self.columns[0][table.cells.index]))
        return shapes, self._settings.crs or own_crs

    def _find_columns(self) -> list[pd.Series]:
        table, settings, columns = self._table, self._settings, []
        for axis, given in ((LON, settings.lon), (LAT, settings.lat)):
            tiers = axis.names
            if settings.crs and not CRS(settings.crs).is_geographic:
                tiers.reverse()
            found = [given] if given else next(filter(None, map(table.usual, tiers)), [])
            found = [name for name in found if not is_a_part(name, axis)] or found
            if len(found) > 1:
                raise UserError(
                    f"{table.path}: {' and '.join(map(repr, found))} could each be {axis.setting}. "
                    f"Choose with {option(axis.setting)}."
                )
            columns += [table.column(name, axis.setting) for name in found]
            if found and without_units(found[0]) in axis.projected and not settings.crs:
                raise UserError(
                    f"{table.path}: {found[0]!r} suggests projected coordinates, and no CRS is "
                    f"given. Give it, such as EPSG:32633, with {option('crs')}."
                )
        if len(columns) == 2:
            return columns
        if outlines := table.usual(GEOMETRY):
            return [table.column(outlines[0], "lon")]
        listed = ", ".join(repr(name[:30]) for name in table.columns[:20])
        raise NoPositions(
            f"{table.path}: no columns of longitude and latitude were found among {listed}. Name "
            f"them with {option('lon')} and {option('lat')}. A study of the file's own columns "
            "needs none: see --columns, or points.positions."
        )


def _require_projected(table: LabelTable, x: np.ndarray, y: np.ndarray, crs: CRS) -> None:
    if x.any() and np.abs(x).max() <= 360 and np.abs(y).max() <= 90:
        raise UserError(
            f"{table.path}: every position looks like degrees, but {crs.name} is projected. "
            f"{option('crs')} is the CRS of the file's own positions: leave it out for WGS 84."
        )


def _require_degrees(table: LabelTable, x: np.ndarray, y: np.ndarray, declared: bool) -> None:
    if len(outside := np.flatnonzero((x > 360) | (x < -180) | (np.abs(y) > 90))):
        position = outside[0]
        row, place = table.cells.index[position], f"{x[position]:.10g}, {y[position]:.10g}"
        if max(abs(x[position]), abs(y[position])) > 360:
            said = "although the CRS is in degrees" if declared else "and no CRS is given"
            raise table.fault(
                row,
                f"{place} are not degrees, {said}. If they are projected, give their CRS, such as "
                f"EPSG:32633, with {option('crs')}.",
            )
        cause = (
            "the latitude is beyond 90" if abs(y[position]) > 90 else "the longitude is below -180"
        )
        raise table.fault(
            row,
            f"{place}: {cause}. If the columns are swapped, name them with {option('lon')} and "
            f"{option('lat')}; if they are projected, give --crs; or else correct the row.",
        )
