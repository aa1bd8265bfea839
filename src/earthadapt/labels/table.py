"""`LabelTable`, which every kind of label file is read into, and the parsing of its cells.

Column names match loosely (`match_columns`). `NumberParser` reads numbers as people write them:
with either decimal mark, thousands separators and fill values.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pandas as pd

from earthadapt.labels.settings import MAX_POINTS
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.tiles.quantities import FILL_VALUES, detect_fill_values, matches_any

NO_VALUE = {
    "", "na", "n/a", "n.a.", "n.a", "nan", "null", "none", "nil", "nd", "n.d.", "missing", "?",
    "nodata", "no data", "<na>", "nat", "\\n", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}",
    "#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!",
}  # fmt: skip
OTHER_MARK = {",": ".", ".": ","}
MAX_MAGNITUDE = 1e30
_UNITS = re.compile(r"\(.*?\)|\[.*?\]")
_GAP_IN_DIGITS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"[-0-9.,\n]*")
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def _compile_for_marks(pattern: str) -> dict[str, re.Pattern[str]]:
    """Compile a whole-line pattern for "," and for ".". M is that mark in it, and O the other."""
    line = f"(?m)^[-+]?{pattern}$"
    return {
        mark: re.compile(line.replace("M", f"[{mark}]").replace("O", f"[{other}]"))
        for mark, other in OTHER_MARK.items()
    }


# A column is searched as one text with a cell on each line, which is quick for thousands of them.
_AMBIGUOUS = _compile_for_marks(r"[1-9]\d{0,2}M\d{3}")  # 1,234 has thousands or decimals
_THOUSANDS = _compile_for_marks(r"[1-9]\d{0,2}(?:M\d{3})+(?:O\d*)?")
_SURELY_THOUSANDS = _compile_for_marks(r"[1-9]\d{0,2}M\d{3}(?:(?:M\d{3})+(?:O\d*)?|O\d*)")
_SURELY_DECIMAL = _compile_for_marks(r"(?![1-9]\d{0,2}M\d{3}$)\d*M\d+(?:[eE][-+]?\d+)?")
_HUNDREDS = re.compile(r"(?m)^[-+]?[1-9]\d\d$")


@dataclass(frozen=True)
class LabelTable:
    """The cells of a label file, and for a vector file each row's geometry and their CRS."""

    path: Path
    # Indexed by the row's number in the file. Cells are as the file has them: text, or typed.
    cells: pd.DataFrame
    shapes: np.ndarray | None = None
    crs: str | None = None
    # How it was read, as settings of points: its encoding, separator, header and sheet.
    layout: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def column_indices(self, name: str) -> list[int]:
        """Return the indices of the columns that match a name. An exact name is found quickly."""
        return self._indices_by_name.get(name) or match_columns(name, self.columns)

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.columns):
            indices[name].append(index)
        return indices

    def column(self, name: str, setting: str) -> pd.Series:
        """Return the column that matches `name`. An error names the `setting` that asked for it."""
        indices = self.column_indices(name) if name else []
        if not indices:
            cause = unknown_name_message("column", name, filter(None, self.columns))
            raise UserError(f"{self.path}: {setting}: {cause}")
        first, *others = (self.cells.iloc[:, index] for index in indices)
        if not all(first.equals(other) for other in others):
            names = " and ".join(repr(self.columns[index]) for index in indices)
            raise UserError(f"{self.path}: {setting}: {names} differ. Rename one of them.")
        return first

    def columns_named(self, names: Collection[str]) -> list[str]:
        """Return the columns whose normalised names, without units, are among `names`."""
        return [name for name, bare in self._bare_names.items() if bare in names]

    @cached_property
    def _bare_names(self) -> dict[str, str]:
        return {name: without_units(name) for name in self.columns}

    def only(self, mask: np.ndarray) -> Self:
        """Return the rows that a mask selects. They keep their numbers."""
        shapes = None if self.shapes is None else self.shapes[mask]
        return replace(self, cells=self.cells[mask], shapes=shapes)

    def row_error(self, row: object, cause: str) -> UserError:
        return UserError(f"{self.path}: row {row}: {cause}")


