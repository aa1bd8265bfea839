"""Angles in degrees, minutes and seconds, in one cell or spread over several columns."""

import re
from collections.abc import Sequence
from math import nan

import numpy as np
import pandas as pd

from earthadapt.labels.axes import Axis
from earthadapt.labels.numbers import Numbers, texts
from earthadapt.labels.table import LabelTable, plain, without_units
from earthadapt.runtime.errors import UserError

_PART = r"(\d+(?:[.,]\d+)?)"
_MINUTE, _SECOND = r"['\u2032\u2019\u00b4m]", r"""(?:["\u2033\u201d]|['\u2032\u2019\u00b4]{2})"""
_ANGLE = re.compile(
    rf"([NSEW]?)\s*([-+\u2212]?){_PART}\s*(?:[°º\u02da:*]|deg|d)?"
    rf"(?:\s*(?<![\d.,]){_PART}\s*(?:{_MINUTE}|:)?"
    rf"(?:\s*(?<![\d.,]){_PART}\s*(?:{_SECOND})?)?)?\s*([NSEW]?)",
    re.IGNORECASE,
)
MINUTES, SECONDS = (
    ("min", "mins", "minute", "minutes", "m"),
    ("sec", "secs", "second", "seconds", "s"),
)
MARKS = "'\"\u2032\u2033\u2019\u201d "


def parse_angle(text: str, hemispheres: str) -> float:
    """Return degrees, or NaN for text that is no such angle. `hemispheres` is "NS" or "EW"."""
    # An s is the mark of seconds only where m is that of minutes.
    match = _ANGLE.fullmatch(re.sub(r"(?<=m)(\s*[\d.,]+)s", r'\1"', text))
    if not match:
        return nan
    before, sign, *written, after = match.groups("")
    parts = [float(part.replace(",", ".") or 0) for part in written]
    return from_parts(parts, sign not in "+", before + after, hemispheres)


def from_parts(parts: Sequence[float], negative: bool, side: str, hemispheres: str) -> float:
    (degrees, minutes, seconds), side = parts, side.upper()
    contradicts = negative and side == hemispheres[0]
    if (
        not (0 <= minutes < 60 and 0 <= seconds < 60)
        or side not in ("", *hemispheres)
        or contradicts
    ):
        return nan
    angle = abs(degrees) + minutes / 60 + seconds / 3600
    return -angle if negative or side == hemispheres[1] else angle


def is_a_part(name: str, axis: Axis) -> bool:
    return _ends_in(name, axis, (*MINUTES, *SECONDS))


def read_degrees(
    table: LabelTable, axis: Axis, column: pd.Series, numbers: Numbers
) -> tuple[np.ndarray, pd.Series]:
    """Return a column in degrees, and its cells as written."""
    values, text = numbers.of(column, degrees=True), texts(column)
    unread = np.isnan(values) & ~text.str.fullmatch(r"[-\d.,]*").to_numpy(bool)
    values[unread] = [parse_angle(cell, axis.hemispheres) for cell in text[unread]]
    name = str(column.name)
    parts = (
        _minutes_and_seconds(table, axis, name) if (np.nan_to_num(values) % 1 == 0).all() else []
    )
    sides = _sides(table, axis, name, values)
    if not parts and not (sides != "").any():
        return values, text
    table_of_parts = np.zeros((len(values), 3))
    table_of_parts[:, 0] = values
    for place, part in enumerate(parts, start=1):
        table_of_parts[:, place] = np.where(part == "", 0, numbers.of(part, degrees=True))
    rows = zip(table_of_parts.tolist(), np.signbit(values), sides, strict=True)
    angles = [
        from_parts(each, negative, side[:1], axis.hemispheres) for each, negative, side in rows
    ]
    written = [
        " ".join(filter(None, cells)) if cells[0] else ""
        for cells in zip(text, *parts, sides, strict=True)
    ]
    return np.array(angles, dtype=float), pd.Series(written, text.index, object)


def _ends_in(name: str, axis: Axis, endings: tuple[str, ...]) -> bool:
    spellings = {stem + end for stem in axis.stems for end in endings}
    return not spellings.isdisjoint((plain(name), without_units(name)))


def _minutes_and_seconds(table: LabelTable, axis: Axis, name: str) -> list[pd.Series]:
    minutes, seconds, maxima = (
        [other for other in table.columns if other != name and _ends_in(other, axis, endings)]
        for endings in (MINUTES, SECONDS, ("max",))
    )
    if maxima or not minutes:  # beside lat_max, lat_min is a bound
        return []
    return [
        texts(table.column(each, axis.setting)).str.rstrip(MARKS)
        for each in minutes[:1] + seconds[:1]
    ]


def _sides(table: LabelTable, axis: Axis, name: str, values: np.ndarray) -> pd.Series:
    """Each row's hemisphere, or ""."""
    spellings = [*axis.hemispheres, *map(str.upper, axis.sides)]
    titles = axis.setting, axis.hemispheres.lower(), "".join(axis.sides), "hem"
    for position, other in enumerate(table.columns):
        if other != name and plain(other).startswith(titles):
            cells = texts(table.cells.iloc[:, position]).str.upper()
            if 2 * cells.isin(spellings).sum() > (cells != "").sum():
                return cells
    # Such as Latitude (°S). One that names both sides, as in (N/S), says nothing.
    words = set(re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])|º", " ", name).upper()))
    counts_down = bool(words & set(spellings[1::2])) and not words & set(spellings[::2])
    if counts_down and (values < 0).any() and (values > 0).any():
        raise UserError(
            f"{table.path}: {name!r} says {axis.sides[1]}, and has both signs. If {axis.sides[1]} "
            f"is negative, as usual, rename the column to {axis.setting}."
        )
    return pd.Series(axis.hemispheres[1] * counts_down, table.cells.index, object)
