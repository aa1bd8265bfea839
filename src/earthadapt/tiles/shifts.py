"""The tiles that a shift selects by region and dates.

A task's test sets that are views or tiles of another store: their job, and their file.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.tiles.folds import FEWEST_TILES
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.regions import footprints, meeting, outlines, sides
from earthadapt.tiles.shift_settings import Selection, ShiftRecipe, map_classes
from earthadapt.tiles.splits import TRAIN, Moments, Splits, moments_of, pooled
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import BandView, Tiles, ViewedStore
from earthadapt.tiles.summary import has_values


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


FORMAT, FORMAT_VERSION = "shifts file", 1


@dataclass(frozen=True)
class ShiftedSet:
    view: BandView
    # The task's own split that is viewed. Without one, the rest describes another store's tiles.
    split: str | None = None
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    lon: np.ndarray = field(default_factory=lambda: np.empty(0))
    lat: np.ndarray = field(default_factory=lambda: np.empty(0))
    statistics: Mapping[str, Moments] = field(default_factory=dict)


def write_shifted(path: Path, sets: Mapping[str, ShiftedSet]) -> None:
    described = {
        name: {
            "view": asdict(each.view),
            "split": each.split,
            "statistics": {
                n: [m.mean.tolist(), m.std.tolist()] for n, m in each.statistics.items()
            },
        }
        for name, each in sets.items()
    }
    arrays = {
        f"{name}.{part}": getattr(each, part)
        for name, each in sets.items()
        for part in ("rows", "lon", "lat")
    }
    write_archive(path, FORMAT, FORMAT_VERSION, {"sets": described}, arrays)


def read_shifted(path: Path | None) -> dict[str, ShiftedSet]:
    if path is None:
        return {}
    header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
    return {
        name: ShiftedSet(
            BandView(**each["view"]),
            each["split"],
            arrays[f"{name}.rows"],
            arrays[f"{name}.lon"],
            arrays[f"{name}.lat"],
            {n: Moments(*np.array(pair)) for n, pair in each["statistics"].items()},
        )
        for name, each in header["sets"].items()
    }


def make_shifted(job: Job, recipes: Mapping[str, ShiftRecipe]) -> None:
    sets = {}
    for name, recipe in sorted(recipes.items()):
        view = BandView(recipe.stand_ins, recipe.coarsen, recipe.rescale)
        if f"tiles {name}" in job.inputs:
            sets[name] = _of_another_store(job, name, recipe, view)
        else:
            sets[name] = ShiftedSet(view, recipe.split)
    write_shifted(job.output, sets)


def _of_another_store(job: Job, name: str, recipe: ShiftRecipe, view: BandView) -> ShiftedSet:
    trained, store = TileStore(job.inputs["tiles"]), TileStore(job.inputs[f"tiles {name}"])
    ours, theirs = trained.label, store.label
    if not trained.kind.is_regression:
        targets = map_classes(ours.bands, theirs.bands, recipe.classes, trained.task_kind, name)
        view = replace(view, classes=targets)
    elif ours.encodes != theirs.encodes or len({ours.units, theirs.units} - {""}) > 1:
        raise UserError(f"shifts.{name}.test_on: give both labels the same `units` and `log`.")
    rows = store.prescription().rows[recipe.split] if recipe.split else np.arange(len(store))
    rows = offered = rows[select(job, store, name, recipe.selection)[0][rows]]
    if len(rows):
        viewed = ViewedStore(trained, store, view)
        labelled = moments_of(viewed.read_labels, rows)[:, :, 0].any(axis=1)
        rows = rows[labelled & has_values(Tiles(viewed, rows))]
    if len(rows) < FEWEST_TILES:
        raise too_few(store, name, len(rows))
    statistics = {
        each.name: pooled(moments_of(partial(store.read, each.name), rows))
        for each in store.modalities.values()
        if view.rescale and not each.categorical
    }
    learnt = outlines(trained)[Splits.read(job.inputs["splits"]).rows[TRAIN]]
    job.log.info(
        f"{name}: {len(rows):,} tiles, of which {meeting(outlines(store)[rows], learnt).sum():,} "
        f"are known to overlap a training tile; {len(offered) - len(rows):,} more have no usable "
        "label or no value"
    )
    return ShiftedSet(view, None, rows, store.lon[rows], store.lat[rows], statistics)
