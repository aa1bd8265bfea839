"""`predict --local-labels`, at points and on maps, from a study and from an exported model."""

import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio

from earthadapt import load_study
from tests.support.chips import write_chip_study, write_chips
from tests.support.commands import earthadapt, refusal
from tests.support.plots import write_plots, write_study
from tests.support.tables import write_rows, write_table_study
from tests.support.tiny import OTHER_TASKS, build, plan_of, write_tiny_study

pytestmark = [pytest.mark.xdist_group("local_labels"), pytest.mark.slow]
STUDY, LOCAL = "--config=study=plots.yaml", "--local-labels=local.csv"
LAYERS = [f"--layer={name}=rasters/{name}.tif" for name in ("image", "cover", "rain")]


def finish(plan):
    for record in plan.evaluations:
        build(record)
    return plan


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The new plots are richer in carbon towards the east, as no training plot was."""
    folder = tmp_path_factory.mktemp("local")
    write_tiny_study(folder)
    write_plots(folder, count=600)
    plots = pd.read_csv(folder / "plots.csv")
    plots[:150].to_csv(folder / "plots.csv", index=False)
    new = plots[150:].assign(SOC=(1 + plots["SOC"]) * 10 ** (plots["lon"] / 60) - 1)
    new[:60].to_csv(folder / "local.csv", index=False)
    new[60:].to_csv(folder / "new.csv", index=False)
    methods = {"ft": None, "forest": {"trees": 20}, "ttt_geo": {"min_steps": 1, "max_steps": 1}}
    write_study(folder, {"value": "SOC", "log": True}, methods=methods)
    with chdir(folder):
        finish(plan_of(study="plots.yaml"))
    return folder


@pytest.fixture
def folder(trained, monkeypatch):
    monkeypatch.chdir(trained)


def at_points(*options, file="new.csv"):
    _, said = earthadapt("predict", file, "--out=out.csv", *options)
    return pd.read_csv("out.csv"), said


def log_error(table):
    return np.sqrt(np.mean(np.log10((1 + table["prediction"]) / (1 + table["SOC"])) ** 2))


@pytest.mark.parametrize("method", ["forest", "trees", "jt", "ttt_geo"])
def test_labels_lower_the_error(folder, method):
    plain, _ = at_points(STUDY, f"--method={method}")
    table, said = at_points(STUDY, f"--method={method}", LOCAL)
    assert log_error(table) < 0.6 * log_error(plain)
    before, after = map(float, re.search(r"RMSE is (\S+) without .* (\S+) with it", said).groups())
    assert after < 0.8 * before
    pd.testing.assert_series_equal(table["dissimilarity"], plain["dissimilarity"])
    pd.testing.assert_frame_equal(at_points(STUDY, f"--method={method}")[0], plain)


def test_intervals_cover_the_new_region_in_the_mean_of_draws(folder):
    model, new = load_study("plots.yaml").model(method="forest"), pd.read_csv("new.csv")

    def coverage(plots, labels=None):
        return model.predict_points(plots, local_labels=labels).eval("lower <= SOC <= upper").mean()

    draws = [new.sample(130, random_state=seed) for seed in range(8)]
    assert coverage(new) < 0.8
    assert 0.85 < np.mean([coverage(plots[30:], plots[:30]) for plots in draws]) < 0.95


def test_intervals_narrow_near_the_labels(folder):
    local = pd.read_csv("local.csv").query("lon > 20")
    local.to_csv("east.csv", index=False)
    plain, _ = at_points(STUDY, "--method=jt")
    table, _ = at_points(STUDY, "--method=jt", "--local-labels=east.csv")
    ratios = np.log((1 + table["upper"]) / (1 + table["lower"]))
    ratios /= np.log((1 + plain["upper"]) / (1 + plain["lower"]))
    assert ratios[table["lon"] > 22].mean() < 0.85 * ratios[table["lon"] < 0].mean()


@pytest.mark.parametrize("method", ["forest", "trees", "jt"])
def test_a_maps_pixel_equals_the_point_at_its_centre_also_from_a_file(folder, method):
    earthadapt("export", STUDY, f"--method={method}", "--out=m.model")
    options = "region.gpkg", "--resolution=1.5", "--out=map.tif", LOCAL
    earthadapt("predict", "--model=m.model", *LAYERS, *options)
    with rasterio.open("map.tif") as raster:
        values, transform = raster.read(), raster.transform
    rows, columns = np.nonzero(np.isfinite(values[0]))
    lon, lat = transform @ (columns + 0.5, rows + 0.5)
    pd.DataFrame({"lon": lon, "lat": lat}).to_csv("centres.csv", index=False)
    table, _ = at_points(STUDY, f"--method={method}", LOCAL, file="centres.csv")
    np.testing.assert_allclose(values[:, rows, columns].T, table.iloc[:, 3:9], 1e-4)
    plain, _ = at_points(STUDY, f"--method={method}", file="centres.csv")
    assert not np.allclose(plain["prediction"], table["prediction"], 0.01)


def test_unusable_labels_are_refused(folder):
    local = pd.read_csv("local.csv")
    files = {
        "takes 3 labels or more, and 2": local[:2],
        "the limit is 2,000": local.sample(2001, replace=True, random_state=0),
        "seems to be in other units": local.assign(SOC=1000 * local["SOC"]),
        "150 are training plots": pd.read_csv("plots.csv"),
        "SOC": local.rename(columns={"SOC": "weight"}),
    }
    options = "predict", "new.csv", STUDY, "--local-labels=bad.csv"
    for message, table in files.items():
        table.to_csv("bad.csv", index=False)
        assert message in refusal(*options, "--out=out.csv")
    earthadapt(*options, "--out=out.csv", "--local-value=weight")
    assert "none of the inputs" in refusal(*options, "--out=bad.csv")


def test_classes_of_a_table_and_of_chips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_rows(120).assign(rich=lambda rows: np.where(rows["yield"] > 5, "rich", "poor"))
    rows[:80].to_csv("rows.csv", index=False)
    finish(write_table_study({"value": "rich", "classes": True}, splits={"folds": 2}))
    rows["rich"] = np.where(rows["lon"] > 15, "Rich", rows["rich"])
    model = load_study("table.yaml").model(method="trees")
    tables = [model.predict_points(rows[160:], local_labels=own) for own in (None, rows[80:160])]
    before, after = (np.mean(table["class"] == table["rich"].str.lower()) for table in tables)
    assert after > before + 0.1
    rows.assign(rich="ruch").to_csv("local.csv", index=False)
    said = refusal("predict", "rows.csv", "--config=study=table.yaml", "--out=a.csv", LOCAL)
    assert "unknown class 'ruch'. Did you mean 'rich'?" in said

    write_chips()
    plan = finish(write_chip_study({"file": "chips", "value": "class", "classes": True}))
    for path in list(Path("chips").glob("*/*.tif"))[::2]:
        other = {"crop": "forest", "forest": "crop"}[path.parent.name]
        Path("swapped", other).mkdir(parents=True, exist_ok=True)
        Path("swapped", other, path.name).write_bytes(path.read_bytes())
    options = f"--config=study={plan.grid.file}", "--method=trees"
    plain, _ = at_points(*options, file="chips")
    table, _ = at_points(*options, "--local-labels=swapped", file="chips")
    assert np.mean(table["class"] != plain["class"]) > 0.5


def test_a_task_on_a_grid(tiny):
    finish(plan_of(tasks=OTHER_TASKS, methods=["trees"]))
    lon, lat = np.random.default_rng(0).uniform([0, 25], [20, 30], (20, 2)).T
    local = pd.DataFrame({"lon": lon, "lat": lat, "low": 1, "high": 0})
    study = load_study("tiny.yaml", tasks=OTHER_TASKS)
    covers = study.model("covers", "trees")
    tables = [covers.predict_points(local, local_labels=own) for own in (None, local[:10])]
    assert tables[1]["p(high)"].mean() < 0.5 * tables[0]["p(high)"].mean()
    local.to_csv("local.csv", index=False)
    options = "local.csv", "--config=study=tiny.yaml", "--method=trees", "--out=a.csv", LOCAL
    assert "has a label for each pixel" in refusal("predict", *options)
