"""`earthadapt rehearse`, and the time that `status` expects."""

import os
import re
from pathlib import Path

import pytest

from earthadapt.evaluation.settings import Run
from earthadapt.storage import estimates
from earthadapt.storage.estimates import Sizes, TaskSizes
from earthadapt.study.loading import load_grid
from earthadapt.tiles.store import TileStore
from earthadapt.workflow.rehearsal import costs_by_encoder, representative_runs
from earthadapt.workflow.trial import Outcome, Trial, read_outcomes, write_synthetic_tiles
from tests.support.commands import earthadapt
from tests.support.tiny import (
    OTHER_TASKS,
    build,
    checkpoint_of,
    plan_of,
    record_of,
    splits_of,
    tiles_of,
)

FAULTY = """\
extends: tiny.yaml
encoders:
  broken: {kind: timm, input: image, model: resnet10t, weights: empty.safetensors, methods: [ft]}
methods:
  greedy: {kind: "rehearsed:take_all_memory"}
"""
PLUG_IN = """\
import os

def take_all_memory(encoder, head, decoder, inputs, targets):
    os.kill(os.getpid(), 9)
"""
UNBATCHABLE = """\
from earthadapt.adaptation.ttt import adapted

def as_on_a_gpu(encoder, head, decoder, inputs, targets):
    weight = next(encoder.parameters()).requires_grad_()
    hook = weight.register_hook(lambda gradient: gradient + 0 * gradient.sum().item())
    with hook, adapted(encoder, decoder, inputs, targets, steps=1, batched=True):
        return head(encoder(inputs))
"""


