"""What methods may and may not see."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.literal import literal_ttt_step
from earthadapt import geographic_batches
from earthadapt.evaluation.records import Record
from earthadapt.methods.features import non_location_modalities
from earthadapt.methods.interface import Context
from earthadapt.models.model import Checkpoint, Reconstruction
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.storage.manifests import manifest_file
from earthadapt.tiles import subset
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles, TrainingData
from tests.support.tiny import (
    OTHER_TASKS,
    build,
    changed_store,
    checkpoint_of,
    plan_of,
    record_of,
    splits_of,
    tiles_of,
)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mean", "trees", "lp", "ft", "ttt", "ttt_geo"])
def test_training_and_prediction_never_read_test_labels(tiny, monkeypatch, method):
    plan = plan_of(methods=[method])
    splits, read, rows_read = Splits.read(build(splits_of(plan))), TileStore._read_rows, set()

    def spying(self, name, rows):
        if name == "label":
            rows_read.update(rows.tolist())
        return read(self, name, rows)

    monkeypatch.setattr(TileStore, "_read_rows", spying)
    record = record_of(plan, method)
    for upstream in record.upstream:
        build(upstream)
    store = TileStore(tiles_of(plan).path)
    job = Job(method, record.key, record.input_paths, tiny / "unused", tiny, tiny / "unused")
    context = Context(job, TrainingData.of(store, splits, 100), seed=1)
    predictor = load(record.settings["predictor"])(record.settings["method"], context)
    for split in splits.test_splits:
        batches = list(predictor.predict(Tiles(store, splits.rows[split])))
        assert sum(len(indices) for indices, _ in batches) == len(splits.rows[split])
    allowed = {*splits.rows["train"], *splits.rows["val"]}
    assert rows_read <= allowed
    assert method == "mean" or rows_read


@pytest.mark.slow
def test_other_test_labels_leave_every_prediction_as_it_was(tiny):
    plan = plan_of(tasks=OTHER_TASKS)
    record, tiles = record_of(plan, "ttt_geo", "mean_height"), tiles_of(plan, "mean_height")
    before = Record.read(build(record))
    for path in plan.data_files - {tiles.path}:
        path.unlink(missing_ok=True)
    manifest_file(tiles.path).unlink()
    with changed_store(tiles.path, "copy.nc") as file:
        for columns in before.splits.values():
            file["label"][columns["row"]] = -1e6
    Path("copy.nc").replace(tiles.path)
    for split, columns in Record.read(build(record)).splits.items():
        assert (columns["label"] == -1e6).all()
        np.testing.assert_array_equal(columns["prediction"], before.splits[split]["prediction"])


def test_the_workflows_predictions_equal_the_literal_method(tiny):
    plan = plan_of(tasks=OTHER_TASKS, methods={"ttt_geo": {"step_size": 0.1}})
    record = Record.read(build(record_of(plan, "ttt_geo", "mean_height")))
    checkpoint = Checkpoint.read(checkpoint_of(plan, "jt", "mean_height").path)
    store, columns = TileStore(tiles_of(plan, "mean_height").path), record.splits["geographic_test"]
    for indices in geographic_batches(store.lon[columns["row"]], store.lat[columns["row"]], 8):
        rows = columns["row"][indices]
        batch = {name: torch.from_numpy(store.read(name, rows)) for name in store.modalities}
        targets = dict(batch)
        for name, shape in (("image", (-1, 1, 1)), ("rain", -1)):
            moments = checkpoint.spec.statistics[name]
            scaled = (batch[name].numpy() - moments.mean.reshape(shape)) / moments.std.reshape(
                shape
            )
            targets[name] = torch.from_numpy(scaled).float()
        model = checkpoint.model({})
        decoder = Reconstruction.from_checkpoint(checkpoint, model).decoder
        for _ in range(record.provenance["steps"]):
            literal_ttt_step(model.encoder, decoder, batch, targets, 0.1)
        expected = model.head.predict(model.encoder(batch)).detach()
        np.testing.assert_allclose(columns["prediction"][indices], expected, rtol=1e-5)


def test_trees_use_every_modality_but_location(tiny):
    store = TileStore(build(tiles_of(plan_of())))
    assert "location" in store.modalities
    assert [modality.name for modality in non_location_modalities(store.modalities)] == [
        "cover",
        "image",
        "rain",
    ]


def test_the_mean_baseline_predicts_its_budgets_mean(tiny):
    plan = plan_of(tasks=OTHER_TASKS, budgets=[50])
    record = Record.read(build(record_of(plan, "mean", "mean_height")))
    splits = Splits.read(splits_of(plan, "mean_height").path)
    rows = np.union1d(splits.training_rows(50), splits.validation_rows(50))
    mean = TileStore(tiles_of(plan, "mean_height").path).read_labels(rows).mean()
    np.testing.assert_allclose(record.splits["random_test"]["prediction"], mean, rtol=1e-6)


def test_a_store_too_large_for_memory_trains_to_the_same_weights(tiny, monkeypatch):
    artifact = checkpoint_of(plan_of(), "jt")
    in_memory = Checkpoint.read(build(artifact)).digest
    artifact.path.unlink()
    monkeypatch.setattr(subset, "MAX_CACHED_BYTES", 0)
    assert Checkpoint.read(build(artifact)).digest == in_memory


def test_jt_predicts_the_same_at_new_places_without_its_decoder(tiny, monkeypatch):
    plan = plan_of(methods=["jt"])
    record = record_of(plan, "jt")
    build(record)
    store, splits = TileStore(tiles_of(plan).path), Splits.read(splits_of(plan).path)
    job, data = Job.of_command("predict", record.input_paths), TrainingData.of(store, splits, 100)

    def predictions(is_scored):
        context = Context(job, data, seed=1, is_scored=is_scored)
        predictor = load(record.settings["predictor"])(record.settings["method"], context)
        batches = predictor.predict(Tiles(store, splits.rows["geographic_test"]))
        return np.concatenate([values for _, values in batches])

    with_decoder = predictions(is_scored=True)
    monkeypatch.delattr(Reconstruction, "from_checkpoint")
    np.testing.assert_array_equal(predictions(is_scored=False), with_decoder)
