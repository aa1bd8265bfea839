"""Columns of classes: whether a column is one, and which of its cells name the same class."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal
from unicodedata import normalize

import numpy as np
import pandas as pd

from earthadapt.labels.numbers import NO_VALUE, texts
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
