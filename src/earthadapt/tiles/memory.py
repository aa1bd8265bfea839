"""Tiles that exist only in memory, for maps, and sums over the pixels around points.

A map predicts a lattice of `Cells` whose tiles overlap, so a `MemoryStore` holds one window of each
layer in place of the tiles. `Patches` give `forest` the same features from a window as from tiles.
An `ArrayStore` holds whole tiles, from an exported model's file or from a Python caller.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import floor
from typing import Self

import numpy as np
from affine import Affine
from numpy.lib.stride_tricks import sliding_window_view

from earthadapt.tiles import geography
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS, TaskKind
from earthadapt.tiles.writer import Placement

EDGE_TOLERANCE = 1e-3  # in pixels; a point this near to an edge counts as on it


@dataclass(frozen=True)
class Patches:
    """Pixels of one modality, of shape (patches, bands, y, x), with points among them.

    The points begin `margin` pixels from each edge, and lie `stride` pixels apart. A patch holds
    one point, or a map's many.
    """

    values: np.ndarray
    margin: int
    stride: int = 1
    indices: np.ndarray | None = None  # of the points to use, in row-major order; None for all

    @classmethod
    def around(cls, tiles: np.ndarray, pixels: np.ndarray, margin: int) -> Self:
        """Cut a patch out of each tile, around its row and column in `pixels`."""
        steps = np.arange(-margin, margin + 1)
        rows, columns = (pixels.T[..., None] + steps).clip(0, tiles.shape[-1] - 1)
        crops = tiles[np.arange(len(tiles))[:, None, None], :, rows[:, :, None], columns[:, None]]
        return cls(np.moveaxis(crops, 3, 1), margin)

    @classmethod
    def from_all_pixels(cls, tiles: np.ndarray, margin: int, indices: np.ndarray | None) -> Self:
        """Take every pixel of the tiles as a point. Beyond its tile, values are missing."""
        fill = np.nan if tiles.dtype.kind == "f" else MISSING_CLASS
        padding = [(0, 0), (0, 0), (margin, margin), (margin, margin)]
        return cls(np.pad(tiles, padding, constant_values=fill), margin, 1, indices)

    @property
    def known(self) -> np.ndarray:
        """A mask of the values that are not missing."""
        is_continuous = self.values.dtype.kind == "f"
        return ~np.isnan(self.values) if is_continuous else self.values != MISSING_CLASS

    def replace_values(self, values: np.ndarray) -> Self:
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
        return flat if self.indices is None else flat[:, self.indices]


def max_radius(tile_size: int) -> int:
    """Return how far a square may reach from the pixel under a point, and stay in its tile."""
    return (tile_size - 1) // 2


def point_pixels(
    lon: np.ndarray, lat: np.ndarray, crs_of_tile: np.ndarray, transforms: np.ndarray, size: int
) -> np.ndarray:
    """Return (tiles, 2): the row and column of each tile's point, or else of its middle."""
    pixels = np.full((len(lon), 2), size // 2)
    for crs in set(crs_of_tile) - {""}:
        in_crs = crs_of_tile == crs
        transformer = geography.transformer_from_wgs84(crs)
        x, y = np.array(transformer.transform(lon[in_crs].tolist(), lat[in_crs].tolist()))
        width, _, left, _, height, top = transforms[in_crs].T
        x = geography.unwrap_longitude(x, left) if geography.is_geographic(crs) else x
        offsets = np.nan_to_num([(y - top) / height, (x - left) / width], nan=size // 2).T
        pixels[in_crs] = np.floor(offsets + EDGE_TOLERANCE).clip(0, size - 1)
    return pixels


@dataclass(frozen=True)
class Cells:
    """A map's output cells, each `stride` pixels wide, with a tile around its centre."""

    crs: str
    transform: Affine  # of the pixels, from the corner of the cell 0, 0
    stride: int
    tile_size: int
    indices: np.ndarray  # (cells, 2): each cell's row and column
    day: float | None = None  # since 1970

    @property
    def offset(self) -> int:
        """Where a cell's tile begins, in pixels from the cell's corner."""
        return floor(self.stride / 2 - self.tile_size / 2 + 0.501)

    @property
    def centre_pixel(self) -> int:
        """The row, and the column, of a tile in which its cell's centre lies."""
        return min(self.stride // 2 - self.offset, self.tile_size - 1)

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.indices.max(axis=0) + 1
        return int(rows), int(columns)

    @property
    def window_shape(self) -> tuple[int, int]:
        """The size in pixels of the window that holds all tiles. It begins at `offset`."""
        rows, columns = ((count - 1) * self.stride + self.tile_size for count in self.shape)
        return rows, columns

    @cached_property
    def placement(self) -> Placement:
        x, y = self.transform @ ((self.indices[:, ::-1].T + 0.5) * self.stride)
        transformer = geography.transformer_from_wgs84(self.crs)
        lon, lat = transformer.transform(x.tolist(), y.tolist(), direction="INVERSE")
        transforms = np.tile(self.transform[:6], (len(self.indices), 1))
        corners = self.indices[:, ::-1].T * self.stride + self.offset
        transforms[:, 2], transforms[:, 5] = self.transform @ corners
        days = None if self.day is None else np.full(len(x), self.day)
        centres = geography.wrap_longitude(np.array(lon)), np.array(lat)
        return Placement(self.tile_size, *centres, [self.crs] * len(x), transforms, days)


@dataclass(frozen=True)
class MemoryStore:
    """A stand-in for a `TileStore` of `cells`. A modality is in `windows` or in `by_cell`."""

    cells: Cells
    modalities: dict[str, StoredModality]
    windows: Mapping[str, np.ndarray] = field(default_factory=dict)  # (bands, y, x)
    by_cell: Mapping[str, np.ndarray] = field(default_factory=dict)  # with a row for each cell

    def __len__(self) -> int:
        return len(self.cells.indices)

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
        """Return a modality or a coordinate, shaped as by `TileStore.read`."""
        if name in self.by_cell:
            return self.by_cell[name][rows]
        if name in self.windows:
            views = sliding_window_view(self.windows[name], (self.tile_size,) * 2, axis=(1, 2))
            top, left = self.cells.indices[rows].T * self.cells.stride
            tiles = np.moveaxis(views, 0, 2)[top, left]
            return tiles[:, 0] if self.modalities[name].categorical else tiles
        if name == LOCATION:
            return geography.encode_location(self.lon[rows], self.lat[rows]).astype("f4")
        if name == "date":
            return np.full(len(rows), self.cells.day, "f4")
        return {"lon": self.lon, "lat": self.lat}[name][rows].astype("f4")

    def patches(self, name: str, rows: np.ndarray, margin: int) -> Patches:
        """Return one patch that holds the points of all these cells."""
        cells = self.cells
        row_column = cells.indices[rows]
        low, high = row_column.min(axis=0), row_column.max(axis=0)
        top, left = low * cells.stride + cells.centre_pixel - margin
        bottom, right = high * cells.stride + cells.centre_pixel + margin + 1
        indices = np.ravel_multi_index((row_column - low).T, high - low + 1)
        is_complete = np.array_equal(indices, np.arange(np.prod(high - low + 1)))
        values = self.windows[name][None, :, top:bottom, left:right]
        return Patches(values, margin, cells.stride, None if is_complete else indices)


@dataclass(frozen=True)
class ArrayStore:
    """A stand-in for a `TileStore`, with `arrays` shaped as its `read` returns them.

    A modality or a coordinate that the arrays lack is missing.
    """

    task_kind: str
    tile_size: int
    modalities: dict[str, StoredModality]
    label: StoredModality
    source_bands: dict[str, list[str]] | None = None
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    @property
    def kind(self) -> TaskKind:
        return TASK_KINDS[self.task_kind]

    @property
    def lon(self) -> np.ndarray:
        return self.arrays.get("lon", np.full(len(self), np.nan))

    @property
    def lat(self) -> np.ndarray:
        return self.arrays.get("lat", np.full(len(self), np.nan))

    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        return np.full(len(self), "", dtype=object), np.zeros((len(self), 6))

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return the shape of one tile's modality. A coordinate is one number."""
        if not (modality := self.modalities.get(name)):
            return ()
        pixels = (self.tile_size,) * 2 if modality.per_pixel else ()
        return pixels if modality.categorical else (modality.channels, *pixels)

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        shape = len(rows), *self.shape_of(name)
        if name in self.modalities and self.modalities[name].categorical:
            return self.arrays[name][rows] if name in self.arrays else np.full(shape, MISSING_CLASS)
        return (
            self.arrays[name][rows].astype("f4")
            if name in self.arrays
            else np.full(shape, np.nan, "f4")
        )

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        return self.arrays[LABEL][rows]
