"""The one reader of a layer's rasters, for grids, points, labels and maps."""

from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import rasterio
from rasterio.transform import Affine

from earthadapt.sources.rasters.description import Description, LayerFile
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.mosaic import Mosaic, mosaics_of
from earthadapt.sources.rasters.warping import Pixels, nothing, resampled
from earthadapt.tiles.geography import is_geographic
from earthadapt.tiles.writer import Placement

GDAL_CACHE_BYTES = 32_000_000  # its own default grows to 5% of the machine's memory
BLOCK_HEIGHT, BLOCK_WIDTH = 128, 512  # GDAL's own, in which a grid is warped
BYTES_OF_KEPT_BLOCKS = 128_000_000
NEIGHBOURHOOD = 128  # pixels; tiles that begin in one such square are read together
MOST_WASTE = 3  # unless that reads this many times their pixels
PIXELS_WORTH_A_READ = 256  # a smaller tile takes as long


class Raster:
    """Values are in source units, with NaN for none. Give a `lattice` if the tiles will fill it."""

    def __init__(
        self, described: Description, resampling: str, lattice: Lattice | None, opened: ExitStack
    ) -> None:
        opened.enter_context(rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES))
        self._files = [file for part in described.parts for file in part]
        self.origin, self._resampling, self._lattice = described.origin, resampling, lattice
        self.band_count = sum(part[0].band_count for part in described.parts)
        self._parts = [Patchwork(mosaics_of(files)) for files in described.parts]
        block_bytes = 8 * self.band_count * BLOCK_HEIGHT * BLOCK_WIDTH
        self._block = lru_cache(max(4, BYTES_OF_KEPT_BLOCKS // block_bytes))(self._read_block)

    @property
    def first_file(self) -> LayerFile:
        return self._files[0]

    @cached_property
    def averages_one_lattice(self) -> bool:
        first = self.first_file
        on_the_first = Mosaic(first)
        return self._resampling == "average" and all(map(on_the_first.add, self._files[1:]))

    def bounds_in(self, crs: str) -> np.ndarray:
        return joined_bounds(np.array([file.bounds_in(crs) for file in self._files]), crs)

    def read(self, window: Pixels) -> np.ndarray:
        """Return (band, y, x)."""
        on_a_grid = self._lattice is not None
        return np.concatenate(
            [part.read(window, self._resampling, on_a_grid) for part in self._parts]
        )

    def read_at(self, tiles: Placement) -> np.ndarray:
        """Return (tile, band, y, x)."""
        size = tiles.tile_size
        values = np.empty((len(tiles.lon), self.band_count, size, size))
        if self._lattice:
            corners = np.round(~self._lattice.transform @ tiles.transforms[:, [2, 5]].T).astype(int)
            for tile, (left, top) in zip(values, corners.T.tolist(), strict=True):
                self._fill_from_blocks(tile, top, left)
            return values
        least = 0 if self._resampling == "average" else PIXELS_WORTH_A_READ
        for window, members in _windows_of_neighbours(tiles, max(size**2, least)):
            found = self.read(window)
            for member, (top, left) in members.items():
                values[member] = found[:, top : top + size, left : left + size]
        return values

    def _fill_from_blocks(self, tile: np.ndarray, top: int, left: int) -> None:
        size = tile.shape[-1]
        rows = range(top - top % BLOCK_HEIGHT, top + size, BLOCK_HEIGHT)
        columns = range(left - left % BLOCK_WIDTH, left + size, BLOCK_WIDTH)
        for row, column in product(rows, columns):
            down, across = top - row, left - column
            part = self._block(row, column)[
                :, max(0, down) : down + size, max(0, across) : across + size
            ]
            y, x = max(0, -down), max(0, -across)
            tile[:, y : y + part.shape[1], x : x + part.shape[2]] = part

    def _read_block(self, top: int, left: int) -> np.ndarray:
        lattice = self._lattice
        assert lattice
        height = min(BLOCK_HEIGHT, lattice.rows * lattice.tile_size - top)
        width = min(BLOCK_WIDTH, lattice.columns * lattice.tile_size - left)
        return self.read(
            Pixels(lattice.crs.to_string(), lattice.transform, top, left, height, width)
        )


def joined_bounds(bounds: np.ndarray, crs: str) -> np.ndarray:
    """Return the bounds around (n, 4) bounds. In degrees, they pass 180 if that is narrower."""
    if is_geographic(crs):
        turned = bounds + np.where(bounds[:, :1] < 0, [360, 0, 360, 0], 0)
        if np.ptp(turned[:, ::2]) < np.ptp(bounds[:, ::2]) - 1:
            bounds = turned
    return np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])


class Patchwork:
    """Mosaics with the same bands, on any lattices. The first value that is found wins."""

    def __init__(self, mosaics: list[Mosaic]) -> None:
        self._mosaics, self._bounds = mosaics, np.array([each.bounds for each in mosaics])
        self._members = defaultdict(list)
        for place, mosaic in enumerate(mosaics):
            self._members[mosaic.crs].append(place)

    def read(self, window: Pixels, resampling: str, on_a_grid: bool) -> np.ndarray:
        values = None
        for place in self._near(window) if len(self._mosaics) > 1 else [0]:
            if values is None:
                values = resampled(self._mosaics[place], window, resampling, on_a_grid)
            elif not (gaps := np.isnan(values)).any():
                break
            elif (
                more := resampled(self._mosaics[place], window, resampling, on_a_grid)
            ) is not None:
                np.copyto(values, more, where=gaps)
        return nothing(self._mosaics[0].first.band_count, window) if values is None else values

    def _near(self, window: Pixels) -> list[int]:
        near = []
        for crs, members in self._members.items():
            places, bounds = window.samples_in(crs).reshape(2, -1), self._bounds[members]
            low, high = places.min(axis=1), places.max(axis=1)
            apart = (bounds[:, :2] > 2 * high - low) | (bounds[:, 2:] < 2 * low - high)
            # In degrees, any longitude may reach a file by some turn.
            apart[:, 0] &= not self._mosaics[members[0]].first.crs.is_geographic
            near += np.array(members)[~apart.any(axis=1)].tolist()
        return sorted(near)


def _windows_of_neighbours(
    tiles: Placement, pixels_a_tile: int
) -> list[tuple[Pixels, dict[int, tuple[int, int]]]]:
    """Return windows, each with the top and left of its tiles in it, by their numbers."""
    groups, size = defaultdict(list), tiles.tile_size
    corners = tiles.transforms[:, [5, 2]] / tiles.transforms[:, [4, 0]]
    squares = np.floor(corners / NEIGHBOURHOOD).tolist()
    phases = (np.round(corners * 1e6) % 1e6).tolist()  # alike for tiles on one lattice
    for number, (crs, square, phase) in enumerate(zip(tiles.crs, squares, phases, strict=True)):
        groups[crs, *square, *phase].append(number)
    windows = []
    for (crs, *_), group in groups.items():
        is_close = (
            np.prod(np.ptp(corners[group], axis=0) + size)
            <= MOST_WASTE * len(group) * pixels_a_tile
        )
        for numbers in [group] if is_close else np.reshape(group, (-1, 1)).tolist():
            offsets = np.round(corners[numbers] - corners[numbers[0]]).astype(int)
            (top, left), (height, width) = offsets.min(axis=0), np.ptp(offsets, axis=0) + size
            window = Pixels(crs, Affine(*tiles.transforms[numbers[0]]), top, left, height, width)
            windows.append((window, dict(zip(numbers, offsets - [top, left], strict=True))))
    return windows
