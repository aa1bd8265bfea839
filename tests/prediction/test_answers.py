"""What a mapper reports: zones, unbiased means, presence, drawn samples, and maps from a table."""

from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from earthadapt.evaluation.metrics import area_under_roc
from earthadapt.prediction import preview
from earthadapt.prediction.zones import half_width
from tests.support.commands import earthadapt, refusal
from tests.support.scenes import (
    BOUNDS,
    CRS,
    LAYERS,
    NORTH,
    PIXEL,
    STUDY,
    WEST,
    finished,
    mapped,
    write_bands,
    write_scene,
)
from tests.support.tiny import build, plan_of

pytestmark = pytest.mark.xdist_group("answers")
COUNT, SEEN = ("--task", "count", "--method", "forest"), ("--task", "seen", "--method", "forest")
TABLE = "--config", "study=table.yaml", "--method", "forest"


def box(top, left, bottom, right):
    x, y = WEST + PIXEL * np.array([left, right]), NORTH - PIXEL * np.array([bottom, top])
    return shapely.box(x[0], y[0], x[1], y[1])


def write_zones(shapes, **columns):
    geopandas.GeoDataFrame(columns, geometry=shapes, crs=CRS).to_crs(4326).to_file("zones.gpkg")
    return "--zones", "zones.gpkg"


