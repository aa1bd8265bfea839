"""The job that writes a study's tables of results, from the records of all its runs.

It writes scores.csv, tests.csv and claims.csv. A study with the user's own points also gets
predictions.csv, one with regions regions.csv, one with shifts robustness.csv, one with a sweep
validation.csv, and one with `local_labels` few_shot.csv. A dvc.yaml beside them lets DVC compare
the main scores of two commits.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import ResampledScores
from earthadapt.evaluation.comparisons import compare, judge_claims, power_warnings
from earthadapt.evaluation.conformal import calibrate_interval, validated_outputs
from earthadapt.evaluation.few_shot_scores import few_shot_details, few_shot_table
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.results import Results, robustness
from earthadapt.evaluation.settings import FEW_SHOT_ROLE, Bootstrap, Comparison, Gap, Roles, Run
from earthadapt.evaluation.sweeps import validation_scores
from earthadapt.runtime import locations
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import escape_cell
from earthadapt.tiles.modality import LOGARITHM, StoredModality
from earthadapt.tiles.splits import SPATIAL_CV

DVC_YAML = """\
# Written by earthadapt, for `dvc metrics diff` and `dvc plots show`.
metrics: [metrics.json]
plots:
  - metrics.csv: {{template: bar_horizontal, x: score, y: run, title: "{study}"}}
"""

Bounds = tuple[float, float] | None


def write_scores(
    job: Job,
    study: str,
    runs: Sequence[Run],
    comparisons: Mapping[str, Comparison],
    bootstrap: Bootstrap,
    gaps: Sequence[Gap],
    roles: Roles,
    own_tasks: Mapping[str, Bounds],
    development: Sequence[str],
) -> None:
    """Write the study's tables. An earlier run's table that no longer applies is deleted.

    `own_tasks` are those from the user's file, each with its label's stated bounds.
    """
    results = Results.read(runs, job.inputs)
    resampled = ResampledScores(results, bootstrap)
    tests = compare(results, comparisons, resampled, partial(job.progress, unit="test"))
    scores, regions = results.scores(), results.scores_by_region()
    claims = judge_claims(runs, results.test_sets, roles, resampled)
    details = few_shot_details(job.inputs, development)
    few_shot_file, details_file = locations.few_shot_files(study)
    tables = {
        few_shot_file: few_shot_table(details),
        details_file: details.assign(region=details["region"].map(escape_cell)),
        locations.scores_file(study): scores,
        locations.tests_file(study): tests,
        locations.claims_file(study): claims,
        locations.regions_file(study): regions.assign(region=regions["region"].map(escape_cell)),
        locations.predictions_file(study): _predictions_table(results, own_tasks),
        locations.robustness_file(study): robustness(scores, gaps),
        locations.validation_file(study): (validation := validation_scores(job.inputs)),
    }
    applies = {
        **dict.fromkeys(
            (few_shot_file, details_file), any(r.startswith(FEW_SHOT_ROLE) for r in job.inputs)
        ),
        locations.regions_file(study): results.regions,
        locations.predictions_file(study): own_tasks,
        locations.robustness_file(study): gaps,
        locations.validation_file(study): len(validation),
    }
    for destination, table in tables.items():
        if not applies.get(destination, True):
            destination.unlink(missing_ok=True)
            continue
        digits = "%.12g" if "lon" in table else "%.9g"
        table.to_csv(job.staged(destination), index=False, float_format=digits, lineterminator="\n")
    _write_dvc_files(job, study, scores)
    for sentence in power_warnings(tests):
        job.log.info(sentence)


def _write_dvc_files(job: Job, study: str, scores: pd.DataFrame) -> None:
    """Write each task's main metric at the largest budget, as a mean over the seeds."""
    is_main = scores["metric"] == scores.groupby("task")["metric"].transform("first")
    main = scores[is_main & (scores["budget"] == scores["budget"].max())]
    means = main.groupby(["task", "split", "encoder", "method", "metric"])["value"].mean()
    means = means.dropna().round(4).set_axis(list(map(".".join, means.dropna().index)))
    pipeline, metrics, plot = map(job.staged, locations.dvc_files(study))
    pipeline.write_text(DVC_YAML.format(study=study), "utf-8")
    metrics.write_text(json.dumps(means.to_dict(), indent=1) + "\n", "utf-8")
    means.rename("score").to_csv(plot, index_label="run", lineterminator="\n")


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


def _predictions_table(results: Results, tasks: Mapping[str, Bounds]) -> pd.DataFrame:
    """Return the rows of predictions.csv: every tested point, by each method's largest budget."""
    by_budget = sorted(results.records, key=lambda run: run.budget)
    largest = set({run._replace(budget=0): run for run in by_budget}.values())
    points = results.points
    parts = []
    for run, record in results.records.items():
        if run.task not in tasks or run not in largest:
            continue
        splits = results.splits[run.task]
        label = points[run.task].label(record.task_kind)
        interval = calibrate_interval(record, splits, label, tasks[run.task])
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
            if interval and splits.folds is not None:
                for name, values in validated_outputs(
                    record, split, splits.folds, interval
                ).items():
                    columns[name] = _as_text(to_label_units(values, label), label, digits=7)
            if label.categorical:
                probabilities = record.splits[split]["prediction"].T.astype(float).round(6)
                columns |= {f"p({c})": p for c, p in zip(label.bands, probabilities, strict=True)}
            parts.append(pd.DataFrame(names | columns).astype({"fold": str}))
    return pd.concat(parts) if parts else pd.DataFrame()


def _as_text(values: np.ndarray, label: StoredModality, digits: int) -> list[str]:
    """Format class names, or numbers. A float32 has seven digits, and six after a logarithm."""
    if label.categorical:
        names = [escape_cell(name) for name in label.bands]
        return [names[value] for value in values]
    return ["" if np.isnan(value) else f"{value:.{digits}g}" for value in values]
