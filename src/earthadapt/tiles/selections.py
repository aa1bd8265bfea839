"""The tiles that a shift selects by region and dates."""

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.regions import footprints, sides
from earthadapt.tiles.shift_settings import Selection
from earthadapt.tiles.store import TileStore


def select(
    job: Job, store: TileStore, shift: str, selection: Selection
) -> tuple[np.ndarray, np.ndarray]:
    """Which tiles are in the selection, and which outside. Some on a boundary are neither."""
    inside, outside = np.full(len(store), True), np.full(len(store), False)
    if file := job.inputs.get(f"region {shift}"):
        field = f"shifts.{shift}.region"
        if "" in store.grids()[0]:
            raise UserError(f"{field}: some tiles have no position. Remove this setting.")
        inside, outside = sides(footprints(store), file, selection.continent, field)
    if selection.dates:
        first, last = days_since_1970(selection.dates)
        within = (first <= store.date) & (store.date < last + 1)
        inside, outside = inside & within, outside | ~within
    return inside, outside


def too_few(store: TileStore, shift: str, count: int) -> UserError:
    days = store.date[np.isfinite(store.date)].astype("datetime64[D]")
    period = f" The tiles date from {days.min()} to {days.max()}." if len(days) else ""
    return UserError(
        f"shifts.{shift}: {count} labelled tiles are too few to score. Widen it.{period}"
    )
