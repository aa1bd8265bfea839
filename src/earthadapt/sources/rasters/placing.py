"""A tile's grid around a point."""

import numpy as np
from pyproj import CRS

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.files import RasterFile
from earthadapt.tiles.geography import from_degrees, is_geographic, near, transformer, utm_crs
from earthadapt.tiles.settings import UTM, TileGrid
from earthadapt.tiles.writer import Placement


def tiles_around(grid: TileGrid, lon: np.ndarray, lat: np.ndarray) -> Placement:
    """Place a tile around each point, which lies within half a pixel of its centre."""
    own = [utm_crs(*place) for place in zip(lon, lat, strict=True)] if grid.crs == UTM else None
    names = np.array(own or [CRS(grid.crs).to_string()] * len(lon), dtype=object)
    (west, north), step = grid.corner, grid.resolution
    transforms = np.tile([step, 0, 0, 0, -step, 0.0], (len(lon), 1))
    for crs in set(names):
        here = names == crs
        x, y = np.array(from_degrees(crs).transform(lon[here].tolist(), lat[here].tolist()))
        if is_geographic(crs) and grid.bounds:
            x = near(x, (grid.bounds[0] + grid.bounds[2]) / 2)
        # The margin settles a point on a pixel's centre, whatever rounding it has been through.
        column, row = np.floor(np.array([x - west, north - y]) / step - grid.tile_size / 2 + 0.501)
        transforms[here, 2], transforms[here, 5] = west + step * column, north - step * row
    if len(unplaced := np.flatnonzero(~np.isfinite(transforms).all(axis=1))):
        row = unplaced[0]
        raise UserError(
            f"grid.crs: the point {lon[row]:g}, {lat[row]:g} has no place in {grid.crs}. Use {UTM}."
        )
    return Placement(grid.tile_size, lon, lat, list(names), transforms)


def corner_in_its_zone(file: RasterFile, resolution: float) -> tuple[float, float] | None:
    """Return the corner of a file's pixels nearest to 0, if they have this size in a UTM zone."""
    crs = file.crs.to_wkt()
    if not CRS(crs).utm_zone or not np.allclose(
        file.transform[:5], [resolution, 0, file.transform.c, 0, -resolution]
    ):
        return None
    # A southern scene may be in a northern zone, whose northings differ by 10,000 km.
    zone = utm_crs(*transformer(crs).transform(*file.transform @ (file.width / 2, file.height / 2)))
    corner = transformer(crs, zone).transform(file.transform.c, file.transform.f)
    x, y = (round(each, 3) % resolution for each in corner)
    return round(x, 3), round(y, 3)
