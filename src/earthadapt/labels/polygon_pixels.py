"""Sampling training polygons as the pixels within them."""

from dataclasses import replace
from math import ceil, sqrt

import numpy as np
import shapely

from earthadapt.labels.ledger import DROPPED, INCOMPLETE, LedgerEntry
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import Positions
from earthadapt.labels.settings import MOST_POINTS, TablePoints
from earthadapt.labels.table import LabelTable, option
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import is_geographic, near, transformer, utm_crs, wrapped
from earthadapt.tiles.settings import UTM, WGS84, TileGrid

MOST_CANDIDATES = 250_000  # in a polygon's bounds; a larger one is tried at every few pixels
MOSTLY, ROUNDING = 0.9, 1e-9  # shares of a polygon's area


def at_pixels(points: Points, table: LabelTable, settings: TablePoints, grid: TileGrid) -> Points:
    """Replace each polygon's point by up to `settings.pixels` centres of pixels within it.

    They all keep its row as their id. A polygon that holds no centre keeps its one point. Ground
    that several polygons cover counts once, and the ledger lists each polygon that loses some.
    """
    shapes, crs = Positions(table, settings).shapes_in(table)
    if shapes is None or not settings.pixels:
        return points
    shapes = shapes[table.cells.index.get_indexer(points.ids.tolist())]
    own_ground, ledger = _without_overlaps(shapes, points)
    places, total = [], 0
    for position, (row, shape) in enumerate(zip(points.ids, own_ground, strict=True)):
        found, lon, lat = np.empty((0, 2)), points.lon[position], points.lat[position]
        if shapely.get_dimensions(shape) == 2 and not shape.is_empty:
            target = utm_crs(lon, lat) if grid.crs == UTM else grid.crs
            centres = _centres_in(_projected(shape, crs or WGS84, target, lon), grid)
            chosen = np.sort(
                np.random.default_rng(row).permutation(len(centres))[: settings.pixels]
            )
            found = np.transpose(transformer(target).transform(*centres[chosen].T.tolist()))
        if len(found) or position not in ledger:
            places.append(found if len(found) else np.array([[lon, lat]]))
        else:
            places.append(np.empty((0, 2)))
            ledger[position] = ledger[position]._replace(outcome=DROPPED)
        if (total := total + len(places[-1])) > MOST_POINTS:
            raise UserError(
                f"{table.path}: its polygons give over {MOST_POINTS:,} pixels, which is the limit. "
                f"Lower {option('pixels')}."
            )
    lon, lat = np.concatenate(places).T
    owners = np.repeat(np.arange(len(points)), [len(each) for each in places])
    entries = (*points.ledger, *ledger.values())
    return replace(points.only(owners), lon=wrapped(lon), lat=lat, ledger=entries)


def _without_overlaps(
    shapes: np.ndarray, points: Points
) -> tuple[np.ndarray, dict[int, LedgerEntry]]:
    """Return each shape's own ground, and by position an entry for each that has lost some.

    Shared ground goes to the smaller polygon if both have one label, or if it lies within the
    other, like a pond in a field. Otherwise it goes to neither.
    """
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapely.make_valid(shapes), shapes)
    areas, own, ledger = shapely.area(shapes), shapes.copy(), {}
    for one, other in shapely.STRtree(shapes).query(shapes, "intersects").T:
        on_other_days = points.days is not None and points.days[one] != points.days[other]
        if one == other or on_other_days or not (areas[one] and areas[other]):
            continue
        shared = shapely.intersection(shapes[one], shapes[other]).area
        agree = points.labels[one] == points.labels[other]
        lies_within = shared > MOSTLY * areas[one] and not shared > MOSTLY * areas[other]
        is_smaller = (areas[one], one) < (areas[other], other)
        if shared > ROUNDING * areas[one] and not (is_smaller if agree else lies_within):
            own[one] = shapely.difference(own[one], shapes[other])
            cause = "overlapping polygon" if agree else "overlapping polygon of another label"
            ledger[one] = points.entry(one, INCOMPLETE, cause, f"with row {points.ids[other]}")
    return own, ledger


def _projected(shape: shapely.Geometry, crs: str, target: str, lon: float) -> shapely.Geometry:
    moved = shapely.transform(shape, transformer(crs, target).transform, interleaved=False)
    if is_geographic(target):
        moved = shapely.transform(moved, lambda x, y: (near(x, lon), y), interleaved=False)
    return shapely.make_valid(moved)


def _centres_in(shape: shapely.Geometry, grid: TileGrid) -> np.ndarray:
    corners = (np.reshape(shape.bounds, (2, 2)) - grid.corner) / grid.resolution
    if not np.isfinite(corners).all():
        return np.empty((0, 2))
    low, high = np.floor(corners[0]), np.ceil(corners[1])
    step = max(1, ceil(sqrt(np.prod(high - low) / MOST_CANDIDATES)))
    axes = (np.arange(first, last, step) + 0.5 for first, last in zip(low, high, strict=True))
    centres = grid.corner + grid.resolution * np.stack(np.meshgrid(*axes), axis=2).reshape(-1, 2)
    return centres[shapely.contains_xy(shape, *centres.T)]
