"""The files that evaluation writes: each run's `Record`, and the report's `ExampleTiles`.

A record has a row for each test tile, with enough to compute every metric and its bootstrap. So the
scores and the report need neither the tiles nor a model.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import tile_moments

FORMAT, FORMAT_VERSION = "record", 1
EXAMPLES_FORMAT, EXAMPLES_FORMAT_VERSION = "examples file", 1
RESIDUAL_STEPS = 10  # bins of residuals in the width of one bin of labels

Columns = dict[str, np.ndarray]  # each has one row per tile


@dataclass(frozen=True)
class Record:
    """One run's results. Each split has the `tile_columns`, and each tile's `row` in the store."""

    task_kind: str
    splits: dict[str, Columns]
    provenance: dict[str, Any]
    # By split: `reconstruction` scores, and for maps `residuals` in bins of the label.
    summaries: dict[str, dict[str, Any]] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        header = {
            "task_kind": self.task_kind,
            "columns": {split: list(columns) for split, columns in self.splits.items()},
            "provenance": self.provenance,
            "summaries": self.summaries,
        }
        arrays = {
            f"{split}.{name}": values
            for split, columns in self.splits.items()
            for name, values in columns.items()
        }
        write_archive(path, FORMAT, FORMAT_VERSION, header, arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        splits = {
            split: {name: arrays[f"{split}.{name}"] for name in names}
            for split, names in header["columns"].items()
        }
        return cls(header["task_kind"], splits, header["provenance"], header.get("summaries", {}))


def tile_columns(labels: np.ndarray, predictions: np.ndarray) -> Columns:
    """Return a record's columns. Both arrays are (tiles, outputs) or (tiles, outputs, H, W).

    A tile task's values are stored as they are. Maps are reduced to the sums that metrics need.
    """
    if labels.ndim == 2:
        return {"label": labels, "prediction": predictions.astype(np.float32)}
    return (class_counts if labels.shape[1] > 1 else regression_sums)(labels, predictions)


def concatenate(parts: list[Columns]) -> Columns:
    """Join the columns of batches or folds, sorted by the tiles' rows in the store."""
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(columns["row"])
    return {name: values[order] for name, values in columns.items()}


def class_counts(labels: np.ndarray, predictions: np.ndarray) -> Columns:
    """Return the diagonal and both margins of each tile's confusion matrix: (tiles, classes)."""
    tiles, classes = labels.shape[:2]
    truth = labels.reshape(tiles, classes, -1) == 1
    chosen = predictions.argmax(axis=1).reshape(tiles, 1, -1) == np.arange(classes)[:, None]
    chosen &= truth.any(axis=1, keepdims=True)  # ignored pixels count for nothing
    counted = {"hits": truth & chosen, "labelled": truth, "chosen": chosen}
    return {name: mask.sum(axis=2) for name, mask in counted.items()}


def regression_sums(labels: np.ndarray, predictions: np.ndarray) -> Columns:
    """Return what R² and RMSE need of each tile's labelled pixels, as columns of (tiles,)."""
    count, mean, squared_deviation = tile_moments(labels)[:, 0].T
    errors = np.where(np.isfinite(labels), predictions.astype(np.float64) - labels, 0)
    return {
        "count": count,
        "label_mean": mean,
        "label_squared_deviation": squared_deviation,
        "squared_error": (errors**2).reshape(len(errors), -1).sum(axis=1),
    }


def bin_width(label_std: float) -> float:
    """Return a width for `ResidualBins`: a power of ten, so that a figure can merge the bins."""
    return float(10 ** np.floor(np.log10(label_std / 2)))


class ResidualBins:
    """Accumulates the pixels' residuals in bins of the label and, if `counted`, a histogram."""

    def __init__(self, width: float, counted: bool = False) -> None:
        self._width, self._counted = width, counted
        self._counts: Counter[tuple[float, float]] = Counter()
        self._sums: dict[int, np.ndarray] = {}

    def add(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        labelled = np.isfinite(labels)
        truth = labels[labelled].astype(np.float64)
        residuals = predictions[labelled] - truth
        bins, members = np.unique(np.floor(truth / self._width), return_inverse=True)
        sums = [np.bincount(members, residuals**power, len(bins)) for power in (0, 1, 2)]
        for number, row in zip(bins, np.transpose(sums), strict=True):
            self._sums[int(number)] = self._sums.get(int(number), 0) + row
        if self._counted:
            # These bins include their upper edge, and 0 stands alone, so either rule can be drawn.
            centres = np.where(truth == 0, 0, np.ceil(truth / self._width) - 0.5)
            steps = np.round(RESIDUAL_STEPS * residuals / self._width) / RESIDUAL_STEPS
            self._counts.update(zip(centres.tolist(), steps.tolist(), strict=True))

    def summary(self) -> dict[str, list[list[float]]]:
        """Return `residuals` (see `rows`), and `residual_counts` as [label, residual, count]."""
        counts = [
            [float(f"{label * self._width:.7g}"), float(f"{residual * self._width:.7g}"), count]
            for (label, residual), count in sorted(self._counts.items())
        ]
        return {"residuals": self.rows()} | ({"residual_counts": counts} if self._counted else {})

    def rows(self) -> list[list[float]]:
        """Return each bin's centre, count, sum of residuals and sum of squared residuals."""
        return [
            [float(f"{value:.7g}") for value in ((number + 0.5) * self._width, *sums)]
            for number, sums in sorted(self._sums.items())
        ]


@dataclass(frozen=True)
class ExampleTiles:
    """A few test tiles with their reconstructions, stored so that the figure needs no model.

    A modality is (tiles, up to 3 bands, H, W) in source units, or (tiles, H, W) of class indices.
    A label that is a map comes last, as (tiles, outputs, H, W) with the network's prediction.
    """

    rows: np.ndarray
    modalities: list[StoredModality]
    observed: dict[str, np.ndarray]
    reconstructed: dict[str, np.ndarray]

    def write(self, path: Path) -> None:
        header = {"modalities": [modality.to_json() for modality in self.modalities]}
        arrays = {"rows": self.rows}
        arrays |= {f"observed.{name}": values for name, values in self.observed.items()}
        arrays |= {f"reconstructed.{name}": values for name, values in self.reconstructed.items()}
        write_archive(path, EXAMPLES_FORMAT, EXAMPLES_FORMAT_VERSION, header, arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, EXAMPLES_FORMAT, EXAMPLES_FORMAT_VERSION)
        modalities = [StoredModality.from_json(fields) for fields in header["modalities"]]
        observed, reconstructed = (
            {modality.name: arrays[f"{part}.{modality.name}"] for modality in modalities}
            for part in ("observed", "reconstructed")
        )
        return cls(arrays["rows"], modalities, observed, reconstructed)
