"""New tables, rasters, samples and water masks are matched to what a model learnt from."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.commands import earthadapt, refusal
from tests.support.released import PLOTS, unpack
from tests.support.scenes import (
    BOUNDS,
    CRS,
    HEIGHT,
    STUDY,
    WIDTH,
    finished,
    in_degrees,
    mapped,
    write_bands,
)
from tests.support.tiny import read_raster, write_raster

pytestmark = pytest.mark.xdist_group("schema")
RED, NIR = np.random.default_rng(0).uniform([[[200]], [[1500]]], 3000, (2, HEIGHT, WIDTH))
PREDICT = "predict", "plots.csv", *STUDY, "--method=forest", "--out=out.csv"
GREEN, COVER = "--task=green", "--task=cover"


def copied(tmp_path_factory, name, prepare):
    if not (original := tmp_path_factory.getbasetemp() / name).exists():
        original.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(original)
            prepare()
    return shutil.copytree(original, tmp_path_factory.mktemp(name) / "copy")


@pytest.fixture
def scene(tmp_path_factory, monkeypatch):
    """The plots lie in the west, and a lake with the code 80 in the east."""

    def prepare():
        rows, columns = np.random.default_rng(1).integers(0, [HEIGHT, 40], (120, 2)).T
        write_bands("image.tif", {"red": RED, "nir": NIR})
        land = np.where(np.indices(RED.shape)[1] > 74, 80, 10 + 10 * (RED > 999))
        write_raster(Path("land.tif"), land.astype("u1"), BOUNDS, CRS)
        green, (lon, lat) = (NIR - RED)[rows, columns], in_degrees(rows + 0.5, columns + 0.5)
        plots = {
            "lon": lon,
            "lat": lat,
            "green": green,
            "cover": np.where(green > 600, "forêt", "b"),
        }
        pd.DataFrame(plots).to_csv("plots.csv", index=False)
        layers = "--layer", "image=image.tif", "land=land.tif", "--categorical=land"
        finished("--value=green", "--value=cover", *layers, "--size=4")

    monkeypatch.chdir(copied(tmp_path_factory, "scene", prepare))


@pytest.fixture
def table(tmp_path_factory, monkeypatch):
    def prepare():
        lon, lat, b11, b1_1, elevation = np.random.default_rng(0).uniform(1, 3, (5, 80)).round(3)
        columns = {"B11": b11, "B1_1": b1_1, "elev": 1000 * elevation, "+5": lat, "-5": b1_1}
        rows = pd.DataFrame({"lon": lon, "lat": lat, "v": 10 * b11} | columns)
        rows.assign(soil=np.resize(["01", "02"], 80)).to_csv("plots.csv", index=False)
        finished("--value=v", "--columns=B11,B1_1,elev,-5,soil", "--categorical=soil")

    monkeypatch.chdir(copied(tmp_path_factory, "table", prepare))
    return pd.read_csv("plots.csv", dtype={"soil": str})


def predictions(*options, file="plots.csv"):
    earthadapt("predict", file, *PREDICT[2:], *options)
    return pd.read_csv("out.csv")["prediction"].to_numpy()


@pytest.mark.slow
def test_bands_are_matched_by_name_in_one_file_or_several(scene):
    expected = predictions(GREEN)
    write_bands("new.tif", {"NIR": NIR, "Red": RED})
    np.testing.assert_array_equal(predictions(GREEN, "--layer=image=new.tif"), expected)
    for name, values in {"red": RED, "nir": NIR}.items():
        write_raster(Path(f"2024_{name}.tif"), values.astype("f4"), BOUNDS, CRS)
    files = "--layer", "image=2024_nir.tif", "image=2024_red.tif"
    np.testing.assert_array_equal(predictions(GREEN, *files), expected)


def test_bands_of_other_names_are_refused_unless_the_user_vouches_for_them(scene):
    write_bands("new.tif", {"B4": RED, "B8": NIR})
    options = GREEN, "--layer=image=new.tif"
    assert "B4, B8, where red, nir are needed" in refusal(*PREDICT, *options)
    np.testing.assert_array_equal(predictions(*options, "--as-given=image"), predictions(GREEN))


@pytest.mark.parametrize("is_a_map", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda a: a + 1000, lambda a: a / 10_000, lambda a: a * 3.28, lambda a: a[..., ::-1] / 10_000],
)
def test_a_layer_in_other_units_is_named(scene, change, is_a_map):
    write_bands("new.tif", {"red": change(RED), "nir": change(NIR)})
    command = ("predict", *STUDY, "--out=map.tif") if is_a_map else PREDICT
    assert refusal(*command, GREEN, "--layer=image=new.tif").startswith("error: image: ")


def test_unnamed_bands_in_another_order_are_noticed_by_their_values(scene):
    write_raster(Path("new.tif"), np.stack([NIR, RED]).astype("f4"), BOUNDS, CRS)
    assert "its band 1 has the values that nir had" in refusal(
        *PREDICT, GREEN, "--layer=image=new.tif"
    )


def test_another_scene_in_the_same_units_is_taken(scene):
    write_bands("new.tif", {"red": RED[::-1] + 50, "nir": NIR[::-1]})
    assert np.isfinite(predictions(GREEN, "--layer=image=new.tif")).all()


def test_water_is_masked_although_no_plot_saw_its_code(scene):
    values = mapped(GREEN, "--water=land=80")[0]["prediction"]
    assert np.isnan(values[:, 76:]).all()
    assert np.isfinite(values[:, :74]).all()


def test_a_sample_is_read_by_its_options_and_may_have_a_class_that_the_map_lacks(scene):
    rows, columns = np.random.default_rng(2).integers(0, [HEIGHT, WIDTH], (200, 2)).T
    cover = np.where(columns > 74, "lake", np.where((NIR - RED)[rows, columns] > 600, "FORÊT", "B"))
    east, north = BOUNDS[0] + 10 * columns + 5, BOUNDS[3] - 10 * rows - 5
    sample = pd.DataFrame({"a": east, "b": north, "cover": cover, "sure": "yes"})
    pd.concat([sample, sample.assign(cover="b", sure="no")]).to_csv("sample.csv", index=False)
    reading = "--lon=a", "--lat=b", f"--crs={CRS}", "--where=sure == yes"
    mapped(COVER, "--sample=sample.csv", *reading)
    areas = pd.read_csv("map_areas.csv", dtype={"class": str}).set_index("class")["estimated_km2"]
    assert list(areas.index) == ["b", "forêt", "lake"]
    assert areas["lake"] / areas.sum() == pytest.approx(np.mean(cover == "lake"), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda rows: rows.drop(columns="B11"), "'B11'"),
        (lambda rows: rows.drop(columns="-5"), "'-5'"),
        (lambda rows: rows.rename(columns={"elev": "elev (ft)"}), "'elev'"),
        (lambda rows: rows.assign(elev=rows["elev"] / 1000), "elev: it runs from"),
        (lambda rows: rows.assign(soil="clay"), "none of the classes of training"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(table, change, named):
    change(table).to_csv("new.csv", index=False)
    assert named in refusal("predict", "new.csv", *PREDICT[2:])


def test_names_and_classes_may_be_spelt_otherwise(table):
    table.assign(soil=table["soil"].astype(float)).rename(columns=str.upper).to_csv("new.csv")
    np.testing.assert_array_equal(predictions(file="new.csv"), predictions())


def test_a_model_of_an_earlier_release_has_a_schema_too(tmp_path, monkeypatch):
    unpack(tmp_path, "0.2.0")
    monkeypatch.chdir(tmp_path)
    write_raster(Path("feet.tif"), read_raster("rasters/rain.tif") * np.float32(3.28))
    command = "predict", "new.csv", PLOTS, "--method=trees", "--out=now.csv"
    assert refusal(*command, "--layer=rain=feet.tif").startswith("error: rain: ")
    earthadapt(*command, "--layer=rain=rasters/rain.tif")


@pytest.mark.slow
def test_a_map_across_the_date_line_is_no_wider_than_its_layers(
    tmp_path, monkeypatch, with_preview
):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).random((20, 40)).astype("f4")
    write_raster(Path("west.tif"), values[:, :20], (179, -18, 180, -17))
    write_raster(Path("east.tif"), values[:, 20:], (-180, -18, -179, -17))
    rows, columns = np.random.default_rng(1).integers(0, [20, 40], (150, 2)).T
    lon, lat = (359.025 + columns / 20) % 360 - 180, -17.025 - rows / 20
    pd.DataFrame({"lon": lon, "lat": lat, "v": values[rows, columns]}).to_csv("plots.csv")
    finished("--value=v", "--layer", "a=west.tif", "a=east.tif", "--size=4")
    predicted = mapped()[0]["prediction"]
    assert predicted.shape == values.shape
    assert np.abs(predicted - values).mean() < 0.05
