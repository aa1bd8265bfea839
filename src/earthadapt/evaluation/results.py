"""All the records of a study, read together, for `scoring` and the report.

From them come scores.csv, and robustness.csv: the gap that each shift opens, and effective
robustness (Taori et al., arXiv:2007.00644).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from earthadapt.evaluation.metrics import score, spatial_blocks, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.settings import Gap, Run
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.tiles.shifts import ShiftedSet, read_shifted_sets
from earthadapt.tiles.splits import SPATIAL_CV, Splits

MIN_LINE_POINTS = 3  # to fit a line through
REFITS = 1000  # for the line's confidence band, as in EarthShift
BAND_SEED = 42  # likewise


@dataclass(frozen=True)
class Results:
    """Every run's record and its path, and by task the splits and the shifted test sets."""

    records: dict[Run, Record]
    paths: dict[Run, Path]
    splits: dict[str, Splits]
    shifted: dict[str, dict[str, ShiftedSet]] = field(default_factory=dict)

    @classmethod
    def read(cls, runs: Sequence[Run], inputs: Mapping[str, Path]) -> Self:
        """Read the runs' records, splits and shifts from a job's input files."""
        paths = {run: inputs[f"record {run.slot}"] for run in runs}
        tasks = dict.fromkeys(run.task for run in runs)
        labels: dict[tuple[str, str], np.ndarray] = {}
        records = {}
        for run, path in paths.items():
            records[run] = Record.read(path)
            for split, columns in records[run].splits.items():
                # The runs of a task share one array of labels, which halves the memory.
                shared = labels.setdefault((run.task, split), columns.get("label", columns["row"]))
                if "label" in columns and np.array_equal(shared, columns["label"]):
                    columns["label"] = shared
        return cls(
            records=records,
            paths=paths,
            splits={task: Splits.read(inputs[f"splits {task}"]) for task in tasks},
            shifted={task: read_shifted_sets(inputs.get(f"shifts {task}")) for task in tasks},
        )

    def test_sets(self, task: str) -> list[str]:
        return list(dict.fromkeys([*self.splits[task].test_splits, *self.shifted.get(task, ())]))

    def blocks(self, task: str, test_set: str, degrees: float) -> np.ndarray:
        """Return each test tile's block for the bootstrap. Cross-validation has its own blocks."""
        splits = self.splits[task]
        shifted = self.shifted.get(task, {}).get(test_set)
        if shifted and not shifted.split:  # its tiles are another store's
            return spatial_blocks(shifted.lon, shifted.lat, degrees)
        split = shifted.split if shifted and shifted.split else test_set
        if split == SPATIAL_CV and splits.blocks is not None:
            return splits.blocks
        rows = splits.rows[split]
        return spatial_blocks(splits.lon[rows], splits.lat[rows], degrees)

    def scores(self) -> pd.DataFrame:
        """Return the rows of scores.csv: every metric of every run on every test set."""
        rows = [
            (*run, split, name, score(metric, columns))
            for run, record in self.records.items()
            for split, columns in record.splits.items()
            for name, metric in task_metrics(record.task_kind).items()
        ]
        return pd.DataFrame(rows, columns=[*Run._fields, "split", "metric", "value"])


def robustness(scores: pd.DataFrame, gaps: Sequence[Gap]) -> pd.DataFrame:
    """Compute the rows of robustness.csv from those of scores.csv.

    `id` and `ood` are the scores in and out of distribution, as means over seeds. For each shift
    and method, a line predicts `ood` from `id`. Effective robustness is a point's height above it.
    """
    rows = []
    for gap in gaps:
        matches = scores[["task", "metric", "budget"]] == [gap.task, gap.metric, FULL_BUDGET]
        selected = scores[matches.all(axis=1)]
        for (encoder, method), runs in selected.groupby(["encoder", "method"], sort=False):
            means = runs.groupby("split")["value"].mean()
            rows.append((gap.shift, gap.title, encoder, method, *means[[gap.inside, gap.outside]]))
    columns = ["shift", "task", "encoder", "method", "id", "ood"]
    table = pd.DataFrame(rows, columns=columns).astype({"id": float, "ood": float})
    table = table.assign(gap=table["id"] - table["ood"], effective_robustness=nan)
    for _, points in table.dropna(subset="gap").groupby(["shift", "method"]):
        slope, intercept = fit_line(points["id"].to_numpy(), points["ood"].to_numpy())
        expected = slope * points["id"] + intercept
        table.loc[points.index, "effective_robustness"] = points["ood"] - expected
    return table


def fit_line(inside: np.ndarray, outside: np.ndarray) -> tuple[float, float]:
    """Return the least-squares slope and intercept. NaN with too few points, or a constant x."""
    if len(inside) < MIN_LINE_POINTS or np.ptp(inside) < 1e-12:
        return nan, nan
    centred = inside - inside.mean()
    slope = centred @ outside / (centred @ centred)
    return float(slope), float(outside.mean() - slope * inside.mean())


def line_band(inside: np.ndarray, outside: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return the line's 95% band, of shape (2, len(at)), from refits on resampled points."""
    draws = np.random.default_rng(BAND_SEED).integers(len(inside), size=(REFITS, len(inside)))
    slopes, intercepts = np.array([fit_line(inside[d], outside[d]) for d in draws]).T
    return np.nanpercentile(np.outer(slopes, at) + intercepts[:, None], [2.5, 97.5], axis=0)
