"""The plots of a first study: how to read them, and which folds and tiles suit them.

Each decision that the file itself suggests is logged with the option that overrules it. Where two
readings are plausible, `init` stops and names the options.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.init.sources import study_path
from earthadapt.cli.own_data import MAX_LISTED_ROWS, infer_label_settings
from earthadapt.cli.point_options import log_skipped_rows, table_settings
from earthadapt.labels.ledger import summarise_ledger
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.runtime.logs import logger
from earthadapt.sources.rasters.settings import RasterSettings
from earthadapt.tiles.settings import DEFAULT_FOLDS, MAX_FOLDS, SplitSettings, TileGrid

if TYPE_CHECKING:
    from earthadapt.labels.point_set import Points
    from earthadapt.labels.table import LabelTable


TOPSOIL_CM = 30
MAX_DEPTH_IN_METRES = 5  # larger depths are taken to be in centimetres
TARGET_PIXEL_COUNT = 10_000
MAX_PIXELS_PER_POLYGON = 1000
MAX_GROUPS_AS_FOLDS = 10
MIN_TILE_SIZE = 8
MAX_PIXEL_HALVINGS = 6
COAST_DEGREES = 0.5  # the outlines of the continents are coarse


@dataclass(frozen=True)
class Plots:
    """The points of one task, with the table and the settings that they were read from."""

    points: "Points"
    table: "LabelTable"
    value: str
    reading: dict[str, Any]  # as the study will have it

    def study_settings(self, folder: Path) -> dict[str, Any]:
        """Return `points` for a study in `folder`, with every decision on how the file is read."""
        from earthadapt.labels.description import describe_table

        settings = table_settings(self.table.path, self.value, self.reading)
        stated = {name: setting for name, setting in self.reading.items() if setting is not None}
        if "folder" in stated:
            stated["folder"] = study_path(folder, Path(stated["folder"]))
        file = {"file": study_path(folder, self.table.path), "value": self.value}
        return file | stated | describe_table(settings, self.table)

    def sample_polygons(self, grid: TileGrid, pixels: int | None) -> "Plots":
        """Replace polygons by their pixels, if that is asked for or they mostly hold several."""
        from earthadapt.labels.merging import sample_polygon_pixels

        limit = pixels
        if limit is None:
            limit = min(MAX_PIXELS_PER_POLYGON, max(1, TARGET_PIXEL_COUNT // len(self.points)))
        reading = self.reading | {"pixels": limit}
        settings = table_settings(self.table.path, self.value, reading)
        points = sample_polygon_pixels(self.points, self.table, settings, grid)
        if not pixels and len(points) < 2 * len(self.points):
            return self
        logger.note(
            f"the {len(self.points):,} polygons give {len(points):,} pixels, up to {limit:,} each, "
            "and each lies wholly in one fold. --pixels changes that."
        )
        if overlaps := summarise_ledger(points.ledger[len(self.points.ledger) :]):
            logger.note(
                f"ground that polygons share counts once: {overlaps}. The ledger will list them."
            )
        return replace(self, points=points, reading=reading)

    def drop_uncovered(self, source: dict[str, Any], folder: Path) -> "Plots":
        """Leave out the plots at which no layer has a value, as the splits will."""
        from earthadapt.sources.rasters.point_tiles import covered_points

        layers = {}
        for name, layer in source["modalities"].items():
            files = layer["raster"] if isinstance(layer["raster"], list) else [layer["raster"]]
            layers[name] = layer | {"raster": [folder / file for file in files]}
        settings = RasterSettings.model_validate(source | {"modalities": layers})
        points = self.points
        covered = covered_points(settings, points)
        if not covered.any():
            raise UserError(
                f"--layer: no plot lies on {', '.join(layers)}; the first is at {points.lon[0]:g}, "
                f"{points.lat[0]:g}. Check that longitude and latitude are not swapped, and "
                "each CRS."
            )
        if not covered.all():
            logger.note(
                f"{(~covered).sum():,} of the {len(points):,} points lie outside the layers or on "
                "no data, and are left out. If that is unexpected, check each CRS."
            )
        return replace(self, points=points.only(covered))

    def count_folds(self) -> int:
        """Return the number of folds: one for each region, or for each of a few groups."""
        if self.points.regions is not None:
            if not 2 <= (count := len(set(self.points.regions))) <= MAX_FOLDS:
                raise UserError(
                    f"--regions: the column has {count:,} regions, and the limits are 2 and "
                    f"{MAX_FOLDS}. --group deals any number of groups into folds."
                )
            return count
        if self.points.groups is None:
            return DEFAULT_FOLDS
        if (count := len(set(self.points.groups))) < 2:
            raise UserError("--group: all plots are in one group, so none is left to test on.")
        return count if count <= MAX_GROUPS_AS_FOLDS else DEFAULT_FOLDS


def read_plots(
    file: Path, value: str, reading: dict[str, Any], table: "LabelTable | None"
) -> Plots:
    """Read the plots of one label column, deciding on classes, depths and repeated places."""
    from earthadapt.labels.description import holds_classes
    from earthadapt.labels.reader import label_angle_period, read_points

    settings, table = infer_label_settings(file, value, reading, table)
    if "classes" not in reading and settings.classes:
        logger.note(
            f"{value} is taken as classes. For a quantity, give --numbers {shlex.quote(value)}."
        )
        reading = reading | {"classes": True}
    elif "classes" not in reading and holds_classes(table, settings) == "perhaps":
        raise UserError(
            f"{file}: {value} holds a few whole numbers, which may be codes or a quantity. Give "
            f"--classes, or --numbers {shlex.quote(value)}."
        )
    if settings.positions and not (settings.classes or settings.depth):
        reading |= _topsoil_settings(table, settings)
    points = read_points(table_settings(file, value, reading), table)
    if label_angle_period(points, table, settings):
        raise UserError(
            f"{file}: {value} looks like an angle, which no method can average. Put its sine and "
            "cosine into two columns, and map those. If it is no angle, give "
            f"--numbers {shlex.quote(value)}."
        )
    may_merge = not {"merge", "chips"} & reading.keys()
    if may_merge and (merge_settings := _merge_settings(points, table, settings)):
        reading |= merge_settings
        points = read_points(table_settings(file, value, reading), table)
    log_skipped_rows(file, len(points), points.ledger, MAX_LISTED_ROWS)
    if len(set(points.labels)) == 1:
        raise UserError(
            f"{file}: {value} is the same for every plot, so there is nothing to learn."
        )
    lists = {name: list(setting) for name, setting in reading.items() if isinstance(setting, tuple)}
    return Plots(points, table, value, reading | lists)


def _merge_settings(points: "Points", table: "LabelTable", settings: TablePoints) -> dict[str, str]:
    """Return the settings for rows at one place: other dates stay apart, and the rest merge."""
    import numpy as np
    import shapely

    from earthadapt.labels import merging
    from earthadapt.labels.columns import read_days
    from earthadapt.labels.description import DATE, ColumnRoles
    from earthadapt.labels.table import cell_texts

    repeats = [points.ids[rows] for rows in merging.repeated_rows(points)]
    # Polygons around one centre, such as a pond in a field, are different ground.
    has_polygons = table.shapes is not None and (shapely.get_dimensions(table.shapes) == 2).any()
    if not repeats or has_polygons:
        return {}
    rule = "commonest" if settings.classes else "mean"
    roles, date_columns = ColumnRoles(table, settings), []
    first_rows = np.repeat([rows[0] for rows in repeats], [len(rows) for rows in repeats])
    for name in () if settings.date else roles.names:
        if roles.by_name(name) == DATE:
            text = cell_texts(table.column(name, "date"))
            if (text[np.concatenate(repeats)].to_numpy() != text[first_rows].to_numpy()).any():
                date_columns.append(name)
    if not date_columns:
        logger.note(
            f"some places are repeated, and each gets its {rule} value. --merge changes that."
        )
        return {"merge": rule}
    with suppress(UserError):
        rows = table.only(table.cells.index.isin(points.ids))
        if len(date_columns) == 1 and np.isfinite(read_days(rows, date_columns[0])).all():
            logger.note(
                f"rows of one place stay apart if their {date_columns[0]!r} differs. "
                "--merge changes that."
            )
            return {"date": date_columns[0], "merge": rule}
    raise UserError(
        f"{table.path}: some places are repeated, with another "
        f"{' or '.join(map(repr, date_columns))}. Give --merge keep to keep the rows apart, "
        f"--merge {rule} for one a place, or --date."
    )


def _topsoil_settings(table: "LabelTable", settings: TablePoints) -> dict[str, list[float]]:
    """Return the setting `depth` if the rows are soil layers, and else nothing."""
    from earthadapt.labels import merging
    from earthadapt.labels.positions import PositionReader

    names = merging.depth_columns(table, settings)
    if not all(names):
        return {}
    top, bottom = merging.read_depths(table, settings, PositionReader(table, settings).numbers)
    # Columns called upper and lower may as well be the bounds of an interval.
    if (top < bottom).sum() <= (top > bottom).sum():
        return {}
    depth = TOPSOIL_CM if (bottom > MAX_DEPTH_IN_METRES).any() else TOPSOIL_CM / 100
    logger.note(
        f"the rows are layers from {names[0]!r} to {names[1]!r}, so each place gets its mean from "
        f"0 to {depth}. --depth changes that."
    )
    return {"depth": [0, depth]}


def require_some_held_out(points: "Points", region: str | Path) -> None:
    """Raise a `UserError` unless the region holds some of the plots, and not all."""
    import shapely

    from earthadapt.tiles.regions import intersects_region, read_outline

    outline = read_outline(region, "--hold-out")
    inside = intersects_region(shapely.points(points.lon, points.lat), outline)
    if inside.all() or not inside.any():
        raise UserError(
            f"--hold-out: {'every' if inside.any() else 'no'} plot lies in {region}. Choose a "
            "region that holds part of them, or leave the option out."
        )


def require_unswapped(points: "Points") -> None:
    """Refuse plots that mostly lie at sea, and would lie on land with their axes swapped."""
    import numpy as np
    import shapely

    from earthadapt.tiles.regions import read_continents

    if np.abs(points.lon).max() > 90:
        return
    land = shapely.STRtree(shapely.get_parts([*read_continents(CONTINENT_OUTLINES).values()]))
    step = max(1, len(points) // 200)
    lon, lat = points.lon[::step], points.lat[::step]
    share_on_land, share_if_swapped = (
        len(set(land.query(shapely.points(*axes), "dwithin", distance=reach)[0])) / len(lon)
        for axes, reach in (((lon, lat), COAST_DEGREES), ((lat, lon), 0))
    )
    if share_on_land < 0.5 < share_if_swapped:
        raise UserError(
            f"{1 - share_on_land:.0%} of the plots lie at sea, "
            "and most would lie on land if longitude and latitude were swapped. Name their "
            "columns with --lon and --lat, which also confirms them as they are."
        )


def fit_grid(
    grid: TileGrid,
    points: "Points",
    settings: SplitSettings,
    may_shrink: bool,
    may_refine: bool,
    for_a_network: bool,
) -> TileGrid:
    """Return the grid with the largest tiles that leave each fold half of the other plots.

    A network does not train on tiles that overlap the test fold's. `forest` does, so without a
    network the pixels are made finer only if a fold would otherwise keep no plot.
    """
    from earthadapt.sources.rasters.lattice import tiles_around
    from earthadapt.tiles import folds
    from earthadapt.tiles.regions import outlines_from_grids, read_outline

    area = None
    if settings.map_area:
        area = folds.sample_locations(read_outline(settings.map_area, "--map-area"))
    lon = folds.snap_to_group(points.lon, points.ids)
    lat = folds.snap_to_group(points.lat, points.ids)
    last_error = None
    for candidate in _candidate_grids(grid, may_shrink, may_refine):
        tiles = tiles_around(candidate, points.lon, points.lat)
        shapes = outlines_from_grids(tiles.crs, tiles.transforms, tiles.tile_size)
        try:
            blocks, fold_of, _ = folds.assign_folds(
                lon, lat, shapes, settings, points.groups, area, points.regions
            )
            keeps_half = True
            for fold in set(fold_of):
                is_test = fold_of == fold
                train, val = folds.split_train_val(shapes, blocks, is_test, settings.val_percent, 0)
                keeps_half &= 2 * (len(train) + len(val)) >= (~is_test).sum()
        except UserError as error:
            last_error = error
            continue
        is_smallest = not may_shrink or candidate.tile_size <= MIN_TILE_SIZE
        if keeps_half or (is_smallest and not for_a_network):
            return candidate
        last_error = None
    if last_error:
        raise UserError(f"the plots are too few or too close together to validate on. {last_error}")
    return candidate


def _candidate_grids(grid: TileGrid, may_shrink: bool, may_refine: bool) -> Iterator[TileGrid]:
    """Yield the grid, then grids with ever fewer pixels, then with ever finer ones."""
    yield grid
    while may_shrink and grid.tile_size > MIN_TILE_SIZE:
        yield (grid := grid.model_copy(update={"tile_size": grid.tile_size // 2}))
    for _ in range(MAX_PIXEL_HALVINGS if may_refine else 0):
        yield (grid := grid.model_copy(update={"resolution": grid.resolution / 2}))
