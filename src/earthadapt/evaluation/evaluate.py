"""The job that fits one method, predicts every test set, and writes the run's `Record`.

Under spatial cross-validation, each fold is such a job. A last one refits on all the tiles, and
takes its cross-validated results from the folds' records. Regions in turn are folds too.
A candidate of a sweep gets a record of the validation tiles alone.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from earthadapt.evaluation.records import (
    Columns,
    Record,
    ResidualBins,
    bin_width,
    concatenate,
    tile_columns,
)
from earthadapt.evaluation.sweeps import best_candidate, validation_records, validation_scores
from earthadapt.methods.interface import Context, Predictor
from earthadapt.methods.settings import AssimilationSettings, MethodSettings, PluginMethodSettings
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job, Work, numbered_inputs
from earthadapt.tiles.shifts import read_shifted_sets
from earthadapt.tiles.splits import SPATIAL_CV, VAL, Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import LabelledTiles, Statistics, Tiles, TrainingData, ViewedStore

MAX_IMPORTANCE_TILES = 2000


class TestSet(NamedTuple):
    """A test split, or a shifted set: some rows of a store."""

    store: TileStore | ViewedStore
    rows: np.ndarray
    by_folds: bool  # a refit has learnt from these tiles, so each fold tests its own


def make_record(
    job: Job,
    predictor: str,
    method: MethodSettings,
    budget: int,
    seed: int,
    authors_scores: bool = False,
    count_residuals: bool = False,
    candidates: Mapping[str, MethodSettings] | None = None,
) -> None:
    """Write the record of one run. `predictor` is the import path of the method's function.

    With the `candidates` of a sweep, the best on validation takes the place of `method`.
    """
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    data = read_training_data(job.inputs, budget)
    is_refit = splits.folds is not None
    context = Context(job, data, seed, authors_scores, record_key=job.key if is_refit else "")
    choice = {}
    if candidates:
        chosen = best_candidate(validation_scores(job.inputs))
        method, choice = candidates[chosen], {"candidate": chosen}
        context = replace(context, job=_with_folds_of(chosen, job, seed, is_refit))
        job.log.info(f"validation chose {chosen}")
    fitted: Predictor = load(predictor)(method, context)
    folds = [Record.read(path) for path in numbered_inputs(job.inputs, "fold")]
    label_std = data.statistics[LABEL].std[0]
    has_residuals = store.kind.is_regression and store.kind.per_pixel
    columns, summaries = {}, {}
    for name, test in test_sets(job.inputs, store, splits, data.statistics).items():
        if test.by_folds and folds:
            columns[name] = concatenate([fold.splits[name] for fold in folds])
            summaries[name] = _pool_summaries([fold.summaries[name] for fold in folds])
            continue
        residuals = ResidualBins(bin_width(label_std), count_residuals) if has_residuals else None
        columns[name] = _evaluate(job, fitted, name, test, residuals, SPATIAL_CV in splits.rows)
        summaries[name] = fitted.describe_split() | (residuals.summary() if residuals else {})
        if fitted.shuffled and name == SPATIAL_CV:
            summaries[name]["importance"] = _permutation_importance(fitted, store, test.rows)
    notes = fitted.provenance(job) | choice
    Record(store.task_kind, columns, notes, summaries).write(job.output)


def _with_folds_of(candidate: str, job: Job, seed: int, is_refit: bool) -> Job:
    """Return the job with the candidate's own folds, from which a refit takes its steps."""
    inputs = {role: path for role, path in job.inputs.items() if not role.startswith("fold ")}
    for run, paths in validation_records(job.inputs).items():
        if is_refit and (run.method, run.seed) == (candidate, seed):
            inputs |= {f"fold {number}": path for number, path in enumerate(paths)}
    return replace(job, inputs=inputs)


def make_validation_record(
    job: Job, predictor: str, method: MethodSettings, budget: int, seed: int
) -> None:
    """Write a candidate's record of the validation tiles. It is not fitted to them, even where the
    method that is tested will be."""
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    data = TrainingData.of(store, splits, budget)
    tested = TestSet(store, data.val.rows, by_folds=False)
    if isinstance(method, AssimilationSettings | PluginMethodSettings):
        # These may learn from `data.val`, so some of the training tiles stand in for it.
        rows = data.train.rows
        is_val = np.random.default_rng(0).permutation(len(rows)) < min(len(data.val), len(rows) / 2)
        train, val = LabelledTiles(store, rows[~is_val]), LabelledTiles(store, rows[is_val])
        data = replace(data, train=train, val=val)
    fitted: Predictor = load(predictor)(method, Context(job, data, seed, is_scored=False))
    columns = {VAL: _evaluate(job, fitted, VAL, tested, residuals=None, for_intervals=False)}
    Record(store.task_kind, columns, fitted.provenance(job)).write(job.output)


