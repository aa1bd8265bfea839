"""Intervals whose width follows the place."""

import numpy as np
import pytest

from earthadapt.evaluation.conformal import Calibration, Errors, _label_bounds
from earthadapt.tiles.modality import LOGARITHM, StoredModality


@pytest.mark.parametrize("has_spread", [False, True])
def test_each_third_of_the_predictions_is_covered(has_spread):
    generator = np.random.default_rng(0)
    predictions, hidden = generator.uniform([1, 0.5], [20, 2], (6000, 2)).T
    errors = generator.normal(0, 0.1 * predictions * hidden)
    tiles = Errors(errors, predictions, hidden if has_spread else np.ones(6000))
    validated, new = tiles.select(np.arange(3000)), tiles.select(np.arange(3000, 6000))
    covered = Calibration.fit(validated, (-np.inf, np.inf)).covers(new)
    for values in (new.predictions, hidden[3000:]) if has_spread else (new.predictions,):
        for third in np.array_split(np.argsort(values), 3):
            assert 0.85 < covered[third].mean() < 0.95


@pytest.mark.parametrize(
    ("labels", "units", "stated", "bounds"),
    [
        ([-1, 5], "", None, (-np.inf, np.inf)),
        ([0, 0.9], "", None, (0, np.inf)),
        ([3, 99], "t/ha", None, (0, np.inf)),
        ([3, 20], "%", None, (0, 100)),
        ([30, 180], "%", None, (0, np.inf)),
        ([0, 0.4], "fraction", None, (0, 1)),
        ([3, 20], "°C", None, (-np.inf, np.inf)),
        ([4, 8], "", (0, 14), (0, 14)),
    ],
)
def test_bounds_come_from_the_units_or_the_study(labels, units, stated, bounds):
    label = StoredModality("label", 1, False, units=units)
    assert _label_bounds(np.float32(labels), label, stated) == bounds


def test_bounds_are_on_the_modelled_scale():
    label = StoredModality("label", 1, False, units="%", encodes=LOGARITHM)
    assert _label_bounds(np.float32(np.log10([4, 101])), label, None) == (0, np.log10(101))


def test_an_interval_holds_a_prediction_beyond_the_bounds():
    validated = Errors(np.linspace(-5, 5, 100), np.full(100, 50.0), np.ones(100))
    lower, upper = Calibration.fit(validated, (0, 100)).around(np.array([98.0, 130.0]), 1)
    assert (lower < [98, 130]).all()
    assert upper.tolist() == [100, 130]
