import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earthadapt import geographic_batches
from earthadapt.adaptation.batching import random_batches


@given(st.integers(1, 200), st.integers(1, 12), st.integers(0, 99))
def test_both_schemes_give_whole_batches_and_the_remainder_joins_the_last(count, size, seed):
    lon, lat = np.random.default_rng(seed).integers(-20, 20, (2, count))  # with many ties
    whole = max(1, count // size)
    for batches in (geographic_batches(lon, lat, size), random_batches(count, size, seed)):
        assert [len(b) for b in batches] == [size] * (whole - 1) + [count - size * (whole - 1)]
        assert sorted(np.concatenate(batches)) == list(range(count))


def as_sets(batches):
    return [set(batch.tolist()) for batch in batches]


def test_a_square_cell_is_cut_by_latitude():
    assert as_sets(geographic_batches([0, 1, 0, 1], [1, 1, 0, 0], 2)) == [{2, 3}, {0, 1}]


def test_children_inherit_the_cut_cell_and_not_a_tight_box():
    # The western four span 1 by 3 degrees, but their cell reaches to the cut at 10.5.
    lon = [0, 1, 0.1, 0.9, 20, 21, 22, 23]
    lat = [0, 1, 2, 3, 0, 1, 2, 3]
    assert as_sets(geographic_batches(lon, lat, 2)) == [{0, 2}, {1, 3}, {4, 5}, {6, 7}]


def test_the_root_cell_is_padded():
    # The western cell is 4 by 4 without padding, and 4.5 by 4.4 with it.
    lon = [0, 1, 2, 3, 5, 6, 9, 10]
    lat = [0, 4, 1, 3, 0, 1, 2, 3]
    assert as_sets(geographic_batches(lon, lat, 2))[:2] == [{0, 1}, {2, 3}]


@pytest.mark.parametrize(
    ("lon", "lat"), [([179, -179, 100, 110], [0, 0, 0, 0]), ([0, 180, 10, 20], [89, 89, 60, 60])]
)
def test_geographic_batches_cross_neither_the_date_line_nor_the_pole(lon, lat):
    assert {0, 1} not in as_sets(geographic_batches(lon, lat, 2))


def test_random_batches_follow_the_seed():
    assert as_sets(random_batches(40, 8, 1)) == as_sets(random_batches(40, 8, 1))
    assert as_sets(random_batches(40, 8, 1)) != as_sets(random_batches(40, 8, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([0, np.nan], [0, 0]), "1 points have none"), (([0], [0, 1]), "equally long")],
)
def test_unusable_positions_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        geographic_batches(*arguments)
