"""Each tested plot's label and prediction, in the user's own terms."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.results import Results
from earthadapt.runtime.text import as_cell
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.splits import SPATIAL_CV
from earthadapt.tiles.store import TileStore


def in_its_units(values: np.ndarray, label: StoredModality) -> np.ndarray:
    values = values.astype(np.float64)
    return 10**values - 1 if label.encodes == LOGARITHM else values


def observed_and_predicted(columns: Columns, label: StoredModality) -> list[np.ndarray]:
    """Return numbers in the label's units, or the positions of classes."""
    pair = columns["label"], columns["prediction"]
    if label.categorical:
        return [each.argmax(axis=1) for each in pair]
    return [in_its_units(each[:, 0], label) for each in pair]


def predictions_table(results: Results, stores: Mapping[str, TileStore]) -> pd.DataFrame:
    """Return the rows of predictions.csv, for each method at its largest budget."""
    by_budget = sorted(results.records, key=lambda run: run.budget)
    largest = set({run._replace(budget=0): run for run in by_budget}.values())
    ids = {task: store.ids() for task, store in stores.items()}
    parts = []
    for run, record in results.records.items():
        if run.task not in stores or run not in largest:
            continue
        splits, label = results.splits[run.task], stores[run.task].label
        for split in splits.test_splits:
            rows, folds = record.splits[split]["row"], splits.folds
            names = {name: getattr(run, name) for name in ("task", "method", "encoder", "seed")}
            observed, predicted = observed_and_predicted(record.splits[split], label)
            columns = {
                "split": split,
                "row": ids[run.task][rows],
                "lon": splits.lon[rows],
                "lat": splits.lat[rows],
                "fold": folds + 1 if split == SPATIAL_CV and folds is not None else "",
                "observed": _as_text(observed, label, digits=6 if label.encodes else 7),
                "predicted": _as_text(predicted, label, digits=7),
            }
            parts.append(pd.DataFrame(names | columns).astype({"fold": str}))
    return pd.concat(parts)


def _as_text(values: np.ndarray, label: StoredModality, digits: int) -> list[str]:
    """Stored labels have seven digits, and six when they come back from a logarithm."""
    if label.categorical:
        names = [as_cell(name) for name in label.bands]
        return [names[value] for value in values]
    return [f"{value:.{digits}g}" for value in values]