def match_columns(name: str, columns: Sequence[str]) -> list[int]:
    """Return the indices of the columns that match a name.

    An exact match wins. Failing that, case is ignored, then punctuation, then units in brackets.
    """
    forms: list[Callable[[str], str]] = [str.strip, str.casefold, spelling, _spelling_without_units]
    has_units = re.search(r"[(\[]", name)  # then it must not match a column in other units
    for form in forms[:-1] if has_units else forms:
        key = form(name.strip())
        if key and (indices := [i for i, column in enumerate(columns) if form(column) == key]):
            return indices
    return []


def normalise_name(name: object) -> str:
    """Return the name without case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKD", str(name)).casefold())


def without_units(name: object) -> str:
    """Return the normalised name, without anything in brackets."""
    return normalise_name(_UNITS.sub("", str(name)))


def spelling(name: str) -> str:
    """Normalise a name, but keep its signs, and keep B1_1 distinct from B11."""
    text = re.sub(r"(?<=\d)[\W_]+(?=\d)", "#", normalize("NFKD", name).casefold())
    return re.sub(r"(?![+#]|-(\d|$))[\W_]", "", text)


def _spelling_without_units(name: str) -> str:
    return spelling(_UNITS.sub("", name).strip())


def option(name: str) -> str:
    """Name a setting for a message, as both the command line and a study spell it."""
    return f"--{name} (in a study, points.{name})"


def check_row_count(path: Path, rows: int) -> None:
    if rows > MAX_POINTS:
        raise UserError(f"{path}: it has over {MAX_POINTS:,} rows, which is the limit. Split it.")


def cell_texts(column: pd.Series, no_value: Collection[str] = NO_VALUE) -> pd.Series:
    """Return the cells as trimmed text, which is empty where a cell has no value."""
    return pd.Series(_texts(column.to_numpy(object), no_value), column.index, object, column.name)


def _texts(cells: np.ndarray, no_value: Collection[str] = NO_VALUE) -> list[str]:
    trimmed = map(_text, np.where(pd.isna(cells), "", cells))
    return ["" if text.lower() in no_value else text for text in trimmed]


def _text(cell: object) -> str:
    is_integer = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return f"{cell:.0f}" if is_integer else str(cell).strip()


def parse_codes(values: Iterable[str]) -> np.ndarray:
    """Return the numbers among the values of a setting such as `missing` or `valid`."""
    dotted = (value.replace(",", ".") for value in values)
    return np.array([float(value) for value in dotted if _NUMBER.fullmatch(value)])


def unparsed_cells(
    cells: pd.Series, values: np.ndarray, missing: Iterable[str] = ()
) -> tuple[pd.Series, int]:
    """Return the cells that hold text where `values` is NaN, and the count of all filled cells."""
    text = cell_texts(cells[np.isnan(values)], {*NO_VALUE, *map(str.lower, missing)})
    is_text = [cell and not _NUMBER.fullmatch(cell.replace(",", ".")) for cell in text]
    unparsed = text[np.array(is_text, dtype=bool)]
    return unparsed, len(unparsed) + int(np.isfinite(values).sum())


class NumberParser:
    """Parses a table's columns as numbers, with one decimal mark for the whole file.

    The mark matters only for a cell such as 1,234. Unless `decimal` gives it, it is inferred from
    the column itself, then from all columns, and then from the columns of `positions`.
    """

    def __init__(
        self, table: LabelTable, decimal: str | None, positions: Iterable[pd.Series]
    ) -> None:
        self._table = table
        self._decimal = decimal
        self._positions = positions

    @cached_property
    def evident_marks(self) -> set[str]:
        """The marks that some cell of the file shows to be its decimal mark."""
        cells = self._table.cells.select_dtypes(exclude="number").to_numpy(object).ravel()
        return _evident_marks("\n".join([cell.strip() for cell in cells if isinstance(cell, str)]))

    @property
    def decimal_marks(self) -> set[str]:
        """The evident marks, or else a point if commas separate the cells."""
        is_comma_separated = self._table.layout.get("separator") == ","
        return self.evident_marks or ({"."} if is_comma_separated else set())

    def of(self, column: pd.Series, degrees: bool = False, valid: object = ()) -> np.ndarray:
        """Return a column's numbers, with NaN where a cell is empty, a fill value or no number.

        `degrees` rules out thousands separators. The numbers in `valid` are never fill values.
        """
        values = self.with_fill_values(column, degrees)
        if (values <= max(FILL_VALUES)).any():
            is_fill = matches_any(values, detect_fill_values(values))
            values[is_fill & ~matches_any(values, valid)] = np.nan
        values[np.abs(values) > MAX_MAGNITUDE] = np.nan
        return values

    def with_fill_values(self, column: pd.Series, degrees: bool = False) -> np.ndarray:
        """Return a column's numbers as `of` does, but keep fill values such as -9999."""
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(float, na_value=np.nan, copy=True)
        cells = column.to_numpy(object)
        # Most columns hold only plain numbers, and a table may have thousands of them.
        with suppress(TypeError, ValueError):
            if self._are_plain("\n".join(cells)):
                return np.where(cells == "", np.nan, cells).astype(float)
        typed = np.array([isinstance(cell, int | float) for cell in cells], dtype=bool)
        values = np.where(typed, cells, np.nan).astype(float)
        if not typed.all():
            lines = _join_cells(cells[~typed])
            if not degrees:  # no angle has thousands
                mark = OTHER_MARK[self._decimal or self._infer_mark(lines, column, typed)]
                lines = _THOUSANDS[mark].sub(lambda cell: cell[0].replace(mark, ""), lines)
            parts = lines.replace(",", ".").split("\n")
            values[~typed] = [float(part) if _NUMBER.fullmatch(part) else np.nan for part in parts]
        return values

    def _are_plain(self, lines: str) -> bool:
        """Whether the cells are bare numbers, in which any point is surely a decimal mark."""
        if "," in lines or self._decimal == "," or not _PLAIN.fullmatch(lines):
            return False
        return "." not in lines or bool(self._decimal or _SURELY_DECIMAL["."].search(lines))

    def _infer_mark(self, lines: str, column: pd.Series, typed: np.ndarray) -> str:
        """Return the decimal mark of a column, and refuse a cell that it leaves in doubt."""
        column_marks = _evident_marks(lines)
        ambiguous = {m: match for m in OTHER_MARK if (match := _AMBIGUOUS[m].search(lines))}
        marks = column_marks or (self.decimal_marks if ambiguous else set())
        if not column_marks and len(marks) > 1:  # the file mixes them, so its positions decide
            axes = (_join_cells(axis.to_numpy(object)) for axis in self._positions)
            marks = {","} if any("," in _evident_marks(axis) for axis in axes) else set()
        mark = "," if "," in marks else "."
        # Beside 980, a cell such as 1.040 is likelier to be a thousand than one.
        has_hundreds = bool(_HUNDREDS.search(lines))
        for candidate, cell in ambiguous.items():
            if candidate != mark:
                is_settled_by_file = has_hundreds and marks and not column_marks
                is_clear = _SURELY_THOUSANDS[candidate].search(lines) or is_settled_by_file
            else:
                is_clear = marks or not has_hundreds
            if len(column_marks) > 1 or not is_clear:
                row = column.index[~typed][lines.count("\n", 0, cell.start())]
                integer, fraction = cell[0].split(candidate)
                raise self._table.row_error(
                    row,
                    f"{column.name}: {cell[0]} is ambiguous: {integer}.{fraction}, or {integer}"
                    f'{fraction}? Give the decimal mark, "," or ".", with {option("decimal")}.',
                )
        return mark


