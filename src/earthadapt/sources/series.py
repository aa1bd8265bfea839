"""The part of a raster's time series that belongs to each tile."""

from collections.abc import Sequence
from datetime import date

import numpy as np


def from_each_date(
    values: np.ndarray, timeline: Sequence[date], days: np.ndarray, steps: int
) -> np.ndarray:
    """(tiles, timeline, ...) to (tiles, steps, ...). Steps outside the timeline have no data."""
    times = np.array(timeline, "datetime64[D]").astype(float)
    # The series would have had earlier steps, at about its usual interval.
    early = np.floor((times[0] - days).clip(min=0) / np.median(np.diff(times))).astype(int)
    bands = (np.searchsorted(times, days) - early)[:, None] + np.arange(steps)
    chosen = values[np.arange(len(values))[:, None], bands.clip(0, len(times) - 1)]
    chosen[(bands < 0) | (bands >= len(times))] = np.nan
    return chosen
