"""The job that divides a tile store into splits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.study.data_settings import SplitSettings
from earthadapt.tiles.regions import footprints, read_continents, read_polygons, touching
from earthadapt.tiles.splits import EVERY_BUDGET, GEOGRAPHIC_TEST, RANDOM_TEST, TRAIN, VAL, Splits
from earthadapt.tiles.statistics import pooled, tile_moments
from earthadapt.tiles.store import LABEL, TileStore

TILES_PER_READ = 64
FEWEST_TILES = 2  # R² is undefined on one


def make_splits(job: Job, settings: SplitSettings, continent: str | None) -> None:
    store = TileStore(job.inputs["tiles"])
    held_out, elsewhere = _sides(footprints(store), job.inputs["region"], continent)
    label_moments = _moments(store.read_labels, np.arange(len(store)))
    labelled = label_moments[:, :, 0].any(axis=1)
    rows, joins_at_budget = divide(np.flatnonzero(elsewhere & labelled), settings)
    rows[GEOGRAPHIC_TEST] = np.flatnonzero(held_out & labelled)
    sizes = ", ".join(f"{name} {len(members):,}" for name, members in rows.items())
    if min(map(len, rows.values())) < FEWEST_TILES:
        raise UserError(
            f"splits.hold_out: holding out {continent or job.inputs['region']} leaves too few "
            f"labelled tiles in a split ({sizes}). Choose a region that holds part of the tiles."
        )
    per_tile = {LABEL: label_moments[rows[TRAIN]]} | {
        name: _moments(partial(store.read, name), rows[TRAIN])
        for name, modality in store.modalities.items()
        if not modality.categorical and not modality.encodes
    }
    moments = {name: _by_budget(table, joins_at_budget) for name, table in per_tile.items()}
    Splits(rows, joins_at_budget, moments, store.lon, store.lat).write(job.output)
    job.say(
        f"{sizes}; left out: {np.sum(~labelled):,} without a label, "
        f"{np.sum(labelled & ~held_out & ~elsewhere):,} on the region's boundary"
    )


def copy_splits(job: Job) -> None:
    """The source's own rows and statistics. Only the label's are measured here."""
    store = TileStore(job.inputs["tiles"])
    given = store.prescription()
    moments = {}
    for name, table in given.moments.items():
        mean, std = table[:, 0], table[:, 1]
        moments[name] = np.full((len(EVERY_BUDGET), *table.shape[1:]), np.nan)
        usable = np.nan_to_num(mean), np.where(std > 0, std, 1)
        moments[name][given.budgets - 1] = np.stack(usable, axis=1)
    labels = _moments(store.read_labels, given.rows[TRAIN])
    moments[LABEL] = _by_budget(labels, given.joins_at_budget)
    Splits(given.rows, given.joins_at_budget, moments, store.lon, store.lat).write(job.output)
    job.say(", ".join(f"{name} {len(members):,}" for name, members in given.rows.items()))


def divide(rows: np.ndarray, settings: SplitSettings) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Train, validation and random test rows, and the budget at which each training row joins."""
    shuffled = np.random.default_rng(settings.seed).permutation(rows)
    cuts = np.cumsum([settings.train_percent, settings.val_percent]) * len(rows) // 100
    train, val, test = np.split(shuffled, cuts)
    sizes = [max(1, round(budget * len(train) / 100)) for budget in EVERY_BUDGET]
    joins_at_budget = 1 + np.searchsorted(sizes, np.arange(len(train)), side="right")
    order = np.argsort(train)
    parts = {TRAIN: train[order], VAL: np.sort(val), RANDOM_TEST: np.sort(test)}
    return parts, joins_at_budget[order].astype(np.uint8)


def _sides(boxes: np.ndarray, file: Path, continent: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Which tiles are held out, and which may be trained on. Some on a boundary are neither."""
    if continent is None:
        inside = touching(boxes, read_polygons(file))
        return inside, ~inside
    outlines = read_continents(file)
    inside = touching(boxes, outlines.pop(continent))
    on_another = touching(boxes, shapely.union_all(list(outlines.values())))
    return inside & ~on_another, ~inside


def _moments(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    starts = range(0, len(rows), TILES_PER_READ)
    return np.concatenate([tile_moments(read(rows[i : i + TILES_PER_READ])) for i in starts])


def _by_budget(per_tile: np.ndarray, joins_at_budget: np.ndarray) -> np.ndarray:
    moments = (pooled(per_tile[joins_at_budget <= budget]) for budget in EVERY_BUDGET)
    return np.array([(each.mean, each.std) for each in moments])
