"""The pixels under and around points, and sums over them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from earthadapt.tiles.geography import from_degrees, is_geographic, near
from earthadapt.tiles.modality import MISSING_CLASS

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
