"""Interprets single columns of a `LabelTable`: as classes, as dates, or by a `where` condition.

`reader` makes points with these functions, and `description` guesses what a column holds.
Conditions such as `quality_flag == 1` are parsed, and never evaluated as code.
"""

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal
from unicodedata import normalize

import numpy as np
import pandas as pd

from earthadapt.labels.settings import parse_condition
from earthadapt.labels.table import NO_VALUE, LabelTable, NumberParser, cell_texts
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.quantities import FILL_VALUES, split_words

NO_CLASS = NO_VALUE - {"none", "nil", "nat"}  # "none" can be a class, beside light and heavy
# These mean no data, except among codes that look like them: NA is also Namibia.
AMBIGUOUS_CODES = ("na", "nd")
TRUTH_VALUES = {"true": 1, "false": 0, "1": 1, "0": 0}
CLASS_WORDS = {
    "category", "class", "classes", "classid", "classname", "classvalue", "code", "croptype",
    "klasse", "landcover", "landuse", "lc", "lcc", "lulc", "type",
}  # fmt: skip
QUANTITY_WORDS = {
    "abundance", "age", "count", "counts", "days", "density", "depth", "height", "n", "number",
    "pct", "percent", "rating", "richness", "score", "total", "years",
}  # fmt: skip
MAX_UNNAMED_CODES = 12  # in a column whose name does not say that it holds classes
MIN_ROWS_PER_CODE = 5
YEAR_FIRST = r"^(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)(?:[T ].*)?|(\d\d)(\d\d))?$"
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
EMPTY_WORDS = ("na", "nan", "null")
ISO_DATE = r"\d{4}-\d\d(?!\d)"


def class_key(name: str) -> str:
    """Return the key that all spellings of a class or group share, such as 1, 01 and 1.0."""
    key = "_".join(normalize("NFKC", name).casefold().split())
    if number := re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0+)?", key):
        return str(int(number[1]))
    return str(TRUTH_VALUES.get(key, key))


def class_names(
    column: pd.Series, missing: Iterable[str] = (), valid: Iterable[str] = ()
) -> pd.Series:
    """Return each cell's class in its commonest spelling, or "" where it has none.

    The values in `missing` mean no data, and those in `valid` never do.
    """
    cells = cell_texts(column, {""})
    keys = {text: class_key(text) for text in cells.unique()}
    missing_keys = {*map(class_key, missing), *(f"{fill:g}" for fill in FILL_VALUES)}
    valid_keys = set(map(class_key, valid))
    names = [t for t, key in keys.items() if t.lower() not in NO_CLASS and key not in missing_keys]
    spellings: dict[str, str] = {}
    for text, _ in Counter(cells).most_common():
        is_empty = text == "NaT" or (text.lower() in NO_CLASS and not _resembles_codes(text, names))
        if keys[text] in valid_keys or not (is_empty or keys[text] in missing_keys):
            spellings.setdefault(keys[text], _tidy_name(text))
    return cells.map({text: spellings.get(key, "") for text, key in keys.items()})


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct names, without "", in the order that gives the classes their codes."""
    return tuple(sorted(set(names) - {""}, key=str.casefold))


def holds_names(column: pd.Series) -> bool:
    """Whether over 90% of the filled cells are text that does not start with a digit."""
    text = cell_texts(column)
    is_name = ~text[text != ""].str.match(r"[\W_]*\d").to_numpy(bool)
    return bool(len(is_name)) and is_name.mean() > 0.9


def holds_codes(name: str, values: np.ndarray) -> Literal["yes", "no", "perhaps"]:
    """Whether numbers are class codes, judged by the column's name and by their values."""
    finite, words = values[np.isfinite(values)], split_words(name)
    distinct = len(np.unique(finite))
    has_units = re.search(r"[(\[%]", name)
    if (finite % 1).any() or has_units or QUANTITY_WORDS.intersection(words):
        return "no"
    if CLASS_WORDS.intersection([*words, "".join(words)]) and 2 * distinct <= len(finite):
        return "yes"
    # A regression on 0 and 1 is right too: it gives a probability.
    is_few = 2 < distinct <= min(MAX_UNNAMED_CODES, len(finite) / MIN_ROWS_PER_CODE)
    return "perhaps" if is_few else "no"


