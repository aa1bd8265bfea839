"""The description of a label file: every decision about how it is read, as settings.

`init` writes a description into the study, and the run then reads the file by it. Whatever a study
leaves out is decided by the same code, from the whole file.
"""

import re
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from earthadapt.labels.columns import MOST_UNNAMED_CODES, holds_codes, holds_names
from earthadapt.labels.files import read_table
from earthadapt.labels.positions import GEOMETRY, LAT, LON, Positions, has_positions
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import LabelTable, matches, texts, unread_cells, without_units
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.quantities import words_in

IDENTIFIER, POSITION, DATE = "identifier", "position", "date"
IDENTIFIER_WORDS = {"id", "ids", "fid", "oid", "objectid", "uid", "uuid", "guid", "unnamed"}
# Such as `Sample No`, `plot`, `index` and `system:index`.
NUMBERED_NAME = re.compile(
    r"(plot|point|profile|record|row|sample|site|station|system)?"
    r"(code|id|idx|index|name|no|nr|num|number|serial)?"
)
FOLD_NAMES = {"fold", "folds", "cvfold", "kfold", "split"}
DATE_WORDS = {"date", "datetime", "datum", "fecha", "timestamp"}
WRITTEN_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}|(19|20)\d\d(0\d|1[0-2])[0-3]\d$")
POSITION_NAMES = {*GEOMETRY}.union(*LON.names, *LAT.names) - {"east", "north"}
OTHER_AXIS = {"x": "y", "y": "x", "easting": "northing", "northing": "easting"}
MIN_METRES = 10_000  # smaller numbers are seldom projected coordinates
MIN_ROWS_TO_JUDGE = 20  # fewer look like a count or a position by chance


def describe(settings: TablePoints, table: LabelTable) -> dict[str, Any]:
    """Return the settings with which this table is read again without any guess."""
    positions = Positions(table, settings)
    found = dict(table.layout)
    marks = positions.numbers.marks_in_the_file
    # In a file that mixes both marks, each column shows its own.
    if len(marks) == 1 or ("separator" in found and not marks):
        found["decimal"] = next(iter(marks), ".")
    if len(positions.columns) == 2:
        found |= {"lon": positions.columns[0].name, "lat": positions.columns[1].name}
    stated = {name: getattr(settings, name) for name in found if getattr(settings, name)}
    return found | stated | {"value": table.column(settings.value, "value").name}


def holds_classes(table: LabelTable, settings: TablePoints) -> str:
    """Return whether the labels are classes: "yes", "no" or "perhaps"."""
    column = table.column(settings.value, "value")
    if holds_names(column):
        return "yes"
    if settings.log or settings.units or settings.depth or settings.censored:
        return "no"
    numbers = Positions(table, settings).numbers.with_fill_values(column, degrees=True)
    found = holds_codes(str(column.name), numbers)
    # Classes such as 1, 2a and 2b would otherwise lose their rows as unusable numbers.
    unread, written = unread_cells(column, numbers, settings.missing)
    known = np.unique(numbers[np.isfinite(numbers)])
    are_few_and_whole = len(known) <= MOST_UNNAMED_CODES and not (known % 1).any()
    has_names = unread.str.match(r"\w").sum() > written / 5
    return "perhaps" if found == "no" and are_few_and_whole and has_names else found


def like_the_plots(given: TablePoints, plots: TablePoints) -> TablePoints:
    """Return how to read another file: as `given`, and else as the plots, if it is like them."""
    stated = {name: getattr(given, name) for name in given.model_fields_set}
    if given.file.is_file() and plots.file.is_file() and given.file.samefile(plots.file):
        same = ("encoding", "separator", "header", "sheet", "decimal", "lon", "lat", "crs")
        return given.model_copy(update={name: getattr(plots, name) for name in same} | stated)
    table, inherited = read_table(given), {}
    named = [name for name in (plots.lon, plots.lat) if name]
    has_its_columns = all(matches(name, table.columns) for name in named)
    if table.shapes is None and has_its_columns and not (given.lon or given.lat):
        inherited = {"lon": plots.lon, "lat": plots.lat}
        reading = given.model_copy(update=inherited)
        # The plots' CRS goes with their columns, and not with others such as `lon` and `lat`.
        own = Positions(table, reading).columns if has_positions(table, reading) else []
        in_degrees = any(without_units(column.name) in LON.names[1] for column in own)
        inherited |= {"crs": plots.crs} if named or not in_degrees else {}
    reading = given.model_copy(update=inherited | stated)
    has_same_layout = plots.separator in (None, table.layout.get("separator"))
    numbers = Positions(table, reading.model_copy(update={"positions": False})).numbers
    if has_same_layout and not (given.decimal or numbers.marks_shown):
        return reading.model_copy(update={"decimal": plots.decimal})
    return reading


