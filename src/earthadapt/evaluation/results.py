"""A study's records and splits, read together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import spatial_blocks
from earthadapt.evaluation.metrics import metrics_of, score
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.runs import Run
from earthadapt.tiles.shifted_sets import ShiftedSet, read_shifted
from earthadapt.tiles.splits import SPATIAL_CV, Splits


@dataclass(frozen=True)
class Results:
    records: dict[Run, Record]
    paths: dict[Run, Path]
    splits: dict[str, Splits]
    shifted: dict[str, dict[str, ShiftedSet]] = field(default_factory=dict)  # by task

    @classmethod
    def read(cls, runs: Sequence[Run], inputs: Mapping[str, Path]) -> Self:
        paths = {run: inputs[f"record {run.slot}"] for run in runs}
        tasks = dict.fromkeys(run.task for run in runs)
        labels: dict[tuple[str, str], np.ndarray] = {}
        records = {}
        for run, path in paths.items():
            records[run] = Record.read(path)
            for split, columns in records[run].splits.items():
                # Every run of a task repeats them, and they are half of all the memory.
                known = labels.setdefault((run.task, split), columns.get("label", columns["row"]))
                if "label" in columns and np.array_equal(known, columns["label"]):
                    columns["label"] = known
        return cls(
            records=records,
            paths=paths,
            splits={task: Splits.read(inputs[f"splits {task}"]) for task in tasks},
            shifted={task: read_shifted(inputs.get(f"shifts {task}")) for task in tasks},
        )

    def test_sets(self, task: str) -> list[str]:
        return list(dict.fromkeys([*self.splits[task].test_splits, *self.shifted.get(task, ())]))

    def blocks(self, task: str, test_set: str, degrees: float) -> np.ndarray:
        """Each test tile's block for the bootstrap."""
        splits, shifted = self.splits[task], self.shifted.get(task, {}).get(test_set)
        if shifted and not shifted.split:
            return spatial_blocks(shifted.lon, shifted.lat, degrees)
        split = (shifted and shifted.split) or test_set
        if split == SPATIAL_CV and splits.blocks is not None:
            return splits.blocks
        rows = splits.rows[split]
        return spatial_blocks(splits.lon[rows], splits.lat[rows], degrees)

    def scores(self) -> pd.DataFrame:
        rows = [
            (*run, split, name, score(metric, columns))
            for run, record in self.records.items()
            for split, columns in record.splits.items()
            for name, metric in metrics_of(record.task_kind).items()
        ]
        return pd.DataFrame(rows, columns=[*Run._fields, "split", "metric", "value"])
