"""Relates the rows of a label file to points, where they are not one to one.

`reader` calls these steps. Rows at one position are merged, such as a soil profile's layers. Rows
are numbered by the group and region that keep them in one fold. Polygons are sampled at pixels.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil, sqrt
from statistics import mode

import numpy as np
import pandas as pd
import shapely

from earthadapt.labels.columns import class_key
from earthadapt.labels.ledger import DROPPED, INCOMPLETE, MERGED, LedgerEntry
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import PositionReader
from earthadapt.labels.settings import MAX_POINTS, PLACE, TablePoints
from earthadapt.labels.table import LabelTable, NumberParser, cell_texts, match_columns, option
from earthadapt.runtime.errors import UserError
from earthadapt.tiles import geography
from earthadapt.tiles.settings import UTM, WGS84, TileGrid

POSITION_DECIMALS = 6  # of a degree: positions within about 10 cm are one
DEPTH_NAMES = {
    "top": (
        "top", "topdep", "topdepth", "depthtop", "upperdepth", "upper", "uhdicm", "hzntop",
        "depthfrom", "mindepth",
    ),
    "bottom": (
        "bottom", "botdep", "bottomdepth", "depthbottom", "lowerdepth", "lower", "lhdicm", "hznbot",
        "depthto", "maxdepth",
    ),
}  # fmt: skip
MERGE_RULES: dict[str, Callable[[np.ndarray], float]] = {
    "mean": np.mean,
    "median": np.median,
    "commonest": mode,
    "first": lambda values: values[0],
}
MAX_CANDIDATE_PIXELS = 250_000  # in a polygon's bounds; a larger one is tried at every few pixels
MIN_SHARE_WITHIN = 0.9  # of a polygon's area, for it to lie within another
AREA_TOLERANCE = 1e-9  # a smaller share of overlap is rounding


def merge_repeated_rows(points: Points, rule: str, period: float) -> Points:
    """Merge the rows of each position and date by one of MERGE_RULES, unless `rule` is "keep"."""
    if rule == "keep":
        return points
    summarise = MERGE_RULES[rule]
    return _merge_rows(points, lambda _, values: (summarise(values), "repeated place"), period)


def average_over_depth(
    points: Points, top: np.ndarray, bottom: np.ndarray, span: tuple[float, float], period: float
) -> Points:
    """Merge each position's layers into their mean over the depths `span` (top, bottom).

    `period` is 360 or 2π if the labels are angles, and else 0.
    """
    upper, lower = np.maximum(top, span[0]), np.minimum(bottom, span[1])
    inside = (upper < lower) | ((top == bottom) & (upper == lower))
    dropped = (
        points.entry(row, DROPPED, "outside the depths" if top[row] <= bottom[row] else "no depth")
        for row in np.flatnonzero(~inside)
    )
    points = replace(points.only(inside), ledger=(*points.ledger, *dropped))
    upper, lower = upper[inside], lower[inside]

    def average(rows: np.ndarray, values: np.ndarray) -> tuple[float, str]:
        overlaps = count_overlapping_layers(upper[rows], lower[rows])
        cause = "overlapping layers" if overlaps else "several layers"
        return depth_mean(upper[rows], lower[rows], values), cause

    return _merge_rows(points, average, period)


def repeated_rows(points: Points) -> Iterator[np.ndarray]:
    """Yield the indices of each set of points that share a position and a date."""
    keys = pd.DataFrame({"lon": points.lon, "lat": points.lat}).round(POSITION_DECIMALS)
    keys["day"] = 0 if points.days is None else points.days
    keys = keys[keys.duplicated(keep=False)]
    for indices in keys.groupby(["lon", "lat", "day"], sort=False).indices.values():
        yield keys.index.to_numpy()[indices]


def _merge_rows(
    points: Points, combine: Callable[[np.ndarray, np.ndarray], tuple[float, str]], period: float
) -> Points:
    """Keep the first row of each position. `combine(rows, values)` gives its label and a cause."""
    labels, ledger = points.labels.copy(), list(points.ledger)
    keep = np.ones(len(points), bool)
    is_never_negative = (labels >= 0).all()
    for rows in repeated_rows(points):
        values = points.labels[rows]
        if period:  # unwrap angles around their circular mean: 355 and 5 become -5 and 5
            centre = np.angle(np.exp(2j * np.pi * values / period).sum()) * period / (2 * np.pi)
            values = values - period * np.round((values - centre) / period)
        value, cause = combine(rows, values)
        labels[rows[0]] = value % period if period and is_never_negative else value
        keep[rows[1:]] = False
        ledger += points.entries(rows[1:], MERGED, cause, f"into row {points.ids[rows[0]]}")
    return replace(points, labels=labels, ledger=tuple(ledger)).only(keep)


def depth_columns(table: LabelTable, settings: TablePoints) -> list[str | None]:
    """Return the names of the columns of the layers' tops and bottoms, or None where unknown."""
    columns = []
    for end, names in DEPTH_NAMES.items():
        candidates = table.columns_named([*names, *(f"{name}cm" for name in names)])
        columns.append(getattr(settings, end) or (candidates[0] if len(candidates) == 1 else None))
    return columns


