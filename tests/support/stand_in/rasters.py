"""Lazy bands. NaN stands for a masked pixel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.support.stand_in.geometry import DEGREES, near, transformer


class EvaluationError(Exception):
    """The service would answer 400 with this message."""


class Grid(NamedTuple):
    crs: str
    left: float
    top: float
    step: float
    height: int
    width: int

    @property
    def bounds(self):
        right, bottom = self.left + self.step * self.width, self.top - self.step * self.height
        return self.left, bottom, right, self.top

    def positions(self, x, y):
        """Fractional rows and columns, in which a pixel's centre is at 0.5."""
        if self.crs == DEGREES:
            x = near(x, self.left + self.step * self.width / 2)
        return (self.top - np.asarray(y)) / self.step, (np.asarray(x) - self.left) / self.step

    def window(self, x, y, pad=0):
        """The part of this grid's endless lattice that holds those places."""
        rows, columns = (np.floor(axis).astype(int) for axis in self.positions(x, y))
        left, top = self.step * (columns.min() - pad), self.step * (rows.min() - pad)
        height, width = (int(np.ptp(axis)) + 1 + 2 * pad for axis in (rows, columns))
        return Grid(self.crs, self.left + left, self.top - top, self.step, height, width)


@lru_cache(64)
def centres(grid, crs):
    rows, columns = np.indices((grid.height, grid.width)) + 0.5
    x, y = grid.left + grid.step * columns, grid.top - grid.step * rows
    return (x, y) if crs == grid.crs else transformer(grid.crs, crs).transform(x, y)


def _at(values, rows, columns):
    inside = (rows >= 0) & (rows < values.shape[0]) & (columns >= 0) & (columns < values.shape[1])
    picked = values[np.where(inside, rows, 0).astype(int), np.where(inside, columns, 0).astype(int)]
    return np.where(inside, picked, np.nan)


def nearest(values, own, target):
    return _at(values, *np.floor(own.positions(*centres(target, own.crs))))


def bilinear(values, own, target):
    position = np.round(np.array(own.positions(*centres(target, own.crs))) - 0.5, 6)
    (row, column), (down, right) = np.floor(position), position % 1
    total = weights = 0
    for rows, row_weight in ((row, 1 - down), (row + 1, down)):
        for columns, column_weight in ((column, 1 - right), (column + 1, right)):
            corner = _at(values, rows, columns)
            weight = row_weight * column_weight * ~np.isnan(corner)
            total, weights = total + weight * np.nan_to_num(corner), weights + weight
    return total / np.where(weights > 0, weights, np.nan)


@dataclass(frozen=True)
class Band:
    name: str
    read: Callable  # from a grid to its values
    # The grid of each patch of the source. Composites and constants have none.
    patches: tuple = ()
    dtype: str = "f8"

    @classmethod
    def stored(cls, name, *patches):
        """Each patch is a grid and its values."""
        grids = [grid for grid, _ in patches]

        def read(target):
            grid, values = patches[grids.index(_closest(grids, target))]
            return nearest(values, grid, target)

        return cls(name, read, tuple(grids), np.dtype(patches[0][1].dtype).str)

    def mapped(self, function, dtype=None):
        """`function` takes the values and their grid."""
        return replace(self, read=lambda g: function(self.read(g), g), dtype=dtype or self.dtype)

    def through_own_grid(self, function, sample):
        if not self.patches:
            raise EvaluationError("A composite has no projection of its own to work in.")

        def read(target):
            own = _closest(self.patches, target)
            x, y = centres(target, own.crs)
            if not np.isfinite(x).all():
                return np.full(x.shape, np.nan)
            window = own.window(x, y, pad=2)
            return sample(function(self.read(window), window), window, target)

        return replace(self, read=read, dtype="f8")


@lru_cache(4096)
def _middle(grid):
    west, south, east, north = grid.bounds
    return transformer(grid.crs, DEGREES).transform((west + east) / 2, (south + north) / 2)


def _closest(grids, target):
    lon, lat = _middle(target)
    places = np.array([_middle(grid) for grid in grids])
    return grids[np.hypot(near(places[:, 0], lon) - lon, places[:, 1] - lat).argmin()]


def slope(values, grid):
    north = east = grid.step
    if grid.crs == DEGREES:
        north = grid.step * 111_195
        east = north * np.cos(np.radians(grid.top))
    rise = np.hypot(*np.gradient(values, north, east))
    return np.where(np.isnan(values), np.nan, np.degrees(np.arctan(rise)))
