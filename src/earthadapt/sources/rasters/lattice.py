"""A regular lattice of square tiles in one CRS."""

from dataclasses import dataclass
from math import floor
from typing import Self

import numpy as np
from pyproj import Proj
from rasterio.crs import CRS
from rasterio.transform import Affine

from earthadapt.tiles.geography import MEAN_RADIUS_KM, transformer, wrapped
from earthadapt.tiles.settings import TileGrid
from earthadapt.tiles.writer import Placement


@dataclass(frozen=True)
class Lattice:
    """A lattice of tiles. Cells are an (n, 2) array of row and column, from the north-west."""

    crs: CRS
    transform: Affine
    tile_size: int
    rows: int
    columns: int

    @classmethod
    def of(cls, grid: TileGrid) -> Self:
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

    def one_pixel_a_tile(self) -> "Lattice":
        size, _, west, _, _, north = self.transform[:6]
        side = size * self.tile_size
        return Lattice(self.crs, Affine(side, 0, west, 0, -side, north), 1, self.rows, self.columns)

    def centres(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Longitudes in [-180, 180) and latitudes."""
        lon, lat = transformer(self.crs).transform(*self._coordinates(cells + 0.5))
        return wrapped(lon), lat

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
            lon, lat = transformer(self.crs).transform(x + size * columns, y - size * rows)
            factors = Proj(self.crs.to_wkt()).get_factors(lon.ravel(), lat.ravel())
            kilometres = size * self.crs.linear_units_factor[1] / 1000
            return kilometres**2 / np.reshape(factors.areal_scale, lon.shape)
        _, north = self._coordinates(cells)
        edges = np.sin(np.radians(north[:, None] - size * np.arange(self.tile_size + 1)))
        return (MEAN_RADIUS_KM**2 * np.radians(size) * -np.diff(edges))[..., None]

    def _coordinates(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        side = self.transform.a * self.tile_size
        return self.transform.c + side * cells[:, 1], self.transform.f - side * cells[:, 0]
