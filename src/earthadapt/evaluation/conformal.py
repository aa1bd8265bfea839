"""Conformal prediction intervals for regression, from a record's cross-validated errors.

Each absolute error is divided by the method's own spread, if it has one. The tiles are binned by
their prediction, and a bin's half-width is the conformal 90% quantile of those scaled errors. A new
prediction gets a half-width interpolated between the bins, and is clipped to the label's bounds.
"""

from math import ceil, inf, nan
from typing import NamedTuple, Self

import numpy as np

from earthadapt.evaluation.records import Columns, Record
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, SPATIAL_CV, Splits
from earthadapt.tiles.task_kinds import TASK_KINDS

COVERAGE_PERCENT = 90  # the nominal coverage
MIN_TILES_PER_BIN = 60
MAX_BINS = 6
SPREAD_OFFSET = 0.25  # of the mean spread, added to each, since a small one may be chance
CEILINGS = {"%": 100, "percent": 100, "fraction": 1, "proportion": 1, "probability": 1}  # by units
SIGNED_UNITS = ("°c", "degc", "°f", "db")


class Errors(NamedTuple):
    """Some tiles' errors, predictions and spreads, each (tiles,), on the modelled scale."""

    errors: np.ndarray  # label minus prediction
    predictions: np.ndarray
    spreads: np.ndarray

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        """Read a record's split. A map has one sampled error, and a prediction of 0 stands in."""
        spreads = columns.get("spread", np.ones(len(columns["row"]))).astype(np.float64)
        if "sampled_error" in columns:
            return cls(-columns["sampled_error"], np.zeros(len(spreads)), spreads)
        predictions = columns["prediction"][:, 0].astype(np.float64)
        return cls(columns["label"][:, 0] - predictions, predictions, spreads)

    def select(self, mask: np.ndarray) -> Self:
        return type(self)(*(values[mask] for values in self))


