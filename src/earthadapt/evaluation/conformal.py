"""Prediction intervals from the errors of the spatial folds."""

from math import ceil, inf, nan
from typing import NamedTuple

import numpy as np

from earthadapt.evaluation.records import Columns, Record
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, SPATIAL_CV, Splits
from earthadapt.tiles.task_kinds import TASK_KINDS

PERCENT = 90


class Interval(NamedTuple):
    """An interval on the modelled scale. Coverages are NaN where they cannot be measured."""

    half_width: float
    # Of each fold's labels, by the width that the other folds give.
    coverage_inside: float
    coverage_outside: float


def interval_of(record: Record, splits: Splits) -> Interval | None:
    if splits.folds is None or not TASK_KINDS[record.task_kind].is_regression:
        return None
    errors = _errors(record.splits[SPATIAL_CV])
    width = half_width(errors)
    if width == inf:
        return None
    by_others = {fold: half_width(errors[splits.folds != fold]) for fold in set(splits.folds)}
    widths = np.array([by_others[fold] for fold in splits.folds])
    inside = np.mean(errors <= widths) if np.isfinite(widths).all() else nan
    held_out = record.splits.get(GEOGRAPHIC_TEST)
    outside = np.mean(_errors(held_out) <= width) if held_out else nan
    return Interval(width, float(inside), float(outside))


def half_width(errors: np.ndarray) -> float:
    """Return the bound on 90% of new errors like these. Fewer than 9 bound nothing."""
    rank = ceil((len(errors) + 1) * PERCENT / 100)
    return float(np.sort(errors)[rank - 1]) if rank <= len(errors) else inf


def _errors(columns: Columns) -> np.ndarray:
    if "sampled_error" in columns:
        return np.abs(columns["sampled_error"])
    return np.abs(columns["prediction"].astype(np.float64) - columns["label"])[:, 0]
