"""How much a model's error on a test fold grows when a layer is shuffled among the tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from earthadapt.methods.interface import Predictor
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

MOST_TILES = 2000


def importance(predictor: Predictor, store: TileStore, rows: np.ndarray) -> dict[str, Any]:
    """Return the fold's size, its mean error, and rows of a layer, a band and the error then."""
    assert predictor.shuffled and predictor.explain
    sample = rows[:: -(-len(rows) // MOST_TILES)]
    tiles, labels = Tiles(store, sample), store.read_labels(sample)

    def error(predictions: np.ndarray, positions: np.ndarray | slice) -> float:
        if store.kind.has_one_class:
            return float(np.mean(predictions.argmax(axis=1) != labels[positions].argmax(axis=1)))
        return float(np.mean((predictions - labels[positions]) ** 2))

    return {
        "tiles": len(rows),
        "error": error(predictor.explain(tiles).predictions, slice(None)),
        "shuffled": [
            [each.layer, each.band, error(each.predictions, each.positions)]
            for each in predictor.shuffled(tiles)
        ],
    }


def rises_by_fold(folds: Sequence[dict[str, Any]]) -> dict[tuple[str, str], list[float]]:
    """Return, by layer and band, how much each fold's error rose."""
    rises: dict[tuple[str, str], list[float]] = {}
    for fold in folds:
        for layer, band, error in fold["shuffled"]:
            rises.setdefault((layer, band), []).append(error - fold["error"])
    return rises
