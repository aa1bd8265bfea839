"""The real workflow, through Snakemake, in folders with spaces and accents."""

import os
import signal
import subprocess
import time
from base64 import urlsafe_b64encode
from collections import Counter
from contextlib import chdir

import pytest

from earthadapt.adaptation.ttt import task_loss_by_step
from earthadapt.evaluation.scoring import write_scores
from earthadapt.keys import revisions
from earthadapt.keys.artifact import missing_artifacts
from earthadapt.keys.code_hash import definitions_used_by
from earthadapt.methods import trees
from earthadapt.models.encoders import timm_model
from earthadapt.models.encoders.small import build_cnn
from earthadapt.sources.rasters.grid_tiles import cut_tiles
from earthadapt.training.fit import train_jointly
from earthadapt.training.module import TrainingModule
from earthadapt.workflow import jobs
from tests.support.project import jobs_in
from tests.support.tiny import as_if_edited, plan_of, read_raster, write_raster

pytestmark = pytest.mark.xdist_group("project")

REPORTING = {"score": 1, "report": 1}
TRAINING = {"train": 2, "evaluate": 3, "reconstruct": 1} | REPORTING
EVERYTHING = TRAINING | {"harmonise": 1, "split": 1, "summarise": 1, "baseline": 2}


def test_one_command_gives_scores_figures_and_tracked_artifacts(finished):
    scores = finished.read("results/tiny/scores.csv").decode().splitlines()
    assert scores[0] == "task,encoder,method,budget,seed,split,metric,value"
    assert scores[1].startswith("height,none,mean,100,1,random_test,r2,")
    assert len(scores) == 1 + 5 * 2 * 2
    tests = finished.read("results/tiny/tests.csv").decode().splitlines()
    assert tests[0] == "family,task,split,method,baseline,n,mean_gain,p,p_holm,ci_low,ci_high"
    assert tests[2].startswith("adaptation,height,geographic_test,ttt_geo,jt,1,")
    assert len(finished.files("paper/tiny/figures")) == 18
    assert len(finished.files()) == 11
    assert finished.tracked() == finished.files()


def test_a_second_run_does_nothing(finished):
    assert "Nothing to be done" in finished.run()
    assert finished.call("git", "status", "--porcelain") == ""


def test_a_deleted_figure_is_redrawn_to_the_same_bytes(project):
    (project.root / "paper/tiny/figures/gains.pdf").unlink()
    assert jobs_in(project.run()) == {"report": 1}
    assert project.call("git", "status", "--porcelain") == ""


def test_a_slice_reports_what_was_asked_and_going_back_restores_the_rest(project):
    (project.root / "paper/tiny/figures/teaser.png").write_text("the user's own")
    assert jobs_in(project.run("methods=[ft]")) == REPORTING
    assert b",jt," not in project.read("results/tiny/scores.csv")
    assert "paper/tiny/figures/gains.pdf" not in project.files("paper")
    project.call("git", "restore", "results", "paper")
    assert project.pending("methods=[ft]") == REPORTING, "git has replaced its files"
    assert jobs_in(project.run()) == REPORTING
    assert project.call("git", "status", "--porcelain") == "?? paper/tiny/figures/teaser.png\n"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("seeds=[1, 2]", {"train": 2, "evaluate": 3, "baseline": 2} | REPORTING),
        ("encoders={wide: {kind: cnn, input: image}}", TRAINING),
        ("methods={bold: {kind: ttt, step_size: 1e-1}}", {"evaluate": 1} | REPORTING),
        ("training={peak_rate: 3e-3}", TRAINING),
    ],
)
def test_a_change_schedules_only_what_is_new(finished, change, expected):
    assert finished.pending(change) == expected


@pytest.fixture
def pulled(project, tmp_path):
    """A fresh clone, after the first project pushed everything to a remote of its own."""
    project.tool("dvc", "remote", "add", "--default", "mine", tmp_path / "remote")
    project.tool("dvc", "push")
    project.commit()
    clone = project.clone(tmp_path / "clone")
    clone.tool("dvc", "pull")
    return clone


def test_after_push_clone_and_pull_nothing_is_trained(pulled):
    assert jobs_in(pulled.run(options=["--until", "score"])) == {"score": 1}
    assert pulled.call("git", "status", "--porcelain") == ""
    assert pulled.pending() == {"report": 1}
    assert pulled.pending("training={epochs: 4}") == TRAINING
    rain = pulled.root / "rasters/rain.tif"
    write_raster(rain, read_raster(rain) + 1)
    assert pulled.pending() == EVERYTHING