def read_depths(
    table: LabelTable, settings: TablePoints, numbers: NumberParser
) -> tuple[np.ndarray, np.ndarray]:
    """Return the depths of the top and of the bottom of each row's layer."""
    top, bottom = depth_columns(table, settings)
    if not (top and bottom):
        raise UserError(
            f"{table.path}: depth: the columns of each layer's top and bottom were not found. Name "
            f"them with {option('top')} and {option('bottom')}."
        )
    return numbers.of(table.column(top, "top")), numbers.of(table.column(bottom, "bottom"))


def depth_mean(top: np.ndarray, bottom: np.ndarray, values: np.ndarray) -> float:
    """Return the layers' mean, weighted by thickness. Where they overlap, they count equally."""
    edges = np.unique([top, bottom])
    covers = (top[:, None] <= edges[:-1]) & (bottom[:, None] >= edges[1:])
    layers = covers.sum(axis=0)
    if len(values) == 1 or not layers.any():  # samples at one depth have no thickness
        return float(values.mean())
    covered = layers > 0
    means = (values @ covers)[covered] / layers[covered]
    return float(np.average(means, weights=np.diff(edges)[covered]))


def count_overlapping_layers(top: np.ndarray, bottom: np.ndarray) -> int:
    """Count the layers that begin above the bottom of an earlier one."""
    order = np.lexsort((bottom, top))
    return int(np.sum(top[order][1:] < np.maximum.accumulate(bottom[order])[:-1]))


def assign_groups(points: Points, table: LabelTable, settings: TablePoints) -> Points:
    """Set `groups` and `regions` of points that are the table's rows. An empty cell gets -1."""
    if not settings.has_groups:
        return points
    regions, names = None, []
    if settings.regions:
        column = table.column(settings.regions, "regions")
        regions = _number_names(column)
        first_spellings = cell_texts(column, {""}).groupby(regions).first()
        names = list(first_spellings.drop(-1, errors="ignore"))
    if settings.group == PLACE and settings.positions and not match_columns(PLACE, table.columns):
        coordinates = np.nan_to_num([points.lon, points.lat]).round(POSITION_DECIMALS)
        groups = np.unique(coordinates, axis=1, return_inverse=True)[1].ravel()
    elif settings.group:
        groups = _number_names(table.column(settings.group, "group"))
    else:
        groups = np.arange(len(points)) if regions is None else regions
    return replace(points, groups=groups, regions=regions, region_names=tuple(names))


def _number_names(column: pd.Series) -> np.ndarray:
    """Return each cell's rank among the distinct names, sorted naturally: 2 before 10."""
    names = cell_texts(column, {""}).map(class_key)
    order = sorted(set(names) - {""}, key=lambda s: re.sub(r"\d+", lambda n: n[0].zfill(20), s))
    return pd.Index(order).get_indexer(pd.Index(names)).astype(np.int64)


