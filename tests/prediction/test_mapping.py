"""From plots to a map with `forest`, and what a mapper reads."""

import os
import shutil
import sys
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from pyproj import Transformer
from rasterio.warp import transform_bounds

from earthadapt.methods import forest, trees
from earthadapt.prediction import sliding
from earthadapt.prediction.class_areas import olofsson_estimates
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from tests.support.commands import earthadapt, refusal
from tests.support.project import Project
from tests.support.scenes import (
    BOUNDS,
    CRS,
    HEIGHT,
    LAYERS,
    STUDY,
    WIDTH,
    finished,
    in_degrees,
    mapped,
    write_scene,
)
from tests.support.tiny import build, plan_of, splits_of, tiles_of, write_raster

pytestmark = pytest.mark.xdist_group("mapping")
COUNT, COVER = ("--task", "count"), ("--task", "cover")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mapping")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        plots = write_scene()
        return folder, plots, *finished("--value", "count", "--value", "cover", *LAYERS)


@pytest.fixture
def study(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[1:]


def at_centres(bands, transform, *options):
    """Return a sample of a map's pixels, and the predictions for points at their centres."""
    first = next(iter(bands.values()))
    rows, columns = np.indices(first.shape).reshape(2, -1)[:, :: max(1, first.size // 150) | 1]
    centres = transform @ (columns + 0.5, rows + 0.5)
    lon, lat = Transformer.from_crs(CRS, 4326, always_xy=True).transform(*centres)
    pd.DataFrame({"lon": lon, "lat": lat}).to_csv("centres.csv", index=False)
    earthadapt("predict", "centres.csv", *STUDY, "--out", "out.csv", *options)
    pixels = pd.DataFrame({name: values[rows, columns] for name, values in bands.items()})
    return pixels, pd.read_csv("out.csv")[list(bands)]


@pytest.mark.slow
def test_plots_on_no_data_are_named_and_left_out(study):
    plots, plan, stderr = study
    assert f"{plots['on_no_data'].sum()} of the 150 points lie outside the layers" in stderr
    assert {run.method for run in plan.records} == {"mean", "trees", "forest"}
    used = Splits.read(splits_of(plan, "count").path).rows["spatial_cv"]
    assert used.tolist() == np.flatnonzero(~plots["on_no_data"]).tolist()
    ledger = pd.read_csv(build(plan.recipes.ledger("count"))).query("outcome == 'dropped'")
    assert (ledger["id"] - 2).tolist() == plots.index[plots["on_no_data"]].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "metres"), [("forest", 10), ("forest", 20), ("forest", 170), ("trees", 30)]
)
def test_a_pixel_equals_the_point_at_its_centre_whatever_the_chunks(
    study, monkeypatch, method, metres
):
    monkeypatch.setattr(sliding, "MAX_THREADED_CHUNK_PIXELS", 32)
    options = *COUNT, "--method", method
    pixels, points = at_centres(*mapped(*options, "--resolution", metres), *options)
    np.testing.assert_allclose(pixels, points, rtol=1e-5, atol=1e-4)
    assert 0.5 < pixels["prediction"].notna().mean() < 1


def test_a_map_has_the_layers_extent_and_intervals_that_vary_within_bounds(study, monkeypatch):
    for method, fit in ((forest, "_fit"), (trees, "fit_boosted_trees")):
        monkeypatch.setattr(method, fit, None)  # their models are kept
    mapped(*COUNT, "--method", "trees", "--resolution", 100)
    bands, transform = mapped(*COUNT)
    assert (bands["prediction"].shape, transform.c, transform.f) == ((HEIGHT, WIDTH), *BOUNDS[::3])
    absent = np.isnan(bands["prediction"])
    assert absent[:15, :20].all()  # only the soil is known there
    assert absent.sum() == 15 * 20
    lower, prediction, upper = (bands[name][~absent] for name in ("lower", "prediction", "upper"))
    assert lower.min() == 0
    assert ((lower <= prediction) & (prediction <= upper)).all()
    assert np.ptp((upper - lower)[lower > 0]) > 2
    np.testing.assert_array_equal(bands["unfamiliar"] == 1, bands["dissimilarity"] > 1)
    box = geopandas.GeoSeries([shapely.box(*BOUNDS)], crs=CRS)
    box.to_crs(4326).to_file("box.gpkg")
    np.testing.assert_array_equal(mapped("box.gpkg", *COUNT)[0]["prediction"], bands["prediction"])


def test_a_damaged_model_is_fitted_again(study):
    before = mapped(*COUNT, "--resolution", 100)[0]["prediction"]
    for file in Path("scratch/models").iterdir():
        os.truncate(file, 500)
    np.testing.assert_array_equal(mapped(*COUNT, "--resolution", 100)[0]["prediction"], before)


@pytest.mark.slow
def test_a_class_map_has_colours_probabilities_and_areas(study, with_preview):
    rows, columns = np.random.default_rng(1).integers([15, 20], [HEIGHT, WIDTH], (300, 2)).T
    with rasterio.open("image.tif") as raster:
        truth = np.digitize(raster.read(1), [0.2, 0.6])
    lon, lat = in_degrees(rows + 0.5, columns + 0.5)
    names = np.array(["WATER", "grass", "=forest"])[truth[rows, columns]]
    pd.DataFrame({"lon": lon, "lat": lat, "cover": names}).to_csv("sample.csv")
    bands, _ = mapped(*COVER, "--sample", "sample.csv")
    shares = ["p(=forest)", "p(grass)", "p(water)"]
    assert list(bands) == ["class", "probability", "unfamiliar", "dissimilarity", *shares]
    np.testing.assert_allclose(sum(bands[name] for name in shares)[15:], 1, 1e-6)
    with rasterio.open("map_classes.tif") as classes, rasterio.open("map.tif") as main:
        np.testing.assert_array_equal(classes.read(1), np.nan_to_num(bands["class"], nan=255))
        green, blue = (classes.colormap(1)[code][:3] for code in (0, 2))
        assert (np.argmax(green), np.argmax(blue), main.colormap(1)[2][:3]) == (1, 2, blue)
    areas = pd.read_csv("map_areas.csv", index_col="class")
    assert areas["pixels"].sum() == HEIGHT * WIDTH - 15 * 20
    np.testing.assert_allclose(areas["mapped_km2"], areas["pixels"] * 1e-4 / 0.9996**2, 1e-5)
    true_km2 = (truth == 0).sum() * 1e-4
    assert areas["ci_low"]["water"] < true_km2 < areas["ci_high"]["water"]
    assert "'=forest" in areas.index
    command = "predict", *STUDY, *COVER, "--out", "map.tif", "--sample", "plots.csv"
    assert "are training plots" in refusal(*command)
    mapped(*COUNT, "--resolution", 100)
    assert not Path("map.tif.aux.xml").exists()


def test_the_estimates_equal_those_of_olofssons_example():
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    hectares = 0.09 * np.array([200_000, 150_000, 3_200_000, 6_450_000])
    columns, accuracy = olofsson_estimates(counts, hectares)
    np.testing.assert_allclose(columns["estimated_km2"], [21_158, 11_686, 285_770, 581_386], atol=1)
    half_widths = columns["ci_high"] - columns["estimated_km2"]
    np.testing.assert_allclose(half_widths, [6158, 3756, 15_510, 16_282], atol=1)
    np.testing.assert_allclose(columns["producers_accuracy"], [0.75, 0.85, 0.93, 0.96], atol=0.006)
    np.testing.assert_allclose(accuracy, [0.95, 0.02], atol=0.005)


def test_predicted_points_keep_their_own_columns(study):
    plots = study[0].head(20).assign(code="007", prediction="=1+1", note=["a, b", ""] * 10)
    plots.loc[3, "lon"] = np.nan
    plots.to_csv("new.csv", index=False)
    earthadapt("predict", "new.csv", *STUDY, *COUNT, "--out", "out.csv")
    table = pd.read_csv("out.csv", dtype={"code": str})
    assert list(table)[:7] == ["row", "lon", "lat", "prediction", "lower", "upper", "unfamiliar"]
    assert table["farm"].tolist() == plots["farm"].drop(3).tolist()
    assert table.loc[0, ["code", "prediction_input", "note"]].tolist() == ["007", "'=1+1", "a, b"]
    earthadapt("predict", "new.csv", *STUDY, *COUNT, "--out", "out.parquet")
    assert geopandas.read_parquet("out.parquet")["prediction_input"][0] == "=1+1"


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_the_report_opens_with_the_answer_and_predictions_are_listed(study):
    plots, plan, _ = study
    build(plan.report)
    table = pd.read_csv("results/plots/predictions.csv", dtype=str)
    first = "task,method,encoder,seed,split,row,lon,lat,fold,observed,predicted"
    assert ",".join(table) == f"{first},lower,upper,p(=forest),p(grass),p(water)"
    counts, covers = (table.query(f"task == '{t}' and method == 'forest'") for t in plan.grid.tasks)
    listed = plots.loc[counts["row"].astype(int) - 2]  # the header is row 1
    np.testing.assert_allclose(counts[["lon", "observed"]].astype(float), listed[["lon", "count"]])
    assert covers["observed"].tolist() == listed["cover"].replace("=forest", "'=forest").tolist()
    assert set(counts["fold"]) == {"1", "2"}
    error = (counts["observed"].astype(float) - counts["predicted"].astype(float)).abs().mean()
    opening = Path("results/plots/report.html").read_text().partition("<nav>")[0]
    assert "The best method in spatial cross-validation" in opening
    assert "points, is the forest ensemble." in Path("results/plots/summary.txt").read_text("utf-8")
    assert f"off by {error:.3g} on average" in opening
    assert "It beats one value for all points" in opening
    assert f"gives {(covers['observed'] == covers['predicted']).mean():.0%} of" in opening
    figures = {path.stem for path in Path("paper/plots/figures").iterdir()}
    assert {"observed_count", "confusion_cover", "importance_count", "residual_map_cover"} < figures
    assert not figures & {"budgets", "random_vs_geographic"}


@pytest.mark.slow
def test_snakemake_jobs_make_the_same_map(study, tmp_path, monkeypatch):
    shutil.copytree(".", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    wide = geopandas.GeoSeries([shapely.box(BOUNDS[2] - 3000, *BOUNDS[1:])], crs=CRS)
    wide.to_file("wide.gpkg")
    expected = mapped("wide.gpkg", *COUNT)[0]["upper"]
    options = "--workflow-profile", "default", "--out", "jobs.tif"
    Project(Path.cwd()).call(
        sys.executable, "-m", "earthadapt", "predict", "wide.gpkg", *STUDY, *COUNT, *options
    )
    logs = [path.read_text() for path in Path("logs/maps").glob("*/*.log")]
    assert [" left" in log for log in logs] == [True, True]
    with rasterio.open("jobs.tif") as raster:
        np.testing.assert_array_equal(raster.read(3), expected)


@pytest.mark.slow
@pytest.mark.parametrize("crs", [CRS, "EPSG:4326"])
def test_per_tile_layers_and_a_timeline_are_mapped_for_a_date(tmp_path, monkeypatch, crs):
    monkeypatch.chdir(tmp_path)
    write_scene(60).assign(day=["2020-01-01", "2020-02-01"] * 30).to_csv("plots.csv")
    coarse = np.random.default_rng(0).random((13, 17)).astype(np.float32)
    coarse[5:7, 4] = np.nan
    bounds = transform_bounds(CRS, crs, *BOUNDS)
    write_raster(Path("rain.tif"), coarse, bounds, crs, nodata=np.nan)
    days = ["2020-01-01", "2020-02-01", "2020-03-01"]
    layers = {
        "series": {"raster": "image.tif", "timeline": days, "steps": 2},
        "rain": {"raster": "rain.tif", "per_pixel": False},
        "usual_soil": {"raster": "soil.tif", "categorical": True, "per_pixel": False},
    }
    changes = {
        "sources": {"local": {"modalities": layers}},
        "tasks": {"count": {"points": {"date": "day"}}},
    }
    finished("--value", "count", "--layer", "soil=soil.tif", "--size", 8, **changes)
    assert "--date 2021-06-30" in refusal("predict", *STUDY, "--out", "map.tif")
    options = "--method", "forest", "--date"
    first, second = (mapped(*options, day, "--resolution", 30) for day in days[:2])
    np.testing.assert_allclose(*at_centres(*second, *options, days[1]), rtol=1e-5, atol=1e-6)
    assert np.nanmean(np.abs(first[0]["prediction"] - second[0]["prediction"])) > 0.5
    earthadapt("predict", "plots.csv", *STUDY, "--out", "own.csv")
    assert pd.read_csv("own.csv")["prediction"].notna().mean() > 0.9


@pytest.mark.slow
def test_polygons_are_sampled_as_pixels_and_stay_in_one_fold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene()
    corners = np.mgrid[200:850:150, 20:600:130].reshape(2, -1).T + BOUNDS[:2]
    boxes = shapely.box(*corners.T, *(corners + np.array([50, 40])).T)
    classes = {"cover": ["grass", "water"] * 12 + ["grass"]}
    geopandas.GeoDataFrame(classes, geometry=boxes, crs=CRS).to_crs(4326).to_file("fields.gpkg")
    plan, stderr = finished("--value", "cover", *LAYERS, file="fields.gpkg")
    assert "25 polygons give 500 pixels" in stderr
    store, splits = TileStore(tiles_of(plan).path), Splits.read(splits_of(plan).path)
    x, y = Transformer.from_crs(4326, CRS, always_xy=True).transform(store.lon, store.lat)
    assert shapely.contains_xy(boxes[store.ids() - 1], x, y).all()
    np.testing.assert_allclose(x % 10, 5, atol=1e-3)
    assert (pd.Series(splits.folds).groupby(store.ids()).nunique() == 1).all()
    options = "init", "fields.gpkg", "--value", "cover", *LAYERS, "--pixels"
    assert "give 75 pixels" in earthadapt(*options, 3, "--out", "a.yaml")[1]
    assert "polygons give" not in earthadapt(*options, 0, "--out", "b.yaml")[1]


@pytest.mark.slow
def test_folds_are_matched_to_the_map_and_rehearsed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene()
    geopandas.GeoSeries([shapely.box(*BOUNDS)], crs=CRS).to_file("area.gpkg")
    options = "--value", "count", *LAYERS, "--map-area", "area.gpkg"
    earthadapt("init", "plots.csv", *options)
    plans = plan_of(study="plots.yaml"), plan_of(study="plots.yaml", splits={"map_area": "none"})
    matched, plain = (Splits.read(build(splits_of(plan))).block_km for plan in plans)
    assert matched < plain / 2
    earthadapt("rehearse", *STUDY)


@pytest.mark.slow
def test_folds_come_from_a_column_and_a_network_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plots = write_scene()
    plan, _ = finished("--value", "count", "--group", "farm", *LAYERS, folds=None)
    folds = Splits.read(splits_of(plan).path).folds
    farms = plots["farm"][~plots["on_no_data"]]
    assert folds.tolist() == farms.map({"farm 1": 0, "farm 2": 1, "farm 10": 2}).tolist()
    earthadapt("init", "plots.csv", "--value", "count", *LAYERS, "--network", "--out", "net.yaml")
    assert "methods: [forest, jt, ttt_geo, assimilate, ridge]" in Path("net.yaml").read_text()
