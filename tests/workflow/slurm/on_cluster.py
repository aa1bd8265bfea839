"""profiles/slurm on a real Slurm. `make test-slurm` starts one and runs these."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import geopandas
import numpy as np
import shapely

from earthadapt.training.module import TrainingModule
from tests.support.project import REPOSITORY, Project
from tests.support.scenes import BOUNDS, CRS, LAYERS, STUDY, finished, mapped, write_scene
from tests.support.tiny import read_raster

ON_SLURM = (
    "--workflow-profile", "slurm",
    # This cluster keeps no accounts, and the defaults wait for a large one.
    "--slurm-status-command", "squeue", "--slurm-init-seconds-before-status-checks", "2",
    "--seconds-between-status-checks", "2",
)  # fmt: skip
PATIENCE_SECONDS = 600


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def jobs(states, fields="%i"):
    return slurm("squeue", "--noheader", f"--states={states}", f"--format={fields}").splitlines()


@contextmanager
def running(project, *changes, options=()):
    command = project.snakemake_command(*changes, options=(*options, *ON_SLURM))
    command.remove("--cores=2")
    with (project.root / "snakemake.txt").open("w") as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(
            command, cwd=project.root, env=project.environment, start_new_session=True, **streams
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(project.read("snakemake.txt").decode())


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.2)


def epochs_done(project):
    curves = project.root.glob("logs/checkpoints/*/*/jt/*/*.csv")
    return sum(len(curve.read_text().splitlines()[1:]) for curve in curves)


def test_a_study_survives_pre_emption_and_a_killed_job(tmp_path):
    project = Project.create(tmp_path / "project")
    with running(project, "methods=[ttt_geo]", "training={epochs: 300}") as process:
        wait_for(lambda: epochs_done(project) > 1, process)
        assert "1 running" in project.earthadapt(
            "status", "--config=methods=[ttt_geo]", "--config=training={epochs: 300}"
        )
        slurm(
            "sbatch",
            "--wait",
            "--partition=urgent",
            "--exclusive",
            "--output=/dev/null",
            "--wrap=true",
        )
        before = epochs_done(project)
        assert before < 300
        wait_for(lambda: epochs_done(project) != before, process)
        assert epochs_done(project) > before, "it went on, and did not start over"
        (training,) = (job for job in jobs("running", "%i %k") if "rule_train" in job)
        assert "Restarts=1" in slurm("scontrol", "show", "job", training.split()[0])
        slurm("scancel", "--signal=KILL", "--full", training.split()[0])
        assert process.wait(PATIENCE_SECONDS) == 0
    (log,) = project.root.glob("logs/checkpoints/*/*/jt/*/*.log")
    assert "resuming after epoch" in log.read_text()
    assert epochs_done(project) == 300
    assert b",ttt_geo," in project.read("results/tiny/scores.csv")
    assert project.tracked() == project.files()
    described = slurm("scontrol", "--oneliner", "show", "job").splitlines()
    with_gpu = {
        re.search("Comment=rule_([a-z]+)", job)[1] for job in described if "gres:gpu" in job
    }
    assert with_gpu == {"train", "evaluate", "reconstruct"}


def test_code_edited_while_a_job_is_queued_yields_no_result(tmp_path):
    project = Project.create(tmp_path / "project").with_own_code()
    project.run("methods=[ft]", options=["--until", "split"])
    before = project.files()
    slurm("scontrol", "update", "PartitionName=main", "State=DOWN")
    options = ("--until", "train", "--retries", "0")
    with running(project, "methods=[ft]", options=options) as process:
        wait_for(lambda: jobs("pending"), process)
        project.edit_function(TrainingModule.configure_optimizers)
        slurm("scontrol", "update", "PartitionName=main", "State=UP")
        assert process.wait(PATIENCE_SECONDS) == 1
    assert project.files() == before
    (log,) = project.root.glob(".snakemake/slurm_logs/**/*.log")
    assert "start the run again" in log.read_text()


def test_a_maps_chunks_are_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene()
    finished("--value", "count", *LAYERS)
    geopandas.GeoSeries([shapely.box(BOUNDS[2] - 3000, *BOUNDS[1:])], crs=CRS).to_file("wide.gpkg")
    expected, before = mapped("wide.gpkg")[0]["upper"], len(jobs("COMPLETED"))
    shutil.copytree(REPOSITORY / "profiles/slurm", "profiles/slurm")
    with Path("profiles/slurm/config.yaml").open("a") as profile:
        for flag, value in zip(ON_SLURM[2::2], ON_SLURM[3::2], strict=True):
            print(f"{flag.removeprefix('--')}: {value}", file=profile)
    command = "predict", "wide.gpkg", *STUDY, "--out", "jobs.tif", *ON_SLURM[:2]
    Project(tmp_path).tool("earthadapt", *command)
    assert len(jobs("COMPLETED")) == before + 2
    np.testing.assert_array_equal(read_raster("jobs.tif")[2], expected)
