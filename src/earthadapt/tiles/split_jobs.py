"""The jobs that divide a tile store into splits, and write a `Splits` file.

`make_splits` first holds out regions and the tiles that shifts select. It divides the remaining
*pool* into training, validation and a random test, or else into folds, for each of which
`make_fold` then runs. Regions that are held out in turn stay in the pool, and `make_region_fold`
takes out one at a time. `copy_splits` takes the splits that a source has defined.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles import folds, regions
from earthadapt.tiles.settings import SplitSettings
from earthadapt.tiles.shift_settings import Selection
from earthadapt.tiles.shifts import select_tiles, too_few_tiles_error
from earthadapt.tiles.splits import (
    ALL_BUDGETS,
    GEOGRAPHIC_TEST,
    MIN_TILES,
    RANDOM_TEST,
    SPATIAL_CV,
    TRAIN,
    TUNING,
    VAL,
    Splits,
    pool_moments,
    read_moments,
    smallest_budgets,
)
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import Coverage, has_values

REGION_SPLITS = {"hold_out": GEOGRAPHIC_TEST, "tune_on": TUNING}  # by setting
RowSets = dict[str, np.ndarray]  # rows of the store, by name


def make_splits(
    job: Job,
    settings: SplitSettings,
    continents: Mapping[str, str],
    selections: Mapping[str, Selection],
    own_plots: bool = False,
) -> None:
    """Divide a task's tiles into splits.

    A region is the continent or countries that `continents` gives under its setting, or else the
    job's input of that name. `own_plots` says that the tiles lie around the user's points.
    """
    store = TileStore(job.inputs["tiles"])
    tiles = Tiles(store, np.arange(len(store)))
    labelled = read_moments(store.read_labels, tiles.rows)[:, :, 0].any(axis=1)
    usable = labelled & (Coverage(tiles).at_points(tiles) if own_plots else has_values(tiles))
    shapes = regions.tile_outlines(store)
    pool, in_region = _hold_out_regions(job, store, shapes, usable, continents)
    pool, selected = _hold_out_shifts(job, store, shapes, usable, pool, in_region, selections)
    held_out = {split: in_region[key] for key, split in REGION_SPLITS.items() if key in in_region}
    held_out |= selected

    ids = store.ids()[pool] if own_plots else pool  # the pixels of one polygon share an id
    lon = folds.snap_to_group(store.lon[pool], ids)
    lat = folds.snap_to_group(store.lat[pool], ids)
    groups, region_names = _read_groups_and_regions(job, ids)
    if settings.folds:
        rows, joins_at_budget = _divide_for_refit(pool, settings)
    elif groups is not None or settings.block_km or len(set(ids)) < len(ids):
        if groups is None:
            groups = folds.assign_blocks(lon, lat, settings.block_km) if settings.block_km else ids
        rows, joins_at_budget = _divide_by_group(pool, groups, shapes, settings)
    else:
        rows, joins_at_budget = divide_randomly(pool, settings)
    rows |= held_out

    sizes = _describe_sizes(rows)
    assigned = set(pool).union(*held_out.values())
    dropped = {
        "without a label": np.sum(~labelled),
        "on no data" if own_plots else "without a value in any layer": np.sum(labelled & ~usable),
        "by a region, or on its boundary": usable.sum() - len(assigned),
    }
    left_out = ", ".join(f"{count:,} {cause}" for cause, count in dropped.items() if count)
    if small := {name for name, members in rows.items() if len(members) < MIN_TILES}:
        problem = f"too few labelled tiles in a split ({sizes}; left out: {left_out or 'none'})"
        regions_suffice = small.isdisjoint(REGION_SPLITS.values())
        if regions_suffice and settings.block_km and not settings.folds:
            raise UserError(f"splits.block_km: {problem}. Give smaller blocks.")
        if regions_suffice and selected:
            raise UserError(f"shifts: holding their tiles out leaves {problem}. Select fewer.")
        if not in_region:
            raise UserError(f"splits: {problem}. Add plots.")
        key = "tune_on" if TUNING in small else next(iter(in_region))
        raise UserError(
            f"splits.{key}: holding out {continents.get(key, job.inputs[key])} leaves {problem}. "
            "Choose a region that holds part of the tiles."
        )

    splits = build_splits(store, rows, joins_at_budget)
    if settings.in_turn:
        names = _assign_regions(job, store, pool, settings, continents)
        splits = replace(
            splits, rows=rows | {GEOGRAPHIC_TEST: np.flatnonzero(names)}, regions=names
        )
        sizes += "; in turn: " + ", ".join(f"{n} {np.sum(names == n):,}" for n in settings.in_turn)
    if settings.folds:
        area = None
        if file := job.inputs.get("map_area"):
            outline = regions.read_outline(continents.get("map_area", file), "splits.map_area")
            area = folds.sample_locations(outline)
        layout = folds.assign_folds(lon, lat, shapes[pool], settings, groups, area, region_names)
        splits = replace(splits, **layout._asdict())
        sizes = f"{len(pool):,} tiles in {layout.blocks.max() + 1:,} {splits.block_description}"
        sizes += f", {_describe_sizes(held_out)}" if held_out else ""
    splits.write(job.output)
    job.log.info(f"{sizes}; left out: {left_out or 'none'}")


def make_fold(job: Job, settings: SplitSettings, fold: int) -> None:
    """Write the splits of one fold, from the task's splits. SPATIAL_CV holds its test tiles."""
    store, task_splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    assert task_splits.folds is not None and task_splits.blocks is not None
    pool = task_splits.rows[SPATIAL_CV]
    is_test = task_splits.folds == fold
    seed = settings.seed + fold
    shapes = regions.tile_outlines(store)[pool]
    blocks = task_splits.blocks
    train, val = folds.split_train_val(shapes, blocks, is_test, settings.val_percent, seed)
    rows = {TRAIN: pool[train], VAL: pool[val], SPATIAL_CV: pool[is_test]}
    if TUNING in task_splits.rows:
        rows[TUNING] = task_splits.rows[TUNING]
    ranks = np.random.default_rng(seed).permutation(len(train))
    build_splits(store, rows, smallest_budgets(ranks)).write(job.output)
    job.log.info(
        f"fold {fold + 1}: {is_test.sum():,} to test, {len(train):,} to train, {len(val):,} to "
        f"validate; {np.sum(~is_test) - len(train) - len(val):,} overlap a test tile and are unused"
    )


