"""Infers what a label file does not state: its layout, and what each column holds.

`init` writes these decisions into the study as settings, and the run reads the file by them.
Whatever a study leaves out is decided by the same code, from the whole file.
"""

import re
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from earthadapt.labels.columns import MAX_UNNAMED_CODES, holds_codes, holds_names
from earthadapt.labels.files import read_table
from earthadapt.labels.positions import GEOMETRY, LAT, LON, PositionReader, has_positions
from earthadapt.labels.reader import read_points
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import (
    LabelTable,
    NumberParser,
    cell_texts,
    match_columns,
    unparsed_cells,
    without_units,
)
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.quantities import split_words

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


def describe_table(settings: TablePoints, table: LabelTable) -> dict[str, Any]:
    """Return the settings with which this table is read again without any guess."""
    positions = PositionReader(table, settings)
    inferred = dict(table.layout)
    marks = positions.numbers.decimal_marks
    # In a file that mixes both marks, each column shows its own.
    if len(marks) == 1 or ("separator" in inferred and not marks):
        inferred["decimal"] = next(iter(marks), ".")
    if len(positions.columns) == 2:
        inferred |= {"lon": positions.columns[0].name, "lat": positions.columns[1].name}
    stated = {name: getattr(settings, name) for name in inferred if getattr(settings, name)}
    return inferred | stated | {"value": table.column(settings.value, "value").name}


def holds_classes(table: LabelTable, settings: TablePoints) -> str:
    """Return whether the labels are classes: "yes", "no" or "perhaps"."""
    column = table.column(settings.value, "value")
    if holds_names(column):
        return "yes"
    if settings.log or settings.units or settings.depth or settings.censored:
        return "no"
    numbers = PositionReader(table, settings).numbers.with_fill_values(column, degrees=True)
    verdict = holds_codes(str(column.name), numbers)
    # Classes such as 1, 2a and 2b would otherwise lose their rows as unusable numbers.
    unparsed, filled = unparsed_cells(column, numbers, settings.missing)
    codes = np.unique(numbers[np.isfinite(numbers)])
    are_few_and_whole = len(codes) <= MAX_UNNAMED_CODES and not (codes % 1).any()
    has_names = unparsed.str.match(r"\w").sum() > filled / 5
    return "perhaps" if verdict == "no" and are_few_and_whole and has_names else verdict


def check_label_file(settings: TablePoints, table: LabelTable | None = None) -> LabelTable:
    """Read a label file as its job will, so that a faulty one is refused early. Return its table.

    Labels that look like class codes are refused too, unless the study sets `classes` either way.
    """
    table = table or read_table(settings)
    read_points(settings, table)
    if "classes" in settings.model_fields_set or holds_names(table.column(settings.value, "value")):
        return table
    if holds_classes(table, settings) == "yes":
        raise UserError(
            f"{table.path}: value: {settings.value!r} looks like codes of classes. Set "
            "points.classes to true, or to false if they are quantities."
        )
    return table


def inherit_read_settings(options: TablePoints, plots: TablePoints) -> TablePoints:
    """Return the settings for reading another file, such as the points to predict at.

    The user's `options` win. The rest comes from the training `plots`, as far as the file
    has their columns and separator.
    """
    stated = {name: getattr(options, name) for name in options.model_fields_set}
    if options.file.is_file() and plots.file.is_file() and options.file.samefile(plots.file):
        layout = ("encoding", "separator", "header", "sheet", "decimal", "lon", "lat", "crs")
        return options.model_copy(update={name: getattr(plots, name) for name in layout} | stated)
    table, inherited = read_table(options), {}
    axis_names = [name for name in (plots.lon, plots.lat) if name]
    has_same_axes = all(match_columns(name, table.columns) for name in axis_names)
    if table.shapes is None and has_same_axes and not (options.lon or options.lat):
        inherited = {"lon": plots.lon, "lat": plots.lat}
        settings = options.model_copy(update=inherited)
        # The plots' CRS goes with their columns, and not with others such as `lon` and `lat`.
        axes = PositionReader(table, settings).columns if has_positions(table, settings) else []
        if axis_names or not any(without_units(axis.name) in LON.names[1] for axis in axes):
            inherited["crs"] = plots.crs
    settings = options.model_copy(update=inherited | stated)
    has_same_separator = plots.separator in (None, table.layout.get("separator"))
    if has_same_separator and not (options.decimal or NumberParser(table, None, ()).evident_marks):
        return settings.model_copy(update={"decimal": plots.decimal})
    return settings


