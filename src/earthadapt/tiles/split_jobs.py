"""The jobs that divide a tile store into splits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles import folds
from earthadapt.tiles.folds import FEWEST_TILES, places_in
from earthadapt.tiles.regions import footprints, meeting, outline_of, outlines, sides
from earthadapt.tiles.settings import SplitSettings
from earthadapt.tiles.shift_settings import Selection
from earthadapt.tiles.shifts import select, too_few
from earthadapt.tiles.splits import (
    EVERY_BUDGET,
    GEOGRAPHIC_TEST,
    RANDOM_TEST,
    SPATIAL_CV,
    TRAIN,
    TUNING,
    VAL,
    Splits,
    budgets_joined,
    moments_of,
    pooled,
)
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import Coverage, has_values

REGION_SPLITS = {"hold_out": GEOGRAPHIC_TEST, "tune_on": TUNING}


def make_splits(
    job: Job,
    settings: SplitSettings,
    continents: Mapping[str, str],
    selections: Mapping[str, Selection],
    own_plots: bool = False,
) -> None:
    store = TileStore(job.inputs["tiles"])
    labelled = moments_of(store.read_labels, np.arange(len(store)))[:, :, 0].any(axis=1)
    every = Tiles(store, np.arange(len(store)))
    usable = labelled & (Coverage(every).at_points(every) if own_plots else has_values(every))
    shapes = outlines(store)
    home, abroad = _by_region(job, store, shapes, usable, continents)
    home, selected = _by_selection(job, store, shapes, usable, home, abroad, selections)
    ids = store.ids()[home] if own_plots else home
    lon, lat = (folds.at_their_polygons(each[home], ids) for each in (store.lon, store.lat))
    listed = _listed_with(ids, job.inputs["points"]) if "points" in job.inputs else {}
    groups = listed.get("groups")
    if settings.folds:
        rows, joins_at_budget = _all_for_a_refit(home, settings)
    elif groups is not None or settings.block_km or len(set(ids)) < len(ids):
        if groups is None:
            groups = folds.blocks_of(lon, lat, settings.block_km) if settings.block_km else ids
        blocks = np.unique(groups, return_inverse=True)[1]
        rows, joins_at_budget = _divide_blocks(home, blocks, shapes, settings)
    else:
        rows, joins_at_budget = divide(home, settings)
    rows |= {split: abroad[name] for name, split in REGION_SPLITS.items() if name in abroad}
    rows |= selected
    tested = np.unique(
        [row for name in {*REGION_SPLITS.values(), *selected} for row in rows.get(name, ())]
    )
    sizes = ", ".join(f"{name} {len(members):,}" for name, members in rows.items())
    left_out = {
        "without a label": np.sum(~labelled),
        "on no data" if own_plots else "without a value in any layer": np.sum(labelled & ~usable),
        "by a region, or on its boundary": usable.sum() - len(home) - len(tested),
    }
    account = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items() if count)
    if small := [name for name, members in rows.items() if len(members) < FEWEST_TILES]:
        counts = f"too few labelled tiles in a split ({sizes}; left out: {account or 'none'})"
        if (
            settings.block_km
            and not settings.folds
            and set(small).isdisjoint(REGION_SPLITS.values())
        ):
            raise UserError(f"splits.block_km: {counts}. Give smaller blocks.")
        if selected and set(small).isdisjoint(REGION_SPLITS.values()):
            raise UserError(f"shifts: holding their tiles out leaves {counts}. Select fewer.")
        if not abroad:
            raise UserError(f"splits: {counts}. Add plots.")
        name = "tune_on" if TUNING in small else next(iter(abroad))
        raise UserError(
            f"splits.{name}: holding out {continents.get(name, job.inputs[name])} leaves {counts}. "
            "Choose a region that holds part of the tiles."
        )
    splits = measured_splits(store, rows, joins_at_budget)
    if settings.folds:
        area = None
        if file := job.inputs.get("map_area"):
            area = places_in(outline_of(file, continents.get("map_area"), "splits.map_area"))
        blocks, fold_of, km = folds.lay_out(
            lon, lat, shapes[home], settings, groups, area, listed.get("regions")
        )
        splits = replace(splits, blocks=blocks, folds=fold_of, block_km=km)
        sizes = f"{len(home):,} tiles in {blocks.max() + 1:,} {splits.blocks_in_words}"
        sizes += "".join(
            f", {s} {len(rows[s]):,}" for s in (*REGION_SPLITS.values(), *selected) if s in rows
        )
    splits.write(job.output)
    job.log.info(f"{sizes}; left out: {account or 'none'}")


def _listed_with(ids: np.ndarray, points_file: Path) -> dict[str, np.ndarray]:
    """Return the groups of these points, and their regions if they have any."""
    points = read_archive(points_file, "points file", newest=1)[1]
    order = np.argsort(points["ids"], kind="stable")
    rows = order[np.searchsorted(points["ids"], ids, sorter=order)]
    return {name: points[name][rows] for name in ("groups", "regions") if name in points}


def make_fold(job: Job, settings: SplitSettings, fold: int) -> None:
    store, whole = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    assert whole.folds is not None and whole.blocks is not None
    home, tested = whole.rows[SPATIAL_CV], whole.folds == fold
    seed = settings.seed + fold
    train, val = folds.one_fold(
        outlines(store)[home], whole.blocks, tested, settings.val_percent, seed
    )
    rows = {TRAIN: home[train], VAL: home[val], SPATIAL_CV: home[tested]}
    rows |= {TUNING: whole.rows[TUNING]} if TUNING in whole.rows else {}
    measured_splits(
        store, rows, budgets_joined(np.random.default_rng(seed).permutation(len(train)))
    ).write(job.output)
    job.log.info(
        f"fold {fold + 1}: {tested.sum():,} to test, {len(train):,} to train, {len(val):,} to "
        f"validate; {np.sum(~tested) - len(train) - len(val):,} overlap a test tile and are unused"
    )


def copy_splits(job: Job) -> None:
    """Write the source's own rows and statistics. Those that it does not give are measured here."""
    store = TileStore(job.inputs["tiles"])
    given = store.prescription()
    moments = {}
    for name, table in given.moments.items():
        mean, std = table[:, 0], table[:, 1]
        moments[name] = np.full((len(EVERY_BUDGET), *table.shape[1:]), np.nan)
        usable = np.nan_to_num(mean), np.where(std > 0, std, 1)
        moments[name][given.budgets - 1] = np.stack(usable, axis=1)
    measured_splits(store, given.rows, given.joins_at_budget, moments).write(job.output)
    job.log.info(", ".join(f"{name} {len(members):,}" for name, members in given.rows.items()))


