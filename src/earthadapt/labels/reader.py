"""From a label file to points. Every row ends as a point, or in the ledger."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earthadapt.labels import merging
from earthadapt.labels.columns import (
    MOST_CLASSES,
    NO_CLASS,
    class_names,
    first_unmet,
    holds_names,
    in_order,
    read_days,
)
from earthadapt.labels.files import read_table
from earthadapt.labels.ledger import DROPPED, ESTIMATED, LedgerEntry, tally
from earthadapt.labels.merging import at_pixels, with_groups
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import Positions
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import LabelTable, Numbers, codes_in, matches, option, plain, texts
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import LOGARITHM
from earthadapt.tiles.quantities import among, full_turn_of, turn_of_angles
from earthadapt.tiles.settings import TileGrid

FOOT_ROWS = 8
Statistic = Callable[[pd.Series], Any]
SUMMARIES: dict[str, Statistic] = {
    **dict.fromkeys(("total", "totals", "grandtotal", "sum", "summe"), np.sum),
    **dict.fromkeys(("mean", "average"), np.mean),
    "median": np.median,
}
# On its own, each of these may be a site's code.
SUMMARIES_OR_NAMES: dict[str, Statistic] = {
    **dict.fromkeys(("sd", "std", "stdev", "stddev"), pd.Series.std),
    **dict.fromkeys(("min", "minimum"), np.min),
    **dict.fromkeys(("max", "maximum"), np.max),
    **dict.fromkeys(("count", "n"), len),
    "se": pd.Series.sem,
}
LONGEST_QUOTE = 40
BOUND = re.compile(r"(?:[<>]=?|[≤≥])\s*")
SHARE_OF_THE_LIMIT = {"half": 0.5, "limit": 1, "zero": 0}


def read_points(settings: TablePoints, table: LabelTable | None = None) -> Points:
    """Read a label file. Without a `value`, every placed row is a point, and its label is NaN."""
    whole = table or read_table(settings)
    positions = Positions(whole, settings)
    if settings.value:
        whole.column(settings.value, "value")
    unmet = first_unmet(whole, settings.where, positions.numbers)
    ledger = [
        LedgerEntry(row, None, None, DROPPED, "filtered out", f"it fails {condition}")
        for row, condition in zip(whole.cells.index, unmet, strict=True)
        if condition
    ]
    sums = _summary_rows(whole, settings.value, positions) & (unmet == "")
    ledger += [
        LedgerEntry(row, None, None, DROPPED, "summary row") for row in whole.cells.index[sums]
    ]
    table = whole.only((unmet == "") & ~sums)
    lon, lat, written = positions.read(table)
    placed = ~np.isnan(lon) | (not settings.positions)
    values, classes, text = _values(table, settings, positions.numbers, placed)
    points = Points(table.cells.index.to_numpy(np.int64), lon, lat, values, classes, settings.units)
    for row in np.flatnonzero(~placed):
        cause, detail = _lack("position", written.iloc[row])
        ledger.append(LedgerEntry(int(points.ids[row]), None, None, DROPPED, cause, detail))
    usable = placed & (~np.isnan(values) | (not settings.value))
    for row in np.flatnonzero(placed & ~usable):
        cause, detail = _lack("value", text.iloc[row])
        if BOUND.match(text.iloc[row]) and not (settings.censored or settings.classes):
            detail += f"; {option('censored')} can keep it"
        ledger.append(points.entry(row, DROPPED, cause, detail))
    if settings.censored:
        bounded = np.flatnonzero(usable & text.str.match(BOUND.pattern).to_numpy(bool))
        ledger += [
            points.entry(row, ESTIMATED, "beyond a limit", _lack("value", text.iloc[row])[1])
            for row in bounded
        ]
    if settings.date:
        days = np.full(len(points), np.nan)
        days[usable] = read_days(table.only(usable), settings.date)
        undated = np.flatnonzero(usable & np.isnan(days))
        ledger += [points.entry(row, DROPPED, "no date") for row in undated]
        points, usable = replace(points, days=days), ~np.isnan(days)
    points = with_groups(points, table, settings)
    for cause, numbers in (("no region", points.regions), ("no group", points.groups)):
        if numbers is not None:
            ledger += [
                points.entry(r, DROPPED, cause) for r in np.flatnonzero(usable & (numbers < 0))
            ]
            usable = usable & (numbers >= 0)
    points = replace(points.only(usable), ledger=tuple(ledger))
    turn = full_turn(points, table, settings)
    if settings.depth:
        top, bottom = merging.depths(table.only(usable), settings, positions.numbers)
        points = merging.over_depth(points, top, bottom, settings.depth, turn)
    points = merging.repeated_places(points, settings.merge, turn)
    if not len(points):
        example = next((f", as in row {e.id}: {e.detail}" for e in points.ledger if e.detail), "")
        account = tally(points.ledger) + example if points.ledger else "none is below the header"
        unread = not settings.classes and any(e.cause == "unusable value" for e in points.ledger)
        remedy = f" If the values are classes, set {option('classes')}." if unread else ""
        raise UserError(f"{table.path}: no row is usable: {account}.{remedy}")
    return _logarithms(points, table.path) if settings.log else points


def full_turn(points: Points, table: LabelTable, settings: TablePoints) -> float:
    """Return a full turn in the labels' units if they are angles, and else 0."""
    if settings.angles:
        return turn_of_angles(points.labels)
    if settings.angles is False or settings.classes or not settings.value:
        return 0
    return full_turn_of(str(table.column(settings.value, "value").name), points.labels) or 0