class ColumnRoles:
    """What each column of a table is, judged by its name and its cells."""

    def __init__(self, table: LabelTable, settings: TablePoints) -> None:
        self.table, self.names = table, list(dict.fromkeys(filter(None, table.columns)))
        self._positions = Positions(table, settings)
        self._column = cache(lambda name: table.column(name, "columns"))
        self._numbers = cache(lambda name: self._positions.numbers.of(self._column(name)))

    def of(self, name: str) -> str:
        """Return why a column is no covariate, such as IDENTIFIER; or "" if it is one."""
        if role := self.by_name(name):
            return role
        values = self._numbers(name)
        if self._holds_text(name) or np.isnan(values).all():
            text = texts(self._column(name))
            count, distinct = (text != "").sum(), text[text != ""].nunique()
            return "empty" if not count else IDENTIFIER if 2 * distinct > count else ""
        if _repeats_a_position(values, self._places) or self._is_a_coordinate(name):
            return POSITION
        return IDENTIFIER if _counts_the_rows(values[np.isfinite(values)]) else ""

    def by_name(self, name: str) -> str:
        """Return the role that a column's name gives it, or the way that dates are written."""
        words = words_in(name)
        if without_units(name) in POSITION_NAMES:
            return POSITION
        if "".join(words) in FOLD_NAMES:
            return "fold"
        is_dated = DATE_WORDS.intersection(words) or words in (["year"], ["time"])
        if is_dated or _holds_dates(self._column(name)):
            return DATE
        if IDENTIFIER_WORDS.intersection(words) or NUMBERED_NAME.fullmatch("".join(words)):
            return "" if (np.nan_to_num(self._numbers(name)) % 1).any() else IDENTIFIER
        return ""

    def holds_classes(self, name: str) -> bool:
        return self._holds_text(name) or holds_codes(name, self._numbers(name)) == "yes"

    def _is_a_coordinate(self, name: str) -> bool:
        """Whether it is in metres, and one of a pair such as `x_25833` and `y_25833`."""
        words = words_in(name)
        partner = [OTHER_AXIS.get(word, word) for word in words]
        is_paired = partner != words and matches("_".join(partner), self.names)
        return bool(is_paired) and np.nanmax(np.abs(self._numbers(name))) >= MIN_METRES

    def _holds_text(self, name: str) -> bool:
        if np.isfinite(self._numbers(name)).mean() >= 0.5:
            return False
        unread, written = unread_cells(self._column(name), self._numbers(name))
        return 2 * len(unread) > written

    @cached_property
    def _places(self) -> np.ndarray:
        """(rows, 2): the positions as the file gives them, or NaN."""
        if len(self._positions.columns) == 2:
            return np.column_stack(
                [self._positions.numbers.of(c, True) for c in self._positions.columns]
            )
        return np.column_stack(self._positions.read(self.table)[:2])


def require_plain_labels(table: LabelTable, settings: TablePoints) -> None:
    """Refuse a study that takes names or codes of classes for a quantity, unless it says so."""
    if "classes" not in settings.model_fields_set and holds_classes(table, settings) == "yes":
        column = table.column(settings.value, "value")
        if not holds_names(column):
            raise UserError(
                f"{table.path}: value: {settings.value!r} looks like codes of classes. Set "
                "points.classes to true, or to false if they are quantities."
            )


def _holds_dates(column: pd.Series) -> bool:
    written = (str(cell).strip() for cell in column.to_numpy(object) if not pd.isna(cell))
    cells = filter(None, written)
    first = next(cells, "")
    return bool(WRITTEN_DATE.match(first)) and all(map(WRITTEN_DATE.match, cells))


def _counts_the_rows(values: np.ndarray) -> bool:
    """Whether whole numbers are all different, and nearly all follow on from another."""
    if (
        len(values) < MIN_ROWS_TO_JUDGE
        or (values % 1).any()
        or len(np.unique(values)) < len(values)
    ):
        return False
    return bool(np.mean(np.diff(np.sort(values)) == 1) >= 0.8)


def _repeats_a_position(values: np.ndarray, places: np.ndarray) -> bool:
    """Whether numbers are the longitude or latitude again, or a projected coordinate."""
    known = np.isfinite(values) & np.isfinite(places).all(axis=1)
    values, places = values[known], places[known]
    if len(values) < MIN_ROWS_TO_JUDGE or not values.std():
        return False
    if (np.abs(values[:, None] - places).max(axis=0) < 1e-3).any():
        return True
    if np.abs(values).max() < MIN_METRES:
        return False
    plane = np.column_stack([places - places.mean(axis=0), np.ones(len(values))])
    residuals = values - plane @ np.linalg.lstsq(plane, values)[0]
    return bool(residuals.std() < 0.03 * values.std())
