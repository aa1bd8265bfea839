"""Guessing from a variable's name and values which values mean no data, and if it is an angle.

Columns of tables and bands of rasters are judged by the same rules, here.
"""

import re
from unicodedata import normalize

import numpy as np

# These mean no data, unless the variable has real values close to them.
FILL_VALUES = (-999_999, -99_999, -32_768, -32_767, -9999, -999.9, -999)
# These are common as real values too, so in a raster they mean no data only if they stand apart.
POSSIBLE_FILL_VALUES = (-99, -128, 127, 255, 9999, 32_767, 65_535, -(2**31), 2**31 - 1, 2**32 - 1)
CLOSE_SHARE = 0.1  # a value within this share of a fill value is close to it
MIN_GAP = 20  # between a possible fill value and the nearest other value
MIN_DISTINCT_VALUES = 20  # a raster with fewer may be a mask, whose values all stand apart
ANGLE_WORDS = {
    "aspect", "azimuth", "bearing", "direction", "exposition", "heading", "wdir", "winddir",
}  # fmt: skip
FULL_TURN_DEGREES = 360


def split_words(name: str) -> list[str]:
    """Split a name such as `plotID`, `Sample No.` or `B1_1` into words in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalize("NFKC", name))
    return re.findall(r"[^\W_]+", spaced.casefold())


def matches_any(values: np.ndarray, codes: object) -> np.ndarray:
    """Whether each value is one of the codes, also where float32 has rounded it."""
    matches = np.zeros(values.shape, dtype=bool)
    for code in np.ravel(np.asarray(codes, dtype=float)):
        matches |= (values == code) | (values == (np.float32(code) if code % 1 else code))
    return matches


def detect_fill_values(values: np.ndarray) -> list[float]:
    """Return those of FILL_VALUES that mean no data in a variable with these values.

    One is a real value if others lie close to it, and it is not far commoner than they are.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_other = ~matches_any(distinct, FILL_VALUES)
    fills = []
    for fill in FILL_VALUES:
        close = counts[is_other & (np.abs(distinct - fill) <= CLOSE_SHARE * abs(fill))]
        if not len(close) or counts[matches_any(distinct, fill)].sum() > 2 + 3 * close.max():
            fills.append(fill)
    return fills


def detect_raster_fill_values(sample: np.ndarray) -> list[float]:
    """Return the values that mean no data in a raster's band, of which this is a sample."""
    distinct = np.unique(sample)
    others = distinct[~matches_any(distinct, FILL_VALUES + POSSIBLE_FILL_VALUES)]
    if not len(others):
        return [fill for fill in FILL_VALUES + POSSIBLE_FILL_VALUES if abs(fill) > 255]
    low, high = others[0], others[-1]
    # A fill value that the sample lacks may be a rare real value, unless it is far from all others.
    candidates = detect_fill_values(sample)
    fills = [f for f in candidates if matches_any(distinct, f).any() or f < 2 * low - high]
    for fill in POSSIBLE_FILL_VALUES:
        gap = max(low - fill, fill - high)
        is_apart = len(others) >= MIN_DISTINCT_VALUES or gap > high - low
        is_a_mask = len(others) == 1 and abs(fill) <= 255
        if fill in distinct and gap >= MIN_GAP and is_apart and not is_a_mask:
            fills.append(fill)
    return fills


def is_zero_an_outlier(sample: np.ndarray) -> bool:
    """Whether a band holds 0, and its other values lie far to one side of that."""
    others = sample[sample != 0]
    if len(others) == len(sample) or len(np.unique(others)) < MIN_DISTINCT_VALUES:
        return False
    return bool(max(others.min(), -others.max()) > max(MIN_GAP, 2 * others.std()))


def detect_angle_period(name: str, values: np.ndarray) -> float | None:
    """Return 360 or 2π if a variable's name and range are those of a direction, and else None."""
    finite = values[np.isfinite(values)]
    if not ANGLE_WORDS.intersection(split_words(name)) or not len(finite):
        return None
    largest = np.abs(finite).max()
    # Smaller values are sines already, or the numbers of 8 or 16 compass points.
    if 1.5 < largest <= 2 * np.pi + 0.01 and (finite % 1).any():
        return 2 * np.pi
    return FULL_TURN_DEGREES if 16 < largest <= 360 else None


def angle_period(values: np.ndarray) -> float:
    """Return 2π if these angles are in radians, and otherwise 360."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return 2 * np.pi if largest <= 2 * np.pi + 0.01 else FULL_TURN_DEGREES
