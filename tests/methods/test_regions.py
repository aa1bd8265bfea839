"""How the labelled tiles are divided into regions, for `assimilate` and class plug-ins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.methods.plugin import _compact_regions


@given(st.integers(6, 200), st.integers(1, 6), st.integers(0, 99))
def test_regions_are_equally_large_and_the_remainder_joins_the_last(tiles, count, seed):
    lon, lat = np.random.default_rng(seed).integers(-20, 20, (2, tiles))  # with many ties
    *sizes, last = np.bincount(_compact_regions(lon, lat, count))
    assert sizes == [tiles // count] * (count - 1)
    assert last == tiles // count + tiles % count


@pytest.mark.parametrize(
    ("lon", "lat"), [([179, -179, 100, 110], [0, 0, 0, 0]), ([0, 180, 10, 20], [89, 89, 60, 60])]
)
def test_regions_cross_the_date_line_and_the_pole(lon, lat):
    regions = _compact_regions(np.array(lon), np.array(lat), 2)
    assert regions[0] == regions[1] != regions[2] == regions[3]
