"""The job that runs one method on the test splits, and keeps a record of each tile."""

import numpy as np

from earthadapt.evaluation.records import Columns, Record, tile_columns
from earthadapt.evaluation.residuals import ResidualBins, bin_width
from earthadapt.methods.interface import Context, Predictor
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance
from earthadapt.study.run_settings import MethodSettings
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.training_data import TrainingData


def make_record(job: Job, predictor: str, method: MethodSettings, budget: int, seed: int) -> None:
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    context = Context(job, TrainingData.of(store, splits, budget), seed)
    ready: Predictor = load(predictor)(method, context)
    results, summaries = {}, {}
    label_std = context.data.statistics[LABEL].std[0]
    for split in splits.test_splits:
        residuals = ResidualBins(bin_width(label_std)) if store.label.per_pixel else None
        results[split] = _evaluate(job, ready, store, split, splits.rows[split], residuals)
        summaries[split] = ready.describe_split() | (
            {"residuals": residuals.rows()} if residuals else {}
        )
    notes = provenance(job, ready.device) | ready.notes
    Record(store.task_kind, results, notes, summaries).write(job.output)


def _evaluate(
    job: Job,
    predictor: Predictor,
    store: TileStore,
    split: str,
    rows: np.ndarray,
    residuals: ResidualBins | None,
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
        done += len(positions)
        job.progress(done, len(rows), f"{split} tile")
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(columns["row"])
    if not np.array_equal(columns["row"][order], rows):
        raise RuntimeError(f"the method did not predict each tile of {split} exactly once")
    return {name: values[order] for name, values in columns.items()}
