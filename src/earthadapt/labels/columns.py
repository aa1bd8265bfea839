"""Columns of classes: whether a column is one, and which of its cells name the same class.

A column of dates.

Conditions on rows, such as `quality_flag == 1`. They are parsed, and never evaluated as code.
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
from earthadapt.labels.table import NO_VALUE, LabelTable, Numbers, texts
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.quantities import FILL_VALUES, words_in

MOST_CLASSES = 1000
NO_CLASS = NO_VALUE - {"none", "nil", "nat"}  # as in damage: none, light or heavy
# These mean no data, except among codes that look like them: NA is also Namibia.
LIKE_CODES = ("na", "nd")
TRUTH_VALUES = {"true": "1", "false": "0"}
CLASS_WORDS = {
    "category", "class", "classes", "classid", "classname", "classvalue", "code", "croptype",
    "klasse", "landcover", "landuse", "lc", "lcc", "lulc", "type",
}  # fmt: skip
QUANTITY_WORDS = {
    "abundance", "age", "count", "counts", "days", "density", "depth", "height", "n", "number",
    "pct", "percent", "rating", "richness", "score", "total", "years",
}  # fmt: skip
MOST_UNNAMED_CODES, MIN_ROWS_PER_CODE = 12, 5


def class_key(name: str) -> str:
    """Return what all spellings of a class or group share, whichever program saved the file."""
    key = "_".join(normalize("NFKC", name).casefold().split())
    if number := re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0+)?", key):
        return str(int(number[1]))
    return TRUTH_VALUES.get(key, key)


def class_names(
    column: pd.Series, missing: Iterable[str] = (), valid: Iterable[str] = ()
) -> pd.Series:
    """Return each cell's class in its commonest spelling, or "" where it has none.

    The values in `missing` mean no data, and those in `valid` never do.
    """
    written = texts(column, {""})
    plain = {text: _plain(text) for text in written.unique()}
    keys = {text: class_key(text) for text in plain}
    absent = {*map(class_key, missing), *(f"{fill:g}" for fill in FILL_VALUES)}
    named = [text for text in plain if text.lower() not in NO_CLASS and keys[text] not in absent]
    kept = set(map(class_key, valid))
    spellings: dict[str, str] = {}
    for text, _ in Counter(written).most_common():
        is_no_value = text == "NaT" or (text.lower() in NO_CLASS and not _is_a_code(text, named))
        if keys[text] in kept or not (is_no_value or keys[text] in absent):
            spellings.setdefault(keys[text], plain[text])
    return written.map({text: spellings.get(key, "") for text, key in keys.items()})


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names) - {""}, key=str.casefold))


def holds_names(column: pd.Series) -> bool:
    """Whether the cells are mostly text that has no digit at its start."""
    text = texts(column)
    named = ~text[text != ""].str.match(r"[\W_]*\d").to_numpy(bool)
    return bool(len(named)) and named.mean() > 0.9


def holds_codes(name: str, values: np.ndarray) -> Literal["yes", "no", "perhaps"]:
    """Whether numbers are the codes of classes, judged by their column's name and their look."""
    known, words = values[np.isfinite(values)], words_in(name)
    distinct = len(np.unique(known))
    has_units = re.search(r"[(\[%]", name)
    if (known % 1).any() or has_units or QUANTITY_WORDS.intersection(words):
        return "no"
    if CLASS_WORDS.intersection([*words, "".join(words)]) and 2 * distinct <= len(known):
        return "yes"
    # A regression on 0 and 1 is right too: it gives a probability.
    is_few = 2 < distinct <= min(MOST_UNNAMED_CODES, len(known) / MIN_ROWS_PER_CODE)
    return "perhaps" if is_few else "no"


def _plain(name: str) -> str:
    """Return a name with composed accents and single spaces, and 3.0 as 3."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(normalize("NFC", name).split()))


def _is_a_code(text: str, classes: Collection[str]) -> bool:
    if text.lower() not in LIKE_CODES:
        return False
    style = str.isupper if text.isupper() else str.istitle if text.istitle() else str.islower
    alike = [name for name in classes if len(name) <= 4 and style(name)]
    return len(alike) >= 0.8 * len(classes) and len(text) in map(len, alike)


YEAR_FIRST = r"^(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)(?:[T ].*)?|(\d\d)(\d\d))?$"


def read_days(table: LabelTable, name: str) -> np.ndarray:
    """Days since 1970, or NaN. A year alone is its first day; 03/04/2021 could be two days."""
    text = texts(table.column(name, "date"))
    year, month, day, packed_month, packed_day = text.str.extract(YEAR_FIRST).astype(float).T.values
    parts = {
        "year": year,
        "month": np.nan_to_num(np.fmax(month, packed_month), nan=1),
        "day": np.nan_to_num(np.fmax(day, packed_day), nan=1),
    }
    dates = pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    if len(unread := text[(text != "").to_numpy() & dates.isna().to_numpy()]):
        row, cell = unread.index[0], unread.iloc[0]
        raise table.fault(row, f"date: {cell[:40]!r} is not a year, or a day such as 2021-06-30.")
    return days_since_1970(dates.to_numpy())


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
