"""Prediction intervals from the errors of the folds."""

from math import ceil, inf, nan
from typing import NamedTuple, Self

import numpy as np

from earthadapt.evaluation.records import Columns, Record
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, SPATIAL_CV, Splits
from earthadapt.tiles.task_kinds import TASK_KINDS

PERCENT = 90
FEWEST_IN_A_BIN, MOST_BINS = 60, 6
LEAST_SPREAD = 0.25  # of the mean spread, added to each, since plots that agree may do so by chance
CEILINGS = {"%": 100, "percent": 100, "fraction": 1, "proportion": 1, "probability": 1}  # by units
SIGNED_UNITS = ("°c", "degc", "°f", "db")


class Errors(NamedTuple):
    """Those of some tiles, on the modelled scale. A map has no single prediction."""

    errors: np.ndarray  # label minus prediction
    predictions: np.ndarray
    spreads: np.ndarray

    @classmethod
    def of(cls, columns: Columns) -> Self:
        spreads = columns.get("spread", np.ones(len(columns["row"]))).astype(np.float64)
        if "sampled_error" in columns:
            return cls(-columns["sampled_error"], np.zeros(len(spreads)), spreads)
        predictions = columns["prediction"][:, 0].astype(np.float64)
        return cls(columns["label"][:, 0] - predictions, predictions, spreads)

    def only(self, kept: np.ndarray) -> Self:
        return type(self)(*(each[kept] for each in self))


class Calibration(NamedTuple):
    """Widths in units of a method's spread, for a few bins of the prediction."""

    centres: np.ndarray
    widths: np.ndarray
    least_spread: float
    bounds: tuple[float, float]

    @classmethod
    def of(cls, seen: Errors, bounds: tuple[float, float]) -> Self:
        least = LEAST_SPREAD * float(seen.spreads.mean()) or 1
        scaled = np.abs(seen.errors) / (seen.spreads + least)
        count = np.clip(len(scaled) // FEWEST_IN_A_BIN, 1, MOST_BINS)
        # Equal predictions share a bin.
        edges = np.quantile(seen.predictions, np.arange(1, count) / count)
        bins = np.searchsorted(edges, seen.predictions)
        members = [bins == each for each in np.unique(bins)]
        if min(map(np.sum, members)) < FEWEST_IN_A_BIN / 2:
            members = [np.ones(len(bins), dtype=bool)]
        centres = np.array([np.median(seen.predictions[each]) for each in members])
        return cls(centres, np.array([half_width(scaled[each]) for each in members]), least, bounds)

    def around(self, predictions: np.ndarray, spreads: np.ndarray | float) -> np.ndarray:
        """Return (2, ...): the lower and the upper ends."""
        width = np.interp(predictions, self.centres, self.widths) * (spreads + self.least_spread)
        # An interval always holds its prediction, even one beyond the bounds.
        low, high = np.fmin(self.bounds[0], predictions), np.fmax(self.bounds[1], predictions)
        return np.clip([predictions - width, predictions + width], low, high)

    def covers(self, tested: Errors) -> np.ndarray:
        unbounded = self._replace(bounds=(-inf, inf))
        lower, upper = unbounded.around(tested.predictions, tested.spreads)
        labels = tested.predictions + tested.errors
        slack = 1e-6 * np.abs(self.bounds)  # labels are stored in single precision
        is_possible = (self.bounds[0] - slack[0] <= labels) & (labels <= self.bounds[1] + slack[1])
        return (lower <= labels) & (labels <= upper) & is_possible


class Interval(NamedTuple):
    """Coverages are NaN where they cannot be measured."""

    half_width: float  # on the modelled scale, as a mean over the plots
    # Of each fold's labels, by the widths that the other folds give.
    coverage_inside: float
    coverage_outside: float
    calibration: Calibration


def interval_of(
    record: Record,
    splits: Splits,
    label: StoredModality | None = None,
    stated_bounds: tuple[float, float] | None = None,
) -> Interval | None:
    """Return a run's intervals, or None if it has too few validated labels."""
    if splits.folds is None or not TASK_KINDS[record.task_kind].is_regression:
        return None
    columns = record.splits[SPATIAL_CV]
    seen = Errors.of(columns)
    bounds = (-inf, inf)
    if "label" in columns:
        bounds = _bounds(
            columns["label"], label or StoredModality("label", 1, False), stated_bounds
        )
    calibration = Calibration.of(seen, bounds)
    if np.isinf(calibration.widths).any():
        return None
    held_out = record.splits.get(GEOGRAPHIC_TEST)
    outside = calibration.covers(Errors.of(held_out)).mean() if held_out else nan
    lower, upper = calibration.around(seen.predictions, seen.spreads)
    inside = covered_by_the_other_folds(seen, splits.folds, bounds).mean()
    return Interval(float(np.mean(upper - lower) / 2), float(inside), float(outside), calibration)


def covered_by_the_other_folds(
    seen: Errors, folds: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """Return 1 or 0 for each tile, and NaN where the other folds are too few."""
    covered = np.full(len(folds), nan)
    for fold in np.unique(folds):
        by_others = Calibration.of(seen.only(folds != fold), bounds)
        if np.isfinite(by_others.widths).all():
            covered[folds == fold] = by_others.covers(seen.only(folds == fold))
    return covered


def half_width(errors: np.ndarray) -> float:
    """Return the bound on 90% of new errors like these. Fewer than 9 bound nothing."""
    rank = ceil((len(errors) + 1) * PERCENT / 100)
    return float(np.sort(errors)[rank - 1]) if rank <= len(errors) else inf


def _bounds(
    labels: np.ndarray, label: StoredModality, stated: tuple[float, float] | None
) -> tuple[float, float]:
    """Return the least and greatest possible label on the modelled scale.

    Unless they are stated, the units give the greatest, and 0 is the least of a label that is never
    negative. A percentage that passes 100, as fuel moisture does, has no greatest.
    """
    units = label.units.casefold().strip()
    is_signed = labels.min() < 0 or units in SIGNED_UNITS
    bounds = np.array(stated or (-inf if is_signed else 0, CEILINGS.get(units, inf)), dtype=float)
    if label.encodes == LOGARITHM:
        bounds = np.log10(1 + bounds, out=np.full(2, -inf), where=bounds > -1)
    is_passed = not stated and labels.max() > np.float32(bounds[1])
    return float(bounds[0]), inf if is_passed else float(bounds[1])
