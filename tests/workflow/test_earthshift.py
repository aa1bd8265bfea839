"""The `earthshift` study, on miniature made-up data sets."""

import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.workflow.checks import check_unfinished_runs
from tests.support import mini_datasets
from tests.support.tiny import build, plan_of


def test_the_protocol():
    plan = plan_of(study="earthshift", seeds=1)
    study, gaps = plan.grid.study, plan.scores.settings["gaps"]
    kinds = {"scale": 2, "temporal": 3, "geographic": 2, "sensor": 3, "source": 1}
    assert Counter(gap.shift for gap in gaps) == kinds
    assert len(plan.grid.encoders) == 13
    assert sorted(gap.title for gap in gaps) == sorted(plan.grid.tasks)
    for task, epochs in (("eurosat", 50), ("deepglobe", 100)):
        training = study.training_of(task, "DOFA", study.methods["lp"])
        assert (training.epochs, training.warmup_epochs, training.keep) == (epochs, 20, "last")


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_every_shift_is_scored_and_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = {"extends": "earthshift", **mini_datasets.write_all(tmp_path / "files")}
    Path("mini.yaml").write_text(json.dumps(study | {"methods": {"trees": {"iterations": 2}}}))
    build(plan_of(study="mini.yaml", encoders=[], seeds=1).scores)
    table = pd.read_csv("results/mini/robustness.csv").query("method == 'trees'").set_index("task")
    assert sorted(table.index) == sorted(mini_datasets.TRAINED)
    assert table[["id", "ood"]].stack().between(0, 1).all()
    assert table.loc["ftw_germany_denmark", "id"] == table.loc["ftw_germany_cambodia", "id"] > 0.5
    # The report is slow, so it gets one task without positions and one with them.
    tasks = ["eurosat", "ftw_germany_denmark"]
    build(plan_of(study="mini.yaml", encoders=[], seeds=1, tasks=tasks).report)
    assert "have no positions" in Path("results/mini/report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shifts": {"to_dfc2022": {"classes": {"Forest": "forest"}}}}, "Did you mean 'Forests'"),
        ({"shifts": {"sen1floods11_radar": {"rescale": False}}}, r"radar\.VV \(dB\) cannot be"),
        ({"shifts": {"denmark": {"test_on": "dfc2022"}}}, "Give both sources one tile_size"),
        ({"shifts": {"denmark": {"split": "train"}}}, "unknown split 'train'"),
        ({"tasks": ["dfc2022"]}, "it has no training tiles"),
    ],
)
def test_a_mistake_is_refused_without_the_data(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        check_unfinished_runs(plan_of(study="earthshift", seeds=1, encoders=["CLIP"], **changes))


def test_geographic_batches_are_left_out_of_tasks_without_positions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    methods = {"ttt_geo": {"kind": "ttt_geo"}}
    grid = plan_of(study="earthshift", seeds=1, encoders=["CLIP"], methods=methods).grid
    tasks = {run.task for run in grid.runs if run.method == "ttt_geo"}
    assert tasks
    assert "resisc45" not in tasks
    assert any("those of resisc45 have none" in reason for reason in grid.left_out)


def test_an_unknown_wavelength_is_refused_before_any_job(tiny):
    source = {"local": {"modalities": {"image": {"bands": ["red", "green", "pan"]}}}}
    plan = plan_of(sources=source, encoders={"dofa": {"kind": "dofa", "pretrained": False}})
    with pytest.raises(UserError, match=r"encoders\.dofa\.wavelengths: .* none for pan"):
        check_unfinished_runs(plan)
