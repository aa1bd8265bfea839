"""Whether the plots of a first study can be validated on, and with which tiles."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.tiles.settings import SplitSettings, TileGrid

if TYPE_CHECKING:
    import shapely

    from earthadapt.labels.point_set import Points

SMALLEST_SIZE, MOST_HALVINGS = 8, 6
COAST_DEGREES = 0.5  # the outlines of the continents are coarse


def require_some_held_out(points: "Points", region: str | Path) -> None:
    import shapely

    from earthadapt.tiles.regions import touching

    inside = touching(shapely.points(points.lon, points.lat), _outline(region, "--hold-out"))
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
    as_given, swapped = (
        len(set(land.query(shapely.points(*axes), "dwithin", distance=reach)[0])) / len(lon)
        for axes, reach in (((lon, lat), COAST_DEGREES), ((lat, lon), 0))
    )
    if as_given < 0.5 < swapped:
        raise UserError(
            f"{1 - as_given:.0%} of the plots lie at sea, "
            "and most would lie on land if longitude and latitude were swapped. Name their "
            "columns with --lon and --lat, which also confirms them as they are."
        )


def fitted_to(
    grid: TileGrid,
    points: "Points",
    settings: SplitSettings,
    may_shrink: bool,
    may_refine: bool,
    for_a_network: bool,
) -> TileGrid:
    """Return the largest tiles with which each fold keeps half of the other plots, less overlaps.

    `forest` keeps them all, so without a network pixels are split only if a fold would keep none.
    """
    from earthadapt.sources.rasters.placing import tiles_around
    from earthadapt.tiles import folds
    from earthadapt.tiles.fold_matching import places_in
    from earthadapt.tiles.overlap import outlines_of

    area = places_in(_outline(settings.map_area, "--map-area")) if settings.map_area else None
    lon, lat = (folds.at_their_polygons(each, points.ids) for each in (points.lon, points.lat))
    fault = None
    for candidate in _ever_smaller(grid, may_shrink, may_refine):
        tiles = tiles_around(candidate, points.lon, points.lat)
        shapes = outlines_of(tiles.crs, tiles.transforms, tiles.tile_size)
        try:
            blocks, fold_of, _ = folds.lay_out(
                lon, lat, shapes, settings, points.groups, area, points.regions
            )
            tested = [fold_of == fold for fold in set(fold_of)]
            kept = [
                sum(map(len, folds.one_fold(shapes, blocks, each, settings.val_percent, 0)))
                for each in tested
            ]
        except UserError as error:
            fault = error
            continue
        keeps_half = all(2 * n >= (~each).sum() for n, each in zip(kept, tested, strict=True))
        is_smallest = not may_shrink or candidate.tile_size <= SMALLEST_SIZE
        if keeps_half or (is_smallest and not for_a_network):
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


def _outline(region: str | Path, option: str) -> "shapely.Geometry":
    from earthadapt.tiles.regions import outline_of

    if isinstance(region, Path):
        return outline_of(region, None, option)
    return outline_of(CONTINENT_OUTLINES, region, option)
