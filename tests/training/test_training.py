"""Training jobs and methods, run within the test's process."""

import csv
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional
from torchmetrics.classification import MulticlassJaccardIndex

from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.models.encoders.base import ImageEncoder
from earthadapt.models.model import (
    Checkpoint,
    MultilabelHead,
    PixelLayers,
    RegressionHead,
    TaskModel,
    TileLayers,
)
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.training.module import MeanIou, learning_rate
from earthadapt.training.settings import Training
from tests.support.adapting import assert_batching_changes_no_step
from tests.support.tiny import (
    OTHER_TASKS,
    build,
    checkpoint_of,
    plan_of,
    record_of,
    splits_of,
    tiles_of,
)

EVERY_METHOD = ["mean", "trees", "lp", "ft", "jt", "ttt", "ttt_geo"]


def trained(method="ft", **changes):
    return Checkpoint.read(build(checkpoint_of(plan_of(methods=[method], **changes), method)))


def test_the_schedule_is_the_papers():
    rates = [learning_rate(step, 10, Training()) for step in (0, 50, 100, 550, 1000)]
    assert rates == pytest.approx([1e-6, 5.05e-5, 1e-4, 5.05e-5, 1e-6])


def test_the_pixel_head_equals_upsampling_first():
    layers, features = PixelLayers(6, 32), torch.randn(2, 6, 15, 15)
    literal = layers.convolution(functional.interpolate(features, 32, mode="bilinear"))
    torch.testing.assert_close(layers(features), literal)


def test_task_losses_skip_missing_labels_and_keep_gradients_finite():
    head, features = RegressionHead(TileLayers(3, 1), mean=10, std=2), torch.randn(2, 3, 2, 2)
    loss = head.loss(features, torch.tensor([[14], [torch.nan]]))
    assert loss.item() == pytest.approx(((head.predict(features)[0].item() - 14) / 2) ** 2, 1e-5)
    empty = head.loss(features, torch.full((2, 1), torch.nan))
    (loss + empty).backward()
    assert empty == 0
    assert all(p.grad.isfinite().all() for p in head.parameters())
    head, labels = MultilabelHead(TileLayers(3, 2)), torch.eye(2)
    expected = functional.binary_cross_entropy(head.predict(features), labels)
    torch.testing.assert_close(head.loss(features, labels), expected)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["height", "mean_height", "covers"])
def test_every_method_runs_on_every_kind_of_task_and_training_beats_the_mean(tiny, task):
    plan = plan_of(
        sources={"local": {"grid": {"resolution": 0.25}}},
        tasks=OTHER_TASKS,
        methods=EVERY_METHOD,
        training={"epochs": 15},
    )
    scores = {}
    for method in EVERY_METHOD:
        record = Record.read(build(record_of(plan, method, task)))
        metric = task_metrics(record.task_kind)[main_metric(record.task_kind)]
        scores[method] = score(metric, record.splits["geographic_test"])
    assert np.isfinite(list(scores.values())).all()
    assert min(scores[m] for m in ("trees", "ft", "jt", "ttt")) > scores["mean"] + 0.15, scores
    provenance = record.provenance
    assert 0 <= provenance["steps"] <= 5
    assert provenance["recipe"]["settings"]["seed"] == 1
    assert (
        provenance["checkpoint"]["digest"]
        == Checkpoint.read(checkpoint_of(plan, "jt", task).path).digest
    )
    assert str(tiny) not in str(provenance)


def test_one_seed_gives_one_result(tiny):
    first = trained("jt").digest
    checkpoint_of(plan_of(), "jt").path.unlink()
    assert trained("jt").digest == first != trained("jt", seeds=[2]).digest


def test_the_best_epoch_is_kept_and_the_curve_is_logged(tiny):
    # A rate that stays far too high makes the last epoch worse than the best.
    training = {"epochs": 12, "peak_rate": 0.3, "floor_rate": 0.3}
    checkpoint = trained(training=training)
    (log,) = Path("logs").rglob("*.csv")
    curve = [float(row["val_r2"]) for row in csv.DictReader(log.read_text().splitlines())]
    assert len(curve) == 12
    assert checkpoint.notes["best_epoch"] == np.argmax(curve) + 1 < 12
    store, splits = TileStore(tiles_of(plan_of()).path), Splits.read(splits_of(plan_of()).path)
    model, rows = checkpoint.model({}), splits.rows["val"]
    with torch.no_grad():
        features = model.encoder({"image": torch.from_numpy(store.read("image", rows))})
        errors = model.head.predict(features).numpy() - store.read_labels(rows)
    assert 1 - np.nanmean(errors**2) / np.nanvar(store.read_labels(rows)) == pytest.approx(
        max(curve), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"precision": "bfloat16"},
        {"standardise_labels": False},
        {"weight_decay": 0.5},
        {"batch_size": 8},
        {"warmup_epochs": 0},
    ],
    ids=str,
)
def test_each_training_setting_takes_effect(tiny, change):
    assert trained(training=change).digest != trained().digest


