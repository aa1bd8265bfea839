"""A sweep chooses on validation tiles alone, and its candidates are reused like any run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from earthadapt import load_study
from earthadapt.evaluation.records import Record
from earthadapt.keys import stages
from earthadapt.keys.artifact import missing_artifacts
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file
from earthadapt.tiles.splits import Splits
from tests.support.tables import write_rows, write_table_study
from tests.support.tiny import build, plan_of, record_of

RATES = [1e-5, 0.03]
SWEPT = {
    "jt": {"sweep": {"training": {"peak_rate": RATES}}},
    "trees": {"sweep": {"iterations": [1, 30]}},
    "ttt": {"min_steps": 1, "sweep": {"step_size": [0.001, 3]}},
    "assimilate": {"sweep": {"batch_size": [64]}},
    **dict.fromkeys(["lp", "ft", "ttt_geo"]),
}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_rows()


def finished(**changes):
    plan = write_table_study(**{"methods": SWEPT, "splits": {"folds": 0}} | changes)
    build(plan.scores)
    return plan


def choices(plan, fold=None):
    records = {run.method: plan.recipes.record(run, fold) for run in plan.records}
    return {name: Record.read(r.path).provenance.get("candidate") for name, r in records.items()}


def weights():
    return {hash_file(path) for path in Path("data/checkpoints").rglob("*.safetensors")}


@pytest.mark.slow
def test_the_best_on_validation_is_the_one_tested(rows, blank_figures, recording):
    plan = write_table_study(methods=SWEPT, splits={"folds": 0}, seeds=[1, 2])
    recording.check_artifacts("sweep", record_of(plan, "ttt"))
    build(plan.scores)
    validation = pd.read_csv("results/table/validation.csv")
    scores = pd.read_csv("results/table/scores.csv")
    assert list(validation.columns) == list(scores.columns)
    assert set(scores["method"]) == {"mean", "trees", "jt", "ttt", "assimilate"}
    means = validation.query("metric == 'r2'").groupby("method")["value"].mean()
    assert len(means) == 7
    best = means.groupby(lambda name: name.partition("@")[0]).idxmax()
    assert choices(plan) == best.to_dict() | {"mean": None}
    assert (best["jt"], best["trees"]) == ("jt@peak_rate=0.03", "trees@iterations=30")
    pd.testing.assert_frame_equal(load_study("table.yaml").validation(), validation)
    assert load_study("table.yaml").model(method="trees")._model.method.iterations == 30
    build(plan.report)
    assert Path("paper/table/figures/sweep_jt.png").exists()

    # The method is then the same as one that was given the winning values.
    trained = weights()
    methods = dict.fromkeys(SWEPT) | {"jt": {}, "trees": {"iterations": 30}}
    finished(methods=methods, seeds=[1, 2])
    plain = pd.read_csv("results/table/scores.csv")
    swept = scores[scores["method"].isin(plain["method"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(plain, swept)
    assert weights() == trained
    assert not Path("results/table/validation.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("folds", [0, 2])
def test_test_labels_change_no_choice(rows, folds):
    """The new labels would favour the candidates that learn least."""
    fold, split = (0, "spatial_cv") if folds else (None, "random_test")
    plan = finished(splits={"folds": folds})
    run = next(run for run in plan.records if run.method == "jt")
    tested = Splits.read(plan.recipes.record(run, fold).inputs["splits"].path).rows[split]

    def outcome(plan):
        validations = plan.recipes.validations(run, fold).values()
        predictions = [
            Record.read(v.path).splits["val"]["prediction"].tolist() for v in validations
        ]
        return choices(plan, fold), predictions

    before, scores = outcome(plan), pd.read_csv("results/table/scores.csv")
    rows.loc[tested, "yield"] = 10 - rows.loc[tested, "yield"]
    rows.to_csv("rows.csv", index=False)
    assert outcome(finished(splits={"folds": folds})) == before
    assert not np.allclose(pd.read_csv("results/table/scores.csv")["value"], scores["value"])


@pytest.mark.slow
def test_adding_a_value_trains_only_that_value(rows):
    finished()
    methods = SWEPT | {"jt": {"sweep": {"peak_rate": [*RATES, 2e-5]}}}
    plan = write_table_study(methods=methods, splits={"folds": 0})
    due = [a for a in missing_artifacts(plan.report_inputs) if a.stage is stages.CHECKPOINT]
    assert [a.name for a in due if a.settings] == ["crop/mlp/jt@peak_rate=2e-05/budget100-seed1"]
    before = weights()
    build(plan.scores)
    assert len(weights() - before) == 1


@pytest.mark.slow
def test_the_workflow_runs_a_sweep_and_drops_its_checkpoints(project):
    changes = "methods={ft: {sweep: {peak_rate: [1e-2, 1e-4]}}}", "machine={checkpoints: drop}"
    project.run(*changes, options=["records"])
    assert len(project.files("data/records/height/cnn/ft@peak_rate=1e-4")) == 1
    assert not [file for file in project.files("data/checkpoints") if "@" in file]
    assert project.pending(*changes).keys() == {"score", "report"}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"peak_rate": 0.1}, "sweep.peak_rate: give a list"),
        ({"peak_rat": [0.1]}, "sweep.peak_rat: unknown key"),
        ({"training": {"peak_rat": [0.1]}}, "Did you mean 'peak_rate'"),
        ({"peak_rate": [0.1, -1]}, "sweep.training.peak_rate: Input should be greater than 0"),
        ({"seeds": [1, 2]}, "cannot be swept"),
        ({"epochs": [5], "training": {"epochs": [6]}}, "swept twice"),
        ({"epochs": list(range(5, 25)), "batch_size": list(range(1, 12))}, "the limit is 200"),
    ],
)
def test_a_faulty_sweep_is_refused(tiny, sweep, message):
    with pytest.raises(UserError, match=message):
        plan_of(methods={"ft": {"sweep": sweep}})


def test_a_value_that_is_no_plain_word_gets_a_safe_name(tiny):
    Path("swept_method.py").write_text("def predict(encoder, head, decoder, inputs, targets): ...")
    sweep = {"options": {"text": ["a/../b $(x)", "a/../b $(y)", "a..bx"]}}
    plan = plan_of(methods={"own": {"kind": "swept_method:predict", "sweep": sweep}})
    names = plan.grid.study.candidates["own"]
    assert len(names) == 3
    assert not set("/$( ") & set("".join(names))


@pytest.mark.slow
def test_dvc_compares_the_scores_of_two_commits(project):
    before = json.loads(project.read("results/tiny/metrics.json"))
    project.run("methods={trees: {iterations: 1}}")
    project.commit()
    shown = json.loads(project.tool("dvc", "metrics", "diff", "--json", "HEAD~1", "HEAD"))
    changes = shown["results/tiny/metrics.json"]
    assert set(changes) == {name for name in before if ".trees." in name}
    assert all(change["old"] == before[name] > change["new"] for name, change in changes.items())
    project.tool("dvc", "plots", "diff", "HEAD~1", "HEAD", "--out=plots")
    page = project.read("plots/index.html").decode()
    assert all(str(change[side]) in page for change in changes.values() for side in ("old", "new"))
