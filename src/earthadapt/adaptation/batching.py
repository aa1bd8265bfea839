"""Which tiles are adapted to together.

Every scheme makes batches of `size` tiles, and the remainder joins the last.
"""

import numpy as np
from numpy.typing import ArrayLike

ROOT_PADDING = 0.05
LON, LAT = 0, 1


def random_batches(count: int, size: int, seed: int) -> list[np.ndarray]:
    order = np.random.default_rng(seed).permutation(count)
    return np.split(order, size * np.arange(1, count // size)) if count else []


def geographic_batches(lon: ArrayLike, lat: ArrayLike, size: int = 8) -> list[np.ndarray]:
    """Index arrays of neighbouring points, from the paper's k-d tree on plain degrees."""
    points = _checked(lon, lat, size)
    if not len(points):
        return []
    padding = ROOT_PADDING * np.ptp(points, axis=0)
    low, high = points.min(axis=0) - padding, points.max(axis=0) + padding
    return _divide(points, np.arange(len(points)), low, high, size)


def great_circle_batches(lon: ArrayLike, lat: ArrayLike, size: int) -> list[np.ndarray]:
    """Return batches of neighbours on the sphere, also near the poles and over the date line."""
    east, north = np.radians(_checked(lon, lat, size)).T
    places = np.stack(
        [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], 1
    )
    return _halve(places, np.arange(len(places)), size) if len(places) else []


def _checked(lon: ArrayLike, lat: ArrayLike, size: int) -> np.ndarray:
    axes = np.asarray(lon, dtype=np.float64), np.asarray(lat, dtype=np.float64)
    if axes[LON].ndim != 1 or axes[LON].shape != axes[LAT].shape:
        shapes = " and ".join(str(axis.shape) for axis in axes)
        raise ValueError(f"lon and lat must be one-dimensional and equally long; got {shapes}")
    if size < 1:
        raise ValueError(f"size must be at least 1; got {size}")
    points = np.stack(axes, axis=1)
    if unplaced := np.sum(~np.isfinite(points).all(axis=1)):
        raise ValueError(f"geographic batches need positions, and {unplaced} points have none")
    return points


def _halve(places: np.ndarray, members: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut between whole batches, across the great circle through two points that lie far apart."""
    if len(members) < 2 * size:
        return [members]
    own = places[members]
    first = own[(own @ own.mean(axis=0)).argmin()]
    second = own[(own @ first).argmin()]
    members = members[np.argsort(own @ (second - first), kind="stable")]
    cut = size * (len(members) // size // 2)
    return [*_halve(places, members[:cut], size), *_halve(places, members[cut:], size)]


def _divide(
    points: np.ndarray, members: np.ndarray, low: np.ndarray, high: np.ndarray, size: int
) -> list[np.ndarray]:
    count = len(members)
    if count < 2 * size:
        return [members]
    width, height = high - low
    axis = LON if width > height else LAT
    members = members[np.argsort(points[members, axis], kind="stable")]
    whole_or_part_batches = -(-count // size)
    on_low_side = max(size, min(size * (whole_or_part_batches // 2), count - size))
    # Children inherit the cut cell, not the tight box around their points.
    below_cut, above_cut = high.copy(), low.copy()
    below_cut[axis] = above_cut[axis] = points[members[on_low_side - 1 :][:2], axis].mean()
    return [
        *_divide(points, members[:on_low_side], low, below_cut, size),
        *_divide(points, members[on_low_side:], above_cut, high, size),
    ]
