"""Each row's longitude and latitude."""

from dataclasses import replace

import numpy as np
import pandas as pd
import shapely
from pyproj import CRS

from earthadapt.labels.angles import is_a_part, read_degrees
from earthadapt.labels.axes import GEOMETRY, LAT, LON
from earthadapt.labels.numbers import Numbers, texts
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.shapes import from_text, inner_points, separate_parts, unwrapped
from earthadapt.labels.table import LabelTable, option, require_few_enough, without_units
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import lies_on_the_earth, transformer
from earthadapt.tiles.settings import WGS84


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