def zones_table():
    return pd.read_csv("map_zones.csv", index_col="zone")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A study of a table, table.yaml, and one of the rasters that its columns came from."""
    folder = tmp_path_factory.mktemp("answers")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        plots = write_scene().query("not on_no_data")[["lon", "lat", "count"]]
        plots["seen"] = np.where(plots["count"] > 8, "present", "absent")
        points = geopandas.points_from_xy(plots["lon"], plots["lat"], crs=4326).to_crs(CRS)
        for file, columns in (("image.tif", ["red", "nir", "wet"]), ("soil.tif", ["soil"])):
            with rasterio.open(file) as raster:
                plots[columns] = np.array([*raster.sample(zip(points.x, points.y, strict=True))])
        plots.to_csv("plots.csv", index=False, float_format="%.17g")
        columns = "--columns", "wet,soil,red,nir", "--categorical", "soil"
        finished("--value", "count", "--log", *columns)
        Path("first.yaml").rename("columns.yaml")
        text = Path("plots.yaml").read_text().replace("first.yaml", "columns.yaml")
        Path("table.yaml").write_text(text)
        seen = {
            "source": "local",
            "points": {"file": "plots.csv", "value": "seen", "classes": True},
        }
        plan, _ = finished(
            "--value", "count", "--log", *LAYERS, "--size", "1", tasks={"seen": seen}
        )
        return folder, plots, plan


@pytest.fixture
def study(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[1:]


@pytest.mark.parametrize("seed", range(4))
def test_auc_equals_scikit_learns_with_ties_and_weights(seed):
    generator = np.random.default_rng(seed)
    truth, scores = generator.integers(0, 2, 40), generator.random(40).round(1)
    weights = generator.integers(0, 3, (3, 40)).astype(float)
    columns = {"label": np.eye(2)[truth], "prediction": np.column_stack([1 - scores, scores])}
    expected = [roc_auc_score(truth, scores, sample_weight=resample) for resample in weights]
    np.testing.assert_allclose(area_under_roc(columns, weights), expected)


@pytest.mark.parametrize(
    ("classes", "presence"),
    [
        (["0", "1"], "1"),
        (["Crop", "Non-crop"], "Crop"),
        (["landslide", "no_landslide"], "landslide"),
    ],
)
def test_the_presence_is_the_class_that_is_not_negated(classes, presence):
    assert preview._presence(classes) == preview._presence(classes[::-1]) == presence


@pytest.mark.parametrize(("correlation", "sampled"), [(0, 1), (0, 0.1), (0.3, 0.1), (1, 1)])
def test_a_zones_error_shrinks_only_as_far_as_its_pixels_errors_are_independent(
    correlation, sampled
):
    covariance = 4 * (correlation + (1 - correlation) * np.eye(50))
    width = half_width(np.ones(50), covariance, np.ones(50), np.full(50, sampled / 50), False)
    std = 2 * np.sqrt(correlation + (1 - correlation) * sampled / 50)
    assert width == pytest.approx(norm.ppf(0.95) * std)


def test_a_zones_interval_reaches_past_the_maps_bias():
    width = half_width(np.array([10.0]), np.ones((1, 1)), np.zeros(1), np.ones(1), False)
    assert width == pytest.approx(10 + norm.ppf(0.9))


@pytest.mark.slow
def test_zones_have_the_maps_means_and_totals(study):
    shapes = [
        box(20, 30, 60, 80),
        box(20.25, 30.5, 20.75, 31.5),
        box(0, 0, 10, 10),
        box(20, 80, 30, 99),
    ]
    zones = write_zones(shapes, kind=["a", "b", "b", "a"], name=["=large", "small", "gap", "edge"])
    bands, _ = mapped(*COUNT, *zones)
    table, means = zones_table(), bands["mean"]
    assert list(table.index) == ["'=large", "small", "gap", "edge"]
    expected = [
        means[20:60, 30:80].mean(),
        means[20, 30:32].mean(),
        np.nan,
        means[20:30, 80:].mean(),
    ]
    np.testing.assert_allclose(table["mean"], expected, rtol=1e-4)
    np.testing.assert_allclose(table["area_km2"], np.array([2000, 0.5, 0, 100]) / 1e4, rtol=2e-3)
    for end in ("", "_low", "_high"):
        totals = table[f"mean{end}"] * table["area_km2"] * 100
        np.testing.assert_allclose(table[f"total{end}"], totals, rtol=1e-5)
    widths = (table["mean_high"] + 1) / (table["mean_low"] + 1)
    assert 1 < widths["'=large"] < widths["edge"] < widths["small"]
    mapped(*COUNT, *zones, "--zone-name", "kind")
    assert zones_table()["area_km2"]["a"] == pytest.approx(0.21, rel=2e-3)
    mapped(*COUNT)
    assert not Path("map_zones.csv").exists()


@pytest.mark.slow
def test_an_export_says_that_it_holds_the_plots_and_gives_the_same_zones(study):
    zones = write_zones([box(20, 30, 60, 80)])
    mapped(*COUNT, *zones)
    expected = zones_table()
    assert "positions" in earthadapt("export", *STUDY, *COUNT, "--out", "count.model")[1]
    earthadapt("predict", "--model", "count.model", *LAYERS[:3], "--out", "map.tif", *zones)
    pd.testing.assert_frame_equal(zones_table(), expected, rtol=1e-4)
    assert expected.notna().all(axis=None)


@pytest.mark.slow
def test_bad_zones_and_samples_are_refused_before_the_map(study):
    predict = "predict", *STUDY, "--out", "refused.tif"
    zones = write_zones([box(0, 0, 5, 5)])
    assert "has classes" in refusal(*predict, *SEEN, *zones)
    assert "unknown column" in refusal(*predict, *COUNT, *zones, "--zone-name", "farm")
    assert "no polygon" in refusal(*predict, *COUNT, *write_zones([box(0, 0, 5, 5).centroid]))
    assert "has none" in refusal(*predict, *COUNT, "--draw-sample", "50")
    Path("refused_zones.csv").write_text("my,own\n")
    assert "another program" in refusal(*predict, *COUNT, *zones)
    assert not Path("refused.tif").exists()


@pytest.mark.slow
def test_validated_means_ends_and_probabilities_are_listed_and_the_report_has_the_map(
    study, with_preview
):
    plots, _ = study
    mapped(*SEEN)
    build(plan_of(study="plots.yaml").report)
    rows = pd.read_csv("results/plots/predictions.csv").query("method == 'forest'")
    count = rows.query("task == 'count'")[["observed", "predicted", "lower", "upper", "mean"]]
    count = count.astype(float)
    assert count["predicted"].mean() < count["mean"].mean()
    assert count["mean"].mean() == pytest.approx(plots["count"].mean(), rel=0.03)
    assert 0.8 < count["observed"].between(count["lower"], count["upper"]).mean() < 0.98
    seen = rows.query("task == 'seen'")
    auc = roc_auc_score(seen["observed"] == "present", seen["p(present)"])
    scores = pd.read_csv("results/plots/scores.csv").query("method == 'forest' and metric == 'auc'")
    assert scores["value"].item() == pytest.approx(auc, abs=1e-3)
    assert "with an AUC of" in Path("results/plots/summary.txt").read_text()
    assert "The latest map of seen" in Path("results/plots/report.html").read_text()


@pytest.mark.slow
def test_a_drawn_sample_is_stratified_serves_as_a_sample_and_is_never_replaced(study):
    bands, transform = mapped(*SEEN, "--draw-sample", "100")
    sample = pd.read_csv("map_sample.csv")
    points = geopandas.points_from_xy(sample["lon"], sample["lat"], crs=4326).to_crs(CRS)
    classes = bands["class"][rasterio.transform.rowcol(transform, points.x, points.y)]
    assert len(sample.drop_duplicates()) == 100 and sample["seen"].isna().all()
    assert classes.sum() == pytest.approx(25 + 50 * np.nanmean(bands["class"]), abs=1)
    sample.assign(seen=np.where(classes, "present", "absent")).to_csv("map_sample.csv", index=False)
    again = "predict", *STUDY, *SEEN, "--out", "map.tif", "--draw-sample", "100"
    assert "may hold your labels" in refusal(*again)
    mapped(*SEEN, "--sample", "map_sample.csv")
    areas = pd.read_csv("map_areas.csv")
    np.testing.assert_allclose(areas["estimated_km2"], areas["mapped_km2"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers",
    [("red,nir,wet=image.tif", "soil=soil.tif"), ("all=named.tif",)],
    ids=["in a stated order", "by name"],
)
def test_a_tables_model_gives_the_map_of_the_rasters_that_it_came_from(study, layers):
    with rasterio.open("image.tif") as image, rasterio.open("soil.tif") as soil:
        red, nir, wet = image.read()
        bands = {"Soil": soil.read(1), "NIR": nir, "other": red + nir, "wet": wet, "red": red}
    write_bands("named.tif", bands, BOUNDS)
    expected, _ = mapped(*COUNT)
    options = [text for layer in layers for text in ("--layer", layer)]
    earthadapt("predict", *TABLE, *options, "--out", "table.tif")
    is_mapped = ~np.isnan(red)
    with rasterio.open("table.tif") as raster:
        actual = raster.read()
    assert np.isnan(actual[:, ~is_mapped]).all()
    np.testing.assert_allclose(
        actual[:, is_mapped], np.array([*expected.values()])[:, is_mapped], 1e-4
    )
    study[0][["lon", "lat"]].to_csv("places.csv", index=False)
    earthadapt("predict", "places.csv", *TABLE, *options, "--out", "from_rasters.csv")
    earthadapt("predict", "plots.csv", *TABLE, "--out", "from_columns.csv")
    by_rasters, by_columns = (pd.read_csv(f"from_{name}.csv") for name in ("rasters", "columns"))
    np.testing.assert_allclose(by_rasters["prediction"], by_columns["prediction"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["covariates=image.tif", "soil=soil.tif"], "its bands have no names"),
        (["red,nir=image.tif"], "it has 3 bands, for the 2 columns"),
        (["red,nir,wet=image.tif"], "no band is named soil"),
        (["red,nir,wet=image.tif", "nir=soil.tif"], "an earlier band gives 'nir' too"),
        (["nir,red,wet=image.tif", "soil=soil.tif"], "has the values that"),
    ],
)
def test_bands_that_do_not_match_a_tables_columns_are_refused(study, layers, message):
    options = [text for layer in layers for text in ("--layer", layer)]
    assert message in refusal("predict", *TABLE, *options, "--out", "refused.tif")
