"""The features and the ensemble of `forest`."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from earthadapt.evaluation.evaluate import error_increases_by_fold, read_training_data
from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.methods import ensemble, forest, kriging, spectra
from earthadapt.methods.ensemble import Ensemble, Roles, Rows, fit_ensemble
from earthadapt.methods.interface import Context
from earthadapt.methods.settings import ForestSettings
from earthadapt.runtime.job import Job
from earthadapt.tiles.geography import unit_vectors
from earthadapt.tiles.memory import ArrayStore, Patches
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.subset import LabelledTiles, Tiles, TrainingData
from earthadapt.workflow import jobs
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
    rows = Rows(table, np.full((900, 3), np.nan), labels)
    roles = Roles(np.arange(21) < 3, np.zeros(21, dtype=bool), np.zeros(21))
    arrays = fit_ensemble(rows.select(slice(600)), roles, np.arange(600), 40, 0)
    script = RandomForestRegressor(80, max_features=1 / 3, min_samples_leaf=2, random_state=0)
    plain = unit * script.fit(table[:600, :2], labels[:600, 0] / unit).predict(table[600:, :2])
    actual = Ensemble(arrays).predict(table[600:], rows.positions[600:])[0][:, 0]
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


def fitted(table, labels, degrees=None, bands=None, **settings):
    """Return a function that predicts a table, and the arrays, of `forest` on these rows."""
    names = tuple(bands or (f"column {'x' * n}" for n in range(table.shape[1])))
    modalities = {"columns": StoredModality("columns", len(names), False, bands=names)}

    def store(table, degrees, **others):
        arrays = {"columns": table, **others}
        arrays |= {} if degrees is None else dict(zip(("lon", "lat"), degrees.T, strict=True))
        label = StoredModality("label", 1, False)
        return ArrayStore("tile_regression", 1, modalities, label, arrays=arrays)

    train = LabelledTiles(store(table, degrees, label=labels[:, None]), np.arange(len(table)))
    data = TrainingData("tile_regression", train._store.label, train, train, {})
    context = Context(Job.of_command("fit", {}), data, 0)
    predictor = forest.predictor(ForestSettings(kind="forest", trees=20, **settings), context)

    def predict(table, degrees=None):
        return predictor.predict_all(Tiles(store(table, degrees), np.arange(len(table))))[:, 0]

    return predict, context.fitted["forest"]


def wavy_plots(count):
    """Return covariates, degrees and labels, which have a spatial part that no covariate shows."""
    generator = np.random.default_rng(0)
    table, degrees = generator.normal(size=(count, 3)), generator.random((count, 2)) / 10
    waves = np.sin(200 * degrees[:, 0]) + np.cos(150 * degrees[:, 1])
    return table, degrees, table[:, 0] + waves + generator.normal(0, 0.1, count)


def test_it_learns_from_nearby_plots_and_far_from_them_from_the_covariates():
    table, degrees, labels = wavy_plots(400)
    predict, _ = fitted(table[:200], labels[:200], degrees[:200])
    blind, arrays = fitted(table[:200], labels[:200], degrees[:200], position=False)
    assert r2_score(labels[200:], predict(table[200:], degrees[200:])) > 0.85
    assert r2_score(labels[200:], blind(table[200:], degrees[200:])) < 0.55
    assert "process.positions" not in arrays
    far = predict(table[200:], degrees[200:] + 40)
    assert np.corrcoef(table[200:, 0], far)[0, 1] > 0.85
    np.testing.assert_allclose(predict(table[200:]), far, atol=1e-5)


def test_the_process_equals_scikit_learns():
    table, degrees, labels = wavy_plots(90)
    covariates, positions = table.astype("f4") / 2, unit_vectors(*degrees.T)
    covariance = kriging.Covariance(0.1, 0.2, 0.3, 4, 0.5, 4e-4)
    arrays = kriging.fit_process(covariance, covariates[:60], positions[:60], labels[:60, None])
    # A huge length scale hides the other term's columns.
    kernel = 0.3 * kernels.RBF([2] * 3 + [1e9] * 3) + 0.2 * kernels.DotProduct(5**0.5)
    kernel += 0.5 * kernels.Matern([1e9] * 3 + [4e-10] * 3, nu=0.5)
    inputs = np.hstack([covariates, positions * 1e-6])
    theirs = GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None).fit(
        inputs[:60], labels[:60]
    )
    ours = kriging.Process(arrays)(covariates[60:], positions[60:])
    np.testing.assert_allclose(ours[:, 0], theirs.predict(inputs[60:]), atol=1e-3)


def test_the_approximate_process_is_nearly_as_good_and_has_no_seams(monkeypatch):
    table, degrees, labels = wavy_plots(1500)
    inputs = table.astype("f4") / 2, unit_vectors(*degrees.T)
    train = *(values[:1000] for values in inputs), labels[:1000, None]
    covariance = kriging.Covariance.fit(*(values[:200] for values in train))
    scores = []
    for limit in (1000, 100):
        monkeypatch.setattr(kriging, "MAX_EXACT_ROWS", limit)
        monkeypatch.setattr(kriging, "ANCHORS", 40)
        process = kriging.Process(kriging.fit_process(covariance, *train))
        scores.append(r2_score(labels[1000:], process(*(values[1000:] for values in inputs))))
    assert scores[1] > scores[0] - 0.02 > 0.95
    line = unit_vectors(np.linspace(-0.02, 0.12, 20_000), np.full(20_000, 0.05))
    values = process(np.zeros((20_000, 3), "f4"), line)[:, 0]
    assert np.abs(np.diff(values)).max() < 0.005 * np.ptp(values)


@pytest.mark.parametrize("width", [4, 50])
def test_the_ridge_path_equals_scikit_learns(width):
    generator = np.random.default_rng(0)
    ranks, labels = generator.random((30, width)), generator.random((30, 2))
    gains = generator.uniform(1, 4, width)
    slopes, intercepts = ensemble._ridge_path(ranks, gains, labels)
    theirs = Ridge(30 * ensemble.PENALTIES[9]).fit(ranks * gains, labels).predict(ranks * gains)
    np.testing.assert_allclose(ranks @ slopes[9] + intercepts[9], theirs)


def test_members_are_weighed_only_if_that_beats_their_plain_mean():
    generator = np.random.default_rng(0)
    errors = generator.normal(size=(5, 4, 50, 1))
    assert ensemble._weigh_members(list(errors)).tolist() == [0.25] * 4
    errors[:, 3] /= 10
    assert ensemble._weigh_members(list(errors))[3] > 0.99


def made_up_spectra(count):
    """Return spectra whose brightness varies far more than the dip that gives their labels."""
    generator, steps = np.random.default_rng(0), np.linspace(0, 1, 120)
    depths = generator.random(count)
    baselines = generator.normal(size=(count, 4)) @ np.cos(np.outer(range(4), 3 * steps))
    dips = 0.05 * np.outer(depths, np.exp(-(((steps - 0.4) / 0.03) ** 2)))
    return baselines - dips + generator.normal(0, 1e-3, (count, 120)), depths


def test_a_spectrum_is_found_by_its_names_in_any_order_and_its_gaps_are_filled():
    values, labels = made_up_spectra(100)
    names, order = np.array([f"wl_{400 + 5 * n}" for n in range(120)]), np.arange(120) * 7 % 120
    predict, _ = fitted(values[:60], labels[:60], bands=list(names))
    shuffled, _ = fitted(values[:60, order], labels[:60], bands=list(names[order]))
    assert r2_score(labels[60:], predict(values[60:])) > 0.9
    np.testing.assert_allclose(shuffled(values[60:, order]), predict(values[60:]), atol=1e-4)
    values[60:, 90] = np.nan
    assert r2_score(labels[60:], predict(values[60:])) > 0.9


def test_rough_or_few_numbered_bands_are_no_spectrum():
    assert not len(spectra.numbered_bands([f"B{n}" for n in range(13)]))
    assert not spectra.fit_components(np.random.default_rng(0).random((50, 60)), np.arange(60))


@pytest.mark.parametrize("count", [2, 3, 13])
@pytest.mark.parametrize("is_constant", [False, True])
def test_it_fits_a_few_plots_at_one_place(count, is_constant):
    table, _, labels = wavy_plots(count)
    table[:, 1], labels = np.nan, np.ones(count) if is_constant else labels
    predictions = fitted(table, labels, np.zeros((count, 2)))[0](table)
    assert (labels.min() - 1e-6 <= predictions).all() and (predictions <= labels.max() + 1e-6).all()


@pytest.mark.slow
def test_it_sees_the_whole_tile_only_where_the_label_describes_that(tiny):
    plan = plan_of(tasks=OTHER_TASKS, methods={"forest": {}})
    seen = {}
    for task in ("height", *OTHER_TASKS):
        record = record_of(plan, "forest", task)
        build(record.inputs["splits"])
        data = read_training_data(record.input_paths, 100)
        seen[data.label.per_pixel] = "whole_tiles" in forest.ForestFeatures.fit(data).fitted
    assert seen == {True: False, False: True}


@pytest.mark.slow
def test_its_job_makes_the_folds_and_makes_them_again_with_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene(40)
    record = record_of(finished("--value", "count", *LAYERS)[0], "forest")
    first, second = (record.inputs[f"fold {number}"] for number in (0, 1))
    first.path.write_bytes(b"an earlier result")
    for artifact in (record, second, second.inputs["splits"]):
        artifact.path.unlink()
    jobs.make(record)
    sizes = [len(Record.read(a.path).splits["spatial_cv"]["row"]) for a in (record, first, second)]
    assert sizes[0] == sizes[1] + sizes[2]
