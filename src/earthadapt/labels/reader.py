"""Makes `Points` from a user's label file. Every row ends as a point, or in the ledger.

`make_points` is the workflow's job. The commands and the checks before a run call `read_points`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from earthadapt.labels import columns, merging
from earthadapt.labels.files import read_table
from earthadapt.labels.ledger import DROPPED, ESTIMATED, LedgerEntry, summarise_ledger
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import PositionReader
from earthadapt.labels.settings import MAX_CLASSES, TablePoints
from earthadapt.labels.table import (
    LabelTable,
    NumberParser,
    cell_texts,
    match_columns,
    normalise_name,
    option,
    parse_codes,
)
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import LOGARITHM
from earthadapt.tiles.quantities import angle_period, detect_angle_period, matches_any
from earthadapt.tiles.settings import TileGrid

FOOTER_ROWS = 8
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
MAX_QUOTED_CHARACTERS = 40
CENSORED = re.compile(r"(?:[<>]=?|[≤≥])\s*")
SHARE_OF_LIMIT = {"half": 0.5, "limit": 1, "zero": 0}


def make_points(
    job: Job, settings: TablePoints, side: float | None, grid: TileGrid | None = None
) -> None:
    """Write the points of a label file, thinned so that no boxes of `side` metres meet.

    With a `grid`, polygons are sampled at its pixels.
    """
    table = read_table(settings)
    points = read_points(settings, table)
    if grid:
        points = merging.sample_polygon_pixels(points, table, settings, grid)
    points.without_overlaps(side).finish(job, settings.file)


def read_points(settings: TablePoints, table: LabelTable | None = None) -> Points:
    """Return the points of a label file, or of its `table` if that has been read already.

    Without `settings.value`, every row that has a position is a point, and its label is NaN.
    """
    table = table or read_table(settings)
    positions = PositionReader(table, settings)
    table, ledger = _filter_rows(table, settings, positions)
    lon, lat, position_text = positions.read(table)
    placed = ~np.isnan(lon) | (not settings.positions)
    values, classes, text = _read_labels(table, settings, positions.numbers, placed)
    points = Points(table.cells.index.to_numpy(np.int64), lon, lat, values, classes, settings.units)
    for row in np.flatnonzero(~placed):
        cause, detail = _skip_reason("position", position_text.iloc[row])
        ledger.append(LedgerEntry(int(points.ids[row]), None, None, DROPPED, cause, detail))
    usable = placed & (~np.isnan(values) | (not settings.value))
    for row in np.flatnonzero(placed & ~usable):
        cause, detail = _skip_reason("value", text.iloc[row])
        if CENSORED.match(text.iloc[row]) and not (settings.censored or settings.classes):
            detail += f"; {option('censored')} can keep it"
        ledger.append(points.entry(row, DROPPED, cause, detail))
    if settings.censored:
        for row in np.flatnonzero(usable & text.str.match(CENSORED.pattern).to_numpy(bool)):
            _, detail = _skip_reason("value", text.iloc[row])
            ledger.append(points.entry(row, ESTIMATED, "beyond a limit", detail))
    if settings.date:
        days = np.full(len(points), np.nan)
        days[usable] = columns.read_days(table.only(usable), settings.date)
        ledger += points.entries(np.flatnonzero(usable & np.isnan(days)), DROPPED, "no date")
        points, usable = replace(points, days=days), ~np.isnan(days)
    points = merging.assign_groups(points, table, settings)
    for cause, numbers in (("no region", points.regions), ("no group", points.groups)):
        if numbers is not None:
            ledger += points.entries(np.flatnonzero(usable & (numbers < 0)), DROPPED, cause)
            usable = usable & (numbers >= 0)
    points = replace(points.only(usable), ledger=tuple(ledger))
    period = label_angle_period(points, table, settings)
    if settings.depth:
        top, bottom = merging.read_depths(table.only(usable), settings, positions.numbers)
        points = merging.average_over_depth(points, top, bottom, settings.depth, period)
    points = merging.merge_repeated_rows(points, settings.merge, period)
    if not len(points):
        example = next((f", as in row {e.id}: {e.detail}" for e in points.ledger if e.detail), "")
        summary = (summarise_ledger(points.ledger) + example) or "none is below the header"
        has_text = not settings.classes and any(e.cause == "unusable value" for e in points.ledger)
        remedy = f" If the values are classes, set {option('classes')}." if has_text else ""
        raise UserError(f"{table.path}: no row is usable: {summary}.{remedy}")
    return _log_transform(points, table.path) if settings.log else points


def label_angle_period(points: Points, table: LabelTable, settings: TablePoints) -> float:
    """Return 360 or 2π if the labels are angles, and else 0."""
    if settings.angles:
        return angle_period(points.labels)
    if settings.angles is False or settings.classes or not settings.value:
        return 0
    return detect_angle_period(str(table.column(settings.value, "value").name), points.labels) or 0


def _filter_rows(
    table: LabelTable, settings: TablePoints, positions: PositionReader
) -> tuple[LabelTable, list[LedgerEntry]]:
    """Drop summary rows and those that fail `where`. Return the rest, and the ledger."""
    if settings.value:
        table.column(settings.value, "value")  # refuses an unknown column
    failed = columns.first_failed_condition(table, settings.where, positions.numbers)
    is_summary = _summary_rows(table, settings.value, positions) & (failed == "")
    rows = table.cells.index
    ledger = [
        LedgerEntry(row, None, None, DROPPED, "filtered out", f"it fails {condition}")
        for row, condition in zip(rows, failed, strict=True)
        if condition
    ]
    ledger += [LedgerEntry(row, None, None, DROPPED, "summary row") for row in rows[is_summary]]
    return table.only((failed == "") & ~is_summary), ledger


def _summary_rows(table: LabelTable, value: str, positions: PositionReader) -> np.ndarray:
    """Return a mask of the rows such as Total or Mean at the foot of a spreadsheet.

    A plot may have such a name too, so the row must also lack a position or hold that statistic.
    """
    is_summary = np.zeros(len(table.cells), dtype=bool)
    others = np.delete(np.arange(len(table.columns)), match_columns(value, table.columns))
    titles = [
        normalise_name(next((text for cell in cells if (text := str(cell).strip())), ""))
        for cells in table.cells.iloc[-FOOTER_ROWS:, others].to_numpy()
    ]
    statistics = SUMMARIES | SUMMARIES_OR_NAMES
    words = set(titles) & set(statistics)
    if table.shapes is not None or not (len(words) > 1 or words.intersection(SUMMARIES)):
        return is_summary
    checked = positions.columns or ([table.column(value, "value")] if value else [])
    parsed = [positions.numbers.with_fill_values(column, degrees=True) for column in checked]
    for row, title in enumerate(titles, start=len(is_summary) - len(titles)):
        if title in words:
            above = np.flatnonzero(~is_summary[:row])
            is_summary[row] = all(
                _summarises(str(column.iloc[row]), values[row], values[above], statistics[title])
                for column, values in zip(checked, parsed, strict=True)
            ) or any(not re.search(r"\d", str(column.iloc[row])) for column in positions.columns)
    return is_summary


def _summarises(cell: str, number: float, above: np.ndarray, statistic: Statistic) -> bool:
    """Whether a cell is empty, or its `number` is near a statistic of the numbers above it."""
    above = above[np.isfinite(above)]
    if np.isnan(number) or not len(above):
        return not cell.strip()
    rounding = 10.0 ** -len(re.sub(r"^[^.,]*[.,]?", "", cell.strip())) / 2
    return bool(abs(number - statistic(pd.Series(above))) <= 0.25 * above.std() + rounding)


def _read_labels(
    table: LabelTable, settings: TablePoints, numbers: NumberParser, placed: np.ndarray
) -> tuple[np.ndarray, tuple[str, ...], pd.Series]:
    """Return each row's number or class index (NaN for none), the classes, and the cells' text.

    Only the rows in the mask `placed` give classes.
    """
    if not settings.value:
        return np.full(len(placed), np.nan), (), pd.Series()
    column = table.column(settings.value, "value")
    if not settings.classes:
        text = cell_texts(column)
        if columns.holds_names(column):
            raise UserError(
                f"{table.path}: value: {settings.value!r} holds text, such as "
                f"{text[text != ''].iloc[0][:MAX_QUOTED_CHARACTERS]!r}. If those are classes, set "
                f"{option('classes')}."
            )
        valid = parse_codes(settings.valid)
        if settings.censored:
            values = _parse_censored(column, settings.censored, numbers, valid)
        else:
            values = numbers.of(column, valid=valid)
        listed = text.str.casefold().isin([word.casefold() for word in settings.missing]).to_numpy()
        is_missing = listed | matches_any(values, parse_codes(settings.missing))
        return np.where(is_missing, np.nan, values), (), text
    names = columns.class_names(column[placed], settings.missing, settings.valid)
    if len(classes := columns.sorted_classes(names)) > MAX_CLASSES:
        raise UserError(
            f"{table.path}: value: {settings.value!r} has {len(classes):,} classes, and the limit "
            f"is {MAX_CLASSES:,}. Choose another column, or some rows with {option('where')}."
        )
    values = np.full(len(placed), np.nan)
    values[placed] = names.map({name: code for code, name in enumerate(classes)}).to_numpy(float)
    return values, classes, cell_texts(column, columns.NO_CLASS)


def _parse_censored(
    column: pd.Series, rule: str, numbers: NumberParser, valid: np.ndarray
) -> np.ndarray:
    """Read numbers, with a share of the limit for one such as <0.5, and the limit for >100."""
    text = cell_texts(column)
    limits = text.str.replace(CENSORED, "", n=1, regex=True)
    cells = column.astype(object).where(~text.str.match(CENSORED.pattern), limits)
    shares = np.where(text.str.match("[<≤]"), SHARE_OF_LIMIT[rule], 1)
    return numbers.of(cells, valid=valid) * shares


def _skip_reason(what: str, text: str) -> tuple[str, str]:
    """Return the ledger's cause and detail for a position or value that cannot be used."""
    if not text:
        return f"no {what}", ""
    return f"unusable {what}", f"it reads {text[:MAX_QUOTED_CHARACTERS]!r}"


def _log_transform(points: Points, path: Path) -> Points:
    if len(undefined := np.flatnonzero(points.labels <= -1)):
        row = undefined[0]
        raise UserError(
            f"{path}: row {points.ids[row]}: log10(1 + x) is undefined for {points.labels[row]:g}. "
            f"Do without `log`, or name that value with {option('missing')}."
        )
    return replace(points, labels=np.log10(1 + points.labels), scale=LOGARITHM)
