"""Numbers as people write them."""

import re
from collections.abc import Collection, Iterable
from unicodedata import normalize

import numpy as np
import pandas as pd

from earthadapt.labels.table import LabelTable, option

NO_VALUE = {
    "", "na", "n/a", "n.a.", "n.a", "nan", "null", "none", "nil", "nd", "n.d.", "missing", "?",
    "nodata", "no data", "<na>", "nat", "\\n", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}",
    "#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!",
}  # fmt: skip
OTHER = {",": ".", ".": ","}
FILL_VALUES = (-999, -999.9, -9999, -99999, -32768)
BEYOND_ANY_MEASUREMENT = 1e30
_GAP_IN_DIGITS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"-?[0-9.,]*")
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def texts(column: pd.Series, no_value: Collection[str] = NO_VALUE) -> pd.Series:
    """Return the cells as trimmed text, which is empty where a cell has no value."""
    text = column.astype(object).where(column.notna(), "").map(_text).astype(object)
    return text.where(~text.str.lower().isin(no_value), "")


def among(values: np.ndarray, codes: Iterable[float]) -> np.ndarray:
    """Whether each value is one of the codes, also where float32 has rounded it."""
    return np.asarray(np.isclose(values[:, None], list(codes), rtol=1e-7, atol=0).any(axis=1))


def _text(cell: object) -> str:
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return f"{cell:.0f}" if whole else str(cell).strip()


def _either_way(text: pd.Series, mark: str) -> pd.Series:
    """Whether the mark in each cell could part thousands or decimals, as in 1,234."""
    return text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")


def _in_groups(text: pd.Series, mark: str) -> pd.Series:
    """Whether the mark groups each cell's thousands, as in 1,234 and 1,234,567.8."""
    return text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+(?:[{OTHER[mark]}]\d*)?")


def _shows_groups(text: pd.Series, mark: str) -> bool:
    return bool((_in_groups(text, mark) & ~_either_way(text, mark)).any())


def _shows_decimals(text: pd.Series, mark: str) -> bool:
    fractions = text.str.fullmatch(rf"[-+]?\d*[{mark}]\d+(?:[eE][-+]?\d+)?")
    return bool((fractions & ~_either_way(text, mark)).any()) or _shows_groups(text, OTHER[mark])


class Numbers:
    """Reads a table's columns with one idea of its decimal mark."""

    def __init__(
        self, table: LabelTable, decimal: str | None, positions: Iterable[pd.Series]
    ) -> None:
        self._table, self._decimal = table, decimal
        self._decimal_commas = any(_shows_decimals(_written(each), ",") for each in positions)

    def of(self, column: pd.Series, degrees: bool = False) -> np.ndarray:
        """Return a column's numbers, with NaN where a cell is empty, a fill value or no number."""
        values = self.with_fill_values(column, degrees)
        values[among(values, FILL_VALUES) | (np.abs(values) > BEYOND_ANY_MEASUREMENT)] = np.nan
        return values

    def with_fill_values(self, column: pd.Series, degrees: bool = False) -> np.ndarray:
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(float, na_value=np.nan, copy=True)
        else:
            typed = column.map(lambda cell: isinstance(cell, int | float)).to_numpy(bool)
            values = np.where(typed, column, np.nan).astype(float)
            values[~typed] = self._parsed(_written(column), degrees)
        return values

    def _parsed(self, text: pd.Series, degrees: bool) -> np.ndarray:
        if not degrees:  # no angle has thousands
            separator = OTHER[self._decimal or self._decimal_mark(text)]
            text = text.where(~_in_groups(text, separator), text.str.replace(separator, ""))
        text = text.str.replace(",", ".")
        return text.where(text.str.fullmatch(_NUMBER), "nan").to_numpy(object).astype(float)

    def _decimal_mark(self, text: pd.Series) -> str:
        commas, points = _shows_decimals(text, ","), _shows_decimals(text, ".")
        mark = "," if commas or (self._decimal_commas and not points) else "."
        unclear = _either_way(text, OTHER[mark]) & (not _shows_groups(text, OTHER[mark]))
        if commas and points:
            unclear = _either_way(text, ",") | _either_way(text, ".")
        if len(ambiguous := text[unclear]):
            row, cell = ambiguous.index[0], ambiguous.iloc[0]
            whole, fraction = re.split("[.,]", cell)
            raise self._table.fault(
                row,
                f"{text.name}: {cell} is ambiguous: {whole}.{fraction}, or {whole}{fraction}? Give "
                f'the decimal mark, "," or ".", with {option("decimal")}.',
            )
        return mark


def _written(column: pd.Series) -> pd.Series:
    """The cells that a spreadsheet has not made numbers."""
    column = column[~column.map(lambda cell: isinstance(cell, int | float)).to_numpy(bool)]
    return pd.Series([_bare(cell) for cell in texts(column)], column.index, "str", column.name)


def _bare(cell: str) -> str:
    if _PLAIN.fullmatch(cell):
        return cell
    signed = normalize("NFKC", cell).lstrip("'").translate(_MINUS_SIGNS)
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(signed):
        signed = f"-{negative[1] or negative[2]}"
    return _GAP_IN_DIGITS.sub("", signed)
