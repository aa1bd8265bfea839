"""The pixels of a map, and the tiles that slide over them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, floor
from threading import Lock
from typing import Self

import numpy as np
import shapely
from pyproj import CRS, Transformer
from rasterio.transform import Affine

from earthadapt.labels.columns import first_unmet
from earthadapt.labels.delimited import chosen_sheets
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import Numbers
from earthadapt.labels.vectors import table_of
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.geography import (
    METRES_PER_EQUATORIAL_DEGREE,
    from_degrees,
    is_geographic,
    near,
    transformer,
    utm_crs,
    wrapped,
)
from earthadapt.tiles.memory import Cells
from earthadapt.tiles.regions import Layers, NoPolygon, read_continents, read_region
from earthadapt.tiles.settings import UTM, WGS84, Bounds, TileGrid

MOST_FETCHED_TILES, MOST_PIXELS = 5_000_000, 2_000_000_000  # within the area's bounds
OVERHANG = 0.1  # of a pixel; a boundary that went through degrees misses an edge by a little
WIDEST_IN_ONE_ZONE = 30  # degrees
METRES = {
    "m": 1,
    "km": 1000,
    **dict.fromkeys(("deg", "°", "degree", "degrees"), METRES_PER_EQUATORIAL_DEGREE),
}


def read_boundary(name: str, settings: TablePoints | None) -> shapely.Geometry:
    """In degrees: a continent, or the polygons of a file that meet `settings.where`."""
    if settings is None:
        continents = read_continents(CONTINENT_OUTLINES)
        for continent, outline in continents.items():
            if continent.lower() == name.lower().replace("_", " "):
                return outline
        raise UserError(f"there is no file {name}; {unknown_name('continent', name, continents)}")

    def chosen(layers: Layers) -> Layers:
        kept = {}
        for layer in chosen_sheets(settings.file, list(layers), settings):
            table = table_of(settings.file, layers[layer])
            unmet = first_unmet(table, settings.where, Numbers(table, None, ()))
            kept[layer] = layers[layer][unmet == ""]
        return kept

    try:
        return read_region(settings.file, "boundary", settings.crs, settings.encoding, chosen)
    except NoPolygon as error:
        remedy = (
            "Check --where." if settings.where else "For points, end --out in .csv or .parquet."
        )
        raise UserError(f"{settings.file}: it gives no polygon to map. {remedy}") from error


def projected(boundary: shapely.Geometry, grid: TileGrid) -> tuple[str, shapely.Geometry]:
    """Return the map's CRS, and the boundary in it."""
    boundary = _in_one_piece(boundary)
    crs = _zone_of(boundary.bounds) if grid.crs == UTM else grid.crs
    return crs, boundary if crs == WGS84 else _projected(boundary, from_degrees(crs))


def of_the_layers(cutter: TileExtractor) -> tuple[str, shapely.Geometry]:
    """Return the map's CRS, and the bounds of the layers in it."""
    crs = _zone_of(cutter.extent(WGS84)) if cutter.grid.crs == UTM else cutter.grid.crs
    return crs, shapely.box(*cutter.extent(crs))


def _zone_of(bounds: Bounds) -> str:
    west, south, east, north = bounds
    if east - west > WIDEST_IN_ONE_ZONE:
        raise UserError(
            f"the area spans {east - west:.0f}° of longitude, and the limit for a map in one UTM "
            f"zone is {WIDEST_IN_ONE_ZONE}°. Map it in parts."
        )
    return utm_crs((west + east) / 2, (south + north) / 2)


def _projected(shape: shapely.Geometry, projection: Transformer) -> shapely.Geometry:
    west, south, east, north = shape.bounds
    dense = shapely.segmentize(shape, max(east - west, north - south) / 200)
    return shapely.transform(dense, projection.transform, interleaved=False)


def _in_one_piece(shape: shapely.Geometry) -> shapely.Geometry:
    """Join a shape that the date line cuts. It then reaches past 180."""
    lon = shapely.get_coordinates(shape)[:, 0]
    edges = np.abs(np.diff(shapely.bounds(shapely.get_parts(shape))[:, ::2]))
    crosses_greenwich = (
        shapely.intersects(shape, shapely.LineString([(0, -90), (0, 90)])) and edges.max() < 350
    )
    if crosses_greenwich or np.ptp(lon % 360) >= np.ptp(lon) - 1:
        return shape
    return shapely.make_valid(
        shapely.transform(shape, lambda xy: np.column_stack([xy[:, 0] % 360, xy[:, 1]]))
    )


