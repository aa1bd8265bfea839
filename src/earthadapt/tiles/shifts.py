"""The test sets that a study's `shifts` add to a task.

A shift that only selects tiles becomes a split, through `select_tiles`. One that changes bands or
tests on another store becomes a `ShiftedSet`, which the job `make_shifted` writes. No tile is
copied: evaluation applies the set's view as it reads, with `subset.ViewedStore`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.regions import locate, overlaps_any, tile_boxes, tile_outlines
from earthadapt.tiles.shift_settings import Selection, ShiftRecipe, map_classes
from earthadapt.tiles.splits import MIN_TILES, TRAIN, Moments, Splits, pool_moments, read_moments
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import BandView, Tiles, ViewedStore
from earthadapt.tiles.summary import has_values

FORMAT, FORMAT_VERSION = "shifts file", 1
ARRAYS = ("rows", "lon", "lat")  # the fields of a `ShiftedSet` that are stored as arrays


@dataclass(frozen=True)
class ShiftedSet:
    """A test set: either a view of one of the task's splits, or a view of another store's rows."""

    view: BandView
    split: str | None = None  # None for another store, which the remaining fields describe
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    lon: np.ndarray = field(default_factory=lambda: np.empty(0))
    lat: np.ndarray = field(default_factory=lambda: np.empty(0))
    statistics: Mapping[str, Moments] = field(default_factory=dict)


def make_shifted(job: Job, recipes: Mapping[str, ShiftRecipe]) -> None:
    """Write a task's shifts file, with a `ShiftedSet` for each recipe."""
    entries = {}
    arrays: dict[str, np.ndarray] = {}
    for name, recipe in sorted(recipes.items()):
        view = BandView(recipe.stand_ins, recipe.coarsen, recipe.rescale)
        if f"tiles {name}" in job.inputs:
            test = _from_other_store(job, name, recipe, view)
        else:
            test = ShiftedSet(view, recipe.split)
        moments = {key: [m.mean.tolist(), m.std.tolist()] for key, m in test.statistics.items()}
        entries[name] = {"view": asdict(test.view), "split": test.split, "statistics": moments}
        arrays |= {f"{name}.{part}": getattr(test, part) for part in ARRAYS}
    write_archive(job.output, FORMAT, FORMAT_VERSION, {"sets": entries}, arrays)


def read_shifted_sets(path: Path | None) -> dict[str, ShiftedSet]:
    """Return the test sets in a shifts file, by shift. A task without such a file has none."""
    if path is None:
        return {}
    header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
    return {
        name: ShiftedSet(
            BandView(**entry["view"]),
            entry["split"],
            statistics={key: Moments(*np.array(pair)) for key, pair in entry["statistics"].items()},
            **{part: arrays[f"{name}.{part}"] for part in ARRAYS},
        )
        for name, entry in header["sets"].items()
    }


def select_tiles(
    job: Job, store: TileStore, shift: str, selection: Selection
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the tiles inside and outside a selection. Boundary tiles may be neither."""
    inside, outside = np.full(len(store), True), np.full(len(store), False)
    if file := job.inputs.get(f"region {shift}"):
        setting = f"shifts.{shift}.region"
        if "" in store.grids()[0]:
            raise UserError(f"{setting}: some tiles have no position. Remove this setting.")
        inside, outside = locate(tile_boxes(store), selection.continent or file, setting)
    if selection.dates:
        first, last = days_since_1970(selection.dates)
        in_period = (first <= store.date) & (store.date < last + 1)
        inside, outside = inside & in_period, outside | ~in_period
    return inside, outside


def too_few_tiles_error(store: TileStore, shift: str, count: int) -> UserError:
    days = store.date[np.isfinite(store.date)].astype("datetime64[D]")
    period = f" The tiles date from {days.min()} to {days.max()}." if len(days) else ""
    return UserError(
        f"shifts.{shift}: {count} labelled tiles are too few to score. Widen it.{period}"
    )


def _from_other_store(job: Job, name: str, recipe: ShiftRecipe, view: BandView) -> ShiftedSet:
    """Return the usable tiles of the store that a shift tests on, with its classes mapped."""
    trained, tested = TileStore(job.inputs["tiles"]), TileStore(job.inputs[f"tiles {name}"])
    label, other = trained.label, tested.label
    if not trained.kind.is_regression:
        targets = map_classes(label.bands, other.bands, recipe.classes, trained.task_kind, name)
        view = replace(view, classes=targets)
    elif label.encodes != other.encodes or len({label.units, other.units} - {""}) > 1:
        raise UserError(f"shifts.{name}.test_on: give both labels the same `units` and `log`.")
    rows = tested.predefined_splits().rows[recipe.split] if recipe.split else np.arange(len(tested))
    inside, _ = select_tiles(job, tested, name, recipe.selection)
    rows = selected = rows[inside[rows]]
    if len(rows):
        viewed = ViewedStore(trained, tested, view)
        labelled = read_moments(viewed.read_labels, rows)[:, :, 0].any(axis=1)
        rows = rows[labelled & has_values(Tiles(viewed, rows))]
    if len(rows) < MIN_TILES:
        raise too_few_tiles_error(tested, name, len(rows))
    statistics = {
        modality.name: pool_moments(read_moments(partial(tested.read, modality.name), rows))
        for modality in tested.modalities.values()
        if view.rescale and not modality.categorical
    }
    training_shapes = tile_outlines(trained)[Splits.read(job.inputs["splits"]).rows[TRAIN]]
    overlapping = overlaps_any(tile_outlines(tested)[rows], training_shapes).sum()
    job.log.info(
        f"{name}: {len(rows):,} tiles, of which {overlapping:,} are known to overlap a training "
        f"tile; {len(selected) - len(rows):,} more have no usable label or no value"
    )
    return ShiftedSet(view, None, rows, tested.lon[rows], tested.lat[rows], statistics)
