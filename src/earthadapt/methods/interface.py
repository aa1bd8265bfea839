"""The interface between the workflow and a method.

A method is a function `(settings, context) -> Predictor`, listed in `methods.registry`. It may
learn from `context.data`, through `Context.fit_once`, so that what it learns can be exported.
`evaluation.evaluate` and `prediction.model` then give the predictor tiles without their labels.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import FITTED_MODELS
from earthadapt.runtime.provenance import provenance
from earthadapt.tiles.folds import median_over_folds
from earthadapt.tiles.subset import Tiles, TrainingData

if TYPE_CHECKING:
    from earthadapt.methods.networks import TrainedModel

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
    notes: Mapping[str, Any] = field(default_factory=dict)  # of the run's record, if it has one
    # All that has been learnt from `data`, by name. An exported model has this in place of tiles.
    fitted: dict[str, Arrays] = field(default_factory=dict)

    def earlier_choice(self, name: str) -> Any:
        """Return what the run's record has chosen, or the median of its folds', or else None."""
        return self.notes[name] if name in self.notes else median_over_folds(self.job, name)

    def fit_once(self, name: str, fit: Callable[[], Arrays]) -> Arrays:
        """Return the arrays of this name in `fitted`, which `fit` gives if they are not there."""
        if name not in self.fitted:
            self.fitted[name] = fit()
        return self.fitted[name]

    def cached_fit(self, name: str, fit: Callable[[], Arrays]) -> Arrays:
        """As `fit_once`, and cached in scratch/models. A missing or damaged file is rewritten."""
        return self.fit_once(name, lambda: self._read_or_fit(name, fit))

    def _read_or_fit(self, name: str, fit: Callable[[], Arrays]) -> Arrays:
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
    network: "TrainedModel | None" = None
    notes: dict[str, Any] = field(default_factory=dict)  # added to the record's provenance
    # Called after each test split, and added to the record's summary of it.
    describe_split: Callable[[], dict[str, Any]] = dict
    # The batch size, if a prediction depends on the other tiles of its batch.
    adapts_to: int = 0
    # Adapts to the tiles at the first indices, and predicts those at the second.
    predict_after: Callable[[Tiles, np.ndarray, np.ndarray], np.ndarray] | None = None
    explain: Callable[[Tiles], Explained] | None = None
    shuffled: Callable[[Tiles], Iterable[Shuffled]] | None = None
    reads_positions: bool = False  # it holds those of the training plots, and learns from near ones
    # For an export: fit what is otherwise fitted on demand, and keep these of the labelled tiles.
    finish_fitting: Callable[[], object] = dict
    reads_training: tuple[str, ...] = ()

    def predict_all(self, tiles: Tiles) -> np.ndarray:
        """Return predictions that are shaped like labels, in the tiles' order."""
        indices, values = zip(*self.predict(tiles), strict=True)
        return np.concatenate(values)[np.argsort(np.concatenate(indices))]

    def provenance(self, job: Job) -> dict[str, Any]:
        """Return what a record says of how it was made."""
        if not self.network:
            return provenance(job, "cpu") | self.notes
        return provenance(job, self.network.device_name) | self.network.notes() | self.notes


def select_arrays(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays that are named `prefix.name`, by that name."""
    start = f"{prefix}."
    return {key.removeprefix(start): a for key, a in arrays.items() if key.startswith(start)}


def prefix_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    return {f"{prefix}.{name}": values for name, values in arrays.items()}