class Calibration(NamedTuple):
    """The half-width of an interval, as a function of the prediction and the spread."""

    centres: np.ndarray  # each bin's median prediction
    widths: np.ndarray  # each bin's half-width, in units of spread + offset
    offset: float
    bounds: tuple[float, float]  # of any label

    @classmethod
    def fit(cls, validated: Errors, bounds: tuple[float, float]) -> Self:
        """Fit the half-widths to cross-validated errors."""
        offset = SPREAD_OFFSET * float(validated.spreads.mean()) or 1
        scaled = np.abs(validated.errors) / (validated.spreads + offset)
        count = np.clip(len(scaled) // MIN_TILES_PER_BIN, 1, MAX_BINS)
        # Equal predictions share a bin.
        edges = np.quantile(validated.predictions, np.arange(1, count) / count)
        bins = np.searchsorted(edges, validated.predictions)
        masks = [bins == number for number in np.unique(bins)]
        if min(mask.sum() for mask in masks) < MIN_TILES_PER_BIN / 2:
            masks = [np.ones(len(bins), dtype=bool)]
        centres = np.array([np.median(validated.predictions[mask]) for mask in masks])
        return cls(centres, np.array([half_width(scaled[mask]) for mask in masks]), offset, bounds)

    def half_widths(self, predictions: np.ndarray, spreads: np.ndarray | float) -> np.ndarray:
        return np.interp(predictions, self.centres, self.widths) * (spreads + self.offset)

    def around(self, predictions: np.ndarray, spreads: np.ndarray | float) -> np.ndarray:
        """Return the intervals' lower and upper ends, of shape (2, *predictions.shape)."""
        width = self.half_widths(predictions, spreads)
        # An interval always holds its prediction, even one beyond the bounds.
        low, high = np.fmin(self.bounds[0], predictions), np.fmax(self.bounds[1], predictions)
        return np.clip([predictions - width, predictions + width], low, high)

    def covers(self, tested: Errors) -> np.ndarray:
        """Return whether each tile's label lies in its interval."""
        unbounded = self._replace(bounds=(-inf, inf))
        lower, upper = unbounded.around(tested.predictions, tested.spreads)
        labels = tested.predictions + tested.errors
        slack = 1e-6 * np.abs(self.bounds)  # labels are stored in single precision
        is_possible = (self.bounds[0] - slack[0] <= labels) & (labels <= self.bounds[1] + slack[1])
        return (lower <= labels) & (labels <= upper) & is_possible


class Interval(NamedTuple):
    """A run's intervals, and the share of labels that they cover: NaN if it cannot be measured."""

    half_width: float  # on the modelled scale, as a mean over the tiles
    coverage_inside: float  # of each fold, when calibrated on the others
    coverage_outside: float  # of the held-out region
    calibration: Calibration
    smearing: float | None = None  # for a label on a log scale; see `smearing_factor`


def calibrate_interval(
    record: Record,
    splits: Splits,
    label: StoredModality | None = None,
    stated_bounds: tuple[float, float] | None = None,
) -> Interval | None:
    """Return a run's intervals. None unless it is a regression with folds and enough labels."""
    if splits.folds is None or not TASK_KINDS[record.task_kind].is_regression:
        return None
    columns = record.splits[SPATIAL_CV]
    validated = Errors.from_columns(columns)
    bounds = (-inf, inf)
    if "label" in columns:
        label = label or StoredModality("label", 1, False)
        bounds = _label_bounds(columns["label"], label, stated_bounds)
    calibration = Calibration.fit(validated, bounds)
    if np.isinf(calibration.widths).any():
        return None
    held_out = record.splits.get(GEOGRAPHIC_TEST)
    outside = calibration.covers(Errors.from_columns(held_out)).mean() if held_out else nan
    lower, upper = calibration.around(validated.predictions, validated.spreads)
    inside = cross_validate_coverage(validated, splits.folds, bounds).mean()
    smearing = smearing_factor(validated) if label and label.encodes == LOGARITHM else None
    width = float(np.mean(upper - lower) / 2)
    return Interval(width, float(inside), float(outside), calibration, smearing)


def smearing_factor(validated: Errors) -> float:
    """Return the ratio of 1 + the mean to 1 + the prediction, for a label on a log scale.

    It is Duan's (1983) mean of the back-transformed errors, with each weighted by its prediction,
    so that the validated means add up to the labels' total.
    """
    return float(np.average(10**validated.errors, weights=10**validated.predictions))


def validated_outputs(
    record: Record, split: str, folds: np.ndarray, interval: Interval
) -> dict[str, np.ndarray]:
    """Return each tile's `lower`, `upper` and any `mean` in a test split, on the modelled scale.

    In cross-validation, they rest on the other folds' errors alone, and are NaN with too few.
    """
    validated, tested = (Errors.from_columns(record.splits[name]) for name in (SPATIAL_CV, split))
    outputs = np.full((3, len(tested.errors)), nan)
    groups = folds if split == SPATIAL_CV else np.full(len(tested.errors), -1)
    for fold in np.unique(groups):
        others, own = validated.select(folds != fold), tested.select(groups == fold)
        calibration = Calibration.fit(others, interval.calibration.bounds)
        if np.isfinite(calibration.widths).all():
            outputs[:2, groups == fold] = calibration.around(own.predictions, own.spreads)
        if interval.smearing:
            outputs[2, groups == fold] = own.predictions + np.log10(smearing_factor(others))
    names = ["lower", "upper", *(["mean"] if interval.smearing else [])]
    return dict(zip(names, outputs, strict=False))


def cross_validate_coverage(
    validated: Errors, folds: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """Return whether the other folds' interval covers each tile. NaN if they have too few."""
    covered = np.full(len(folds), nan)
    for fold in np.unique(folds):
        by_others = Calibration.fit(validated.select(folds != fold), bounds)
        if np.isfinite(by_others.widths).all():
            covered[folds == fold] = by_others.covers(validated.select(folds == fold))
    return covered


def half_width(errors: np.ndarray) -> float:
    """Return the conformal quantile of absolute errors. With fewer than 9, it is infinite."""
    rank = ceil((len(errors) + 1) * COVERAGE_PERCENT / 100)
    return float(np.sort(errors)[rank - 1]) if rank <= len(errors) else inf


def _label_bounds(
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
    is_exceeded = not stated and labels.max() > np.float32(bounds[1])
    return float(bounds[0]), inf if is_exceeded else float(bounds[1])