@pytest.mark.slow
def test_a_rehearsal_says_why_adaptation_is_not_batched(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path("unbatchable.py").write_text(UNBATCHABLE)
    Path("s.yaml").write_text("extends: tiny.yaml\nmethods: {own: {kind: unbatchable:as_on_a_gpu}}")
    printed, _ = earthadapt("rehearse", "--config", "study=s.yaml", "methods=[own]")
    ((trial, message),) = re.findall(r"^warning: (.*)\n  (.*)", printed, re.M)
    assert trial == "cnn on height"
    assert "one modality at a time" in message and ".item()" in message
    assert printed.endswith("Nothing failed.\n")


@pytest.mark.slow
def test_a_rehearsal_names_each_failure_tries_the_rest_and_writes_no_artifact(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path("faulty.yaml").write_text(FAULTY)
    Path("rehearsed.py").write_text(PLUG_IN)
    Path("empty.safetensors").touch()
    selection = ("study=faulty.yaml", "methods=[ft, ttt_geo, greedy]")
    printed, _ = earthadapt("rehearse", "--config", *selection, status=1)
    failures = dict(re.findall(r"^failed: (.*)\n  (.*)", printed, re.M))
    assert sorted(failures) == ["broken on height, training ft", "cnn on height, scoring greedy"]
    assert "empty.safetensors" in failures["broken on height, training ft"]
    assert "killed" in failures["cnn on height, scoring greedy"]
    assert re.search(r"^\(baselines\) +\d+ MB +- +\d+ s", printed, re.M)
    assert "made-up ones were used" in printed
    assert not Path("data").exists() and not list(Path("scratch").glob("rehearsal*"))


@pytest.mark.parametrize("task", ["height", "mean_height", "covers", "classes"])
def test_synthetic_tiles_have_the_shape_of_the_real_ones(tiny, task):
    classes = OTHER_TASKS["covers"] | {"kind": "segmentation"}
    plan = plan_of(tasks=OTHER_TASKS | {"classes": classes})
    write_synthetic_tiles(plan.grid.study.source_of(task), Path("t.nc"), Path("t.npz"))
    real, synthetic = TileStore(build(tiles_of(plan, task))), TileStore(Path("t.nc"))
    assert synthetic.modalities.keys() == real.modalities.keys()
    for name in real.modalities:
        assert synthetic.read(name, [0]).shape == real.read(name, [0]).shape
    assert synthetic.read_labels([0]).shape == real.read_labels([0]).shape
    assert plan.grid.study.source_of(task).expected_tiles() == len(real)


def test_a_trial_times_each_part_of_the_real_jobs(tiny):
    plan = plan_of(methods=["lp", "ttt_geo"])
    splits, folder = build(splits_of(plan)), Path("trial")
    folder.mkdir()
    Trial(plan.recipes, tiles_of(plan).path, splits, folder).run(plan.grid.runs)
    training = {"TRAINING", "VALIDATION", "END_OF_EPOCH"}
    outcomes = read_outcomes(folder)
    assert {job: set(outcome.seconds_per_tile) for job, outcome in outcomes.items()} == {
        **{("records", name): {"TESTING"} for name in ("mean", "trees", "lp", "jt")},
        ("checkpoints", "lp"): {"FEATURES", *training},
        ("checkpoints", "jt"): training,
        ("records", "ttt_geo"): {"CHOOSING_STEPS", "TESTING"},
    }
    assert not any(outcome.error for outcome in outcomes.values())


def test_the_estimate_grows_with_epochs_tiles_steps_and_seeds(tiny, monkeypatch):
    plan = plan_of(methods=["ttt_geo"], seeds=[1, 2], training={"epochs": 10})
    monkeypatch.setattr(TaskSizes, "of", lambda *_: Sizes(train=100, val=20, test=50))
    outcomes = {
        (stage, method): Outcome(stage, method, "", "", 1, rates, output_bytes=10, tested_tiles=25)
        for stage, method, rates in (
            ("checkpoints", "jt", {"TRAINING": 1, "VALIDATION": 0.5}),
            ("records", "jt", {"TESTING": 1}),
            ("records", "ttt_geo", {"CHOOSING_STEPS": 2, "TESTING": 2}),
        )
    }
    costs = costs_by_encoder(plan, {("height", "cnn"): outcomes}, TaskSizes(plan))
    assert costs["cnn"].seconds == 2 * (3 + 10 * (100 + 10) + 50 + 5 * 2 * 20 + 2.5 * 2 * 50)
    assert costs["cnn"].disk == 2 * (10 + 20 + 20)
    assert costs["none"].untried_jobs == 4


def test_the_paper_tries_every_encoder_and_every_task_but_not_every_pair():
    grid = load_grid({"study": "paper"})
    representatives = representative_runs(grid)
    tried = {(run.task, run.encoder) for run in representatives.values()}
    assert {encoder for task, encoder in tried if task == "biomass"} == {"none", *grid.encoders}
    assert {encoder for task, encoder in tried if task != "biomass"} == {"none", "ConvNeXtV2A"}
    ablated = Run("species", "DINOv3Sat", "no_biome", 100, 42)
    assert representatives[ablated] == Run("biomass", "DINOv3Sat", "ttt", 100, 41)


def test_status_expects_missing_runs_to_take_as_long_as_their_like(tiny, monkeypatch):
    def time_needed(*changes):
        printed, _ = earthadapt("status", "--config", "study=tiny.yaml", "methods=[ft]", *changes)
        return re.search("Time still needed: (.*)", printed)[1]

    assert "earthadapt rehearse" in time_needed()
    build(record_of(plan_of(), "ft"))
    provenance_in = estimates.provenance_in
    checkpoint_of(plan_of(), "ft").path.unlink()  # its record knows how long it took
    times = {"seconds": 600, "checkpoint": {"seconds": 7200}}
    monkeypatch.setattr(estimates, "provenance_in", lambda path: provenance_in(path) | times)
    assert time_needed("seeds=[1, 2, 3]") == (
        "about 4.3 h with one job at a time, and 6 jobs that no finished one is like."
    )
    hours = float(time_needed("budgets=[50, 100]").split()[1]) / 60
    assert 1 < hours - 1 / 6 < 1.2  # half of the training, and all of the validation
