"""What the workflow asks of a method.

A method is a function `(settings, context) -> Predictor`, registered in
earthadapt.methods.registry. Test tiles reach it without their labels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from earthadapt.runtime.job import Job
from earthadapt.tiles.subset import Tiles, TrainingData

# Positions within the tiles, in any order, and predictions for them, shaped like labels.
Predictions = Iterable[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Context:
    job: Job
    data: TrainingData
    seed: int
    authors_scores: bool = False  # of reconstruction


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