def make_region_fold(job: Job, name: str, region: str | None, seed: int) -> None:
    """Write the splits that hold out the region `name`: the task's, without what touches it.

    `region` names its continent or countries, unless the input `region` is the user's own file.
    """
    store, task_splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    assert task_splits.regions is not None
    setting = f"splits.hold_out.{name}"
    test = np.flatnonzero(task_splits.regions == name)
    _, is_apart = regions.locate(regions.tile_boxes(store), region or job.inputs["region"], setting)
    shapes = regions.tile_outlines(store)
    is_apart &= ~regions.overlaps_any(shapes, shapes[test])
    rows = {key: task_splits.rows[key][is_apart[task_splits.rows[key]]] for key in (TRAIN, VAL)}
    rows[GEOGRAPHIC_TEST] = test
    if min(map(len, rows.values())) < MIN_TILES:
        raise UserError(
            f"{setting}: holding it out leaves too few labelled tiles ({_describe_sizes(rows)}). "
            "Choose a smaller region."
        )
    ranks = np.random.default_rng(seed).permutation(len(rows[TRAIN]))
    build_splits(store, rows, smallest_budgets(ranks)).write(job.output)
    job.log.info(f"{name}: {_describe_sizes(rows)}")


def copy_splits(job: Job) -> None:
    """Write the source's own splits and statistics. Statistics that it lacks are computed here."""
    store = TileStore(job.inputs["tiles"])
    predefined = store.predefined_splits()
    moments = {}
    for name, table in predefined.moments.items():
        mean, std = np.nan_to_num(table[:, 0]), np.where(table[:, 1] > 0, table[:, 1], 1)
        moments[name] = np.full((len(ALL_BUDGETS), *table.shape[1:]), np.nan)
        moments[name][predefined.budgets - 1] = np.stack([mean, std], axis=1)
    build_splits(store, predefined.rows, predefined.joins_at_budget, moments).write(job.output)
    job.log.info(_describe_sizes(predefined.rows))


def build_splits(
    store: TileStore,
    rows: RowSets,
    joins_at_budget: np.ndarray,
    known_moments: Mapping[str, np.ndarray] = {},
) -> Splits:
    """Return `Splits` of these rows, with every budget's statistics unless they are known."""
    readers = {LABEL: store.read_labels} | {
        name: partial(store.read, name)
        for name, modality in store.modalities.items()
        if not modality.categorical and not modality.encodes and name not in known_moments
    }
    moments = dict(known_moments)
    for name, read in readers.items():
        per_tile = read_moments(read, rows[TRAIN])
        by_budget = (pool_moments(per_tile[joins_at_budget <= budget]) for budget in ALL_BUDGETS)
        moments[name] = np.array([(pooled.mean, pooled.std) for pooled in by_budget])
    return Splits(rows, joins_at_budget, moments, store.lon, store.lat)


def divide_randomly(rows: np.ndarray, settings: SplitSettings) -> tuple[RowSets, np.ndarray]:
    """Return training, validation and random test rows, and each training row's smallest budget."""
    shuffled = np.random.default_rng(settings.seed).permutation(rows)
    cuts = np.cumsum([settings.train_percent, settings.val_percent]) * len(rows) // 100
    train, val, test = np.split(shuffled, cuts)
    parts = {TRAIN: np.sort(train), VAL: np.sort(val), RANDOM_TEST: np.sort(test)}
    return parts, smallest_budgets(np.argsort(train))


