"""Making one point of several rows at one place.

Which rows of a label file stay together, and which region each lies in.

Sampling training polygons as the pixels within them.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil, sqrt
from statistics import mode

import numpy as np
import pandas as pd
import shapely

from earthadapt.labels.columns import class_key
from earthadapt.labels.ledger import DROPPED, INCOMPLETE, MERGED, LedgerEntry
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import Positions
from earthadapt.labels.settings import MOST_POINTS, PLACE, TablePoints
from earthadapt.labels.table import LabelTable, Numbers, matches, option, texts
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import is_geographic, near, transformer, utm_crs, wrapped
from earthadapt.tiles.settings import UTM, WGS84, TileGrid

DECIMALS = 6  # of a degree: places within about 10 cm are one
DEPTH_NAMES = {
    "top": (
        "top",
        "topdep",
        "topdepth",
        "depthtop",
        "upperdepth",
        "upper",
        "uhdicm",
        "hzntop",
        "depthfrom",
        "mindepth",
    ),
    "bottom": (
        "bottom",
        "botdep",
        "bottomdepth",
        "depthbottom",
        "lowerdepth",
        "lower",
        "lhdicm",
        "hznbot",
        "depthto",
        "maxdepth",
    ),
}
RULES: dict[str, Callable[[np.ndarray], float]] = {
    "mean": np.mean,
    "median": np.median,
    "commonest": mode,
    "first": lambda values: values[0],
}


def depth_columns(table: LabelTable, settings: TablePoints) -> list[str | None]:
    """Return the names of the columns of the layers' tops and bottoms."""
    found = {
        end: table.usual([*names, *(f"{n}cm" for n in names)]) for end, names in DEPTH_NAMES.items()
    }
    return [
        getattr(settings, end) or (names[0] if len(names) == 1 else None)
        for end, names in found.items()
    ]


def depths(
    table: LabelTable, settings: TablePoints, numbers: Numbers
) -> tuple[np.ndarray, np.ndarray]:
    top, bottom = depth_columns(table, settings)
    if not (top and bottom):
        raise UserError(
            f"{table.path}: depth: the columns of each layer's top and bottom were not found. Name "
            f"them with {option('top')} and {option('bottom')}."
        )
    return numbers.of(table.column(top, "top")), numbers.of(table.column(bottom, "bottom"))


def over_depth(
    points: Points, top: np.ndarray, bottom: np.ndarray, span: tuple[float, float], turn: float = 0
) -> Points:
    """Each place's mean over the part of `span` that its layers cover."""
    upper, lower = np.maximum(top, span[0]), np.minimum(bottom, span[1])
    inside = (upper < lower) | ((top == bottom) & (upper == lower))
    lost = (
        points.entry(row, DROPPED, "outside the depths" if top[row] <= bottom[row] else "no depth")
        for row in np.flatnonzero(~inside)
    )
    points = replace(points.only(inside), ledger=(*points.ledger, *lost))
    upper, lower = upper[inside], lower[inside]

    def average(rows: np.ndarray, values: np.ndarray) -> tuple[float, str]:
        cause = "overlapping layers" if overlapping(upper[rows], lower[rows]) else "several layers"
        return depth_mean(upper[rows], lower[rows], values), cause

    return _merged(points, average, turn)


def repeated_places(points: Points, rule: str, turn: float = 0) -> Points:
    if rule == "keep":
        return points
    return _merged(points, lambda _, values: (RULES[rule](values), "repeated place"), turn)


def repeats(points: Points) -> Iterator[np.ndarray]:
    """The rows of each place that has several, on one date."""
    places = pd.DataFrame({"lon": points.lon, "lat": points.lat}).round(DECIMALS)
    places["day"] = 0 if points.days is None else points.days
    places = places[places.duplicated(keep=False)]
    for positions in places.groupby(["lon", "lat", "day"], sort=False).indices.values():
        yield places.index.to_numpy()[positions]


def _merged(
    points: Points, combine: Callable[[np.ndarray, np.ndarray], tuple[float, str]], turn: float
) -> Points:
    """Combine the rows and values of each place. If the values are angles, `turn` is a full one."""
    labels, kept, ledger = points.labels.copy(), np.ones(len(points), bool), list(points.ledger)
    is_never_negative = (labels >= 0).all()
    for rows in repeats(points):
        values = points.labels[rows]
        if turn:  # so that 355 and 5 count as -5 and 5
            centre = np.angle(np.exp(2j * np.pi * values / turn).sum()) * turn / (2 * np.pi)
            values = values - turn * np.round((values - centre) / turn)
        value, cause = combine(rows, values)
        labels[rows[0]] = value % turn if turn and is_never_negative else value
        kept[rows[1:]] = False
        ledger += [
            points.entry(r, MERGED, cause, f"into row {points.ids[rows[0]]}") for r in rows[1:]
        ]
    return replace(points, labels=labels, ledger=tuple(ledger)).only(kept)


def depth_mean(top: np.ndarray, bottom: np.ndarray, values: np.ndarray) -> float:
    """The mean over all depths that a layer covers. Where several cover one, their mean counts."""
    edges = np.unique([top, bottom])
    covers = (top[:, None] <= edges[:-1]) & (bottom[:, None] >= edges[1:])
    layers = covers.sum(axis=0)
    if len(values) == 1 or not layers.any():  # samples at one depth have no thickness
        return float(values.mean())
    covered = layers > 0
    means = (values @ covers)[covered] / layers[covered]
    return float(np.average(means, weights=np.diff(edges)[covered]))


def overlapping(top: np.ndarray, bottom: np.ndarray) -> int:
    """How many layers begin above the end of an earlier one."""
    order = np.lexsort((bottom, top))
    return int(np.sum(top[order][1:] < np.maximum.accumulate(bottom[order])[:-1]))


def with_groups(points: Points, table: LabelTable, settings: TablePoints) -> Points:
    """Number the groups and regions of a point for each row. An empty cell gets -1."""
    if not settings.has_groups:
        return points
    regions = _numbered(table.column(settings.regions, "regions")) if settings.regions else None
    if settings.group == PLACE and settings.positions and not matches(PLACE, table.columns):
        places = np.nan_to_num([points.lon, points.lat]).round(DECIMALS)
        groups = np.unique(places, axis=1, return_inverse=True)[1].ravel()
    elif settings.group:
        groups = _numbered(table.column(settings.group, "group"))
    else:
        groups = np.arange(len(points)) if regions is None else regions
    return replace(points, groups=groups, regions=regions)


def _numbered(column: pd.Series) -> np.ndarray:
    """Number the distinct names in their order, with 2 before 10."""
    names = texts(column, {""}).map(class_key)
    order = sorted(
        set(names) - {""}, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)
    )
    return pd.Index(order).get_indexer(pd.Index(names)).astype(np.int64)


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
