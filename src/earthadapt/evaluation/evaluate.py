"""What a run is tested on. A test set is a store, rows of it, and perhaps a view of them.

How much a model's error on a test fold grows when a layer is shuffled among the tiles.

The job that runs one method on the test splits, and keeps a record of each tile.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from earthadapt.evaluation.records import Columns, Record, ResidualBins, bin_width, tile_columns
from earthadapt.methods.interface import Context, Predictor
from earthadapt.methods.settings import MethodSettings
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job, Work, numbered_inputs
from earthadapt.runtime.provenance import provenance
from earthadapt.tiles.shifts import read_shifted
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Statistics, Tiles, TrainingData, ViewedStore


class TestSet(NamedTuple):
    store: TileStore | ViewedStore
    rows: np.ndarray
    by_folds: bool  # a refit has learnt from these tiles, so each fold tests its own


def test_sets(
    inputs: Mapping[str, Path], store: TileStore, splits: Splits, statistics: Statistics
) -> dict[str, TestSet]:
    """Return a run's test sets by name. A fold gets only those that are tested by folds."""
    sets = {
        name: TestSet(store, splits.rows[name], name == SPATIAL_CV) for name in splits.test_splits
    }
    for name, each in read_shifted(inputs.get("shifts")).items():
        if each.split in splits.rows:
            viewed = ViewedStore(store, store, each.view, (statistics, statistics))
            sets[name] = TestSet(viewed, splits.rows[each.split], each.split == SPATIAL_CV)
        elif other := inputs.get(f"tiles {name}"):
            viewed = ViewedStore(store, TileStore(other), each.view, (statistics, each.statistics))
            sets[name] = TestSet(viewed, each.rows, by_folds=False)
    return sets


MOST_TILES = 2000


def importance(predictor: Predictor, store: TileStore, rows: np.ndarray) -> dict[str, Any]:
    """Return the fold's size, its mean error, and rows of a layer, a band and the error then."""
    assert predictor.shuffled and predictor.explain
    sample = rows[:: -(-len(rows) // MOST_TILES)]
    tiles, labels = Tiles(store, sample), store.read_labels(sample)

    def error(predictions: np.ndarray, positions: np.ndarray | slice) -> float:
        if store.kind.has_one_class:
            return float(np.mean(predictions.argmax(axis=1) != labels[positions].argmax(axis=1)))
        return float(np.mean((predictions - labels[positions]) ** 2))

    return {
        "tiles": len(rows),
        "error": error(predictor.explain(tiles).predictions, slice(None)),
        "shuffled": [
            [each.layer, each.band, error(each.predictions, each.positions)]
            for each in predictor.shuffled(tiles)
        ],
    }


def rises_by_fold(folds: Sequence[dict[str, Any]]) -> dict[tuple[str, str], list[float]]:
    """Return, by layer and band, how much each fold's error rose."""
    rises: dict[tuple[str, str], list[float]] = {}
    for fold in folds:
        for layer, band, error in fold["shuffled"]:
            rises.setdefault((layer, band), []).append(error - fold["error"])
    return rises


def make_record(
    job: Job,
    predictor: str,
    method: MethodSettings,
    budget: int,
    seed: int,
    authors_scores: bool = False,
    count_residuals: bool = False,
) -> None:
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    data = training_data(job.inputs, budget)
    is_refit = splits.folds is not None
    context = Context(job, data, seed, authors_scores, job.key if is_refit else "")
    ready: Predictor = load(predictor)(method, context)
    results, summaries = {}, {}
    label_std = context.data.statistics[LABEL].std[0]
    mapped = store.kind.is_regression and store.kind.per_pixel
    for name, test in test_sets(job.inputs, store, splits, context.data.statistics).items():
        if test.by_folds and numbered_inputs(job.inputs, "fold"):
            folds = [Record.read(path) for path in numbered_inputs(job.inputs, "fold")]
            results[name], summaries[name] = _pooled(folds, name)
            continue
        residuals = ResidualBins(bin_width(label_std), count_residuals) if mapped else None
        results[name] = _evaluate(
            job, ready, test.store, name, test.rows, residuals, SPATIAL_CV in splits.rows
        )
        summaries[name] = ready.describe_split() | (residuals.summary() if residuals else {})
        if ready.shuffled and name == SPATIAL_CV:
            summaries[name]["importance"] = importance(ready, store, test.rows)
    notes = provenance(job, ready.device) | ready.notes
    Record(store.task_kind, results, notes, summaries).write(job.output)


def training_data(inputs: Mapping[str, Path], budget: int) -> TrainingData:
    """Return what a method learns from: in cross-validation, all plots outside the test fold."""
    store, splits = TileStore(inputs["tiles"]), Splits.read(inputs["splits"])
    if "checkpoint" in inputs or SPATIAL_CV not in splits.rows:
        return TrainingData.of(store, splits, budget)
    whole = Splits.read(inputs["whole splits"]) if "whole splits" in inputs else splits
    return TrainingData.outside_the_test(store, splits, whole, budget)


def _pooled(folds: list[Record], split: str) -> tuple[Columns, dict[str, Any]]:
    """Pool the folds, so that each tile is predicted by the one that did not learn from it."""
    described = [fold.summaries[split] for fold in folds]
    scores = defaultdict(list)
    for each in described:
        for modality, score in each.get("reconstruction", {}).items():
            scores[modality].append(score)
    summary = {
        "reconstruction": {modality: fmean(values) for modality, values in scores.items()},
        "residuals": [row for each in described for row in each.get("residuals", ())],
    }
    if "residual_counts" in described[0]:
        summary["residual_counts"] = [row for each in described for row in each["residual_counts"]]
    if "importance" in described[0]:
        summary["importance"] = [each["importance"] for each in described]
    return _by_row([fold.splits[split] for fold in folds]), summary


def _by_row(parts: list[Columns]) -> Columns:
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(columns["row"])
    return {name: values[order] for name, values in columns.items()}


def _sampled_errors(rows: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the error at one labelled pixel of each map. Every method gets the same pixel."""
    errors = (predictions - labels).reshape(len(rows), -1)
    pairs = zip(rows, errors, strict=True)
    return np.array([np.random.default_rng(row).choice(e[~np.isnan(e)]) for row, e in pairs])


def _evaluate(
    job: Job,
    predictor: Predictor,
    store: TileStore | ViewedStore,
    split: str,
    rows: np.ndarray,
    residuals: ResidualBins | None,
    for_intervals: bool,
) -> Columns:
    parts, done = [], 0
    for positions, predictions in predictor.predict(Tiles(store, rows)):
        if not np.isfinite(predictions).all():
            raise UserError(
                f"methods: some predictions on {split} are not finite. Lower the method's "
                "step_size or peak_rate."
            )
        labels = store.read_labels(rows[positions])
        parts.append({"row": rows[positions], **tile_columns(labels, predictions)})
        if residuals:
            residuals.add(labels, predictions)
        if residuals and for_intervals:
            parts[-1]["sampled_error"] = _sampled_errors(rows[positions], labels, predictions)
        done += len(positions)
        job.finished(Work.TESTING, len(positions))
        job.progress(done, len(rows), f"{split} tile")
    columns = _by_row(parts)
    if not np.array_equal(columns["row"], rows):
        raise RuntimeError(f"the method did not predict each tile of {split} exactly once")
    if predictor.explain and store.label.channels == 1:
        columns["spread"] = predictor.explain(Tiles(store, rows)).spread.astype(np.float32)
    return columns
