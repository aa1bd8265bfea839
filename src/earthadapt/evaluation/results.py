"""All the records of a study, read together, for `scoring` and the report.

From them come scores.csv, regions.csv, and robustness.csv: the gap that each shift opens, and
effective robustness (Taori et al., arXiv:2007.00644).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import nan
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from earthadapt.evaluation.metrics import metrics_of, score, spatial_blocks
from earthadapt.evaluation.records import Columns, Record
from earthadapt.evaluation.settings import SCORE_COLUMNS, Gap, Run
from earthadapt.labels.ledger import DROPPED, FAILED, read_ledger
from earthadapt.labels.point_set import Points
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.tiles.shifts import ShiftedSet, read_shifted_sets
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, MIN_TILES, RANDOM_TEST, SPATIAL_CV, Splits

MIN_LINE_POINTS = 3  # to fit a line through
REFITS = 1000  # for the line's confidence band, as in EarthShift
BAND_SEED = 42  # likewise


class Blocks(NamedTuple):
    """The block of each test tile, numbered from 0, and what the blocks are, in words."""

    numbers: np.ndarray
    description: str


@dataclass(frozen=True)
class Results:
    """Every run's record and its path, and by task the splits, shifted sets and points."""

    records: dict[Run, Record]
    paths: dict[Run, Path]
    splits: dict[str, Splits]
    shifted: dict[str, dict[str, ShiftedSet]] = field(default_factory=dict)
    points: dict[str, Points] = field(default_factory=dict)  # one for each of the store's tiles

    @classmethod
    def read(cls, runs: Sequence[Run], inputs: Mapping[str, Path]) -> Self:
        """Read the runs' records, splits, shifts and points from a job's input files."""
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
        splits = {task: Splits.read(inputs[f"splits {task}"]) for task in tasks}
        with_points = [task for task in tasks if f"points {task}" in inputs]
        return cls(
            records=records,
            paths=paths,
            splits=splits,
            shifted={task: read_shifted_sets(inputs.get(f"shifts {task}")) for task in tasks},
            points={t: _read_tiled_points(t, len(splits[t].lon), inputs) for t in with_points},
        )

    def test_sets(self, task: str) -> list[str]:
        return list(dict.fromkeys([*self.splits[task].test_splits, *self.shifted.get(task, ())]))

    @cached_property
    def regions(self) -> dict[str, dict[str, np.ndarray]]:
        """The rows of each region that is held out in turn, by name, for the tasks with some."""
        regions = {}
        for task, splits in self.splits.items():
            points = self.points.get(task)
            if splits.regions is not None:
                names = filter(None, np.unique(splits.regions).tolist())
                regions[task] = {name: np.flatnonzero(splits.regions == name) for name in names}
            elif points and points.regions is not None:
                rows = splits.rows[SPATIAL_CV]
                regions[task] = {
                    points.region_name(number): rows[points.regions[rows] == number]
                    for number in np.unique(points.regions[rows])
                }
        return regions

    def within(self, task: str, split: str, *regions: str) -> np.ndarray:
        """Return a mask of the split's tiles that lie in these regions."""
        members = np.concatenate([self.regions[task][name] for name in regions])
        return np.isin(self.splits[task].rows[split], members)

    def columns(self, run: Run, split: str, *regions: str) -> Columns:
        """Return a run's columns on a test set, or on its tiles in some regions."""
        kept = self.within(run.task, split, *regions) if regions else slice(None)
        return {name: values[kept] for name, values in self.records[run].splits[split].items()}

    def blocks(self, degrees: float, task: str, test_set: str, *regions: str) -> Blocks:
        """Return the test tiles' blocks for the bootstrap. Cross-validation has its own."""
        splits = self.splits[task]
        shifted = self.shifted.get(task, {}).get(test_set)
        if shifted and not shifted.split:  # its tiles are another store's
            lon, lat = shifted.lon, shifted.lat
        else:
            split = shifted.split if shifted and shifted.split else test_set
            kept = self.within(task, split, *regions) if regions else slice(None)
            # Without groups of its own, a region is one block of the folds, and is divided anew.
            if split == SPATIAL_CV and splits.blocks is not None and np.ptp(splits.blocks[kept]):
                numbers = np.unique(splits.blocks[kept], return_inverse=True)[1]
                return Blocks(numbers, f"the folds' {splits.block_description}")
            lon, lat = splits.lon[splits.rows[split][kept]], splits.lat[splits.rows[split][kept]]
        description = "single tiles" if np.isnan(lon).any() else f"{degrees:g}° blocks of tiles"
        return Blocks(spatial_blocks(lon, lat, degrees), description)

    def scores(self) -> pd.DataFrame:
        """Return the rows of scores.csv: every metric of every run on every test set."""
        rows = [
            row
            for run, record in self.records.items()
            for split in record.splits
            for row in self._score_rows(run, split)
        ]
        return pd.DataFrame(rows, columns=SCORE_COLUMNS)

    def scores_by_region(self) -> pd.DataFrame:
        """Return the rows of regions.csv: each region as held out, and its random test tiles."""
        rows = []
        for run in self.records:
            splits = self.splits[run.task]
            tested = (SPATIAL_CV,) if splits.regions is None else (RANDOM_TEST, GEOGRAPHIC_TEST)
            for split, region in product(tested, self.regions.get(run.task, ())):
                if self.within(run.task, split, region).sum() >= MIN_TILES:
                    rows += self._score_rows(run, split, region)
        return pd.DataFrame(rows, columns=[*SCORE_COLUMNS, "region"])

    def _score_rows(self, run: Run, split: str, *regions: str) -> list[tuple]:
        columns = self.columns(run, split, *regions)
        metrics = metrics_of(self.records[run].task_kind, columns).items()
        return [(*run, split, name, score(metric, columns), *regions) for name, metric in metrics]


def _read_tiled_points(task: str, tiles: int, inputs: Mapping[str, Path]) -> Points:
    """Return the points that got a tile, in the store's order, without opening the large store."""
    points = Points.read(inputs[f"points {task}"])
    if len(points) == tiles:
        return points
    ledger = read_ledger(inputs[f"ledger {task}"])
    lost = [entry.id for entry in ledger if entry.outcome in (DROPPED, FAILED)]
    return points.only(~np.isin(points.ids, lost))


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