def read_training_data(inputs: Mapping[str, Path], budget: int) -> TrainingData:
    """Return the labelled tiles that a method learns from."""
    store, splits = TileStore(inputs["tiles"]), Splits.read(inputs["splits"])
    if "checkpoint" in inputs:
        return TrainingData.of(store, splits, budget)
    all_splits = Splits.read(inputs["whole splits"]) if "whole splits" in inputs else splits
    return TrainingData.for_baseline(store, splits, all_splits, budget)


def test_sets(
    inputs: Mapping[str, Path], store: TileStore, splits: Splits, statistics: Statistics
) -> dict[str, TestSet]:
    """Return a run's test sets by name. A fold gets only those that are tested by folds."""
    by_folds = splits.tested_by_folds
    sets = {
        name: TestSet(store, splits.rows[name], name == by_folds) for name in splits.test_splits
    }
    for name, shift in read_shifted_sets(inputs.get("shifts")).items():
        if shift.split in splits.rows:
            view = ViewedStore(store, store, shift.view, (statistics, statistics))
            sets[name] = TestSet(view, splits.rows[shift.split], shift.split == by_folds)
        elif other := inputs.get(f"tiles {name}"):
            view = ViewedStore(store, TileStore(other), shift.view, (statistics, shift.statistics))
            sets[name] = TestSet(view, shift.rows, by_folds=False)
    return sets


def _evaluate(
    job: Job,
    predictor: Predictor,
    name: str,
    test: TestSet,
    residuals: ResidualBins | None,
    for_intervals: bool,
) -> Columns:
    """Predict a test set, and return its columns. A map's errors are added to `residuals`."""
    batches = []
    done = 0
    for indices, predictions in predictor.predict(Tiles(test.store, test.rows)):
        if not np.isfinite(predictions).all():
            raise UserError(
                f"methods: some predictions on {name} are not finite. Lower the method's "
                "step_size or peak_rate."
            )
        rows = test.rows[indices]
        labels = test.store.read_labels(rows)
        batches.append({"row": rows, **tile_columns(labels, predictions)})
        if residuals:
            residuals.add(labels, predictions)
        if residuals and for_intervals:
            batches[-1]["sampled_error"] = _sample_errors(rows, labels, predictions)
        done += len(rows)
        job.finished(Work.TESTING, len(rows))
        job.progress(done, len(test.rows), f"{name} tile")
    columns = concatenate(batches)
    if not np.array_equal(columns["row"], test.rows):
        raise RuntimeError(f"the method did not predict each tile of {name} exactly once")
    if predictor.explain and test.store.label.channels == 1:
        spread = predictor.explain(Tiles(test.store, test.rows)).spread
        columns["spread"] = spread.astype(np.float32)
    return columns


def _sample_errors(rows: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the error at one labelled pixel of each map. Every method gets the same pixel."""
    errors = (predictions - labels).reshape(len(rows), -1)
    pairs = zip(rows, errors, strict=True)
    return np.array([np.random.default_rng(row).choice(e[~np.isnan(e)]) for row, e in pairs])


def _pool_summaries(folds: list[dict[str, Any]]) -> dict[str, Any]:
    """Average the folds' reconstruction scores, and collect the rest of their summaries."""
    scores = defaultdict(list)
    for fold in folds:
        for modality, score in fold.get("reconstruction", {}).items():
            scores[modality].append(score)
    summary = {
        "reconstruction": {modality: fmean(values) for modality, values in scores.items()},
        "residuals": [row for fold in folds for row in fold.get("residuals", ())],
    }
    if "residual_counts" in folds[0]:
        summary["residual_counts"] = [row for fold in folds for row in fold["residual_counts"]]
    if "importance" in folds[0]:
        summary["importance"] = [fold["importance"] for fold in folds]
    return summary


def _permutation_importance(predictor: Predictor, store: TileStore, rows: np.ndarray) -> dict:
    """Return a fold's size, its mean error, and `[layer, band, error]` with that band shuffled."""
    assert predictor.shuffled and predictor.explain
    sample = rows[:: ceil(len(rows) / MAX_IMPORTANCE_TILES)]
    tiles, labels = Tiles(store, sample), store.read_labels(sample)

    def mean_error(predictions: np.ndarray, labels: np.ndarray) -> float:
        if store.kind.has_one_class:
            return float(np.mean(predictions.argmax(axis=1) != labels.argmax(axis=1)))
        return float(np.mean((predictions - labels) ** 2))

    return {
        "tiles": len(rows),
        "error": mean_error(predictor.explain(tiles).predictions, labels),
        "shuffled": [
            [layer, band, mean_error(predictions, labels[indices])]
            for layer, band, indices, predictions in predictor.shuffled(tiles)
        ],
    }


def error_increases_by_fold(folds: Sequence[dict[str, Any]]) -> dict[tuple[str, str], list[float]]:
    """Return how much shuffling raised each fold's error, by (layer, band).

    `folds` is the `importance` in a record's summary. An empty band stands for the whole layer.
    """
    increases: dict[tuple[str, str], list[float]] = {}
    for fold in folds:
        for layer, band, error in fold["shuffled"]:
            increases.setdefault((layer, band), []).append(error - fold["error"])
    return increases