def _tidy_name(name: str) -> str:
    """Return a name with composed accents and single spaces, and 3.0 as 3."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(normalize("NFC", name).split()))


def _resembles_codes(text: str, classes: Collection[str]) -> bool:
    """Whether NA or ND has the length and case of the other classes, as among ZA and BW."""
    if text.lower() not in AMBIGUOUS_CODES:
        return False
    style = str.isupper if text.isupper() else str.istitle if text.istitle() else str.islower
    alike = [name for name in classes if len(name) <= 4 and style(name)]
    return len(alike) >= 0.8 * len(classes) and len(text) in map(len, alike)


def read_days(table: LabelTable, name: str) -> np.ndarray:
    """Return a column of dates as days since 1970, with NaN for an empty cell.

    A year alone stands for its first day. The year must come first: 03/04/2021 is ambiguous.
    """
    text = cell_texts(table.column(name, "date"))
    year, month, day, packed_month, packed_day = text.str.extract(YEAR_FIRST).astype(float).T.values
    parts = {
        "year": year,
        "month": np.nan_to_num(np.fmax(month, packed_month), nan=1),
        "day": np.nan_to_num(np.fmax(day, packed_day), nan=1),
    }
    dates = pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    if len(invalid := text[(text != "").to_numpy() & dates.isna().to_numpy()]):
        row, cell = invalid.index[0], invalid.iloc[0]
        cause = f"date: {cell[:40]!r} is not a year, or a day such as 2021-06-30."
        raise table.row_error(row, cause)
    return days_since_1970(dates.to_numpy())


def first_failed_condition(
    table: LabelTable, conditions: Iterable[str], numbers: NumberParser
) -> np.ndarray:
    """Return, for each row, the first condition that it fails, or "" if it meets them all."""
    failed = np.full(len(table.cells), "", dtype=object)
    for condition in conditions:
        name, comparison, value = parse_condition(condition)
        try:
            met = _compare_cells(table.column(name, "where"), comparison, value.casefold(), numbers)
        except ValueError as error:
            raise UserError(f"{table.path}: where: {condition!r}: {error}") from error
        failed[(failed == "") & ~np.asarray(met, dtype=bool)] = condition
    return failed


def _compare_cells(
    column: pd.Series, comparison: str, value: str, numbers: NumberParser
) -> np.ndarray:
    """Compare each cell with `value`, as a truth value, date, integer, number or text."""
    compare = COMPARISONS[comparison]
    is_order = comparison not in ("==", "!=")
    text = cell_texts(column).str.casefold()
    filled = (text != "").to_numpy()
    if value in EMPTY_WORDS and not is_order:
        return compare(filled, False)
    if text[filled].isin(TRUTH_VALUES).all() and value in TRUTH_VALUES and not is_order:
        return compare(text.map(TRUTH_VALUES).to_numpy(float), TRUTH_VALUES[value])
    if re.match(ISO_DATE, value) and (is_order or text[filled].str.match(ISO_DATE).all()):
        if len(undated := text[filled & ~text.str.match(ISO_DATE)]):
            cell = undated.iloc[0]
            raise ValueError(f"dates compare only as YYYY-MM-DD, and the column has {cell!r}.")
        # Cut to the same length, so that a day includes its hours.
        dates = text.str[: len(value)].str.replace("t", " ")
        return compare(dates, value.replace("t", " ")) & (filled | (comparison == "!="))
    if re.fullmatch(r"\d{16,}", value):  # a float would round an id such as GEDI's shot_number
        ids = [int(cell) if cell.isdecimal() else np.nan for cell in text]
        return np.array([compare(cell_id, int(value)) for cell_id in ids], dtype=bool)
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", value):
        raise ValueError(f"{value} is ambiguous. Write it without the comma, or with a point.")
    number = pd.to_numeric(value.replace(",", "."), errors="coerce")
    if np.isnan(number):
        if is_order:
            raise ValueError(f"{comparison} needs a number, or a date as YYYY-MM-DD.")
        return compare(cell_texts(column, no_value=()).str.casefold(), value)
    values = numbers.of(column) if is_order else numbers.with_fill_values(column)
    if is_order and filled.any() and np.isnan(values).all():
        raise ValueError(f"the column holds no numbers, but {text[filled].iloc[0]!r} and the like.")
    return compare(values, np.float32(number) if column.dtype == np.float32 else number)