def sample_polygon_pixels(
    points: Points, table: LabelTable, settings: TablePoints, grid: TileGrid
) -> Points:
    """Replace each polygon's point by up to `settings.pixels` centres of pixels within it.

    They all keep its row as their id. A polygon that holds no centre keeps its one point. Ground
    that several polygons cover counts once, and the ledger lists each polygon that loses some.
    """
    shapes, crs = PositionReader(table, settings).geometries(table)
    if shapes is None or not settings.pixels:
        return points
    shapes = shapes[table.cells.index.get_indexer(points.ids.tolist())]
    shapes, ledger = _remove_overlaps(shapes, points)
    samples, total = [], 0
    for index, (row, shape) in enumerate(zip(points.ids, shapes, strict=True)):
        lon, lat = points.lon[index], points.lat[index]
        sample = np.empty((0, 2))
        if shapely.get_dimensions(shape) == 2 and not shape.is_empty:
            target = geography.utm_crs(lon, lat) if grid.crs == UTM else grid.crs
            centres = _pixel_centres(_project(shape, crs or WGS84, target, lon), grid)
            drawn = np.random.default_rng(row).permutation(len(centres))[: settings.pixels]
            x, y = centres[np.sort(drawn)].T.tolist()
            sample = np.transpose(geography.transformer(target).transform(x, y))
        if not len(sample) and index in ledger:  # other polygons have taken all its pixels
            ledger[index] = ledger[index]._replace(outcome=DROPPED)
        elif not len(sample):
            sample = np.array([[lon, lat]])
        samples.append(sample)
        total += len(sample)
        if total > MAX_POINTS:
            raise UserError(
                f"{table.path}: its polygons give over {MAX_POINTS:,} pixels, which is the limit. "
                f"Lower {option('pixels')}."
            )
    lon, lat = np.concatenate(samples).T
    owners = np.repeat(np.arange(len(points)), [len(sample) for sample in samples])
    entries = (*points.ledger, *ledger.values())
    return replace(points.only(owners), lon=geography.wrap_longitude(lon), lat=lat, ledger=entries)


def _remove_overlaps(
    shapes: np.ndarray, points: Points
) -> tuple[np.ndarray, dict[int, LedgerEntry]]:
    """Return the shapes without their overlaps, and by index an entry for each that was clipped.

    Shared ground goes to the smaller polygon if both have one label, or if it lies within the
    other, like a pond in a field. Otherwise it goes to neither.
    """
    shapes = np.where(shapely.get_dimensions(shapes) == 2, shapely.make_valid(shapes), shapes)
    areas = shapely.area(shapes)
    clipped, ledger = shapes.copy(), {}
    for i, j in shapely.STRtree(shapes).query(shapes, "intersects").T:
        dates_differ = points.days is not None and points.days[i] != points.days[j]
        if i == j or dates_differ or not (areas[i] and areas[j]):
            continue
        shared = shapely.intersection(shapes[i], shapes[j]).area
        agree = points.labels[i] == points.labels[j]
        lies_within = MIN_SHARE_WITHIN * areas[i] < shared <= MIN_SHARE_WITHIN * areas[j]
        is_smaller = (areas[i], i) < (areas[j], j)
        if shared > AREA_TOLERANCE * areas[i] and not (is_smaller if agree else lies_within):
            clipped[i] = shapely.difference(clipped[i], shapes[j])
            cause = "overlapping polygon" if agree else "overlapping polygon of another label"
            ledger[i] = points.entry(i, INCOMPLETE, cause, f"with row {points.ids[j]}")
    return clipped, ledger


def _project(shape: shapely.Geometry, crs: str, target: str, lon: float) -> shapely.Geometry:
    """Return a shape in the CRS `target`. In degrees, it lies within 180° of `lon`."""
    transform = partial(shapely.transform, interleaved=False)
    moved = transform(shape, geography.transformer(crs, target).transform)
    if geography.is_geographic(target):
        moved = transform(moved, lambda x, y: (geography.unwrap_longitude(x, lon), y))
    return shapely.make_valid(moved)


def _pixel_centres(shape: shapely.Geometry, grid: TileGrid) -> np.ndarray:
    """Return the centres of the grid's pixels within a shape, as (n, 2) in the grid's CRS."""
    corners = (np.reshape(shape.bounds, (2, 2)) - grid.corner) / grid.resolution
    if not np.isfinite(corners).all():
        return np.empty((0, 2))
    low, high = np.floor(corners[0]), np.ceil(corners[1])
    step = max(1, ceil(sqrt(np.prod(high - low) / MAX_CANDIDATE_PIXELS)))
    axes = (np.arange(first, last, step) + 0.5 for first, last in zip(low, high, strict=True))
    centres = grid.corner + grid.resolution * np.stack(np.meshgrid(*axes), axis=2).reshape(-1, 2)
    return centres[shapely.contains_xy(shape, *centres.T)]
