"""The spatial block bootstrap."""

from collections.abc import Iterator

import numpy as np

RESAMPLES_AT_ONCE = 250


def spatial_blocks(lon: np.ndarray, lat: np.ndarray, degrees: float) -> np.ndarray:
    """Each tile's block, numbered from 0. Without positions, every tile is a block."""
    if not (np.isfinite(lon).all() and np.isfinite(lat).all()):
        return np.arange(len(lon))
    cells = np.floor(np.stack([lon, lat], axis=1) / degrees)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()


def block_weights(blocks: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield weights of shape (some resamples, tiles): how often each tile's block was drawn."""
    generator = np.random.default_rng(seed)
    count = blocks.max() + 1
    for start in range(0, resamples, RESAMPLES_AT_ONCE):
        size = min(RESAMPLES_AT_ONCE, resamples - start)
        draws = generator.multinomial(count, np.full(count, 1 / count), size)
        yield draws[:, blocks].astype(np.float64)


def percentile_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval, from the resamples on which the metric is defined."""
    defined = values[np.isfinite(values)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return float(low), float(high)
