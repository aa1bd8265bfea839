"""The paper's study: a miniature release, from a loopback server to every figure."""

import csv
import os
import re
import shutil
import subprocess

import pytest

from earthadapt.report.build import FIGURES, TABLES
from earthadapt.report.items import planned_items
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from tests.support import checkpoints
from tests.support.project import REPOSITORY, Project
from tests.support.release import TASKS, write_release
from tests.support.server import serving
from tests.support.tiny import build

MINIATURE = """\
extends: paper
description: Made-up data.
sources: {release: {url: "%s"}}
encoders:
  small: {kind: cnn, input: Sentinel2, widths: [8], strides: [16], twin_of: ConvNeXtV2AMM}
  ConvNeXtV2AMM: {methods: [ft]}
  MPMAE: {weights: mpmae.pth, methods: [probe]}
methods:
  trees: {iterations: 2, budgets: 100}
  mean: {budgets: 100}
  lp: {budgets: 100}
  probe: {kind: lp, budgets: 100, tasks: soil_pH, encoders: MPMAE}
  ttt_geo: {max_steps: 1}
  no_biome: {kind: ttt_geo, max_steps: 1, encoders: null}
budgets: [50, 100]
seeds: [42]
training: {epochs: 1, warmup_epochs: 0}
bootstrap: {resamples: 100}
report:
  published_scores: published.csv
  published_ranking: {random_test: {biomass: [ConvNeXtV2AMM, small]}}
machine: {parallel_runs: null, workers: 0, checkpoints: keep_joint}
"""
SELECTED = {
    "encoders": ["small", "ConvNeXtV2AMM", "MPMAE"],
    "methods": ["lp", "probe", "ft", "no_biome"],
}
SELECTION = [f"{key}=[{', '.join(names)}]" for key, names in SELECTED.items()]


def test_the_full_grid_is_the_papers():
    plan = Plan(load_grid({"study": "paper"}))
    runs, settings = plan.grid.runs, plan.report_settings
    own = [run for run in runs if run.encoder != "none" and run.method not in settings.ablations]
    assert len(own) == 5 * 3 * (10 * 9 + 3 * 6)
    assert len(plan.grid.encoders) == 13
    assert {run.method for run in runs if run.encoder.endswith("S2")} == {"lp", "ft"}
    assert len({ablation.without for ablation in settings.ablations.values()}) == 12
    assert [run.seed for run in runs if run.method in settings.ablations] == [42] * 120
    (mpmae,) = (download for download in plan.downloads if download.name == "checkpoint-199")
    assert mpmae.options["sha256"].startswith("fc0bfccd")
    quick = Plan(load_grid({"study": "paper_quick"}))
    assert quick.data_files < plan.data_files | {
        artifact.path for artifact in quick.report_inputs[-3:]
    }
    assert all(
        re.fullmatch("[0-9a-f]{40}", download.settings.get("revision", "0" * 40))
        for download in plan.downloads
    )


def test_the_quirks_are_the_paper_studys_alone():
    paper = load_grid({"study": "paper"}).study
    entries = {"s": {"kind": "satlas"}, "t": {"kind": "terramind"}}
    changes = {"encoders": entries, "methods": {"plain": {"kind": "ttt"}}}
    other = load_grid({"study": "paper", **changes}).study
    assert (paper.encoders["SatlasNet"].rgb_full_scale, other.encoders["s"].rgb_full_scale) == (
        255,
        3558,
    )
    assert (paper.encoders["TerraMind"].rgb_offset, other.encoders["t"].rgb_offset) == (1000, 0)
    assert (paper.methods["ttt"].min_steps, other.methods["plain"].min_steps) == (1, 0)
    changed = load_grid({"study": "paper", "methods": {"ttt": {"step_size": 1}}})
    assert "not in the leave-one-out figure" in changed.notes()[0]
    assert not paper.training.standardise_labels
    assert load_grid({}).study.training.standardise_labels


