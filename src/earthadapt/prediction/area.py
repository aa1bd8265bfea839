"""The pixel grid of a map: its boundary, CRS and resolution, and the tiles that slide over it.

`read_boundary` gives the outline, and `Area.covering` lays the grid over it. A tile is addressed by
its row and column among the map's tiles, counted from the top left.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, floor
from threading import Lock
from typing import Self

import numpy as np
import shapely
from pyproj import CRS
from rasterio.transform import Affine

from earthadapt.labels.columns import first_failed_condition
from earthadapt.labels.delimited import select_sheets
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import NumberParser
from earthadapt.runtime.errors import UserError
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles import geography
from earthadapt.tiles.geography import METRES_PER_EQUATORIAL_DEGREE, utm_crs
from earthadapt.tiles.memory import Cells
from earthadapt.tiles.regions import Layers, NoPolygonError, read_outline, read_region
from earthadapt.tiles.settings import UTM, WGS84, Bounds, TileGrid, parse_names

MAX_PIXELS = 2_000_000_000  # within the area's bounds
MAX_FETCHED_TILES = 5_000_000
MAX_DEGREES_IN_ONE_ZONE = 30
EDGE_TOLERANCE = 0.1  # of a pixel; a boundary that went through degrees misses an edge by a little
METRES_PER_UNIT = {
    "m": 1,
    "km": 1000,
    **dict.fromkeys(("deg", "°", "degree", "degrees"), METRES_PER_EQUATORIAL_DEGREE),
}


@dataclass(frozen=True)
class Area:
    """A map's pixel grid, which is aligned with the source's pixels."""

    crs: str
    transform: Affine
    height: int
    width: int
    outline: shapely.Geometry  # in `crs`
    coarseness: int  # the width of a map pixel, in source pixels
    span: int  # each tile fills span x span map pixels
    # GEOS indexes a prepared outline while it answers, so two threads at once corrupt memory.
    _outline_lock: Lock = field(default_factory=Lock, repr=False, compare=False)

    @classmethod
    def covering(
        cls,
        boundary: shapely.Geometry | None,
        extractor: TileExtractor,
        resolution: str | None,
        per_pixel: bool,
    ) -> Self:
        """Return the grid over a boundary in degrees or, without one, over the layers' extent.

        A `per_pixel` model fills the map with the middle half of each tile. Any other model gets
        one tile for each map pixel.
        """
        grid = extractor.grid
        coarseness = _parse_coarseness(resolution, grid) if resolution else 1
        if boundary is None:
            crs = _utm_zone(extractor.extent(WGS84)) if grid.crs == UTM else grid.crs
            outline = shapely.box(*extractor.extent(crs))
        else:
            crs, outline = project_boundary(boundary, grid)
        if not np.isfinite(outline.bounds).all():
            raise UserError(f"the area does not lie within {crs}, the CRS of the study's tiles.")
        span = max(1, grid.tile_size // 2 // coarseness) if per_pixel else 1
        step = coarseness * grid.resolution
        x, y = grid.corner
        west, south, east, north = outline.bounds
        left = x + step * floor((west - x) / step + EDGE_TOLERANCE)
        top = y - step * floor((y - north) / step + EDGE_TOLERANCE)
        height = max(1, ceil((top - south) / step - EDGE_TOLERANCE))
        width = max(1, ceil((east - left) / step - EDGE_TOLERANCE))
        limit = min(MAX_PIXELS, MAX_FETCHED_TILES * span**2) if extractor.is_remote else MAX_PIXELS
        if height * width > limit:
            raise UserError(
                f"the map would have {width:,} x {height:,} pixels, and the limit is {limit:,}. "
                "Give a coarser --resolution or a smaller area."
            )
        shapely.prepare(outline)
        transform = Affine(step, 0, left, 0, -step, top)
        return cls(crs, transform, height, width, outline, coarseness, span)

    @property
    def stride(self) -> int:
        """The distance from one tile to the next, in source pixels."""
        return self.span * self.coarseness

    def cells(self, first: np.ndarray, offsets: np.ndarray, size: int, day: float | None) -> Cells:
        """Return what an extractor needs to cut the tiles at `offsets` from the tile `first`."""
        corner = self.transform @ Affine.translation(*first[::-1] * self.span)
        source_transform = corner @ Affine.scale(1 / self.coarseness)
        return Cells(self.crs, source_transform, self.stride, size, offsets, day)

    def inside(self, top: int, left: int, size: int) -> np.ndarray:
        """Return a (y, x) mask of the pixel centres within the outline, for size x size tiles."""
        side = size * self.span
        corner = np.array([left, top]) * self.span
        box = shapely.box(*self.transform @ corner, *self.transform @ (corner + side))
        columns, rows = corner[:, None] + np.arange(side) + 0.5
        x = self.transform.c + self.transform.a * columns
        y = self.transform.f + self.transform.e * rows
        with self._outline_lock:
            if not shapely.intersects(self.outline, box) or shapely.contains(self.outline, box):
                return np.full((side, side), shapely.contains(self.outline, box))
            return shapely.contains_xy(self.outline, x[None], y[:, None])

    def centres(self, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the longitudes and latitudes of the centres of (tiles, 2) rows and columns."""
        rows, columns = (tiles.T + 0.5) * self.span
        x, y = self.transform @ (columns, rows)
        from_degrees = geography.transformer_from_wgs84(self.crs)
        lon, lat = from_degrees.transform(x.tolist(), y.tolist(), direction="INVERSE")
        return geography.wrap_longitude(np.array(lon)), np.array(lat)

    def source_pixels(
        self, tile: np.ndarray, crs: str, transform: Sequence[float], size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns, within a tile, that fall in each map pixel that it fills.

        The tile has its own `crs`, `transform` and `size`. Both results are (span, n, span, n),
        for n x n source pixels in a map pixel.
        """
        top, left = tile * self.span
        used = min(self.stride, max(1, size // 2))
        steps = ((self.stride - used) // 2 + np.arange(used) + 0.5) / self.coarseness
        x, y = self.transform @ np.meshgrid(left + steps, top + steps)
        if crs != self.crs:
            x, y = geography.transformer(self.crs, crs).transform(x, y)
        if geography.is_geographic(crs):
            x = geography.unwrap_longitude(x, transform[2])
        pixels = np.floor(~Affine(*transform) @ (x, y)).astype(int).clip(0, size - 1)
        columns, rows = pixels.reshape(2, self.span, used // self.span, self.span, -1)
        return rows, columns


def read_boundary(name: str, settings: TablePoints | None) -> shapely.Geometry:
    """Return, in degrees, the polygons of `settings.file`, or else the region of this name."""
    if settings is None:
        try:
            return read_outline(parse_names(name), "boundary")
        except ValueError as error:
            raise UserError(f"there is no file {name}; {error}") from error

    def select(layers: Layers) -> Layers:
        from earthadapt.labels.vectors import table_from_frame  # slow to import

        selected = {}
        for layer in select_sheets(settings.file, list(layers), settings):
            table = table_from_frame(settings.file, layers[layer])
            unmet = first_failed_condition(table, settings.where, NumberParser(table, None, ()))
            selected[layer] = layers[layer][unmet == ""]
        return selected

    try:
        return read_region(settings.file, "boundary", settings.crs, settings.encoding, select)
    except NoPolygonError as error:
        hint = "Check --where." if settings.where else "For points, end --out in .csv or .parquet."
        raise UserError(f"{settings.file}: it gives no polygon to map. {hint}") from error


def project_boundary(boundary: shapely.Geometry, grid: TileGrid) -> tuple[str, shapely.Geometry]:
    """Return the map's CRS, and the boundary in it."""
    boundary = _join_across_date_line(boundary)
    crs = _utm_zone(boundary.bounds) if grid.crs == UTM else grid.crs
    if crs == WGS84:
        return crs, boundary
    west, south, east, north = boundary.bounds
    densified = shapely.segmentize(boundary, max(east - west, north - south) / 200)
    from_degrees = geography.transformer_from_wgs84(crs)
    return crs, shapely.transform(densified, from_degrees.transform, interleaved=False)


def _utm_zone(bounds: Bounds) -> str:
    west, south, east, north = bounds
    if east - west > MAX_DEGREES_IN_ONE_ZONE:
        raise UserError(
            f"the area spans {east - west:.0f}° of longitude, and the limit for a map in one UTM "
            f"zone is {MAX_DEGREES_IN_ONE_ZONE}°. Map it in parts."
        )
    return utm_crs((west + east) / 2, (south + north) / 2)


def _join_across_date_line(shape: shapely.Geometry) -> shapely.Geometry:
    """Join a shape that the date line cuts. Its longitudes then reach past 180."""
    lon = shapely.get_coordinates(shape)[:, 0]
    widths = np.abs(np.diff(shapely.bounds(shapely.get_parts(shape))[:, ::2]))
    greenwich = shapely.LineString([(0, -90), (0, 90)])
    crosses_greenwich = shapely.intersects(shape, greenwich) and widths.max() < 350
    if crosses_greenwich or np.ptp(lon % 360) >= np.ptp(lon) - 1:
        return shape
    shifted = shapely.transform(shape, lambda xy: np.column_stack([xy[:, 0] % 360, xy[:, 1]]))
    return shapely.make_valid(shifted)


def _parse_coarseness(resolution: str, grid: TileGrid) -> int:
    """Return --resolution in whole source pixels. A bare number is in the units of the grid."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*([^\d\s]*)", resolution.strip().lower())
    if not match or match[2] not in ("", *METRES_PER_UNIT) or not 0 < float(match[1]) < 1e9:
        raise UserError(
            f"--resolution: expected a size such as 250m, 5km or 0.5deg, not {resolution!r}."
        )
    crs = CRS(utm_crs(0, 0) if grid.crs == UTM else grid.crs)
    unit = METRES_PER_UNIT["deg"] if crs.is_geographic else crs.axis_info[0].unit_conversion_factor
    pixels = float(match[1]) * METRES_PER_UNIT.get(match[2], unit) / unit / grid.resolution
    return max(1, floor(pixels + 1e-3))
