"""What every kind of label file is read into.

Numbers as people write them, and the decimal mark of a file.
"""

import re
import unicodedata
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

from earthadapt.labels.settings import MOST_POINTS
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.tiles.quantities import FILL_VALUES, among, fill_values_of


def plain(name: object) -> str:
    """Return the name without case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", str(name)).casefold())


def without_units(name: object) -> str:
    return plain(re.sub(r"\(.*?\)|\[.*?\]", "", str(name)))


def spelling(name: str) -> str:
    """Return the name as `plain` does, but with its signs, and with B1_1 still unlike B11."""
    text = re.sub(r"(?<=\d)[\W_]+(?=\d)", "#", unicodedata.normalize("NFKD", name).casefold())
    return re.sub(r"(?![+#]|-(\d|$))[\W_]", "", text)


def _spelling_without_units(name: str) -> str:
    return spelling(re.sub(r"\(.*?\)|\[.*?\]", "", name).strip())


def matches(name: str, columns: Sequence[str]) -> list[int]:
    """Return the columns that match a name, by the closest kind of match that there is."""
    forms: list[Callable[[str], str]] = [str.strip, str.casefold, spelling, _spelling_without_units]
    has_units = re.search(r"[(\[]", name)  # and so does not mean a column in other units
    for form in forms[:-1] if has_units else forms:
        wanted = form(name.strip())
        if wanted and (found := [i for i, each in enumerate(columns) if form(each) == wanted]):
            return found
    return []


def option(name: str) -> str:
    """A setting, as both the command line and a study spell it."""
    return f"--{name} (in a study, points.{name})"


def require_few_enough(path: Path, rows: int) -> None:
    if rows > MOST_POINTS:
        raise UserError(f"{path}: it has over {MOST_POINTS:,} rows, which is the limit. Split it.")


@dataclass(frozen=True)
class LabelTable:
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

    def places_of(self, name: str) -> list[int]:
        """Return `matches` among its columns, at once for an exact name."""
        return self._places_by_name.get(name) or matches(name, self.columns)

    @cached_property
    def _places_by_name(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.columns):
            places[name].append(place)
        return places

    def column(self, name: str, setting: str) -> pd.Series:
        found = self.places_of(name) if name else []
        if not found:
            named = [each for each in self.columns if each]
            raise UserError(f"{self.path}: {setting}: {unknown_name('column', name, named)}")
        first, *others = (self.cells.iloc[:, position] for position in found)
        if not all(first.equals(other) for other in others):
            names = " and ".join(repr(self.columns[position]) for position in found)
            raise UserError(f"{self.path}: {setting}: {names} differ. Rename one of them.")
        return first

    def usual(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [name for name, bare in self._bare_names.items() if bare in wanted]

    @cached_property
    def _bare_names(self) -> dict[str, str]:
        return {name: without_units(name) for name in self.columns}

    def only(self, kept: np.ndarray) -> Self:
        shapes = None if self.shapes is None else self.shapes[kept]
        return replace(self, cells=self.cells[kept], shapes=shapes)

    def fault(self, row: object, cause: str) -> UserError:
        return UserError(f"{self.path}: row {row}: {cause}")


NO_VALUE = {
    "", "na", "n/a", "n.a.", "n.a", "nan", "null", "none", "nil", "nd", "n.d.", "missing", "?",
    "nodata", "no data", "<na>", "nat", "\\n", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}",
    "#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!",
}  # fmt: skip
OTHER = {",": ".", ".": ","}
BEYOND_ANY_MEASUREMENT = 1e30
_GAP_IN_DIGITS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"[-0-9.,\n]*")
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def _by_mark(pattern: str) -> dict[str, re.Pattern[str]]:
    """Compile a pattern of a whole line for each mark, which is M in it. O is the other mark."""
    patterns = {m: pattern.replace("M", f"[{m}]").replace("O", f"[{OTHER[m]}]") for m in OTHER}
    return {mark: re.compile(f"(?m)^[-+]?{each}$") for mark, each in patterns.items()}


# A column is searched as one text with a cell on each line, which is quick for thousands of them.
_EITHER_WAY = _by_mark(r"[1-9]\d{0,2}M\d{3}")  # 1,234 has thousands or decimals
_IN_GROUPS = _by_mark(r"[1-9]\d{0,2}(?:M\d{3})+(?:O\d*)?")
_SURELY_IN_GROUPS = _by_mark(r"[1-9]\d{0,2}M\d{3}(?:(?:M\d{3})+(?:O\d*)?|O\d*)")
_SURELY_DECIMAL = _by_mark(r"(?![1-9]\d{0,2}M\d{3}$)\d*M\d+(?:[eE][-+]?\d+)?")
_HUNDREDS = re.compile(r"(?m)^[-+]?[1-9]\d\d$")


def texts(column: pd.Series, no_value: Collection[str] = NO_VALUE) -> pd.Series:
    """Return the cells as trimmed text, which is empty where a cell has no value."""
    return pd.Series(_texts(column.to_numpy(object), no_value), column.index, object, column.name)


def codes_in(values: Iterable[str]) -> np.ndarray:
    """Return the numbers among some values that a study lists."""
    plain = (value.replace(",", ".") for value in values)
    return np.array([float(value) for value in plain if _NUMBER.fullmatch(value)])


def unread_cells(
    cells: pd.Series, values: np.ndarray, missing: Iterable[str] = ()
) -> tuple[pd.Series, int]:
    """Return the cells whose text is none of `values`, and how many cells hold anything."""
    text = texts(cells[np.isnan(values)], {*NO_VALUE, *map(str.lower, missing)})
    is_text = [cell and not _NUMBER.fullmatch(cell.replace(",", ".")) for cell in text]
    unread = text[np.array(is_text, dtype=bool)]
    return unread, len(unread) + int(np.isfinite(values).sum())


def _texts(cells: np.ndarray, no_value: Collection[str] = NO_VALUE) -> list[str]:
    written = map(_text, np.where(pd.isna(cells), "", cells))
    return ["" if text.lower() in no_value else text for text in written]


def _text(cell: object) -> str:
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return f"{cell:.0f}" if whole else str(cell).strip()


def _marks_in(lines: str) -> set[str]:
    """Return the marks that some cell shows to be the decimal mark."""
    may_have_groups = re.search(r"\.\d{3}[.,]", lines) or "," in lines  # this is quick to deny
    return {
        mark
        for mark in OTHER
        if (mark in lines and _SURELY_DECIMAL[mark].search(lines))
        or (may_have_groups and _SURELY_IN_GROUPS[OTHER[mark]].search(lines))
    }


class Numbers:
    """Reads a table's columns with one idea of its decimal mark.

    The mark matters only for a cell such as 1,234. Unless it is given, all columns settle it.
    """

    def __init__(
        self, table: LabelTable, decimal: str | None, positions: Iterable[pd.Series]
    ) -> None:
        self._table, self._decimal, self._positions = table, decimal, positions

    @cached_property
    def marks_shown(self) -> set[str]:
        """The marks that some cell of the file shows to be its decimal mark."""
        cells = self._table.cells.select_dtypes(exclude="number").to_numpy(object).ravel()
        return _marks_in("\n".join([cell.strip() for cell in cells if isinstance(cell, str)]))

    @property
    def marks_in_the_file(self) -> set[str]:
        # Between commas, a decimal comma would need quotation marks.
        return self.marks_shown or ({"."} if self._table.layout.get("separator") == "," else set())

    def of(self, column: pd.Series, degrees: bool = False, valid: object = ()) -> np.ndarray:
        """Return a column's numbers, with NaN where a cell is empty, a fill value or no number.

        The numbers in `valid` are never taken for fill values.
        """
        values = self.with_fill_values(column, degrees)
        if (values <= max(FILL_VALUES)).any():
            values[among(values, fill_values_of(values)) & ~among(values, valid)] = np.nan
        values[np.abs(values) > BEYOND_ANY_MEASUREMENT] = np.nan
        return values

    def with_fill_values(self, column: pd.Series, degrees: bool = False) -> np.ndarray:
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
            lines = _lines(cells[~typed])
            if not degrees:  # no angle has thousands
                mark = OTHER[self._decimal or self._mark_of(lines, column, typed)]
                lines = _IN_GROUPS[mark].sub(lambda cell: cell[0].replace(mark, ""), lines)
            parts = lines.replace(",", ".").split("\n")
            values[~typed] = [float(part) if _NUMBER.fullmatch(part) else np.nan for part in parts]
        return values

    def _are_plain(self, lines: str) -> bool:
        """Whether cells have no ornament, and no mark but a point that is surely a decimal one."""
        if "," in lines or self._decimal == "," or not _PLAIN.fullmatch(lines):
            return False
        return "." not in lines or bool(self._decimal or _SURELY_DECIMAL["."].search(lines))

    def _mark_of(self, lines: str, column: pd.Series, typed: np.ndarray) -> str:
        """Return the decimal mark of a column, and refuse a cell that it leaves in doubt."""
        own = _marks_in(lines)
        doubtful = {m: found for m in OTHER if (found := _EITHER_WAY[m].search(lines))}
        marks = own or (self.marks_in_the_file if doubtful else set())
        if not own and len(marks) > 1:  # the file mixes them, so its positions come nearest
            placed = (_marks_in(_lines(axis.to_numpy(object))) for axis in self._positions)
            marks = {","} if "," in set().union(*placed) else set()
        mark = "," if "," in marks else "."
        # Beside 980, a cell such as 1.040 is likelier to be a thousand than one.
        has_hundreds = bool(_HUNDREDS.search(lines))
        for written, cell in doubtful.items():
            if written != mark:
                is_clear = _SURELY_IN_GROUPS[written].search(lines) or (
                    has_hundreds and marks and not own
                )
            else:
                is_clear = marks or not has_hundreds
            if len(own) > 1 or not is_clear:
                row = column.index[~typed][lines.count("\n", 0, cell.start())]
                whole, fraction = cell[0].split(written)
                raise self._table.fault(
                    row,
                    f"{column.name}: {cell[0]} is ambiguous: {whole}.{fraction}, or {whole}"
                    f'{fraction}? Give the decimal mark, "," or ".", with {option("decimal")}.',
                )
        return mark


def _lines(cells: np.ndarray) -> str:
    """Return cells as one text, with each on a line of its own and stripped of ornament."""
    written = _texts(cells)
    lines = "\n".join(written)
    if _PLAIN.fullmatch(lines) and not re.search(r"\d-", lines) and lines.count("\n") < len(cells):
        return lines
    return "\n".join(map(_bare, written))


def _bare(cell: str) -> str:
    if _NUMBER.fullmatch(cell):
        return cell
    signed = normalize("NFKC", cell).lstrip("'").translate(_MINUS_SIGNS).replace("\n", "?")
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(signed):
        signed = f"-{negative[1] or negative[2]}"
    return _GAP_IN_DIGITS.sub("", signed)