def divide(rows: np.ndarray, settings: SplitSettings) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Train, validation and random test rows, and the budget at which each training row joins."""
    shuffled = np.random.default_rng(settings.seed).permutation(rows)
    cuts = np.cumsum([settings.train_percent, settings.val_percent]) * len(rows) // 100
    train, val, test = np.split(shuffled, cuts)
    parts = {TRAIN: np.sort(train), VAL: np.sort(val), RANDOM_TEST: np.sort(test)}
    return parts, budgets_joined(np.argsort(train))


def _divide_blocks(
    rows: np.ndarray, blocks: np.ndarray, shapes: np.ndarray, settings: SplitSettings
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """As `divide`, with each block wholly in the split where its middle tile falls."""
    generator = np.random.default_rng(settings.seed)
    sizes = np.bincount(blocks)
    order = generator.permutation(len(sizes))
    middles = (np.cumsum(sizes[order]) - sizes[order] / 2)[np.argsort(order)]
    cuts = np.cumsum([settings.train_percent, settings.val_percent]) * len(rows) / 100
    train, val, test = (rows[np.digitize(middles, cuts)[blocks] == part] for part in range(3))
    train = train[~meeting(shapes[train], shapes[test])]
    return {TRAIN: train, VAL: val, RANDOM_TEST: test}, budgets_joined(
        generator.permutation(len(train))
    )


def _all_for_a_refit(
    rows: np.ndarray, settings: SplitSettings
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Train on all rows. The folds make every choice, so validation only draws the curve here."""
    turns = np.random.default_rng(settings.seed).permutation(len(rows))
    watched = rows[turns < max(FEWEST_TILES, len(rows) * settings.val_percent // 100)]
    return {TRAIN: rows, VAL: watched, SPATIAL_CV: rows}, budgets_joined(turns)


def measured_splits(
    store: TileStore,
    rows: dict[str, np.ndarray],
    joins_at_budget: np.ndarray,
    given: Mapping[str, np.ndarray] | None = None,
) -> Splits:
    readers = {LABEL: store.read_labels} | {
        name: partial(store.read, name)
        for name, modality in store.modalities.items()
        if not modality.categorical and not modality.encodes and name not in (given or {})
    }
    moments = dict(given or {}) | {
        name: _by_budget(moments_of(read, rows[TRAIN]), joins_at_budget)
        for name, read in readers.items()
    }
    return Splits(rows, joins_at_budget, moments, store.lon, store.lat)


def _by_region(
    job: Job,
    store: TileStore,
    shapes: np.ndarray,
    usable: np.ndarray,
    continents: Mapping[str, str],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rows that are in no region and overlap none of its tiles; and those of each region."""
    names = [name for name in ("leave_out", *REGION_SPLITS) if name in job.inputs]
    boxes, left, abroad = footprints(store) if names else shapes, usable.copy(), {}
    for name in names:
        inside, outside = sides(boxes, job.inputs[name], continents.get(name), f"splits.{name}")
        abroad[name] = np.flatnonzero(left & inside)
        left &= outside
        left[left] = ~meeting(shapes[left], shapes[abroad[name]])
    return np.flatnonzero(left), dict(sorted(abroad.items()))


def _by_selection(
    job: Job,
    store: TileStore,
    shapes: np.ndarray,
    usable: np.ndarray,
    home: np.ndarray,
    abroad: Mapping[str, np.ndarray],
    selections: Mapping[str, Selection],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rows that are left at home, and those of each shift. Shifts may share tiles."""
    selected, every = {}, np.arange(len(store))
    reserved = [row for name in ("leave_out", "tune_on") for row in abroad.get(name, ())]
    # Regions go first: a shift in time alone keeps to the ground that is left to train on.
    by_region = sorted(name for name in selections if f"region {name}" in job.inputs)
    on_home_ground = home
    for name in (*by_region, *sorted(selections.keys() - by_region)):
        inside, outside = select(job, store, name, selections[name])
        offered = np.setdiff1d(every[usable], reserved) if name in by_region else on_home_ground
        selected[name], home = offered[inside[offered]], home[outside[home]]
        if len(selected[name]) < FEWEST_TILES:
            raise too_few(store, name, len(selected[name]))
        if not selections[name].dates:
            home = home[~meeting(shapes[home], shapes[selected[name]])]
        if name in by_region:
            on_home_ground = home
    return home, selected


def _by_budget(per_tile: np.ndarray, joins_at_budget: np.ndarray) -> np.ndarray:
    moments = (pooled(per_tile[joins_at_budget <= budget]) for budget in EVERY_BUDGET)
    return np.array([(each.mean, each.std) for each in moments])
