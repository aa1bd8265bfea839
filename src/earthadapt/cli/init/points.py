"""What the plots of a first study suggest, and whether they can be validated on."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.own_data import MOST_LISTED, with_its_kind
from earthadapt.cli.point_options import (
    list_skipped,
    note,
    table_settings,
)
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.tiles.settings import DEFAULT_FOLDS, SplitSettings, TileGrid

if TYPE_CHECKING:
    from earthadapt.labels.point_set import Points
    from earthadapt.labels.table import LabelTable

TOPSOIL_CM, DEEPEST_IN_METRES = 30, 5
SMALLEST_SIZE, MOST_HALVINGS = 8, 6


def read_plots(file: Path, value: str, reading: dict[str, Any]) -> tuple["Points", dict[str, Any]]:
    """Return the plots, and how to read them, with what the file itself suggests."""
    from earthadapt.labels import merging
    from earthadapt.labels.reader import read_points

    settings, table = with_its_kind(file, value, reading)
    reading = reading | ({"classes": True} if settings.classes else {})
    if not (settings.classes or settings.depth):
        reading |= _topsoil(table, settings)
    points = read_points(table_settings(file, value, reading), table)
    if "merge" not in reading and any(True for _ in merging.repeats(points)):
        reading["merge"] = "commonest" if settings.classes else "mean"
        note(
            f"some places are repeated, and each gets its {reading['merge']} value. "
            "--merge changes that."
        )
        points = read_points(table_settings(file, value, reading), table)
    list_skipped(file, len(points), points.ledger, MOST_LISTED)
    if len(set(points.labels)) == 1:
        raise UserError(
            f"{file}: {value} is the same for every plot, so there is nothing to learn."
        )
    return points, {
        name: list(each) if isinstance(each, tuple) else each for name, each in reading.items()
    }


def _topsoil(table: "LabelTable", settings: TablePoints) -> dict[str, list[float]]:
    """A range of depth, if the rows are layers."""
    from earthadapt.labels import merging
    from earthadapt.labels.positions import Positions

    names = merging.depth_columns(table, settings)
    if not all(names):
        return {}
    top, bottom = merging.depths(table, settings, Positions(table, settings).numbers)
    # Columns called upper and lower may as well be the bounds of an interval.
    if (top < bottom).sum() <= (top > bottom).sum():
        return {}
    depth = TOPSOIL_CM if (bottom > DEEPEST_IN_METRES).any() else TOPSOIL_CM / 100
    note(
        f"the rows are layers from {names[0]!r} to {names[1]!r}, so each place gets its mean from "
        f"0 to {depth}. --depth changes that."
    )
    return {"depth": [0, depth]}


def require_some_held_out(points: "Points", region: str | Path) -> None:
    import shapely

    from earthadapt.tiles.regions import read_continents, read_region, touching

    outline = (
        read_region(region)
        if isinstance(region, Path)
        else read_continents(CONTINENT_OUTLINES)[region]
    )
    inside = touching(shapely.points(points.lon, points.lat), outline)
    if inside.all() or not inside.any():
        raise UserError(
            f"--hold-out: {'every' if inside.any() else 'no'} plot lies in {region}. Choose a "
            "region that holds part of them, or leave the option out."
        )


def fitted_to(grid: TileGrid, points: "Points", may_shrink: bool, may_refine: bool) -> TileGrid:
    """The largest tiles with which each fold still learns from half of the other plots."""
    from earthadapt.sources.rasters.placing import tiles_around
    from earthadapt.tiles import folds
    from earthadapt.tiles.overlap import outlines_of

    settings, fault = SplitSettings(folds=DEFAULT_FOLDS), None
    for candidate in _ever_smaller(grid, may_shrink, may_refine):
        tiles = tiles_around(candidate, points.lon, points.lat)
        shapes = outlines_of(tiles.crs, tiles.transforms, tiles.tile_size)
        try:
            blocks, fold_of, _ = folds.lay_out(points.lon, points.lat, shapes, settings)
            tested = [fold_of == fold for fold in range(DEFAULT_FOLDS)]
            kept = [
                sum(map(len, folds.one_fold(shapes, blocks, each, settings.val_percent, 0)))
                for each in tested
            ]
        except UserError as error:
            fault = error
            continue
        if all(2 * count >= (~each).sum() for count, each in zip(kept, tested, strict=True)):
            return candidate
        fault = None
    if fault:
        raise UserError(f"the plots are too few or too close together to validate on. {fault}")
    return candidate


def _ever_smaller(grid: TileGrid, may_shrink: bool, may_refine: bool) -> Iterator[TileGrid]:
    yield grid
    while may_shrink and grid.tile_size > SMALLEST_SIZE:
        yield (grid := grid.model_copy(update={"tile_size": grid.tile_size // 2}))
    for _ in range(MOST_HALVINGS * may_refine):
        yield (grid := grid.model_copy(update={"resolution": grid.resolution / 2}))
