"""Segmentation, and the metrics of classes."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, jaccard_score
from torch.nn.functional import cross_entropy

from earthadapt.evaluation.metrics import score, task_metrics
from earthadapt.evaluation.records import Record, tile_columns
from earthadapt.models.model import Checkpoint, SegmentationLayers, SingleLabelHead
from tests.support.commands import earthadapt
from tests.support.reports import skip_rendering
from tests.support.tiny import build, checkpoint_of, plan_of, read_raster, record_of, tiles_of

IGNORED = -1


def segmenting(classes, **task):
    label = {"raster": "rasters/cover.tif", "classes": classes}
    return {"height": {"kind": "segmentation", "label": label, **task}}


def one_hot(classes, count):
    hits = np.stack([classes == code for code in range(count)], axis=1)
    return np.where(classes[:, None] == IGNORED, np.nan, hits).astype(np.float32)


@given(st.integers(0, 2**32), st.integers(2, 6))
def test_miou_is_scikit_learns_over_all_labelled_pixels_and_in_every_resample(seed, count):
    generator = np.random.default_rng(seed)
    classes = generator.integers(IGNORED, count - 1, (5, 3, 3))  # the last class never occurs
    classes[:, 0, 0] = 0
    predictions = generator.random((5, count, 3, 3)) * generator.choice([0, 1, 1], (count, 1, 1))
    columns = tile_columns(one_hot(classes, count), predictions)
    repeats = generator.integers(1, 4, (2, 5))
    for resample, weights in enumerate(repeats):
        truth, predicted = (x.repeat(weights, 0) for x in (classes, predictions.argmax(axis=1)))
        pair = truth[truth != IGNORED], predicted[truth != IGNORED]
        expected = {
            "miou": jaccard_score(*pair, average="macro"),
            "accuracy": accuracy_score(*pair),
            "f1": f1_score(*pair, average="macro"),
        }
        metrics = task_metrics("segmentation").items()
        scores = {
            name: metric(columns, repeats.astype(float))[resample] for name, metric in metrics
        }
        assert scores == pytest.approx(expected)


def test_miou_pools_the_tiles_and_is_no_mean_of_theirs():
    classes = np.array([[[0, 0, 0, 1]], [[1, IGNORED, IGNORED, IGNORED]]])
    predicted = np.array([[[0, 0, 1, 1]], [[0, 1, 1, 1]]])
    columns = tile_columns(one_hot(classes, 2), one_hot(predicted, 2)) | {"row": np.arange(2)}
    assert score(task_metrics("segmentation")["miou"], columns) == pytest.approx(
        (2 / 4 + 1 / 3) / 2
    )


@given(st.integers(0, 2**32))
def test_multilabel_f1_is_scikit_learns(seed):
    generator = np.random.default_rng(seed)
    labels, predictions = (generator.random((12, 4)) > 0.6).astype("f4"), generator.random((12, 4))
    labels[0] = 1
    columns = tile_columns(labels, predictions) | {"row": np.arange(12)}
    for name, average in (("f1", "macro"), ("f1_micro", "micro")):
        expected = f1_score(labels, predictions > 0.5, average=average)
        assert score(task_metrics("multilabel")[name], columns) == pytest.approx(expected)


def test_the_loss_is_the_cross_entropy_of_the_labelled_pixels():
    torch.manual_seed(0)
    head, features = SingleLabelHead(SegmentationLayers(4, 3, 6)), torch.randn(2, 4, 3, 3)
    classes = torch.randint(IGNORED, 3, (2, 6, 6))
    expected = cross_entropy(head.layers(features), classes, ignore_index=IGNORED)
    loss = head.loss(features, torch.from_numpy(one_hot(classes.numpy(), 3)))
    assert loss.item() == pytest.approx(expected.item())


def test_codes_with_one_name_are_one_class(tiny):
    plan = plan_of(tasks=segmenting({"10": "low", "20": "low", "300": "high"}))
    with xarray.open_dataset(build(tiles_of(plan))) as store:
        assert store["label"].attrs["flag_meanings"] == "low high"
        cover = store["cover"].to_numpy()
        assert np.array_equal(store["label"], np.where(cover == 20, 10, cover))


@pytest.mark.slow
def test_every_method_segments_and_unlisted_codes_are_ignored(tiny, monkeypatch):
    skip_rendering(monkeypatch)
    plan = plan_of(
        tasks=segmenting({"10": "low", "300": "high"}, training={"epochs": 4, "keep": "last"}),
        methods=["lp", "ft", "jt", "ttt", "fused", "assimilate"],
        report={"group_by": "cover"},
    )
    build(plan.report)
    with xarray.open_dataset(tiles_of(plan).path) as store:
        listed = (store["cover"] != 20).sum(["y", "x"]).to_numpy()
    for run, artifact in plan.records.items():
        columns = Record.read(artifact.path).splits["geographic_test"]
        assert np.array_equal(columns["chosen"].sum(axis=1), listed[columns["row"]])
        miou = score(task_metrics("segmentation")["miou"], columns)
        assert miou < 0.5 if run.method == "mean" else miou > 0.6, run
    notes = Checkpoint.read(checkpoint_of(plan, "ft").path).notes
    assert notes["best_epoch"] == len(notes["curve"]) == 4
    assert "mIoU" in Path("results/tiny/report.html").read_text()
    assert "segmentation" in earthadapt("inspect", tiles_of(plan).path)[0]


@pytest.mark.slow
def test_a_map_of_classes_is_predicted(tiny):
    tasks = segmenting({"10": "low", "20": "middle", "300": "high"})
    study = {"extends": "tiny.yaml", "tasks": tasks, "encoders": []}
    Path("classes.yaml").write_text(repr(study))
    build(record_of(plan_of(study="classes.yaml"), "trees"))
    Path("points.csv").write_text("lon,lat\n0.25,50.25\n10.25,30.25\n20.25,40.25\n")
    options = "--method", "trees", "--config", "study=classes.yaml"
    earthadapt("predict", "points.csv", "--out", "out.csv", *options)
    names, cover = {10: "low", 20: "middle", 300: "high"}, read_raster("rasters/cover.tif")[0]
    predicted = [line.split(",")[3] for line in Path("out.csv").read_text().splitlines()[1:]]
    assert predicted == [names[cover[pixel]] for pixel in ((11, 16), (51, 36), (31, 56))]