def _evident_marks(lines: str) -> set[str]:
    """Return the marks that some cell shows to be the decimal mark."""
    may_have_groups = re.search(r"\.\d{3}[.,]", lines) or "," in lines  # a quick first test
    return {
        mark
        for mark in OTHER_MARK
        if (mark in lines and _SURELY_DECIMAL[mark].search(lines))
        or (may_have_groups and _SURELY_THOUSANDS[OTHER_MARK[mark]].search(lines))
    }


def _join_cells(cells: np.ndarray) -> str:
    """Join the cells into one text, a cell to a line, without their formatting."""
    trimmed = _texts(cells)
    lines = "\n".join(trimmed)
    if _PLAIN.fullmatch(lines) and not re.search(r"\d-", lines) and lines.count("\n") < len(cells):
        return lines
    return "\n".join(map(_strip_formatting, trimmed))


def _strip_formatting(cell: str) -> str:
    """Normalise minus signs and accountants' negatives, and drop spaces between thousands."""
    if _NUMBER.fullmatch(cell):
        return cell
    signed = normalize("NFKC", cell).lstrip("'").translate(_MINUS_SIGNS).replace("\n", "?")
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(signed):
        signed = f"-{negative[1] or negative[2]}"
    return _GAP_IN_DIGITS.sub("", signed)