def _summary_rows(table: LabelTable, value: str, positions: Positions) -> np.ndarray:
    """Find rows such as Total, at the foot of a spreadsheet. A mean of positions looks like one."""
    found = np.zeros(len(table.cells), dtype=bool)
    others = np.delete(np.arange(len(table.columns)), matches(value, table.columns))
    titles = [
        plain(next((text for cell in cells if (text := str(cell).strip())), ""))
        for cells in table.cells.iloc[-FOOT_ROWS:, others].to_numpy()
    ]
    statistics = SUMMARIES | SUMMARIES_OR_NAMES
    words = set(titles) & set(statistics)
    if table.shapes is not None or not (len(words) > 1 or words.intersection(SUMMARIES)):
        return found
    columns = positions.columns or ([table.column(value, "value")] if value else [])
    numbers = [positions.numbers.with_fill_values(column, degrees=True) for column in columns]
    for row, title in enumerate(titles, start=len(found) - len(titles)):
        if title in words:
            found[row] = all(
                _summarises(
                    str(column.iloc[row]), own[row], own[:row][~found[:row]], statistics[title]
                )
                for column, own in zip(columns, numbers, strict=True)
            ) or any(not re.search(r"\d", str(column.iloc[row])) for column in positions.columns)
    return found


def _summarises(cell: str, number: float, above: np.ndarray, statistic: Statistic) -> bool:
    """Whether a cell is empty, or near a statistic of the cells above it. A plot's is neither."""
    above = above[np.isfinite(above)]
    if np.isnan(number) or not len(above):
        return not cell.strip()
    rounding = 10.0 ** -len(re.sub(r"^[^.,]*[.,]?", "", cell.strip())) / 2
    return bool(abs(number - statistic(pd.Series(above))) <= 0.25 * above.std() + rounding)


def _lack(what: str, written: str) -> tuple[str, str]:
    if not written:
        return f"no {what}", ""
    return f"unusable {what}", f"it reads {written[:LONGEST_QUOTE]!r}"


def _up_to_their_limits(
    column: pd.Series, rule: str, numbers: Numbers, valid: np.ndarray
) -> np.ndarray:
    """Read numbers, with a share of the limit for one such as <0.5, and the limit for >100."""
    text = texts(column)
    is_bounded = text.str.match(BOUND.pattern)
    limits = column.astype(object).where(~is_bounded, text.str.replace(BOUND, "", n=1, regex=True))
    return numbers.of(limits, valid=valid) * np.where(
        text.str.match("[<≤]"), SHARE_OF_THE_LIMIT[rule], 1
    )


def _values(
    table: LabelTable, settings: TablePoints, numbers: Numbers, placed: np.ndarray
) -> tuple[np.ndarray, tuple[str, ...], pd.Series]:
    """Numbers, or positions among the classes; the classes; and the cells as written."""
    if not settings.value:
        return np.full(len(placed), np.nan), (), pd.Series()
    column = table.column(settings.value, "value")
    if not settings.classes:
        text = texts(column)
        if holds_names(column):
            raise UserError(
                f"{table.path}: value: {settings.value!r} holds text, such as "
                f"{text[text != ''].iloc[0][:LONGEST_QUOTE]!r}. If those are classes, set "
                f"{option('classes')}."
            )
        rule, valid = settings.censored, codes_in(settings.valid)
        values = (
            _up_to_their_limits(column, rule, numbers, valid)
            if rule
            else numbers.of(column, valid=valid)
        )
        absent = text.str.casefold().isin([word.casefold() for word in settings.missing]).to_numpy()
        return (
            np.where(absent | among(values, codes_in(settings.missing)), np.nan, values),
            (),
            text,
        )
    names = class_names(column[placed], settings.missing, settings.valid)
    if len(classes := in_order(names)) > MOST_CLASSES:
        raise UserError(
            f"{table.path}: value: {settings.value!r} has {len(classes):,} classes, and the limit "
            f"is {MOST_CLASSES:,}. Choose another column, or some rows with {option('where')}."
        )
    values = np.full(len(placed), np.nan)
    values[placed] = names.map({name: code for code, name in enumerate(classes)}).to_numpy(float)
    return values, classes, texts(column, NO_CLASS)


def _logarithms(points: Points, path: Path) -> Points:
    if len(undefined := np.flatnonzero(points.labels <= -1)):
        row = undefined[0]
        raise UserError(
            f"{path}: row {points.ids[row]}: log10(1 + x) is undefined for {points.labels[row]:g}. "
            f"Do without `log`, or name that value with {option('missing')}."
        )
    return replace(points, labels=np.log10(1 + points.labels), scale=LOGARITHM)


def make_points(
    job: Job, settings: TablePoints, side: float | None, grid: TileGrid | None = None
) -> None:
    """With a `grid`, polygons are sampled at its pixels."""
    table = read_table(settings)
    points = read_points(settings, table)
    points = at_pixels(points, table, settings, grid) if grid else points
    points.without_overlaps(side).finish(job, settings.file)
