"""Files of each released format, made once from the tiny study, open in every later release."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.jsonl import read_episodes
from earthadapt.evaluation.few_shot_scores import few_shot_details, few_shot_table
from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import ExampleTiles, Record, tile_columns
from earthadapt.labels.point_set import Points
from earthadapt.models.model import Checkpoint, Reconstruction
from earthadapt.runtime.errors import UserError
from earthadapt.sources.earth_engine.tile_files import read_tile
from earthadapt.storage.last_run import plan_with_results
from earthadapt.storage.manifests import digest_of_file, verify_checksum
from earthadapt.tiles.shifts import read_shifted_sets
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.summary import Summary
from tests.support.project import FIRST_FORMATS
from tests.support.tiny import plan_of, tiles_of


@pytest.mark.parametrize(
    ("kind", "expected"), [("pixel", 0.32270975), ("tile", 0.74766306), ("multilabel", 0.63307952)]
)
def test_records_give_their_scores(kind, expected):
    record = Record.read(FIRST_FORMATS / f"{kind}_record.npz")
    metric = task_metrics(record.task_kind)[main_metric(record.task_kind)]
    assert score(metric, record.splits["geographic_test"]) == pytest.approx(expected)


def test_a_checkpoint_gives_its_record_and_examples_from_its_store():
    store, splits = TileStore(FIRST_FORMATS / "tiles.nc"), Splits.read(FIRST_FORMATS / "splits.npz")
    checkpoint, record = (
        Checkpoint.read(FIRST_FORMATS / "jt.safetensors"),
        Record.read(FIRST_FORMATS / "pixel_record.npz"),
    )
    examples, model = ExampleTiles.read(FIRST_FORMATS / "examples.npz"), checkpoint.model({})
    assert checkpoint.digest == record.provenance["checkpoint"]["digest"]
    assert checkpoint.spec.modalities == store.modalities
    np.testing.assert_array_equal(
        splits.statistics(100)["image"].std, checkpoint.spec.statistics["image"].std
    )

    def features(rows):
        return model.encoder({"image": torch.from_numpy(store.read("image", rows))})

    rows = splits.rows["geographic_test"]
    predictions = model.head.predict(features(rows)).detach().numpy()
    for name, values in tile_columns(store.read_labels(rows), predictions).items():
        np.testing.assert_allclose(values, record.splits["geographic_test"][name], rtol=1e-4)
    logits = Reconstruction.from_checkpoint(checkpoint, model).decoder(features(examples.rows))[
        "cover"
    ]
    np.testing.assert_array_equal(logits.argmax(dim=1), examples.reconstructed["cover"])


def test_few_shot_scores_give_their_table():
    role = "few-shot fuel_moisture/none/trees/budget100-seed41"
    table = few_shot_table(few_shot_details({role: FIRST_FORMATS / "few_shot.npz"}, ()))
    table = table.query("split == 'spatial_cv'")
    assert table["labels"].tolist() == [10, 30, 100]
    np.testing.assert_allclose(table["after"], [0.178634921, 0.190397943, 0.254585064])


def test_an_imported_store_gives_its_splits_statistics_dates_and_summary():
    store, summary = (
        TileStore(FIRST_FORMATS / "imported.nc"),
        Summary.read(FIRST_FORMATS / "summary.npz"),
    )
    given = store.predefined_splits()
    assert given.rows["geographic_test"].tolist() == [9, 10, 11]
    assert given.budgets.tolist() == [5, 50, 100]
    assert np.isfinite(store.date).all()
    measured = np.nanmean(store.read("Sentinel2", given.rows["train"]), axis=(0, 2, 3))
    np.testing.assert_allclose(given.moments["Sentinel2"][-1, 0], measured, rtol=1e-5)
    assert summary.modalities == list(store.modalities.values())
    np.testing.assert_array_equal(summary.tile_labels, store.read_labels(np.arange(12)))


def test_points_give_the_labels_of_their_store_and_of_a_cross_validated_record():
    points, store = (
        Points.read(FIRST_FORMATS / "points.npz"),
        TileStore(FIRST_FORMATS / "point_tiles.nc"),
    )
    pooled = Record.read(FIRST_FORMATS / "folds_record.npz").splits["spatial_cv"]
    assert points.classes == store.label.bands == ("=hill farm", "low")
    assert [(entry.id, entry.cause) for entry in points.ledger] == [(5, "no value")]
    for labels in (store.read_labels(pooled["row"]), pooled["label"]):
        np.testing.assert_array_equal(labels.argmax(axis=1), points.labels)
    assert score(task_metrics("single_label")["accuracy"], pooled) == pytest.approx(19 / 23)
    splits = Splits.read(FIRST_FORMATS / "folds_splits.npz")
    assert set(splits.folds) == {0, 1}
    assert len(splits.blocks) == len(points)


def test_shifts_describe_the_test_sets_of_a_segmentation_record():
    sets, record = (
        read_shifted_sets(FIRST_FORMATS / "shifts.npz"),
        Record.read(FIRST_FORMATS / "segmentation_record.npz"),
    )
    assert (sets["coarse"].split, sets["coarse"].view.coarsen) == ("random_test", {"image": 2})
    other = sets["theirs"]
    assert other.view.classes == [0, -1, 2]
    assert other.statistics["image"].mean.shape == (3,)
    np.testing.assert_array_equal(other.rows, record.splits["theirs"]["row"])
    miou = score(task_metrics("segmentation")["miou"], record.splits["geographic_test"])
    assert miou == pytest.approx(0.7659499)


def test_an_archive_and_episodes_open(tmp_path):
    archive = Archive.unpack(FIRST_FORMATS / "archive.zip", tmp_path / "archive", with_labels=True)
    (entry,) = archive.entries
    assert entry.file == "s/2021-06-30_red.tif"
    assert archive.read(entry).values.item() == 0.25
    first, *others = read_episodes(FIRST_FORMATS / "episodes.gz")
    assert (first["question"], first["pass"], len(others)) == ("west", 1, 17)
    assert first["answer"]["direction"] == "no_significant_change"


def test_a_fetched_tile_keeps_its_grid_zeros_and_gaps():
    note, values = read_tile(FIRST_FORMATS / "earth_engine_tile.zst")
    assert note.grid == ("EPSG:32633", 500_000, 4_000_000, 2)
    assert (note.date, note.missing) == ("2020-07-01", {"Sentinel1": "no scene"})
    np.testing.assert_array_equal(values["ASTER_GDEM"], [[[0, 1.5], [np.nan, -3]]])


def test_newer_formats_are_refused_by_name(tmp_path):
    np.savez(
        tmp_path / "r.npz", header=np.bytes_(json.dumps({"format": "record", "format_version": 2}))
    )
    save_file({}, tmp_path / "c.safetensors", {"format_version": "2"})
    for reader, file in ((Record, "r.npz"), (Checkpoint, "c.safetensors")):
        with pytest.raises(UserError, match=f"{file}: .*format_version 2"):
            reader.read(tmp_path / file)


@pytest.mark.parametrize(
    ("read", "file"),
    [
        (Record.read, "pixel_record.npz"),
        (Checkpoint.read, "jt.safetensors"),
        (TileStore, "tiles.nc"),
    ],
)
def test_a_truncated_file_is_named(tmp_path, read, file):
    (tmp_path / file).write_bytes((FIRST_FORMATS / file).read_bytes()[:2000])
    with pytest.raises(UserError, match=f"{file}: not a readable"):
        read(tmp_path / file)


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.savez(tmp_path / "r.npz", header=np.array([{"any": "object"}]))
    with pytest.raises(UserError, match="not a readable record"):
        Record.read(tmp_path / "r.npz")


def test_manifests_checksums_and_the_note_of_the_last_run(tmp_path, monkeypatch):
    shutil.unpack_archive(FIRST_FORMATS / "folder_with_manifests.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    earlier, note = plan_with_results(plan_of(methods=["mean"], splits={"seed": 7}))
    assert "last finished run" in note
    files = [artifact.path for artifact in earlier.artifacts if artifact.path.exists()]
    assert len(files) == 4
    for file in files:
        assert verify_checksum(file).digest == digest_of_file(file)
    store = TileStore(tiles_of(earlier).path)
    assert np.nanmean(store.read_labels(np.arange(len(store)))) == pytest.approx(100, abs=10)
