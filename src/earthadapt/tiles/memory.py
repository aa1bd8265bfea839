"""The pixels under and around points, and sums over them.

Tiles on a lattice, which exist only as a window of each layer in memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import floor
from typing import Self

import numpy as np
from affine import Affine
from numpy.lib.stride_tricks import sliding_window_view

from earthadapt.tiles.geography import encode_location, from_degrees, is_geographic, near, wrapped
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.writer import Placement

ON_AN_EDGE = 1e-3  # in pixels; a point this near to an edge counts as on it


@dataclass(frozen=True)
class Patches:
    """Pixels of one modality, as (patches, bands, y, x), with a point at every `stride`-th.

    The points begin `margin` pixels from each edge. A patch holds one point, or a map's many.
    """

    values: np.ndarray
    margin: int
    stride: int = 1
    chosen: np.ndarray | None = None  # among the points, in reading order

    @classmethod
    def around(cls, tiles: np.ndarray, pixels: np.ndarray, margin: int) -> Self:
        """Cut a patch out of each tile, around its row and column in `pixels`."""
        steps = np.arange(-margin, margin + 1)
        rows, columns = (pixels.T[..., None] + steps).clip(0, tiles.shape[-1] - 1)
        cut = tiles[np.arange(len(tiles))[:, None, None], :, rows[:, :, None], columns[:, None]]
        return cls(np.moveaxis(cut, 3, 1), margin)

    @classmethod
    def of_every_pixel(cls, tiles: np.ndarray, margin: int, chosen: np.ndarray | None) -> Self:
        """Take each pixel of the tiles as a point. Beyond its tile, values are missing."""
        gap = np.nan if tiles.dtype.kind == "f" else MISSING_CLASS
        edges = [(0, 0), (0, 0), (margin, margin), (margin, margin)]
        return cls(np.pad(tiles, edges, constant_values=gap), margin, 1, chosen)

    @property
    def known(self) -> np.ndarray:
        is_continuous = self.values.dtype.kind == "f"
        return ~np.isnan(self.values) if is_continuous else self.values != MISSING_CLASS

    def holding(self, values: np.ndarray) -> Self:
        return replace(self, values=values)

    def sums(self, radius: int) -> np.ndarray:
        """Return (bands, points): the sum over the square of this radius around each point.

        The terms are added in one order, so a point gets the same sum in a tile and in a map.
        """
        total = self.values.astype(np.uint16) if self.values.dtype == bool else self.values
        for axis in (2, 3):
            lines = np.moveaxis(total, axis, 0)
            length = len(lines) - 2 * self.margin
            first, *others = range(self.margin - radius, self.margin + radius + 1)
            summed = lines[first : first + length : self.stride].copy(order="K")
            for start in others:
                summed += lines[start : start + length : self.stride]
            total = np.moveaxis(summed, 0, axis)
        flat = np.moveaxis(total, 1, 0).reshape(total.shape[1], -1)
        return flat if self.chosen is None else flat[:, self.chosen]


def widest_radius(tile_size: int) -> int:
    """Return how far a square may reach from the pixel under a point, and stay in its tile."""
    return (tile_size - 1) // 2


def pixels_under(
    lon: np.ndarray, lat: np.ndarray, crs_of_tile: np.ndarray, transforms: np.ndarray, size: int
) -> np.ndarray:
    """Return (tiles, 2): the row and column of each tile's point, or else of its middle."""
    pixels = np.full((len(lon), 2), size // 2)
    for crs in set(crs_of_tile) - {""}:
        here = crs_of_tile == crs
        x, y = np.array(from_degrees(crs).transform(lon[here].tolist(), lat[here].tolist()))
        across, _, left, _, down, top = transforms[here].T
        x = near(x, left) if is_geographic(crs) else x
        places = np.stack([(y - top) / down, (x - left) / across], axis=1)
        pixels[here] = np.floor(np.nan_to_num(places, nan=size // 2) + ON_AN_EDGE).clip(0, size - 1)
    return pixels


@dataclass(frozen=True)
class Cells:
    """Squares of `stride` pixels a side. Each has the tile that a point at its centre would get."""

    crs: str
    transform: Affine  # of the pixels, from the corner of the cell 0, 0
    stride: int
    tile_size: int
    places: np.ndarray  # (cells, 2), of rows and columns
    day: float | None = None  # since 1970

    @property
    def offset(self) -> int:
        """Where a cell's tile begins, in pixels from the cell's corner."""
        return floor(self.stride / 2 - self.tile_size / 2 + 0.501)

    @property
    def own_pixel(self) -> int:
        """The row, and the column, of a tile in which its cell's centre lies."""
        return min(self.stride // 2 - self.offset, self.tile_size - 1)

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.places.max(axis=0) + 1
        return int(rows), int(columns)

    @property
    def window_shape(self) -> tuple[int, int]:
        """The pixels that hold all tiles. They begin at `offset`."""
        rows, columns = ((count - 1) * self.stride + self.tile_size for count in self.shape)
        return rows, columns

    @cached_property
    def placement(self) -> Placement:
        x, y = self.transform @ ((self.places[:, ::-1].T + 0.5) * self.stride)
        lon, lat = from_degrees(self.crs).transform(x.tolist(), y.tolist(), direction="INVERSE")
        transforms = np.tile(self.transform[:6], (len(self.places), 1))
        corners = self.places[:, ::-1].T * self.stride + self.offset
        transforms[:, 2], transforms[:, 5] = self.transform @ corners
        days = None if self.day is None else np.full(len(x), self.day)
        centres = wrapped(np.array(lon)), np.array(lat)
        return Placement(self.tile_size, *centres, [self.crs] * len(x), transforms, days)


@dataclass(frozen=True)
class MemoryStore:
    """Reads as a tile store does. A modality is a window, or else has a row for each cell."""

    cells: Cells
    modalities: dict[str, StoredModality]
    windows: Mapping[str, np.ndarray] = field(default_factory=dict)  # (bands, y, x)
    by_cell: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.cells.places)

    @property
    def tile_size(self) -> int:
        return self.cells.tile_size

    @property
    def lon(self) -> np.ndarray:
        return self.cells.placement.lon

    @property
    def lat(self) -> np.ndarray:
        return self.cells.placement.lat

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.cells.placement.crs, dtype=object), self.cells.placement.transforms

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name in self.by_cell:
            return self.by_cell[name][rows]
        if name in self.windows:
            every = sliding_window_view(self.windows[name], (self.tile_size,) * 2, axis=(1, 2))
            top, left = self.cells.places[rows].T * self.cells.stride
            tiles = np.moveaxis(every, 0, 2)[top, left]
            return tiles[:, 0] if self.modalities[name].categorical else tiles
        if name == LOCATION:
            return encode_location(self.lon[rows], self.lat[rows]).astype("f4")
        if name == "date":
            return np.full(len(rows), self.cells.day, "f4")
        return {"lon": self.lon, "lat": self.lat}[name][rows].astype("f4")

    def patches(self, name: str, rows: np.ndarray, margin: int) -> Patches:
        """Return one patch that holds the points of all these cells."""
        cells, places = self.cells, self.cells.places[rows]
        low, high = places.min(axis=0), places.max(axis=0)
        top, left = low * cells.stride + cells.own_pixel - margin
        bottom, right = high * cells.stride + cells.own_pixel + margin + 1
        chosen = np.ravel_multi_index((places - low).T, high - low + 1)
        is_every_cell = np.array_equal(chosen, np.arange(np.prod(high - low + 1)))
        values = self.windows[name][None, :, top:bottom, left:right]
        return Patches(values, margin, cells.stride, None if is_every_cell else chosen)