def _divide_by_group(
    rows: np.ndarray, groups: np.ndarray, shapes: np.ndarray, settings: SplitSettings
) -> tuple[RowSets, np.ndarray]:
    """As `divide_randomly`, with each group wholly in the split where its middle tile falls."""
    generator = np.random.default_rng(settings.seed)
    _, blocks, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = generator.permutation(len(sizes))
    middles = (np.cumsum(sizes[order]) - sizes[order] / 2)[np.argsort(order)]
    cuts = np.cumsum([settings.train_percent, settings.val_percent]) * len(rows) / 100
    train, val, test = (rows[np.digitize(middles, cuts)[blocks] == part] for part in range(3))
    train = train[~regions.overlaps_any(shapes[train], shapes[test])]
    ranks = generator.permutation(len(train))
    return {TRAIN: train, VAL: val, RANDOM_TEST: test}, smallest_budgets(ranks)


def _divide_for_refit(rows: np.ndarray, settings: SplitSettings) -> tuple[RowSets, np.ndarray]:
    """Train on all rows. The folds make every choice, so VAL only serves the learning curve."""
    ranks = np.random.default_rng(settings.seed).permutation(len(rows))
    val = rows[ranks < max(MIN_TILES, len(rows) * settings.val_percent // 100)]
    return {TRAIN: rows, VAL: val, SPATIAL_CV: rows}, smallest_budgets(ranks)


def _hold_out_regions(
    job: Job,
    store: TileStore,
    shapes: np.ndarray,
    usable: np.ndarray,
    continents: Mapping[str, str],
) -> tuple[np.ndarray, RowSets]:
    """Return the rows that overlap no region's tiles, and each region's rows by its setting."""
    keys = [key for key in ("leave_out", *REGION_SPLITS) if key in job.inputs]
    boxes = regions.tile_boxes(store) if keys else shapes
    remaining = usable.copy()
    in_region = {}
    for key in keys:
        region = continents.get(key, job.inputs[key])
        inside, outside = regions.locate(boxes, region, f"splits.{key}")
        in_region[key] = np.flatnonzero(remaining & inside)
        remaining &= outside
        remaining[remaining] = ~regions.overlaps_any(shapes[remaining], shapes[in_region[key]])
    return np.flatnonzero(remaining), dict(sorted(in_region.items()))


def _assign_regions(
    job: Job,
    store: TileStore,
    pool: np.ndarray,
    settings: SplitSettings,
    continents: Mapping[str, str],
) -> np.ndarray:
    """Return each row's region among those in turn. It is "" for a tile in none, or in two."""
    boxes = regions.tile_boxes(store)[pool]
    keys = [f"hold_out.{name}" for name in settings.in_turn]
    inside = np.array(
        [regions.locate(boxes, continents.get(k, job.inputs[k]), f"splits.{k}")[0] for k in keys]
    )
    inside &= inside.sum(axis=0) == 1
    names = np.full(len(store), "", dtype=object)
    for name, mask in zip(settings.in_turn, inside, strict=True):
        if mask.sum() < MIN_TILES:
            raise UserError(
                f"splits.hold_out.{name}: {mask.sum()} labelled tiles lie in this region and no "
                "other, which is too few to score. Widen it, or leave it out."
            )
        names[pool[mask]] = name
    return names.astype(str)


def _hold_out_shifts(
    job: Job,
    store: TileStore,
    shapes: np.ndarray,
    usable: np.ndarray,
    pool: np.ndarray,
    in_region: RowSets,
    selections: Mapping[str, Selection],
) -> tuple[np.ndarray, RowSets]:
    """Return what is left of the pool, and the rows that each shift selects. Shifts may overlap."""
    reserved = [row for key in ("leave_out", "tune_on") for row in in_region.get(key, ())]
    unreserved = np.setdiff1d(np.flatnonzero(usable), reserved)
    # Shifts with a region go first: a purely temporal shift tests only in the area that is left.
    spatial = sorted(name for name in selections if f"region {name}" in job.inputs)
    in_training_area = pool
    selected = {}
    for name in (*spatial, *sorted(selections.keys() - spatial)):
        inside, outside = select_tiles(job, store, name, selections[name])
        candidates = unreserved if name in spatial else in_training_area
        selected[name] = candidates[inside[candidates]]
        if len(selected[name]) < MIN_TILES:
            raise too_few_tiles_error(store, name, len(selected[name]))
        pool = pool[outside[pool]]
        if not selections[name].dates:
            pool = pool[~regions.overlaps_any(shapes[pool], shapes[selected[name]])]
        if name in spatial:
            in_training_area = pool
    return pool, selected


def _read_groups_and_regions(job: Job, ids: np.ndarray) -> list[np.ndarray | None]:
    """Return the group and the region of each of these points. Either may be None."""
    if "points" not in job.inputs:
        return [None, None]
    points = read_archive(job.inputs["points"], "points file", newest=1)[1]
    order = np.argsort(points["ids"], kind="stable")
    rows = order[np.searchsorted(points["ids"], ids, sorter=order)]
    return [points[name][rows] if name in points else None for name in ("groups", "regions")]


def _describe_sizes(rows: RowSets) -> str:
    return ", ".join(f"{name} {len(members):,}" for name, members in rows.items())
