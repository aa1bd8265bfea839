"""Conditions on rows, such as `quality_flag == 1`. They are parsed, and never evaluated as code."""

import operator
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from earthadapt.labels.numbers import Numbers, texts
from earthadapt.labels.settings import parse_condition
from earthadapt.labels.table import LabelTable
from earthadapt.runtime.errors import UserError

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
EMPTY = ("na", "nan", "null")
TRUTHS = {"true": 1, "false": 0, "1": 1, "0": 0}
ISO_DATE = r"\d{4}-\d\d(?!\d)"


def first_unmet(table: LabelTable, conditions: Iterable[str], numbers: Numbers) -> np.ndarray:
    """For each row, the first condition that it fails, or ""."""
    unmet = np.full(len(table.cells), "", dtype=object)
    for condition in conditions:
        name, comparison, wanted = parse_condition(condition)
        try:
            met = _meets(table.column(name, "where"), comparison, wanted.casefold(), numbers)
        except ValueError as error:
            raise UserError(f"{table.path}: where: {condition!r}: {error}") from error
        unmet[(unmet == "") & ~np.asarray(met, dtype=bool)] = condition
    return unmet


def _meets(column: pd.Series, comparison: str, wanted: str, numbers: Numbers) -> np.ndarray:
    compare, orders = COMPARISONS[comparison], comparison not in ("==", "!=")
    text = texts(column).str.casefold()
    filled = (text != "").to_numpy()
    if wanted in EMPTY and not orders:
        return compare(filled, False)
    if text[filled].isin(TRUTHS).all() and wanted in TRUTHS and not orders:
        return compare(text.map(TRUTHS).to_numpy(float), TRUTHS[wanted])
    if re.match(ISO_DATE, wanted) and (orders or text[filled].str.match(ISO_DATE).all()):
        if len(undated := text[filled & ~text.str.match(ISO_DATE)]):
            cell = undated.iloc[0]
            raise ValueError(f"dates compare only as YYYY-MM-DD, and the column has {cell!r}.")
        # Cut to the same length, so that a day includes its hours.
        dates = text.str[: len(wanted)].str.replace("t", " ")
        return compare(dates, wanted.replace("t", " ")) & (filled | (comparison == "!="))
    if re.fullmatch(r"\d{16,}", wanted):  # an id, such as GEDI's shot_number, that floats round
        ids = [int(cell) if cell.isdecimal() else np.nan for cell in text]
        return np.array([compare(each, int(wanted)) for each in ids], dtype=bool)
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", wanted):
        raise ValueError(f"{wanted} is ambiguous. Write it without the comma, or with a point.")
    number = pd.to_numeric(wanted.replace(",", "."), errors="coerce")
    if np.isnan(number):
        if orders:
            raise ValueError(f"{comparison} needs a number, or a date as YYYY-MM-DD.")
        return compare(texts(column, no_value=()).str.casefold(), wanted)
    values = numbers.of(column) if orders else numbers.with_fill_values(column)
    if orders and filled.any() and np.isnan(values).all():
        raise ValueError(f"the column holds no numbers, but {text[filled].iloc[0]!r} and the like.")
    return compare(values, np.float32(number) if column.dtype == np.float32 else number)
