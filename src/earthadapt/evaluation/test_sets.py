"""What a run is tested on. A test set is a store, rows of it, and perhaps a view of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earthadapt.tiles.shifted_sets import read_shifted
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.views import Statistics, ViewedStore


class TestSet(NamedTuple):
    store: TileStore | ViewedStore
    rows: np.ndarray
    by_folds: bool  # a refit has learnt from these tiles, so each fold tests its own


def test_sets(
    inputs: Mapping[str, Path], store: TileStore, splits: Splits, statistics: Statistics
) -> dict[str, TestSet]:
    """Return a run's test sets by name. A fold gets only those that are tested by folds."""
    sets = {
        name: TestSet(store, splits.rows[name], name == SPATIAL_CV) for name in splits.test_splits
    }
    for name, each in read_shifted(inputs.get("shifts")).items():
        if each.split in splits.rows:
            viewed = ViewedStore(store, store, each.view, (statistics, statistics))
            sets[name] = TestSet(viewed, splits.rows[each.split], each.split == SPATIAL_CV)
        elif other := inputs.get(f"tiles {name}"):
            viewed = ViewedStore(store, TileStore(other), each.view, (statistics, each.statistics))
            sets[name] = TestSet(viewed, each.rows, by_folds=False)
    return sets