def source_pixels(resolution: str, grid: TileGrid) -> float:
    """Count the source's pixels in a size: a number in the grid's units, or with m, km or deg."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*([^\d\s]*)", resolution.strip().lower())
    if not match or match[2] not in ("", *METRES) or not 0 < float(match[1]) < 1e9:
        raise UserError(
            f"--resolution: expected a size such as 250m, 5km or 0.5deg, not {resolution!r}."
        )
    crs = CRS(utm_crs(0, 0) if grid.crs == UTM else grid.crs)
    own = METRES["deg"] if crs.is_geographic else crs.axis_info[0].unit_conversion_factor
    return float(match[1]) * METRES.get(match[2], own) / own / grid.resolution


@dataclass(frozen=True)
class Area:
    """A pixel of the map is `coarseness` source pixels wide. A tile gives `span` of them a side."""

    crs: str
    transform: Affine
    height: int
    width: int
    outline: shapely.Geometry  # in `crs`
    coarseness: int
    span: int
    # GEOS indexes a prepared outline while it answers, so two threads at once corrupt memory.
    _using_outline: Lock = field(default_factory=Lock, repr=False, compare=False)

    @classmethod
    def of(
        cls, outline: shapely.Geometry, crs: str, cutter: TileExtractor, pixels: float, dense: bool
    ) -> Self:
        """Lay a map on the source's pixels. A `dense` prediction uses a tile's middle half."""
        grid = cutter.grid
        if not np.isfinite(outline.bounds).all():
            raise UserError(f"the area does not lie within {crs}, the CRS of the study's tiles.")
        coarseness = max(1, floor(pixels + 1e-3))
        span = max(1, grid.tile_size // 2 // coarseness) if dense else 1
        (x, y), step = grid.corner, coarseness * grid.resolution
        west, south, east, north = outline.bounds
        left, top = (
            x + step * floor((west - x) / step + OVERHANG),
            y - step * floor((y - north) / step + OVERHANG),
        )
        height, width = (
            max(1, ceil(side / step - OVERHANG)) for side in (top - south, east - left)
        )
        most = min(MOST_PIXELS, MOST_FETCHED_TILES * span**2) if cutter.is_remote else MOST_PIXELS
        if height * width > most:
            raise UserError(
                f"the map would have {width:,} x {height:,} pixels, and the limit is {most:,}. "
                "Give a coarser --resolution or a smaller area."
            )
        shapely.prepare(outline)
        return cls(
            crs, Affine(step, 0, left, 0, -step, top), height, width, outline, coarseness, span
        )

    @property
    def tiles_a_side(self) -> tuple[int, int]:
        return ceil(self.height / self.span), ceil(self.width / self.span)

    @property
    def stride(self) -> int:
        """The source's pixels from one tile to the next."""
        return self.span * self.coarseness

    def cells(self, first: np.ndarray, places: np.ndarray, size: int, day: float | None) -> Cells:
        """Return the tiles at `places`, which count from the row and column `first`."""
        corner = self.transform @ Affine.translation(*first[::-1] * self.span)
        pixels = corner @ Affine.scale(1 / self.coarseness)
        return Cells(self.crs, pixels, self.stride, size, places, day)

    def inside(self, top: int, left: int, size: int) -> np.ndarray:
        """Whether each pixel's centre is inside, for `size` tiles a side from this tile on."""
        side = size * self.span
        corner = np.array([left, top]) * self.span
        box = shapely.box(*self.transform @ corner, *self.transform @ (corner + side))
        columns, rows = corner[:, None] + np.arange(side) + 0.5
        x, y = (
            self.transform.c + self.transform.a * columns,
            self.transform.f + self.transform.e * rows,
        )
        with self._using_outline:
            if not shapely.intersects(self.outline, box) or shapely.contains(self.outline, box):
                return np.full((side, side), shapely.contains(self.outline, box))
            return shapely.contains_xy(self.outline, x[None], y[:, None])

    def centres(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres of tiles, in degrees."""
        x, y = self.transform @ ((columns + 0.5) * self.span, (rows + 0.5) * self.span)
        lon, lat = from_degrees(self.crs).transform(x.tolist(), y.tolist(), direction="INVERSE")
        return wrapped(np.array(lon)), np.array(lat)

    def under_tile(
        self, row: int, column: int, crs: str, transform: Sequence[float], size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tile's own rows and columns, as (span, n, span, n): those in each of its pixels."""
        used = min(self.stride, max(1, size // 2))
        steps = ((self.stride - used) // 2 + np.arange(used) + 0.5) / self.coarseness
        x, y = self.transform @ np.meshgrid(column * self.span + steps, row * self.span + steps)
        if crs != self.crs:
            x, y = transformer(self.crs, crs).transform(x, y)
        if is_geographic(crs):
            x = near(x, transform[2])
        places = np.floor(~Affine(*transform) @ (x, y)).astype(int).clip(0, size - 1)
        columns, rows = places.reshape(2, self.span, used // self.span, self.span, -1)
        return rows, columns
