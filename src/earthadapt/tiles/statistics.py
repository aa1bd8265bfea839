"""Band statistics of nested training budgets, from one pass over the tiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

MOST_TILES_A_READ, MOST_VALUES_A_READ = 64, 8_000_000


@dataclass(frozen=True)
class Moments:
    """Mean and population standard deviation of each band."""

    mean: np.ndarray
    std: np.ndarray


def tile_moments(values: np.ndarray) -> np.ndarray:
    """Reduce (tiles, bands, ...) to (tiles, bands, 3): count, mean and squared deviations."""
    flat = values.reshape(*values.shape[:2], -1).astype(np.float64)
    valid = np.isfinite(flat)
    count = valid.sum(axis=2)
    mean = np.where(valid, flat, 0).sum(axis=2) / np.maximum(count, 1)
    deviations = np.where(valid, flat - mean[..., None], 0)
    return np.stack([count, mean, (deviations**2).sum(axis=2)], axis=2)


def in_parts(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> Iterator[np.ndarray]:
    count = np.clip(MOST_VALUES_A_READ // read(rows[:1]).size, 1, MOST_TILES_A_READ)
    return (read(rows[start : start + count]) for start in range(0, len(rows), count))


def moments_of(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([*map(tile_moments, in_parts(read, rows))])


def mean_and_std(per_tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pool `tile_moments` over the tiles. A band without values gets NaN."""
    count, mean, squares = np.moveaxis(per_tile, 2, 0)
    total = np.where(count.any(axis=0), count.sum(axis=0), np.nan)
    grand_mean = (count * mean).sum(axis=0) / total
    return grand_mean, np.sqrt((squares + count * (mean - grand_mean) ** 2).sum(axis=0) / total)


def pooled(per_tile: np.ndarray) -> Moments:
    """Pool `tile_moments`. An empty band gets mean 0, and one without spread gets deviation 1."""
    mean, std = mean_and_std(per_tile)
    return Moments(np.nan_to_num(mean), np.where(std > 1e-9 * np.abs(mean), std, 1.0))
