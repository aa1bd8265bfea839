"""Intervals whose width follows the place."""

import numpy as np
import pytest

from earthadapt.evaluation.conformal import Calibration, Errors, _bounds
from earthadapt.tiles.modality import LOGARITHM


@pytest.mark.parametrize("has_spread", [False, True])
def test_each_third_of_the_predictions_is_covered(has_spread):
    generator = np.random.default_rng(0)
    predictions, hidden = generator.uniform([1, 0.5], [20, 2], (6000, 2)).T
    errors = generator.normal(0, 0.1 * predictions * hidden)
    every = Errors(errors, predictions, hidden if has_spread else np.ones(6000))
    seen, new = every.only(np.arange(3000)), every.only(np.arange(3000, 6000))
    covered = Calibration.of(seen, (-np.inf, np.inf)).covers(new)
    for values in (new.predictions, hidden[3000:]) if has_spread else (new.predictions,):
        for third in np.array_split(np.argsort(values), 3):
            assert 0.85 < covered[third].mean() < 0.95


def test_bounds_follow_the_labels():
    assert _bounds(np.float32([-1, 5]), "") == (-np.inf, np.inf)
    assert _bounds(np.float32([0, 0.9]), "") == (0, 1)
    assert _bounds(np.float32([3, 100]), "") == (0, 100)
    assert _bounds(np.float32([3, 101]), "") == (0, np.inf)
    assert _bounds(np.float32(np.log10([4, 101])), LOGARITHM) == (0, np.log10(101))
