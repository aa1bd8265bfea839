"""Prediction at points and over areas."""

import json
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely

from earthadapt.evaluation.records import Record
from earthadapt.labels.settings import TablePoints
from earthadapt.prediction import sliding
from earthadapt.prediction.area import project_boundary, read_boundary
from earthadapt.tiles.settings import TileGrid
from earthadapt.tiles.store import TileStore
from tests.support import earth_engine
from tests.support.commands import earthadapt, refusal
from tests.support.plots import SOUTH, write_plots, write_study
from tests.support.stand_in.service import BROKEN, PIXELS
from tests.support.stand_in.world import ASSETS
from tests.support.tiny import (
    build,
    plan_of,
    read_raster,
    record_of,
    tiles_of,
    write_raster,
    write_tiny_study,
)

STUDY = "--config", "study=plots.yaml"
PLUGIN = """
def centred(encoder, head, decoder, inputs, targets):
    predictions = head(encoder(inputs))
    return predictions - predictions.mean() + 1
"""
ADDED = ["assimilate", "ttt_input", "fused", "forest", "ridge"]
pytestmark = pytest.mark.xdist_group("predict")


def finish(**config):
    plan = plan_of(**config)
    for record in plan.records.values():
        build(record)
    return plan


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_tiny_study(folder)
    write_plots(folder)
    (folder / "centring.py").write_text(PLUGIN)
    methods = {"ft": None, "ttt_geo": {"min_steps": 2, "max_steps": 2, "step_size": 0.3}}
    write_study(
        folder,
        {"value": "SOC", "log": True, "units": "g/kg"},
        splits={"folds": 2, "hold_out": "Africa"},
        methods=methods
        | {"own": {"kind": "centring:centred"}}
        | {name: {} for name in ADDED}
        | {"forest": {"trees": 20}},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        finish(study="plots.yaml")
    return folder


@pytest.fixture
def plan(trained, monkeypatch):
    monkeypatch.chdir(trained)
    return plan_of(study="plots.yaml")


def at_points(lon, lat, *options, study=STUDY):
    pd.DataFrame({"x": lon, "y": lat}).to_csv("new.csv", index=False)
    _, stderr = earthadapt("predict", *study, "new.csv", "--out", "out.csv", *options)
    return pd.read_csv("out.csv"), stderr


def mapped(*options, resolution=1, study=STUDY):
    _, stderr = earthadapt(
        "predict", "region.gpkg", *study, "--resolution", resolution, "--out", "map.tif", *options
    )
    with rasterio.open("map.tif") as raster:
        return raster.read(), raster.transform, stderr


def centres_of(values, transform):
    rows, columns = np.nonzero(np.isfinite(values[0]))
    return (rows, columns), transform @ (columns + 0.5, rows + 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mean", "trees", "jt", "ttt_geo", "own", *ADDED])
def test_prediction_equals_evaluation(plan, method):
    tested = Record.read(record_of(plan, method).path).splits["geographic_test"]
    store = TileStore(tiles_of(plan).path)
    table, stderr = at_points(
        store.lon[tested["row"]], store.lat[tested["row"]], "--method", method
    )
    np.testing.assert_allclose(table["prediction"], 10 ** tested["prediction"][:, 0] - 1, 1e-5)
    labels = 10 ** tested["label"][:, 0] - 1
    covered = ((table["lower"] <= labels) & (labels <= table["upper"])).mean()
    assert f"in Africa, which was held out, {covered:.1%}" in stderr


def test_the_default_is_the_winner_and_a_loser_gets_a_warning(plan):
    def r2(method):
        pooled = Record.read(record_of(plan, method).path).splits["spatial_cv"]
        return -np.mean((pooled["prediction"] - pooled["label"]) ** 2)

    _, stderr = at_points([5], [45])
    assert f"using {max({run.method for run in plan.records}, key=r2)}" in stderr
    assert "warning" not in stderr
    assert "does not beat `mean`" in at_points([5], [45], "--method", "mean")[1]


@pytest.mark.slow
def test_a_map_lies_on_its_inputs_pixels_and_equals_the_points_at_their_centres(plan, with_preview):
    values, transform, stderr = mapped("--method", "jt", resolution="1.7deg")
    assert (transform.a, (transform.c + 8) % 1.5, (56 - transform.f) % 1.5) == (1.5, 0, 0)
    pixels, (lon, lat) = centres_of(values, transform)
    region = geopandas.read_file("region.gpkg").to_crs(4326).geometry[0]
    assert len(lon) > 20
    assert shapely.contains_xy(region.buffer(0.3), lon, lat).all()
    table, _ = at_points(lon, lat, "--method", "jt")
    np.testing.assert_allclose(values[:, *pixels].T, table.iloc[:, 3:9], 1e-5)
    with rasterio.open("map.tif") as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert raster.units[0] == "g/kg"
        assert raster.descriptions == (
            "prediction",
            "lower",
            "upper",
            "unfamiliar",
            "dissimilarity",
            "mean",
        )
    assert Path("map.png").exists()
    assert f"{len(lon)} tiles to predict: about" in stderr
    dry, *_ = mapped("--method", "jt", "--water", "cover=10", resolution=0.5)
    unmasked, transform, _ = mapped("--method", "jt", resolution=0.5)
    pixels, (lon, lat) = centres_of(unmasked, transform)
    cover = read_raster("rasters/cover.tif")[
        0, (2 * (56 - lat)).astype(int), (2 * (lon + 8)).astype(int)
    ]
    assert (np.isnan(dry[0][pixels]) == (cover == 10)).all()
    assert (cover == 10).any()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ttt_geo", "own", "fused", "assimilate", "ridge"])
def test_chunks_change_no_value_and_an_interrupted_map_goes_on(plan, monkeypatch, method):
    expected, *_ = mapped("--method", method)
    monkeypatch.setattr(sliding, "MAX_CHUNK_SIZE", 8)
    monkeypatch.setattr(sliding, "MAX_THREADED_CHUNK_PIXELS", 8)
    done, predict = [], sliding.SlidingWindow.predict

    def interrupted(window, chunk, file, *trial_side):
        if trial_side:  # a baseline is timed on a part of a chunk
            return predict(window, chunk, file, *trial_side)
        done.append(chunk)
        if len(done) == 2:
            raise KeyboardInterrupt
        return predict(window, chunk, file)

    monkeypatch.setattr(sliding.SlidingWindow, "predict", interrupted)
    earthadapt(
        "predict",
        "region.gpkg",
        *STUDY,
        "--resolution=1",
        "--out=map.tif",
        "--method",
        method,
        status=130,
    )
    np.testing.assert_allclose(mapped("--method", method)[0], expected, 1e-5)
    assert done.count(done[0]) == 1
    assert not list(Path("scratch/predictions").glob("*/"))


@pytest.mark.slow
def test_adaptation_leaves_no_seams(plan):
    """What adaptation adds to each pixel changes more gently than with one model a batch."""
    plain, transform, _ = mapped("--method", "jt", resolution=0.5)
    pixels, coordinates = centres_of(plain, transform)
    batched = np.full_like(plain[0], np.nan)
    batched[pixels] = at_points(*coordinates, "--method", "ttt_geo")[0]["prediction"]
    blended = mapped("--method", "ttt_geo", resolution=0.5)[0][0]
    jumps = [
        np.nanmax(np.abs(np.diff(np.log1p(values) - np.log1p(plain[0]))))
        for values in (blended, batched)
    ]
    assert 0 < jumps[0] < 0.6 * jumps[1]


def test_nothing_is_predicted_beyond_the_layers_though_a_tile_reaches_them(plan):
    write_raster(
        Path("west.tif"), read_raster("rasters/image.tif")[..., :24], bounds=(-8, SOUTH, 4, 56)
    )
    options = (
        "--method",
        "jt",
        "--layer",
        "image=west.tif",
        "--without",
        "rain",
        "--without",
        "cover",
    )
    _, (lon, _) = centres_of(*mapped(*options, resolution=0.5)[:2])
    table, stderr = at_points([3.75, 4.25], [45, 45], *options)
    assert lon.max() == 3.75
    assert table["prediction"].notna().tolist() == [True, False]
    assert "1 of 2 points" in stderr


def test_a_boundary_drawn_across_the_date_line_stays_there(tmp_path):
    ring = shapely.Polygon([(178, -19), (-179, -19), (-179, -16), (178, -16)])
    geopandas.GeoSeries([ring], crs=4326).to_file(file := tmp_path / "fiji.gpkg")
    boundary = read_boundary("fiji", TablePoints(file=file, value=""))
    assert project_boundary(boundary, TileGrid(resolution=1, tile_size=4))[1].bounds == (
        178,
        -19,
        181,
        -16,
    )


def test_other_layers_fewer_layers_and_unfamiliar_ground(plan):
    store = TileStore(tiles_of(plan).path)
    lon, lat = np.append(store.lon[store.lat > 42], 100), np.append(store.lat[store.lat > 42], 0)
    known, stderr = at_points(lon, lat, "--method", "trees")
    assert known["prediction"].isna().tolist() == [False] * (len(lon) - 1) + [True]
    assert known["unfamiliar"].sum() == 0
    assert f"{len(lon) - 1} of {len(lon)} points" in stderr
    write_raster(Path("bright.tif"), 3 * read_raster("rasters/image.tif"))
    write_raster(Path("codes.tif"), read_raster("rasters/cover.tif") + 1)
    changes = "--layer", "image=bright.tif", "cover=codes.tif", "--without", "rain"
    changes += "--as-given", "image"
    other, stderr = at_points(lon[:-1], lat[:-1], "--method", "ttt_geo", *changes)
    assert other["unfamiliar"].all()
    assert other["prediction"].notna().all()
    assert "rain is missing on 100.0%" in stderr
    assert "[11, 21, 301]" in stderr
    earthadapt("predict", "new.csv", *STUDY, "--out", "out.parquet")
    np.testing.assert_array_equal(geopandas.read_parquet("out.parquet").geometry.x, lon[:-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out a.csv", "give their file"),
        ("plots.csv --out a.csv --date 2020-01-01", "this study has none"),
        ("region.gpkg --out a.tif --sample plots.csv", "has none"),
        ("--out a.tif --workflow-profile slum", "no folder slum"),
        ("region.gpkg --out a.tif --resolution fine", "such as 250m"),
        ("plots.csv --out a.tif --resolution 1", "no polygon"),
        ("Afrika --out a.tif --resolution 1", "Did you mean 'Africa'"),
        ("Oceania --out a.tif --resolution 9", "outside every layer"),
        ("region.gpkg --out rasters/rain.tif --resolution 1", "none of the inputs"),
        ("plots.csv --out plots.csv", "none of the inputs"),
        ("plots.csv --out plots.csv/a.csv", "none of the inputs"),
        ("plots.csv --out a.csv --method tree", "Did you mean 'trees'"),
        ("plots.csv --out a.csv --layer image=rasters/rain.tif", "has 1 bands"),
        ("plots.csv --out a.csv --config seeds=[7]", "Run the study first"),
    ],
)
def test_mistakes(plan, arguments, message):
    assert message in refusal("predict", *STUDY, *arguments.split())


@pytest.mark.slow
def test_a_pixel_task_slides_over_the_inputs_own_pixels(tiny, with_preview):
    write_plots(tiny)
    study = "--config", "study=tiny.yaml", "methods=[trees]"
    assert "no cross-validation" in refusal("predict", "plots.csv", *study, "--out", "a.csv")
    finish(methods=["trees"], splits={"folds": 2})
    study += ("splits={folds: 2}",)
    values, transform, _ = mapped(resolution=0.5, study=study)
    (rows, columns), coordinates = centres_of(values, transform)
    top, left = round(2 * (56 - transform.f)), round(2 * (transform.c + 8))
    height = read_raster("rasters/height.tif")[0]
    errors = {
        shift: np.nanmean(
            np.abs(
                values[0, rows, columns] - height[rows + top + shift[0], columns + left + shift[1]]
            )
        )
        for shift in ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
    }
    assert min(errors, key=errors.get) == (0, 0)
    assert (values[1] < values[2])[rows, columns].all()
    table, _ = at_points(*coordinates, study=study)
    assert np.abs(table["prediction"] - values[0, rows, columns]).mean() < errors[0, 0]


@pytest.mark.slow
def test_classes_come_back_by_name(tiny):
    write_plots(tiny)
    write_study(tiny, {"value": "land use", "classes": True}, methods=["trees"])
    finish(study="plots.yaml")
    plots = pd.read_csv("plots.csv")
    table, _ = at_points(plots["lon"], plots["lat"])
    assert (table["class"] == plots["land use"].replace("=hill farm", "'=hill farm")).mean() > 0.9
    mapped()
    with rasterio.open("map.tif") as raster:
        assert json.loads(raster.tags()["classes"]) == ["=hill farm", "low"]


@pytest.mark.slow
def test_a_map_from_earth_engine_counts_its_requests_masks_water_and_retries(world, server):
    coordinates = [(10 + step / 2, 47) for step in range(12)]
    for lon_lat in coordinates:
        world.site(*lon_lat).whole()
    site = world.site(20.3, 47, reach=700).whole()
    site.cover["label"][1][:] = 1
    world.patches[ASSETS.worldcover_2020][-1][1][:] = 10
    site.cover["label"][1][:, : site.cover["label"][0].width // 2] = 0
    earth_engine.write_study(Path(), server, [(60, 10), *coordinates], connection={"retries": 0})
    build(finish(study="live.yaml", budgets=[100], seeds=[1], splits={"folds": 2}).scores)
    listed = pd.read_csv("results/live/predictions.csv")  # the first plot has no scene
    np.testing.assert_allclose(listed["lon"], 10 + (listed["row"] - 3) / 2, atol=1e-3)
    geopandas.GeoSeries([shapely.Point(20.3, 47)], crs=4326).to_crs(site.crs).buffer(250).to_file(
        "region.gpkg"
    )
    study = "--config", "study=live.yaml", "budgets=[100]", "seeds=[1]", "splits={folds: 2}"
    command = "predict", "region.gpkg", *study, "--resolution", "160m", "--out", "map.tif"
    before, (_, stderr) = server.count(), earthadapt(*command, "--dry-run")
    tiles = int(stderr.partition(" tiles to predict")[0].rpartition(" ")[2])
    assert f"up to {2 * tiles} Earth Engine requests" in stderr
    assert server.count() == before
    server.fault = lambda kind, body: (
        BROKEN if kind == PIXELS and server.count(PIXELS) == 13 else None
    )
    assert "1 tiles failed" in refusal(*command)
    assert not Path("map.tif").exists()
    server.fault = lambda kind, body: None
    values, transform, _ = mapped(resolution="160m", study=study)
    assert server.count(PIXELS) == 12 + tiles + 1
    assert (transform.a, transform.c % 10) == (160, 0)
    _, (x, _) = centres_of(values, transform)
    assert 0 < len(x) < tiles
    assert x.min() > site.grid(10).left + 5 * site.grid(10).width - 10