@pytest.mark.slow
@pytest.mark.parametrize("study", ["paper", "earthshift"])
def test_the_dry_run_needs_no_network_and_no_torch(tmp_path, monkeypatch, study):
    project = Project.create(tmp_path / "project")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo') or (\n"
        "        event == 'import' and arguments[0] == 'torch'\n"
        "    ):\n"
        "        __import__('os')._exit(77)\n"
        "sys.addaudithook(refuse)\n"
    )
    project.call(project.snakemake_command()[0], "-c", "import torch", status=77)
    output = project.tool("snakemake", "--dry-run", "--config", f"study={study}")
    assert int(re.search(r"^total +(\d+)", output, re.M)[1]) > 3000


@pytest.mark.slow
def test_a_miniature_release_goes_from_a_server_to_every_figure(tmp_path, monkeypatch):
    project = Project.create(tmp_path / "project")
    (project.root / "published.csv").write_text(
        "task,encoder,method,split,value\nbiomass,small,ft,random_test,0.25\n"
    )
    checkpoints.mpmae(project.root / "mpmae.pth", {})
    with serving(write_release(tmp_path / "release", count=12, size=32)) as server:
        (project.root / "tiny.yaml").write_text(MINIATURE % server.url)
        output = project.run(*SELECTION, options=["prefetch"])
    assert output.index("non-commercial use only") < output.index("downloading")
    assert output.index("[MPMAE] the weights load") < output.index(
        f"downloading {server.url}/biomass/biomass.h5"
    )
    assert len(project.files("downloads")) == 2 * 12
    assert not project.files("data")
    for note in (project.root / "downloads").rglob("*.sha256"):
        subprocess.run(["sha256sum", "--check", "--quiet", note.name], cwd=note.parent, check=True)

    # The server has gone. Snakemake runs one task and the report; the others are quicker here.
    monkeypatch.chdir(project.root)
    plan = Plan(load_grid({"study": "tiny.yaml", **SELECTED}))
    for run, record in plan.records.items():
        if run.task != "species":
            build(record)
    for checkpoint in plan.temporary_checkpoints:
        checkpoint.path.unlink(missing_ok=True)
    output = project.run(*SELECTION)
    assert "warning: 12 tiles, where the published species has 36,410" in output
    scores = list(csv.DictReader(project.read("results/tiny/scores.csv").decode().splitlines()))
    assert {row["task"] for row in scores} == set(TASKS)
    assert {row["task"] for row in scores if row["encoder"] == "MPMAE"} == {"soil_pH"}
    assert b"tests the claims there, and not the paper" in project.read("results/tiny/report.html")
    assert all(row["value"] for row in scores)
    drawn = {path.rpartition("/")[2] for path in project.files("paper/tiny/figures")}
    tabled = {path.rpartition("/")[2] for path in project.files("paper/tiny/tables")}
    full = Plan(load_grid({"study": "paper"})).report_settings
    assert "published_scores.png" in drawn
    for items, files in ((FIGURES, drawn), (TABLES, tabled)):
        kinds = {item.name for item, _ in planned_items(items, full).values()}
        # The miniature has one seed, and fewer than three encoders under any method.
        kinds -= {"seeds", "relative_gains", "robustness", "effective_robustness"}
        assert not [kind for kind in kinds if not any(name.startswith(kind) for name in files)]
    assert b"Kendall" in project.read("paper/tiny/tables/encoder_ranking.tex")

    kept = {path.split("/")[4] for path in project.files("data/checkpoints")}
    assert kept == {"lp", "probe", "jt"}
    assert project.pending(*SELECTION) == {}
    if shutil.which("pdflatex"):
        for file in ("Makefile", "paper/manuscript.tex", "paper/studyresults.sty"):
            shutil.copy(REPOSITORY / file, project.root / file)
        project.call("make", "manuscript", "STUDY=tiny")
        assert project.read("paper/tiny/manuscript.pdf").startswith(b"%PDF")
