"""Settings for large studies: workers, accumulation, folders, dropped checkpoints and status."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from earthadapt.cli import status
from earthadapt.models.model import Checkpoint
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.storage import pruning
from earthadapt.storage.estimates import space_to_finish
from earthadapt.storage.references import write_references
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.study.schema import link_folders
from earthadapt.tiles import subset
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import TileDataModule, TileDataset
from earthadapt.training.module import TrainingModule
from earthadapt.workflow import checks, jobs
from earthadapt.workflow.run import WorkflowRun
from tests.support.project import REPOSITORY, Project
from tests.support.release import write_release
from tests.support.tiny import build, checkpoint_of, plan_of, record_of, tiles_of


def released_plan(**changes):
    write_release(Path("release"), ["biomass"], count=40, size=8)
    study = {"study": "paper", "sources": {"release": {"folder": "release"}}, "tasks": "biomass"}
    return Plan(load_grid(study | changes))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_batches_with_workers_equal_those_without(tiny, monkeypatch, start_method):
    monkeypatch.setattr(subset, "MAX_CACHED_BYTES", 5000)  # some are kept, and some read
    store = TileStore(build(tiles_of(released_plan())))
    tiles = TileDataset(LabelledTiles(store, np.arange(3, 40)), [*store.modalities, "date"])

    def epoch(**workers):
        return list(TileDataModule(tiles, tiles, 4, 1, lambda: 0, **workers).train_dataloader())

    alone = epoch()
    assert len(alone) == 10
    for batches in (epoch(workers=2, start_method=start_method), epoch()):
        torch.testing.assert_close(batches, alone, rtol=0, atol=0, equal_nan=True)


def test_workers_change_no_key_and_no_weight(tiny):
    alone, helped = (checkpoint_of(plan_of(machine={"workers": n}), "jt") for n in (0, 2))
    digest = Checkpoint.read(build(alone)).digest
    helped.path.unlink()
    assert helped.workers == 2
    assert Checkpoint.read(build(helped)).digest == digest


def test_accumulated_gradients_equal_the_whole_batchs(tiny, monkeypatch):
    """The tiles differ in how many labels and modalities they have."""
    sizes, gradients, backward = [], [], TrainingModule._backward

    def noting_the_size(self, part, whole):
        sizes.append(len(part["label"]))
        return backward(self, part, whole)

    def noting_the_gradient(self, *_):
        gradients.append(torch.cat([p.grad.flatten() for p in self.objective.parameters()]))

    monkeypatch.setattr(TrainingModule, "_backward", noting_the_size)
    monkeypatch.setattr(TrainingModule, "on_train_batch_end", noting_the_gradient)
    for steps in (1, 4):
        encoders = {
            "ConvNeXtV2A": {"kind": "cnn", "input": "Sentinel2", "widths": [8], "strides": [2]}
        }
        training = {"epochs": 1, "warmup_epochs": 0, "batch_size": 24, "accumulation_steps": steps}
        plan = released_plan(encoders=encoders, training=training, machine={"workers": 0})
        build(checkpoint_of(plan, "jt"))
    assert sizes == [20, 6, 6, 6, 2]
    torch.testing.assert_close(
        *gradients, rtol=1e-4, atol=1e-4 * gradients[0].abs().median().item()
    )


def test_a_failed_run_stops_no_others_and_status_and_a_partial_report_name_it(tmp_path):
    project, big = Project.create(tmp_path / "project"), tmp_path / "grand disque"
    project.edit(
        "tiny.yaml",
        "methods: [ft, jt, ttt_geo]",
        f"machine: {{data_folder: {big}/data, scratch_folder: {big}/tmp,\n"
        "  checkpoints: keep_joint}\n"
        "methods: {lp: null, ttt: null, ttt_geo: null,\n"
        "  broken: {kind: ft, training: {peak_rate: 1e30, floor_rate: 1e30}}}",
    )
    assert "no run has finished" in project.earthadapt("report", status=2)
    assert "5 runs: 0 done, 0 running, 5 waiting, 0 failed" in project.earthadapt("status")
    project.run(status=1)
    shown = project.tool("earthadapt", "status", "--config", "seeds=1", "study=tiny.yaml")
    assert "5 runs: 4 done, 0 running, 0 waiting, 1 failed" in shown
    assert "failed: height/cnn/broken/budget100-seed1" in shown
    assert b"training diverged" in project.read(re.search("log: (.*)", shown)[1])
    assert "training diverged" in shown
    assert "Disk still needed" in shown

    assert "4 runs, 1 missing" in project.earthadapt("report")
    assert b"<li>height/cnn/broken/budget100-seed1</li>" in project.read("results/tiny/report.html")
    assert b"Incomplete: 1 runs" in project.read("paper/tiny/tables/scores.tex")
    assert b",broken," not in project.read("results/tiny/scores.csv")

    assert [path.parts[-3] for path in big.glob("data/**/*.safetensors")] == ["jt"]
    assert list(big.glob("tmp/jobs/*"))
    assert project.tracked() == project.files()
    assert project.pending() == {"train_for_now": 1, "evaluate": 1, "score": 1, "report": 1}


def test_dropping_spares_another_studys_checkpoints_and_prune_catches_up(tiny):
    kept, dropping = plan_of(name="other"), plan_of(machine={"checkpoints": "drop"})
    for method in ("ft", "jt"):
        build(record_of(kept, method))
    assert pruning.superseded(dropping) == [checkpoint_of(kept, "ft").path], "ttt_geo needs jt's"
    write_references(kept.grid, kept.data_files)
    assert pruning.superseded(dropping) == []
    targets = record_of(kept, "ttt_geo").path, checkpoint_of(kept, "ft").path
    changes = ["--config", "study=tiny.yaml", "machine={checkpoints: drop}"]
    Project(tiny).tool("snakemake", "-s", REPOSITORY / "Snakefile", *targets, *changes)
    assert record_of(kept, "ttt_geo").path.exists()
    assert checkpoint_of(kept, "jt").path.exists()


def test_status_tells_a_running_job_from_a_killed_one(tiny, capsys):
    plan = plan_of()
    build(record_of(plan, "ft"))
    checkpoint = checkpoint_of(plan, "jt")
    jobs.scratch_of(checkpoint).mkdir()
    with jobs.lock_of(checkpoint):
        status.print_status(plan, every_run=False)
    assert "1 done, 1 running, 3 waiting, 0 failed" in capsys.readouterr().out
    status.print_status(plan, every_run=True)
    shown = capsys.readouterr().out
    assert "0 running, 2 waiting, 2 failed" in shown
    assert "out of time or memory" in shown
    assert "done     height/cnn/ft/budget100-seed1" in shown


def test_the_disk_needed_follows_the_checkpoint_policy(tiny):
    def needed(policy):
        plan = Plan(load_grid({"study": "paper", "machine": {"checkpoints": policy}}))
        return space_to_finish(plan)[0]

    kept, joint, dropped = (needed(policy) for policy in ("keep", "keep_joint", "drop"))
    assert 59e9 < kept["in downloads/"] == dropped["in downloads/"] < 70e9
    three_vit_l = 3 * 5 * 3 * 1.2e9
    assert kept["in data/"] > joint["in data/"] + 3 * three_vit_l
    assert joint["in data/"] > dropped["in data/"] + three_vit_l > 1.2 * 59e9 + three_vit_l


def test_a_folder_in_use_is_not_moved_behind_the_users_back(tiny):
    build(tiles_of(plan_of()))
    with pytest.raises(UserError, match="data_folder: data/ is in use already"):
        link_folders(plan_of(machine={"data_folder": "elsewhere"}).grid.study.machine)
    assert tiles_of(plan_of()).path.exists()
    assert not Path("elsewhere").exists()


def test_a_missing_extra_is_named_only_for_runs_that_need_it(tiny, monkeypatch):
    monkeypatch.setattr(importing, "find_spec", lambda _: None)
    plan = released_plan(encoders=["ConvNeXtV2A", "Galileo"])
    own = {record.path for run, record in plan.records.items() if run.encoder != "Galileo"}
    checks.require_libraries(plan, own | {download.path for download in plan.downloads})
    with pytest.raises(UserError, match=r"encoders\.Galileo: needs rslearn"):
        checks.StudyChecks(plan).before_starting_jobs(plan.data_files, check_libraries=True)


@pytest.mark.parametrize(
    ("visible", "machine", "threads"), [("0", {}, 8), ("", {}, 1), ("0", {"parallel_runs": 4}, 4)]
)
def test_at_most_two_runs_share_a_gpu_by_default(tiny, monkeypatch, visible, machine, threads):
    (tool := tiny / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-0)'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tiny), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run = WorkflowRun.__new__(WorkflowRun)
    run.plan, cores = plan_of(machine=machine), SimpleNamespace(cores=16)
    run._workflow = SimpleNamespace(local_exec=True, remote_exec=False, resource_settings=cores)
    assert run.threads_of_a_run == threads
