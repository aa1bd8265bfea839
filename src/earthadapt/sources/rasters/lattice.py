"""Where tiles lie: in a regular `Lattice` that fills a grid's bounds, or around points.

Both give a `Placement`, which is each tile's CRS and affine transform. `layers` reads at those.
"""

from dataclasses import dataclass
from math import floor
from typing import Self

import numpy as np
import pyproj
from rasterio.crs import CRS
from rasterio.transform import Affine

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.files import RasterFile
from earthadapt.tiles import geography
from earthadapt.tiles.settings import UTM, TileGrid
from earthadapt.tiles.writer import Placement


@dataclass(frozen=True)
class Lattice:
    """Square tiles in rows and columns. `cells` are (n, 2): row and column, from the north-west."""

    crs: CRS
    transform: Affine
    tile_size: int
    rows: int
    columns: int

    @classmethod
    def of(cls, grid: TileGrid) -> Self:
        """Return the lattice of the whole tiles that fit in the grid's bounds."""
        assert grid.bounds
        west, south, east, north = grid.bounds
        side = grid.resolution * grid.tile_size
        return cls(
            CRS.from_user_input(grid.crs),
            Affine(grid.resolution, 0, west, 0, -grid.resolution, north),
            grid.tile_size,
            # The margin keeps a last tile that fits but for rounding.
            rows=floor((north - south) / side + 1e-6),
            columns=floor((east - west) / side + 1e-6),
        )

    def cells(self) -> np.ndarray:
        return np.indices((self.rows, self.columns)).reshape(2, -1).T

    def one_pixel_per_tile(self) -> "Lattice":
        """Return the same tiles, each as one large pixel."""
        size, _, west, _, _, north = self.transform[:6]
        side = size * self.tile_size
        return Lattice(self.crs, Affine(side, 0, west, 0, -side, north), 1, self.rows, self.columns)

    def centres(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the longitudes, in [-180, 180), and the latitudes of the cells' centres."""
        lon, lat = geography.transformer(self.crs).transform(*self._coordinates(cells + 0.5))
        return geography.wrap_longitude(lon), lat

    def placement(self, cells: np.ndarray) -> Placement:
        transforms = np.tile(self.transform[:6], (len(cells), 1))
        transforms[:, 2], transforms[:, 5] = self._coordinates(cells)
        crs = [self.crs.to_string()] * len(cells)
        return Placement(self.tile_size, *self.centres(cells), crs, transforms)

    def pixel_km2(self, cells: np.ndarray) -> np.ndarray:
        """Return areas on the ground: (n, y, 1) for a grid in degrees, and else (n, y, x)."""
        size = self.transform.a
        if not self.crs.is_geographic:
            rows, columns = np.indices((self.tile_size,) * 2) + 0.5
            x, y = (axis[:, None, None] for axis in self._coordinates(cells))
            to_wgs84 = geography.transformer(self.crs)
            lon, lat = to_wgs84.transform(x + size * columns, y - size * rows)
            factors = pyproj.Proj(self.crs.to_wkt()).get_factors(lon.ravel(), lat.ravel())
            kilometres = size * self.crs.linear_units_factor[1] / 1000
            return kilometres**2 / np.reshape(factors.areal_scale, lon.shape)
        _, north = self._coordinates(cells)
        edges = np.sin(np.radians(north[:, None] - size * np.arange(self.tile_size + 1)))
        return (geography.MEAN_RADIUS_KM**2 * np.radians(size) * -np.diff(edges))[..., None]

    def _coordinates(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        side = self.transform.a * self.tile_size
        return self.transform.c + side * cells[:, 1], self.transform.f - side * cells[:, 0]


def tiles_around(grid: TileGrid, lon: np.ndarray, lat: np.ndarray) -> Placement:
    """Place a tile around each point, which lies within half a pixel of its centre."""
    zones = list(map(geography.utm_crs, lon, lat)) if grid.crs == UTM else None
    names = np.array(zones or [pyproj.CRS(grid.crs).to_string()] * len(lon), dtype=object)
    west, north = grid.corner
    step = grid.resolution
    transforms = np.tile([step, 0, 0, 0, -step, 0.0], (len(lon), 1))
    for crs in set(names):
        in_crs = names == crs
        to_crs = geography.transformer_from_wgs84(crs)
        x, y = np.array(to_crs.transform(lon[in_crs].tolist(), lat[in_crs].tolist()))
        if geography.is_geographic(crs) and grid.bounds:
            x = geography.unwrap_longitude(x, (grid.bounds[0] + grid.bounds[2]) / 2)
        # The margin settles a point on a pixel's centre, whatever rounding it has been through.
        column, row = np.floor(np.array([x - west, north - y]) / step - grid.tile_size / 2 + 0.501)
        transforms[in_crs, 2], transforms[in_crs, 5] = west + step * column, north - step * row
    if len(unplaced := np.flatnonzero(~np.isfinite(transforms).all(axis=1))):
        row = unplaced[0]
        raise UserError(
            f"grid.crs: the point {lon[row]:g}, {lat[row]:g} has no place in {grid.crs}. Use {UTM}."
        )
    return Placement(grid.tile_size, lon, lat, list(names), transforms)


def utm_pixel_offset(file: RasterFile, resolution: float) -> tuple[float, float] | None:
    """Return the offset (x, y) of a file's pixel grid from multiples of `resolution`.

    Return None unless the file is in a UTM zone, and its pixels have that size.
    """
    crs = file.crs.to_wkt()
    north_up = [resolution, 0, file.transform.c, 0, -resolution]
    if not (pyproj.CRS(crs).utm_zone and np.allclose(file.transform[:5], north_up)):
        return None
    # A southern scene may be in a northern zone, whose northings differ by 10,000 km.
    centre = file.transform @ (file.width / 2, file.height / 2)
    zone = geography.utm_crs(*geography.transformer(crs).transform(*centre))
    corner = geography.transformer(crs, zone).transform(file.transform.c, file.transform.f)
    x, y = (round(coordinate, 3) % resolution for coordinate in corner)
    return round(x, 3), round(y, 3)
