"""What is shared holds no credential, no outside folder's name, and no plot unless asked for."""

import json
import shutil
from pathlib import Path

import pytest
import rasterio

from earthadapt.runtime.files import hash_file
from earthadapt.storage.last_run import earlier_plan, save_last_run
from tests.support.commands import earthadapt, refusal
from tests.support.project import Project
from tests.support.released import PLOTS, finish, unpack
from tests.support.server import serving
from tests.support.tiny import plan_of, write_tiny_study

SECRETS = (b"hunter2", b"t0ken", b"Client Ltd")


def leaks(folder):
    files = [file for name in ("results", "logs", "data") for file in (folder / name).rglob("*")]
    return [
        (file, secret)
        for file in filter(Path.is_file, files)
        for secret in SECRETS
        if secret in file.read_bytes() + bytes(file.relative_to(folder))
    ]


@pytest.mark.slow
def test_no_credential_or_outside_folder_reaches_results_manifests_or_logs(tmp_path, monkeypatch):
    outside, project = tmp_path / "Client Ltd", Project(tmp_path / "project")
    write_tiny_study(outside)
    project.root.mkdir()
    study = outside / "tiny.yaml"

    def run(status):
        options = ["records", "--config", f"study={study}", "methods=[mean]"]
        return project.tool("earthadapt", "run", *options, status=status)

    with serving(outside) as server:
        url = server.url.replace("://", "://ann:hunter2@") + "/rasters/rain.tif?token=t0ken"
        pin = hash_file(outside / "rasters/rain.tif")
        Project(outside).edit("tiny.yaml", "rasters/rain.tif", f'{{url: "{url}", sha256: "{pin}"}}')
        server.faults.append(403)
        said = run(status=1)  # on a terminal, this goes to logs/run.log
        assert "403" in said
        assert "CalledProcessError" in said
        assert not any(secret.decode() in said for secret in SECRETS)
        assert not leaks(project.root)
        image = outside / "rasters/image.tif"
        whole = image.read_bytes()
        with rasterio.open(image, "r+") as raster:
            raster.transform @= raster.transform.translation(0, 100)
        assert "<outside>/image.tif: image: the raster has no value" in run(status=1)
        assert not leaks(project.root)
        image.write_bytes(whole)
        run(status=0)
    assert "token=t0ken" in server.requests[-1]
    assert (project.root / "results/tiny/last_run.json").exists()
    assert not leaks(project.root)

    # The last run is still found, with or without the private note, and its name stays taken.
    monkeypatch.chdir(project.root)
    files = plan_of(study=str(study), methods=["mean"]).data_files
    without_image = {"local": {"modalities": {"cover": None}}}
    assert earlier_plan(plan_of(study=str(study), sources=without_image)).data_files == files
    shutil.copytree(outside, tmp_path / "other")
    assert "belongs to" in refusal("status", "--config=study=../other/tiny.yaml")
    shutil.rmtree("scratch")
    assert earlier_plan(plan_of(study=str(study), splits={"seed": 1})).data_files == files


@pytest.mark.slow
def test_a_plug_ins_options_reach_no_manifest_or_note(tiny):
    Path("fetching.py").write_text(
        "def predict(encoder, head, decoder, inputs, targets, url, cache):\n"
        "    return head(encoder(inputs))\n"
    )
    options = {"url": "https://ann:hunter2@example.org/a?token=t0ken", "cache": "/mnt/Client Ltd/a"}
    methods = {"ft": None, "own": {"kind": "fetching:predict", "options": options}}
    assert "records/own" in finish("tiny.yaml", methods=methods)
    save_last_run(plan_of(methods=methods))
    assert not leaks(tiny)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_git_ignores_the_plots_until_the_study_shares_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(tmp_path, "0.2.0")
    project = Project(tmp_path)
    project.call("git", "init", "--quiet")

    def added():
        return project.call("git", "ls-files", "--others", "--exclude-standard").splitlines()

    earthadapt("report", PLOTS)
    earthadapt("inspect", PLOTS)
    longitude = Path("results/plots/predictions.csv").read_text().splitlines()[1].split(",")[6]
    shown = [name for name in added() if name != "plots.csv" and not name.startswith(".dvc/")]
    assert "results/plots/scores.csv" in shown
    assert [name for name in shown if longitude.encode() in project.read(name)] == []
    assert [name for name in shown if name.endswith((".png", ".pdf", ".html", ".npz"))] == []
    assert "results/plots/ledger_plots.csv" not in shown
    assert "share_plots" in refusal("publish", PLOTS)

    study = json.loads(Path("plots.yaml").read_text())
    Path("plots.yaml").write_text(json.dumps(study | {"report": {"share_plots": True}}))
    earthadapt("report", PLOTS)
    assert {"results/plots/predictions.csv", "paper/plots/figures/split_map.png"} <= set(added())
    finish("plots.yaml")
    save_last_run(plan_of(study="plots.yaml"))
    # The last finished run shared them, and the study no longer does.
    Path("plots.yaml").write_text(json.dumps(study | {"splits": {"folds": 3}}))
    earthadapt("report", PLOTS)
    assert "results/plots/predictions.csv" not in added()
