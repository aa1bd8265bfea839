"""Fitted trees, kept in scratch/ as plain arrays, so that each map need not fit them again.

What the workflow asks of a method.

A method is a function `(settings, context) -> Predictor`, registered in
earthadapt.methods.registry. Test tiles reach it without their labels.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import FITTED_MODELS
from earthadapt.tiles.subset import Tiles, TrainingData

FORMAT, LAYOUT = "fitted model", 1
Arrays = dict[str, np.ndarray]


def kept(name: str, fit: Callable[[], Arrays]) -> Arrays:
    """Return what `fit` gave before. A file that is absent or damaged is made again."""
    # The nodes have scikit-learn's own layout, which may change with its version.
    file = FITTED_MODELS / f"{name}-{LAYOUT}-{version('scikit-learn')}.npz"
    with suppress(UserError):
        return read_archive(file, FORMAT, LAYOUT)[1]
    arrays = fit()
    with atomic_write(file) as partial:
        write_archive(partial, FORMAT, LAYOUT, {}, arrays)
    return arrays


# Positions within the tiles, in any order, and predictions for them, shaped like labels.
Predictions = Iterable[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Context:
    job: Job
    data: TrainingData
    seed: int
    authors_scores: bool = False  # of reconstruction
    record_key: str = ""  # of a run that predicts at new places, whose fitted model is kept
    is_scored: bool = True  # false in `predict`, where nothing calls `describe_split`

    def kept(self, name: str, fit: Callable[[], Arrays]) -> Arrays:
        return kept(f"{name}-{self.record_key}", fit) if self.record_key else fit()


class Explained(NamedTuple):
    predictions: np.ndarray
    spread: np.ndarray  # grows with the error that is to be expected
    places: np.ndarray  # (tiles, features), whose distances say how alike the method finds tiles


class Shuffled(NamedTuple):
    layer: str
    band: str  # empty for the whole layer
    positions: np.ndarray
    predictions: np.ndarray


@dataclass(frozen=True)
class Predictor:
    predict: Callable[[Tiles], Predictions]
    device: str = "cpu"
    notes: dict[str, Any] = field(default_factory=dict)  # kept in the record
    # Called after each test split, for what the record should say of it.
    describe_split: Callable[[], dict[str, Any]] = dict
    # If a prediction depends on its batch mates: how many tiles a batch has.
    adapts_to: int = 0
    # Predicts the tiles at the second positions, having adapted to those at the first.
    predict_after: Callable[[Tiles, np.ndarray, np.ndarray], np.ndarray] | None = None
    explain: Callable[[Tiles], Explained] | None = None
    # Predictions with one layer or band at a time shuffled among the tiles.
    shuffled: Callable[[Tiles], Iterable[Shuffled]] | None = None