def test_an_encoder_sees_its_bands_by_name_standardised_and_without_gaps(tiny):
    spec = trained(encoders={"cnn": {"bands": ["blue", "red"]}}).spec
    rows = Splits.read(splits_of(plan_of()).path).training_rows(100)
    store = TileStore(tiles_of(plan_of()).path)
    passing_on = TaskModel(spec, {}).encoder
    passing_on.network = torch.nn.Identity()
    image = store.read("image", rows)
    actual = passing_on({"image": torch.from_numpy(image)}).numpy()
    np.testing.assert_allclose(
        [actual.mean((0, 2, 3)), actual.std((0, 2, 3))], [[0, 0], [1, 1]], atol=0.01
    )
    assert np.corrcoef(actual[-1, 1].ravel(), image[-1, 0].ravel())[0, 1] > 0.999
    assert not passing_on({"image": torch.full((1, 3, 8, 8), torch.nan)}).any()
    two_tiles = {"image": torch.from_numpy(image[:2])}
    assert_batching_changes_no_step(TaskModel(spec, {}).encoder, two_tiles)


def test_a_probe_computes_features_once_and_stores_only_its_head(tiny, monkeypatch):
    batch_sizes, forward = [], ImageEncoder.forward

    def counting(self, batch):
        batch_sizes.append(len(batch["image"]))
        assert not self.training
        return forward(self, batch)

    monkeypatch.setattr(ImageEncoder, "forward", counting)
    checkpoint = trained("lp")
    rows = Splits.read(splits_of(plan_of()).path).rows
    assert sum(batch_sizes) == 1 + len(rows["train"]) + len(rows["val"])  # one gives their size
    assert {name.split(".")[0] for name in checkpoint.tensors} == {"head"}
    checkpoint.notes["frozen_encoder"] *= 1.001
    with pytest.raises(UserError, match="not the one that this linear probe was trained on"):
        checkpoint.model({})


def test_a_probe_without_room_for_its_features_computes_them_anew(tiny, monkeypatch, capsys):
    stored = trained("lp")
    checkpoint_of(plan_of(methods=["lp"]), "lp").path.unlink()
    monkeypatch.setattr("earthadapt.training.probe.MAX_DISK_FRACTION", 0)
    anew = trained("lp")
    assert "features are computed in every epoch" in capsys.readouterr().err
    torch.testing.assert_close(anew.tensors, stored.tensors)


def test_miou_is_counted_as_by_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    mean_iou, reference = (
        metric(5, ignore_index=-1) for metric in (MeanIou, MulticlassJaccardIndex)
    )
    for _ in range(3):
        predicted, labels = (
            torch.randint(low, 4, (2, 9, 9), generator=generator) for low in (0, -1)
        )
        mean_iou.update(predicted, labels)
        reference.update(predicted, labels)
    assert mean_iou.compute() == reference.compute() > 0


def timm_entry(**settings):
    return {"cnn": None, "t": {"kind": "timm", "input": "image", **settings}}


@pytest.mark.slow
def test_a_last_batch_of_one_tile_trains_with_batch_norm(tiny):
    checkpoint = trained(encoders=timm_entry(model="resnet10t", pretrained=False))
    counts = {int(t) for name, t in checkpoint.tensors.items() if name.endswith("batches_tracked")}
    # 33 tiles make three batches, and the deep layers take no statistics from the last.
    assert counts == {3 * checkpoint.notes["best_epoch"], 2 * checkpoint.notes["best_epoch"]}


def test_divergence_is_named(tiny):
    with pytest.raises(UserError, match="peak_rate: training diverged"):
        trained(training={"peak_rate": 1e30, "floor_rate": 1e30})


def test_local_timm_weights_are_loaded_strictly_and_are_part_of_the_key(tiny):
    weights = timm.create_model("resnet10t").state_dict()
    save_file(weights, "w.safetensors")
    encoders = timm_entry(model="resnet10t", weights="w.safetensors", stage=1, full_scale=3000)
    encoder = trained("lp", encoders=encoders).model({"weights": Path("w.safetensors")}).encoder
    assert torch.equal(
        encoder.network.backbone.layer1[0].conv1.weight, weights["layer1.0.conv1.weight"]
    )
    assert encoder.normalise.mean.tolist() == pytest.approx([1455, 1368, 1218])
    del weights["layer1.0.conv1.weight"]
    save_file(weights, "w.safetensors")
    with pytest.raises(UserError, match=r"do not fit timm's resnet10t.*layer1.0.conv1.weight"):
        trained("lp", encoders=encoders)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["convnextv2_atto", "test_vit", "swin_tiny_patch4_window7_224"])
def test_other_timm_families_give_a_feature_map(tiny, model):
    plan = plan_of(
        sources={"local": {"grid": {"resolution": 0.125, "tile_size": 32}}},
        encoders=timm_entry(model=model, pretrained=False, stage=0),
        methods={"ttt_geo": {"max_steps": 1}},
        training={"epochs": 1},
    )
    record = Record.read(build(record_of(plan, "ttt_geo")))
    assert np.isfinite(record.splits["random_test"]["squared_error"]).all()
    encoder = Checkpoint.read(checkpoint_of(plan, "jt").path).model({}).encoder
    assert_batching_changes_no_step(encoder, {"image": 1500 + 500 * torch.randn(2, 3, 32, 32)})


@pytest.mark.downloads
def test_pretrained_weights_are_downloaded_by_their_own_job(tiny):
    encoders = timm_entry(model="timm/resnet18.a1_in1k", stage=1)
    checkpoint = trained("lp", encoders=encoders)
    (download,) = Path("downloads").rglob("*.safetensors")
    assert checkpoint.model({"weights": download}).encoder.width == 64
