"""Loggers, the parts of the loss, and augmentation."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from earthadapt.evaluation.records import Record
from earthadapt.models.model import Checkpoint
from earthadapt.training.module import flip_and_turn
from tests.support.tiny import build, checkpoint_of, plan_of, record_of

PARTS = [f"reconstruction_loss/{name}" for name in ("cover", "image", "rain", "location")]


@pytest.mark.slow
def test_tensorboard_reads_each_loss_and_no_key_changes(tiny, loopback_only):
    training = {"batch_size": 11}  # the whole loss is a mean over batches, so they must be equal
    plan = plan_of(machine={"logger": "tensorboard"}, training=training)
    assert plan.data_files == plan_of(training=training).data_files
    notes = Checkpoint.read(build(checkpoint_of(plan, "jt"))).notes
    (events,) = Path("logs").rglob("events.out.tfevents.*")
    reader = EventAccumulator(str(events)).Reload()
    logged = pd.DataFrame(
        {tag: {e.step: e.value for e in reader.Scalars(tag)} for tag in reader.Tags()["scalars"]}
    )
    assert logged.index.tolist() == [1, 2, 3]
    assert logged["val_r2"].tolist() == pytest.approx([row["val_r2"] for row in notes["curve"]])
    whole = logged["task_loss"] + logged[PARTS].mean(axis=1)
    np.testing.assert_allclose(whole, logged["loss"], rtol=0.01)
    written = pd.read_csv(events.parent.with_suffix(".csv"))
    np.testing.assert_allclose(written[logged.columns], logged, rtol=1e-6)
    curve = Record.read(build(record_of(plan, "jt"))).provenance["checkpoint"]["curve"]
    assert curve["task_loss"] == pytest.approx(logged["task_loss"].tolist())


@pytest.mark.slow
def test_wandb_gets_the_losses_offline(tiny, loopback_only, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    plan = plan_of(machine={"logger": {"kind": "wandb", "offline": True}})
    build(checkpoint_of(plan, "jt"))
    sys.modules["wandb"].teardown()
    (file,) = Path("logs/wandb").glob("offline-run-*/*.wandb")
    assert all(name.encode() in file.read_bytes() for name in (*PARTS, "task_loss", "peak_rate"))


@pytest.mark.slow
def test_by_default_nothing_is_logged_but_the_curve(tiny):
    build(checkpoint_of(plan_of(), "ft"))
    assert [file.suffix for file in Path("logs").rglob("*") if file.is_file()] == [".csv"]


def test_all_maps_of_a_tile_get_the_same_of_eight_symmetries():
    tile = torch.arange(9).view(3, 3)
    classes = tile.expand(200, 3, 3)
    batch = {"cover": classes, "image": classes[:, None] + torch.zeros(2, 1, 1)}
    batch |= {"label": classes[:, None].float(), "rain": torch.arange(600.0).view(200, 3)}
    turned = flip_and_turn(batch, ["cover", "image", "label", "absent"], np.random.default_rng(0))
    assert torch.equal(turned["rain"], batch["rain"])
    assert torch.equal(turned["image"][:, 1], turned["cover"].float())
    assert torch.equal(turned["label"][:, 0], turned["cover"].float())
    symmetries = {str(side.rot90(k)) for side in (tile, tile.flip(0)) for k in range(4)}
    assert set(map(str, turned["cover"])) == symmetries


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lp", "jt"])
def test_augmentation_is_off_by_default_and_repeats(tiny, method):
    def trained(**training):
        return checkpoint_of(plan_of(methods=[method], training=training), method)

    assert trained(augment=False).key == trained().key
    plain = Checkpoint.read(build(trained())).digest
    augmented = Checkpoint.read(path := build(trained(augment=True))).digest
    path.unlink()
    assert plain != augmented == Checkpoint.read(build(trained(augment=True))).digest
