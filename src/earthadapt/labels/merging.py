"""Making one point of several rows at one place."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import mode

import numpy as np
import pandas as pd

from earthadapt.labels.ledger import DROPPED, MERGED
from earthadapt.labels.numbers import Numbers
from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import LabelTable, option
from earthadapt.runtime.errors import UserError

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
