"""The batches of test tiles that TTT-MMR adapts to: random ones, or neighbours.

Both functions return arrays of indices. Each has `size` tiles, and the remainder joins the last.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

ROOT_PADDING = 0.05  # on each side of the k-d tree's first cell, as a share of the points' extent
LON, LAT = 0, 1


def random_batches(count: int, size: int, seed: int) -> list[np.ndarray]:
    """Shuffle `count` tiles into batches."""
    order = np.random.default_rng(seed).permutation(count)
    return np.split(order, size * np.arange(1, count // size)) if count else []


def geographic_batches(lon: ArrayLike, lat: ArrayLike, size: int = 8) -> list[np.ndarray]:
    """Return batches of neighbouring points, as the leaves of the paper's k-d tree.

    `lon` and `lat` have shape (points,). The tree treats degrees as plane coordinates, so it does
    not join points across the date line or a pole.
    """
    lon = np.asarray(lon, dtype=np.float64)
    lat = np.asarray(lat, dtype=np.float64)
    if lon.ndim != 1 or lon.shape != lat.shape:
        shapes = f"{lon.shape} and {lat.shape}"
        raise ValueError(f"lon and lat must be one-dimensional and equally long; got {shapes}")
    if size < 1:
        raise ValueError(f"size must be at least 1; got {size}")
    points = np.stack([lon, lat], axis=1)
    if unplaced := np.sum(~np.isfinite(points).all(axis=1)):
        raise ValueError(f"geographic batches need positions, and {unplaced} points have none")
    if not len(points):
        return []
    padding = ROOT_PADDING * np.ptp(points, axis=0)
    low, high = points.min(axis=0) - padding, points.max(axis=0) + padding
    return _split_cell(points, np.arange(len(points)), low, high, size)


def _split_cell(
    points: np.ndarray, indices: np.ndarray, low: np.ndarray, high: np.ndarray, size: int
) -> list[np.ndarray]:
    """Halve the cell from corner `low` to `high` across its longer side, between whole batches."""
    count = len(indices)
    if count < 2 * size:
        return [indices]
    width, height = high - low
    axis = LON if width > height else LAT
    indices = indices[np.argsort(points[indices, axis], kind="stable")]
    cut = max(size, min(size * (math.ceil(count / size) // 2), count - size))
    # Children inherit the cut cell, not the tight box around their points.
    below_cut, above_cut = high.copy(), low.copy()
    below_cut[axis] = above_cut[axis] = points[indices[cut - 1 : cut + 1], axis].mean()
    return [
        *_split_cell(points, indices[:cut], low, below_cut, size),
        *_split_cell(points, indices[cut:], above_cut, high, size),
    ]