def missing_after_an_edit(definition):
    """Count by stage what the study in the current folder lacks, once this code has been edited."""
    target = definition.__module__, definition.__name__
    edited = [path for path in revisions.stages() if target in definitions_used_by(path)]
    with as_if_edited(*edited):
        return Counter(
            artifact.stage.folder.name for artifact in missing_artifacts(plan_of().report_inputs)
        )


RETRAINED = {"checkpoints": 2, "records": 3, "examples": 1}


@pytest.mark.parametrize(
    ("definition", "missing"),
    [
        (task_loss_by_step, {"records": 1}),
        (trees.predictor, {"records": 1}),
        (write_scores, {}),
        (train_jointly, {"checkpoints": 1, "records": 2, "examples": 1}),
        (TrainingModule, RETRAINED),
        (build_cnn, RETRAINED),
        (timm_model.build, {}),
        (cut_tiles, RETRAINED | {"tiles": 1, "splits": 1, "summaries": 1, "records": 5}),
    ],
)
def test_a_code_edit_reruns_its_own_stage_and_what_follows(finished, definition, missing):
    with chdir(finished.root):
        assert missing_after_an_edit(definition) == missing


def test_in_a_fresh_clone_only_an_edit_to_logic_reruns_anything(pulled):
    pulled.with_own_code()
    for file in (pulled.root / "src").rglob("*.py"):
        file.write_text("# A note.\n" + file.read_text().replace('"""', '"""Reworded. ', 1))
    new_kind = 'ENCODER_KINDS = {"new": EncoderKind(CnnSettings, "new:build"),'
    pulled.edit("src/earthadapt/models/registry.py", "ENCODER_KINDS = {", new_kind)
    assert pulled.pending() == REPORTING
    pulled.edit_function(TrainingModule.configure_optimizers)
    assert pulled.pending() == TRAINING


def test_a_job_refuses_a_key_that_an_edit_has_made_wrong(project):
    (checkpoint,) = (file for file in project.files("data/checkpoints") if "/ft/" in file)
    (project.root / checkpoint).unlink()
    project.with_own_code().edit_function(TrainingModule.configure_optimizers)
    message = project.tool(jobs.__name__, '{"study": "tiny.yaml"}', checkpoint, status=2)
    assert "start the run again" in message
    assert checkpoint not in project.files()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (["sedes=[1]"], [], "Did you mean 'seeds'?"),
        (["encoders=[cn]"], [], "Did you mean 'cnn'?"),
        (["training={epochs: -1}"], [], "training.epochs: Input should be greater than 0"),
        ([], ["--configfile", "tiny.yaml"], "Use --config study="),
    ],
)
def test_a_mistake_is_one_message_before_any_job(finished, changes, options, message):
    output = finished.run(*changes, options=options, status=2)
    assert message in output.splitlines()[-1]
    assert "Traceback" not in output
    assert "Job stats" not in output


def test_planning_imports_no_torch(finished):
    command = finished.snakemake_command(options=["--dry-run"])
    imported = finished.call(command[0], "-X", "importtime", *command[1:])
    assert "earthadapt.study.plan" in imported
    assert "torch" not in imported


def test_a_kill_just_after_a_job_has_finished_costs_neither_it_nor_what_follows(project):
    (checkpoint,) = (file for file in project.files("data/checkpoints") if "/ft/" in file)
    (record,) = (file for file in project.files("data/records") if "/ft/" in file)
    (project.root / record).unlink()
    # What Snakemake leaves if it dies before it has heard of the job's end.
    marker = (
        project.root / ".snakemake/incomplete" / urlsafe_b64encode(checkpoint.encode()).decode()
    )
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text('{"external_jobid": null}')
    assert jobs_in(project.run(options=[record])) == {"evaluate": 1}


def test_after_sigkill_the_same_command_resumes_and_gives_the_same_scores(project, tmp_path):
    changes = ("methods=[jt]", "training={epochs: 25}")
    uninterrupted = project.copy(tmp_path / "uninterrupted")
    to_scores = ["--until", "score"]
    uninterrupted.run(*changes, options=to_scores)
    before = project.files()
    process = subprocess.Popen(
        project.snakemake_command(*changes, options=to_scores),
        cwd=project.root,
        env=project.environment,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        while not list(project.root.glob("scratch/jobs/*/last_epoch.pt")):
            assert process.poll() is None
            time.sleep(0.02)
        # Frozen in mid-training, it still holds the folder.
        os.killpg(process.pid, signal.SIGSTOP)
        assert "a run is in progress" in project.earthadapt("prune", "--yes", status=2)
        assert "a run is in progress" in project.run(*changes, status=2)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert project.files() == before
    assert "resuming after epoch" in project.run(*changes, options=to_scores)
    assert project.read("results/tiny/scores.csv") == uninterrupted.read("results/tiny/scores.csv")
    assert not list(project.root.glob("scratch/jobs/*/last_epoch.pt"))
