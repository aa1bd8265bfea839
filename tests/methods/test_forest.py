"""The features and the ensemble of `forest`."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

from earthadapt.evaluation.evaluate import error_increases_by_fold, read_training_data
from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.methods.forest import Ensemble, fit_ensemble
from earthadapt.tiles.memory import Patches
from earthadapt.tiles.splits import Splits
from tests.support.scenes import LAYERS, finished, write_scene
from tests.support.tiny import OTHER_TASKS, build, plan_of, record_of


@pytest.mark.parametrize("seed", range(8))
def test_sums_equal_those_of_each_square(seed):
    generator = np.random.default_rng(seed)
    margin, stride = generator.integers(0, 4), generator.integers(1, 4)
    radius, values = generator.integers(0, margin + 1), generator.random((2, 3, 11, 14))
    expected = [
        patch[:, y - radius : y + radius + 1, x - radius : x + radius + 1].sum(axis=(1, 2))
        for patch in values
        for y in range(margin, 11 - margin, stride)
        for x in range(margin, 14 - margin, stride)
    ]
    np.testing.assert_allclose(Patches(values, margin, stride).sums(radius).T, expected)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_sharp_rule_of_the_pixel_is_not_blurred_by_the_other_members(unit):
    generator = np.random.default_rng(0)
    table = generator.random((900, 21)).astype(np.float32)
    table[::7, 1], table[:, 2] = np.nan, np.nan
    labels = unit * (np.sin(12 * table[:, :1]) + generator.normal(0, 0.1, (900, 1)))
    arrays = fit_ensemble(table[:600], labels[:600], np.arange(21) < 3, np.arange(600), 40, 0)
    script = RandomForestRegressor(80, max_features=1 / 3, min_samples_leaf=2, random_state=0)
    plain = unit * script.fit(table[:600, :2], labels[:600, 0] / unit).predict(table[600:, :2])
    actual = Ensemble(arrays).predict(table[600:])[0][:, 0]
    errors = [np.mean((p - labels[600:, 0]) ** 2) / labels.var() for p in (actual, plain)]
    assert errors[0] < errors[1] + 0.02


@pytest.mark.slow
def test_it_learns_from_every_plot_outside_the_fold_and_finds_the_band_that_matters(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plots = write_scene()
    plan, _ = finished("--value", "count", *LAYERS)
    fold = record_of(plan, "forest").inputs["fold 0"]
    train = read_training_data(fold.input_paths, 100).train
    tested = Splits.read(fold.input_paths["splits"]).rows["spatial_cv"]
    np.testing.assert_allclose(train.lon, plots.drop(tested).query("not on_no_data")["lon"])
    record = Record.read(record_of(plan, "forest").path)
    increases = error_increases_by_fold(record.summaries["spatial_cv"]["importance"])
    assert np.min(increases["image", "band1"]) > 10 * np.abs(increases["image", "band2"]).max()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["height", *OTHER_TASKS])
def test_it_beats_the_mean_on_every_kind_of_grid_task(tiny, task):
    plan = plan_of(tasks=OTHER_TASKS, methods={"forest": {"trees": 10, "pixels_per_tile": 8}})
    forest, mean = (Record.read(build(record_of(plan, name, task))) for name in ("forest", "mean"))
    metric = task_metrics(forest.task_kind)[main_metric(forest.task_kind)]
    scores = [score(metric, record.splits["geographic_test"]) for record in (forest, mean)]
    assert scores[0] > scores[1] + 0.2
