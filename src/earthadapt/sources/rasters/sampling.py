"""Resampling files onto tiles that each have a grid of their own.

GDAL's warper would need a virtual raster a tile, show the seams between files, and read a global
raster's whole width for a tile on the date line.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import numpy as np
from pyproj import CRS, Transformer
from rasterio.windows import Window

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.files import RasterFile, Stack
from earthadapt.tiles import geography
from earthadapt.tiles.geography import near
from earthadapt.tiles.writer import Placement

VALUES_PER_READ = 2_000_000
MOST_PIXELS_UNDER_A_TILE = 200_000_000
Tile = tuple[str, tuple[float, ...], int]  # its CRS, affine transform and size


class SampledRaster:
    """A raster that is sampled in NumPy. Values are in source units, with NaN for none."""

    def __init__(self, stack: Stack, resampling: str) -> None:
        self.origin, self._resampling = stack.parts[0][0].origin, resampling
        self.band_count = len(stack.band_names)
        self._parts = [Patchwork(files) for files in stack.parts]

    def read_at(self, tiles: Placement) -> np.ndarray:
        """Return values of shape (n, band, y, x)."""
        size, found = tiles.tile_size, []
        for crs, transform in zip(tiles.crs, tiles.transforms, strict=True):
            tile = crs, tuple(transform), size
            found += [part.sample(tile, self._resampling) for part in self._parts]
        return np.concatenate(found).reshape(-1, self.band_count, size, size)


class Patchwork:
    """Files with the same bands, on any lattices. The first value that is found wins."""

    def __init__(self, files: Sequence[RasterFile]) -> None:
        self._mosaics: list[Mosaic] = []
        by_lattice: dict[object, list[Mosaic]] = defaultdict(list)
        for file in files:
            shift = tuple(round(100 * each) % 100 for each in ~file.transform @ (0, 0))
            alike = by_lattice[file.crs.to_wkt(), shift]
            if not any(mosaic.add(file) for mosaic in alike):
                alike.append(Mosaic(file))
                self._mosaics += alike[-1:]
        systems = np.array([mosaic.crs for mosaic in self._mosaics], dtype=object)
        self._members = {crs: np.flatnonzero(systems == crs) for crs in set(systems)}
        self._bounds = np.array([mosaic.bounds for mosaic in self._mosaics])

    def sample(self, tile: Tile, resampling: str) -> np.ndarray:
        values = np.full((self._mosaics[0].band_count, tile[2] ** 2), np.nan)
        for index in self.near(tile):
            if (found := self._mosaics[index].sample(tile, resampling)) is not None:
                np.copyto(values, found, where=np.isnan(values))
            if not np.isnan(values).any():
                break
        return values

    def near(self, tile: Tile) -> list[int]:
        if len(self._mosaics) == 1:
            return [0]
        own, (width, _, left, _, height, top), size = tile
        # A few places, from well before the tile to well beyond it.
        side, near = size * np.array([width, height]), []
        left, top = np.array([left, top]) - 1.25 * side
        wide = own, (1.2 * side[0], 0, left, 0, 1.2 * side[1], top), 3
        for crs, members in self._members.items():
            places, bounds = np.array(_centres(wide, crs)), self._bounds[members]
            apart = (bounds[:, :2] > places.max(axis=1)) | (bounds[:, 2:] < places.min(axis=1))
            near += members[~apart.any(axis=1)].tolist()
        return sorted(near)


class Mosaic:
    """Files whose pixels lie on the lattice of the first, read as one raster."""

    def __init__(self, first: RasterFile) -> None:
        self._first, self._to_pixels, self.crs = first, ~first.transform, first.crs.to_wkt()
        self.band_count = first.band_count
        self._files: list[RasterFile] = []
        self._extents = np.empty((0, 4), dtype=np.int64)  # top, left, bottom, right
        turn = (
            round(360 / abs(first.transform.a))
            if first.crs.is_geographic and first.transform.a
            else 0
        )
        self._turns = (0, -turn, turn) if turn else (0,)
        self.add(first)

    def add(self, file: RasterFile) -> bool:
        relative = self._to_pixels @ file.transform
        corners = np.array([relative @ (0, 0), relative @ (file.width, file.height)])[:, ::-1]
        extent = np.round(corners[0]) + np.array([[0, 0], [file.height, file.width]])
        fits = np.allclose(corners, extent, rtol=0, atol=1e-3) and file.crs == self._first.crs
        if fits:
            self._files.append(file)
            self._extents = np.vstack([self._extents, extent.ravel().astype(np.int64)])
        return fits

    @property
    def bounds(self) -> np.ndarray:
        """The bounds. In degrees, every longitude may reach them by some turn."""
        each = np.array([file.bounds for file in self._files])
        low, high = each[:, :2].min(axis=0), each[:, 2:].max(axis=0)
        if len(self._turns) > 1:
            low[0], high[0] = -np.inf, np.inf
        return np.concatenate([low, high])

    def sample(self, tile: Tile, resampling: str) -> np.ndarray | None:
        x, y = _centres(tile, self.crs)
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            return None
        if len(self._turns) > 1:
            middle = near(x[0], self._first.bounds[::2].mean())
            x = near(x, middle)
        # Rounded, so that a centre on a pixel's edge falls the same way in every tile.
        places = np.round(np.array(self._to_pixels @ (x, y))[::-1], 6)
        stretch = np.abs(places[:, -2:] - places[:, :1]).max(axis=1)
        places = places[:, :-2]
        low, high = places.min(axis=1), places.max(axis=1)
        if not any(self._touching(low - stretch, high + stretch)):
            return None
        if np.prod(high - low + stretch) > MOST_PIXELS_UNDER_A_TILE:
            raise UserError(
                f"{self._first.origin}: a tile covers over {MOST_PIXELS_UNDER_A_TILE:,} of its "
                "pixels, which is the limit. Use smaller tiles, or a coarser copy of the raster."
            )
        if resampling == "nearest" or (resampling == "average" and stretch.max() <= 1):
            return self._nearest(np.floor(places).astype(np.int64))
        # Pixels that are finer than the tile's are first averaged in blocks of about its own.
        block = np.maximum(1, np.floor(stretch + 1e-4)).astype(np.int64)
        start = np.round(low - block / 2).astype(np.int64) - block
        shape = np.ceil((high - start) / block).astype(np.int64) + 1
        values = self._blocks(start, shape, block)
        return _bilinear(values, (places - start[:, None]) / block[:, None])

    def _nearest(self, pixels: np.ndarray) -> np.ndarray:
        (top, left), (bottom, right) = pixels.min(axis=1), pixels.max(axis=1) + 1
        values = np.empty((self.band_count, pixels.shape[1]))
        step = max(1, VALUES_PER_READ // (self.band_count * (right - left)))
        for row in np.unique((pixels[0] - top) // step) * step + top:
            here = (pixels[0] >= row) & (pixels[0] < row + step)
            strip = self._read(np.array([row, left]), np.array([min(row + step, bottom), right]))
            values[:, here] = strip[:, pixels[0, here] - row, pixels[1, here] - left]
        return values

    def _blocks(self, start: np.ndarray, shape: np.ndarray, block: np.ndarray) -> np.ndarray:
        if block.max() == 1:
            return self._read(start, start + shape)
        step, strips = max(1, VALUES_PER_READ // (self.band_count * shape[1] * block.prod())), []
        for row in range(0, shape[0], step):
            ends = np.array([[row, 0], [min(row + step, shape[0]), shape[1]]])
            strip = self._read(*(start + ends * block))
            strip = strip.reshape(self.band_count, -1, block[0], shape[1], block[1])
            counts = (~np.isnan(strip)).sum(axis=(2, 4))
            strips.append(np.nansum(strip, axis=(2, 4)) / np.where(counts, counts, np.nan))
        return np.concatenate(strips, axis=1)

    def _read(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        values = np.full((self.band_count, *(end - start)), np.nan)
        for file, extent in self._touching(start, end):
            low, high = np.maximum(start, extent[:2]), np.minimum(end, extent[2:])
            found = file.read(
                Window(*(low - extent[:2])[::-1].tolist(), *(high - low)[::-1].tolist())
            )
            (top, left), (bottom, right) = low - start, high - start
            part = values[:, top:bottom, left:right]
            np.copyto(part, found, where=np.isnan(part))
        return values

    def _touching(
        self, start: np.ndarray, end: np.ndarray
    ) -> Iterator[tuple[RasterFile, np.ndarray]]:
        """Yield the files in a window. In degrees, each also stands a turn to the west and east."""
        for turn in self._turns:
            extents = self._extents + np.array([0, turn, 0, turn])
            meets = ((extents[:, :2] < end) & (extents[:, 2:] > start)).all(axis=1)
            yield from ((self._files[index], extents[index]) for index in np.flatnonzero(meets))


@cache
def _transformer(source: str, target: str) -> Transformer | None:
    same = CRS(source).equals(target, ignore_axis_order=True)
    return None if same else geography.transformer(source, target)


@lru_cache(16)
def _centres(tile: Tile, crs: str) -> tuple[np.ndarray, np.ndarray]:
    """Return its pixels' centres, then those of the first one's eastern and southern neighbours."""
    own, (width, _, left, _, height, top), size = tile
    rows, columns = np.append(np.indices((size, size)).reshape(2, -1), [[0, 1], [1, 0]], axis=1)
    x, y = left + width * (columns + 0.5), top + height * (rows + 0.5)
    transformer = _transformer(own, crs)
    return transformer.transform(x, y) if transformer else (x, y)


def _bilinear(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Interpolate as GDAL does: NaN where the own pixel is, and no weight for NaN neighbours."""
    valid, known = ~np.isnan(values), np.nan_to_num(values)
    (row, column), (down, right) = np.floor(places - 0.5).astype(int), (places - 0.5) % 1
    total, weights = np.zeros((2, len(values), len(row)))
    for rows, row_weight in ((row, 1 - down), (row + 1, down)):
        for columns, column_weight in ((column, 1 - right), (column + 1, right)):
            weight = row_weight * column_weight
            total += weight * known[:, rows, columns]
            weights += weight * valid[:, rows, columns]
    own_row, own_column = np.floor(places).astype(int)
    return total / np.where(valid[:, own_row, own_column], weights, np.nan)
