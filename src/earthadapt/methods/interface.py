"""The interface between the workflow and a method.

A method is a function `(settings, context) -> Predictor`, listed in `methods.registry`. It may
learn from `context.data`. `evaluation.evaluate` and `prediction.model` then give the predictor
tiles without their labels.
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

FORMAT, FORMAT_VERSION = "fitted model", 1

Arrays = dict[str, np.ndarray]
# Batches, in any order: indices into the tiles, and predictions for them, shaped like labels.
Predictions = Iterable[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Context:
    """What a method is given: the job with its input files, and the labelled tiles."""

    job: Job
    data: TrainingData
    seed: int
    authors_scores: bool = False  # score reconstructions as the paper's code does
    record_key: str = ""  # set if the run can predict at new locations, to cache its fitted model
    is_scored: bool = True  # false in `earthadapt predict`, where nothing calls `describe_split`

    def cached_fit(self, name: str, fit: Callable[[], Arrays]) -> Arrays:
        """Return `fit()`, cached in scratch/models. A missing or damaged file is written again."""
        if not self.record_key:
            return fit()
        # Tree nodes have scikit-learn's own layout, which may change with its version.
        versions = f"{FORMAT_VERSION}-{version('scikit-learn')}"
        file = FITTED_MODELS / f"{name}-{self.record_key}-{versions}.npz"
        with suppress(UserError):
            return read_archive(file, FORMAT, FORMAT_VERSION)[1]
        arrays = fit()
        with atomic_write(file) as temporary:
            write_archive(temporary, FORMAT, FORMAT_VERSION, {}, arrays)
        return arrays


class Explained(NamedTuple):
    """Predictions, with what their intervals and the area of applicability need."""

    predictions: np.ndarray  # (tiles, outputs)
    spread: np.ndarray  # (tiles,), which grows with the expected error
    features: np.ndarray  # (tiles, features), in which distance measures dissimilarity


class Shuffled(NamedTuple):
    """Predictions with one layer or band permuted among the tiles, for permutation importance."""

    layer: str
    band: str  # empty for the whole layer
    indices: np.ndarray  # the tile of each prediction
    predictions: np.ndarray


@dataclass(frozen=True)
class Predictor:
    """A fitted method. Only `predict` is required."""

    predict: Callable[[Tiles], Predictions]
    device: str = "cpu"
    notes: dict[str, Any] = field(default_factory=dict)  # added to the record's provenance
    # Called after each test split, and added to the record's summary of it.
    describe_split: Callable[[], dict[str, Any]] = dict
    # The batch size, if a prediction depends on the other tiles of its batch.
    adapts_to: int = 0
    # Adapts to the tiles at the first indices, and predicts those at the second.
    predict_after: Callable[[Tiles, np.ndarray, np.ndarray], np.ndarray] | None = None
    explain: Callable[[Tiles], Explained] | None = None
    shuffled: Callable[[Tiles], Iterable[Shuffled]] | None = None
