"""The job that writes a study's tables of results, from the records of all its runs.

It writes scores.csv, tests.csv and claims.csv. A study with labelled points also gets
predictions.csv, and one with shifts gets robustness.csv.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.evaluation.comparisons import ResampledScores, compare, judge_claims, power_warnings
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.results import Results, robustness
from earthadapt.evaluation.settings import Bootstrap, Comparison, Gap, Roles, Run
from earthadapt.labels.ledger import DROPPED, FAILED, read_ledger
from earthadapt.labels.point_set import Points
from earthadapt.runtime import locations
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import escape_cell
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.splits import SPATIAL_CV


def write_scores(
    job: Job,
    study: str,
    runs: Sequence[Run],
    comparisons: Mapping[str, Comparison],
    bootstrap: Bootstrap,
    gaps: Sequence[Gap],
    roles: Roles,
) -> None:
    """Write the study's tables. An earlier run's table that no longer applies is deleted."""
    results = Results.read(runs, job.inputs)
    resampled = ResampledScores(results, bootstrap)
    tests = compare(results, comparisons, resampled, partial(job.progress, unit="test"))
    scores = results.scores()
    claims = judge_claims(runs, results.test_sets, roles, resampled, bootstrap)
    tables = {
        locations.scores_file(study): scores,
        locations.tests_file(study): tests,
        locations.claims_file(study): claims,
    }
    if any(role.startswith("points ") for role in job.inputs):
        tables[locations.predictions_file(study)] = _predictions_table(results, job.inputs)
    else:
        locations.predictions_file(study).unlink(missing_ok=True)
    if gaps:
        tables[locations.robustness_file(study)] = robustness(scores, gaps)
    else:
        locations.robustness_file(study).unlink(missing_ok=True)
    for destination, table in tables.items():
        digits = "%.12g" if "lon" in table else "%.9g"
        table.to_csv(job.staged(destination), index=False, float_format=digits, lineterminator="\n")
    for sentence in power_warnings(tests):
        job.log.info(sentence)


def to_label_units(values: np.ndarray, label: StoredModality) -> np.ndarray:
    """Convert values from the modelled scale, which may be a logarithm, to the label's units."""
    values = values.astype(np.float64)
    return 10**values - 1 if label.encodes == LOGARITHM else values


def observed_and_predicted(columns: Columns, label: StoredModality) -> list[np.ndarray]:
    """Return labels and predictions, each (tiles,): in the label's units, or as class indices."""
    pair = columns["label"], columns["prediction"]
    if label.categorical:
        return [values.argmax(axis=1) for values in pair]
    return [to_label_units(values[:, 0], label) for values in pair]


def _predictions_table(results: Results, inputs: Mapping[str, Path]) -> pd.DataFrame:
    """Return the rows of predictions.csv: every tested point, by each method's largest budget."""
    by_budget = sorted(results.records, key=lambda run: run.budget)
    largest = set({run._replace(budget=0): run for run in by_budget}.values())
    points = {
        task: _read_tiled_points(task, len(splits.lon), inputs)
        for task, splits in results.splits.items()
        if f"points {task}" in inputs
    }
    parts = []
    for run, record in results.records.items():
        if run.task not in points or run not in largest:
            continue
        splits = results.splits[run.task]
        label = points[run.task].label(record.task_kind)
        for split in splits.test_splits:
            rows = record.splits[split]["row"]
            names = {name: getattr(run, name) for name in ("task", "method", "encoder", "seed")}
            observed, predicted = observed_and_predicted(record.splits[split], label)
            folds = splits.folds if split == SPATIAL_CV else None
            columns = {
                "split": split,
                "row": points[run.task].ids[rows],
                "lon": splits.lon[rows],
                "lat": splits.lat[rows],
                "fold": "" if folds is None else folds + 1,
                "observed": _as_text(observed, label, digits=6 if label.encodes else 7),
                "predicted": _as_text(predicted, label, digits=7),
            }
            parts.append(pd.DataFrame(names | columns).astype({"fold": str}))
    return pd.concat(parts)


def _read_tiled_points(task: str, tiles: int, inputs: Mapping[str, Path]) -> Points:
    """Return the points that got a tile, in the store's order, without opening the large store."""
    points = Points.read(inputs[f"points {task}"])
    if len(points) == tiles:
        return points
    ledger = read_ledger(inputs[f"ledger {task}"])
    lost = [entry.id for entry in ledger if entry.outcome in (DROPPED, FAILED)]
    return points.only(~np.isin(points.ids, lost))


def _as_text(values: np.ndarray, label: StoredModality, digits: int) -> list[str]:
    """Format class names, or numbers. A float32 has seven digits, and six after a logarithm."""
    if label.categorical:
        names = [escape_cell(name) for name in label.bands]
        return [names[value] for value in values]
    return [f"{value:.{digits}g}" for value in values]
