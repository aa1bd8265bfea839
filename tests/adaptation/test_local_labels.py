"""`LocalCorrection` on simulated regions whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from earthadapt import LocalCorrection


def region(seed, count=400, bias=1.0):
    """A model that misses a smooth field and one feature. Its errors also have noise of 0.3."""
    generator = np.random.default_rng(seed)
    lon, lat = generator.uniform(0, 4, (2, count))
    features = generator.normal(size=(count, 3))
    predictions = features[:, 0]
    errors = bias * (np.sin(2 * lon) + features[:, 1]) + generator.normal(0, 0.3, count)
    return predictions, predictions + errors, features, lon, lat


def corrected(count, predictions, labels, features, lon, lat, link="identity"):
    known, new = slice(count), slice(100, None)
    fit = LocalCorrection(
        predictions[known], labels[known], features[known], lon[known], lat[known], link
    )
    return fit, fit(predictions[new], features[new], lon[new], lat[new])


def test_more_labels_remove_more_of_the_error_and_leaving_out_measures_it():
    errors, left_out = {count: [] for count in (0, 10, 30, 100)}, []
    for seed in range(10):
        data = region(seed)
        for count, own in errors.items():
            fit, values = corrected(count, *data)
            own.append(np.mean((values - data[1][100:]) ** 2))
        left_out.append(np.mean((fit.leave_one_out - data[1][:100]) ** 2))
    none, ten, thirty, hundred = map(np.mean, errors.values())
    assert none > 1.1 * ten > 1.5 * thirty > 3 * hundred
    assert np.mean(left_out) == pytest.approx(hundred, rel=0.2)


def test_labels_of_pure_noise_do_little_harm():
    ratios = []
    for seed in range(40):
        data = region(seed, bias=0)
        errors = [
            np.mean((v - data[1][100:]) ** 2) for v in (corrected(10, *data)[1], data[0][100:])
        ]
        ratios.append(errors[0] / errors[1])
    assert np.mean(ratios) < 1.06


@pytest.mark.parametrize("link", ["identity", "softmax", "sigmoid"])
@pytest.mark.parametrize("count", [0, 2, 30])
def test_no_labels_or_labels_that_agree_change_nothing(link, count):
    _, _, features, lon, lat = region(0)
    values = {"identity": features, "softmax": softmax(features, 1), "sigmoid": expit(features)}[
        link
    ]
    # A label is compared with the tempered probability, so that is the one that agrees.
    labels = values if link == "identity" or count < 3 else np.sqrt(values)
    if link != "identity" and count > 2:
        labels /= (
            labels.sum(1, keepdims=True) if link == "softmax" else labels + np.sqrt(1 - values)
        )
    np.testing.assert_allclose(
        corrected(count, values, labels, features, lon, lat, link)[1], values[100:], atol=1e-6
    )


def test_labels_overturn_a_confident_mistake_and_probabilities_stay_probabilities():
    _, _, features, lon, lat = region(1)
    truth = np.where(features[:, 0] > 0, 0, np.where(lon > 2, 1, 2))
    predictions = 0.97 * np.eye(3)[truth.clip(max=1)] + 0.01
    _, values = corrected(60, predictions, np.eye(3)[truth], features, lon, lat, "softmax")
    assert np.mean(values.argmax(axis=1) == truth[100:]) > 0.9
    np.testing.assert_allclose(values.sum(axis=1), 1)
    assert values.min() > 0


@given(seed=st.integers(0, 99), scale=st.floats(1e-6, 1e6), turn=st.floats(-180, 180))
def test_units_longitudes_and_the_other_tiles_do_not_matter(seed, scale, turn):
    predictions, labels, features, lon, lat = region(seed, 130)
    features[::7, 2] = np.nan
    fit, expected = corrected(20, predictions, labels, features, lon, lat)
    other_features = np.c_[scale * (features + 3), np.ones(len(lon))]
    moved = (lon + turn + 178 + 180) % 360 - 180
    _, values = corrected(20, scale * predictions, scale * labels, other_features, moved, lat)
    np.testing.assert_allclose(values / scale, expected, atol=1e-3)
    alone = fit(predictions[-1:], features[-1:], lon[-1:], lat[-1:])
    np.testing.assert_allclose(alone, expected[-1:], atol=1e-5)


def test_uncertainty_shrinks_only_near_the_labels():
    predictions, labels, features, lon, lat = region(0, 60)
    fit = LocalCorrection(predictions, labels, [features], lon, lat)
    near = fit.with_spread(predictions, [features], lon, lat)[1]
    far = fit.with_spread(predictions + 50, [features + 50], lon + 90, lat)[1]
    assert near.max() < 0.6
    assert 0.95 < far.min() <= far.max() <= 1


def test_mistakes_are_named():
    predictions, labels, features, lon, lat = region(0, 2001)
    with pytest.raises(ValueError, match="the limit is 2,000"):
        LocalCorrection(predictions, labels, features)
    with pytest.raises(ValueError, match="of one shape"):
        LocalCorrection(predictions[:9], labels[:9, None], features[:9])
    fit = LocalCorrection(predictions[:9], labels[:9], features[:9], lon[:9], lat[:9])
    with pytest.raises(ValueError, match="need them too"):
        fit(predictions, features)
    with pytest.raises(ValueError, match="labelled tiles' columns"):
        fit(predictions, features[:, :2], lon, lat)


def test_its_results_are_those_of_its_revision(recording):
    predictions, labels, features, lon, lat = region(0, count=30)
    correct = LocalCorrection(predictions, labels, features, lon, lat)
    stages = ["earthadapt.adaptation.local_labels"]
    recording.check("few_shot", "LocalCorrection", stages, [correct.leave_one_out])