class ColumnRoles:
    """Tells covariates from identifiers, positions, dates and folds, by their names and cells."""

    def __init__(self, table: LabelTable, settings: TablePoints) -> None:
        self.table = table
        self.names = list(dict.fromkeys(filter(None, table.columns)))
        self._positions = PositionReader(table, settings)
        self._column = cache(lambda name: table.column(name, "columns"))
        self._numbers = cache(lambda name: self._positions.numbers.of(self._column(name)))

    def of(self, name: str) -> str:
        """Return a column's role, such as IDENTIFIER, or "" if it is a covariate."""
        if role := self.by_name(name):
            return role
        values = self._numbers(name)
        if self._holds_text(name) or np.isnan(values).all():
            text = cell_texts(self._column(name))
            count, distinct = (text != "").sum(), text[text != ""].nunique()
            return "empty" if not count else IDENTIFIER if 2 * distinct > count else ""
        if _duplicates_position(values, self._coordinates) or self._is_projected_axis(name):
            return POSITION
        return IDENTIFIER if _is_row_counter(values[np.isfinite(values)]) else ""

    def by_name(self, name: str) -> str:
        """Return the role that a column's name or its written dates imply, or ""."""
        words = split_words(name)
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

    def _is_projected_axis(self, name: str) -> bool:
        """Whether it is in metres, and one of a pair such as `x_25833` and `y_25833`."""
        words = split_words(name)
        partner = [OTHER_AXIS.get(word, word) for word in words]
        is_paired = partner != words and match_columns("_".join(partner), self.names)
        return bool(is_paired) and np.nanmax(np.abs(self._numbers(name))) >= MIN_METRES

    def _holds_text(self, name: str) -> bool:
        if np.isfinite(self._numbers(name)).mean() >= 0.5:
            return False
        unparsed, filled = unparsed_cells(self._column(name), self._numbers(name))
        return 2 * len(unparsed) > filled

    @cached_property
    def _coordinates(self) -> np.ndarray:
        """The rows' positions as the file gives them, of shape (rows, 2), with NaN for none."""
        axes = self._positions.columns
        if len(axes) == 2:
            return np.column_stack([self._positions.numbers.of(c, degrees=True) for c in axes])
        return np.column_stack(self._positions.read(self.table)[:2])


def _holds_dates(column: pd.Series) -> bool:
    cells = filter(None, (str(cell).strip() for cell in column.dropna().to_numpy(object)))
    return bool(WRITTEN_DATE.match(next(cells, ""))) and all(map(WRITTEN_DATE.match, cells))


def _is_row_counter(values: np.ndarray) -> bool:
    """Whether the values are distinct integers, most of which are consecutive."""
    if len(values) < MIN_ROWS_TO_JUDGE or (values % 1).any():
        return False
    steps = np.diff(np.sort(values))
    return bool(steps.all() and np.mean(steps == 1) >= 0.8)


def _duplicates_position(values: np.ndarray, coordinates: np.ndarray) -> bool:
    """Whether the values equal a coordinate, or are large and nearly linear in the two."""
    finite = np.isfinite(values) & np.isfinite(coordinates).all(axis=1)
    values, coordinates = values[finite], coordinates[finite]
    if len(values) < MIN_ROWS_TO_JUDGE or not values.std():
        return False
    if (np.abs(values[:, None] - coordinates).max(axis=0) < 1e-3).any():
        return True
    if np.abs(values).max() < MIN_METRES:
        return False
    plane = np.column_stack([coordinates - coordinates.mean(axis=0), np.ones(len(values))])
    residuals = values - plane @ np.linalg.lstsq(plane, values)[0]
    return bool(residuals.std() < 0.03 * values.std())
