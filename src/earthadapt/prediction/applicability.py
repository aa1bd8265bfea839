"""The area of applicability (Meyer and Pebesma, 2021): how far a tile is from the training tiles.

A tile is unfamiliar if it is further from every training tile than nearly all validation tiles
were from theirs.
"""

from collections.abc import Callable
from math import ceil

import numpy as np

from earthadapt.methods.interface import Arrays
from earthadapt.tiles.splits import TRAIN, VAL, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

FAMILIAR_QUANTILE = 0.95
MAX_REFERENCE_TILES = 10_000
DISTANCES_PER_BLOCK = 200_000


def reference_tiles(store: TileStore, splits: Splits) -> Tiles:
    """Return the training tiles that distances are measured to."""
    return Tiles(store, splits.rows[TRAIN]).subsample(MAX_REFERENCE_TILES)


def fit_applicability(
    store: TileStore, splits: Splits, references: Tiles, features: Callable[[Tiles], np.ndarray]
) -> Arrays:
    """Return the `references`' features, and the `threshold` of a familiar tile's distance."""
    train = features(references)
    if splits.folds is None:
        distances = _nearest_distances(features(Tiles(store, splits.rows[VAL])), train)
    else:
        folds = splits.folds[:: ceil(len(splits.folds) / MAX_REFERENCE_TILES)]
        distances = np.concatenate(
            [_nearest_distances(train[folds == f], train[folds != f]) for f in np.unique(folds)]
        )
    return {"references": train, "threshold": np.quantile(distances, FAMILIAR_QUANTILE) + 1e-6}


def dissimilarity(fitted: Arrays, features: np.ndarray) -> np.ndarray:
    """Return the scaled distance to the nearest training tile. Above 1, a tile is unfamiliar."""
    return _nearest_distances(features, fitted["references"]) / fitted["threshold"]


def _nearest_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each query's distance to its nearest reference, which a matrix product finds."""
    half_norms = (references**2).sum(axis=1) / 2
    transposed = np.ascontiguousarray(references.T)
    step = max(64, DISTANCES_PER_BLOCK // len(references))
    nearest = np.empty(len(queries), dtype=int)
    for start in range(0, len(queries), step):
        closeness = queries[start : start + step] @ transposed
        closeness -= half_norms
        nearest[start : start + step] = closeness.argmax(axis=1)
    differences = references[nearest] - queries
    return np.sqrt(np.einsum("ij,ij->i", differences, differences), dtype=np.float64)
