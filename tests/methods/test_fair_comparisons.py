"""The labels that each method gets, the control `ridge`, and methods with nothing to read."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.evaluation.evaluate import read_training_data
from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.runtime.job import Job
from earthadapt.tiles.settings import SplitSettings
from earthadapt.tiles.split_jobs import divide_randomly
from earthadapt.tiles.splits import Splits
from earthadapt.training.fit import TrainingRun
from tests.support.tiny import OTHER_TASKS, build, checkpoint_of, plan_of, record_of, splits_of


def main_score(plan, method, task):
    record = Record.read(build(record_of(plan, method, task)))
    metric = task_metrics(record.task_kind)[main_metric(record.task_kind)]
    return score(metric, record.splits["geographic_test"])


@given(st.integers(20, 3000), st.integers(1, 99))
def test_a_budget_takes_its_share_of_the_validation_tiles(count, budget):
    rows, joins = divide_randomly(np.arange(count), SplitSettings())
    splits = Splits(rows, joins, {}, np.zeros(count), np.zeros(count))
    smaller, larger = (splits.validation_rows(share) for share in (budget, budget + 1))
    assert len(smaller) == max(2, round(len(rows["val"]) * budget / 100))
    assert set(smaller) <= set(larger) <= set(rows["val"])
    assert (splits.validation_rows(100) == rows["val"]).all()


@pytest.mark.parametrize("budget", [30, 100])
def test_baselines_networks_and_assimilate_get_the_same_labels(tiny, budget):
    methods = {"ridge": {}, "assimilate": {"budgets": [budget]}}
    plan = plan_of(methods=methods, budgets=[budget])
    splits = Splits.read(build(splits_of(plan)))
    labelled = {}
    for method in ("mean", "trees", "ridge", "assimilate"):
        data = read_training_data(record_of(plan, method).input_paths, budget)
        labelled[method] = [*data.train.rows, *(data.val.rows if method == "assimilate" else ())]
    checkpoint = checkpoint_of(plan, "ft")
    job = Job.of_command("train", checkpoint.input_paths)
    data = TrainingRun(job, **checkpoint.settings, **checkpoint.options).data
    expected = sorted([*data.train.rows, *data.val.rows])
    assert all(sorted(rows) == expected for rows in labelled.values())
    available = len(splits.rows["train"]) + len(splits.rows["val"])
    assert len(expected) == pytest.approx(available * budget / 100, abs=1)


def test_the_refit_validates_within_its_budget(tiny):
    splits = Splits.read(build(splits_of(plan_of(splits={"folds": 3}))))
    assert set(splits.validation_rows(10)) <= set(splits.training_rows(10))
    (lone,) = splits.training_rows(1)
    assert splits.validation_rows(1).tolist() == [lone, lone]  # torchmetrics' R² refuses one value


@pytest.mark.parametrize("task", ["height", "mean_height", "covers"])
def test_ridge_reads_the_modalities_with_no_network(tiny, task):
    plan = plan_of(tasks=OTHER_TASKS, methods=["ridge"])
    assert {run.encoder for run in plan.records} == {"none"}
    assert main_score(plan, "ridge", task) > max(0.8, main_score(plan, "mean", task) + 0.05)


def test_assimilate_is_left_out_where_the_encoder_reads_every_modality(tiny):
    every = {"kind": "cnn", "input": "image", "further_inputs": ["cover", "rain"]}
    grid = plan_of(encoders={"every": every}, methods={"assimilate": {}}).grid
    assert [run.encoder for run in grid.runs if run.method == "assimilate"] == ["cnn"]
    (reason,) = grid.left_out
    assert reason.startswith("assimilate is left out of height on every: ")
    assert reason in grid.notes()
