"""No command replaces an input or a file that it did not write, and no output becomes an input."""

import json
import os
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
import rasterio.shutil

from earthadapt.study.loading import load_grid
from tests.support.commands import earthadapt, refusal
from tests.support.project import Project
from tests.support.released import PLOTS, finish, unpack
from tests.support.tiny import plan_of, read_raster, write_raster

MAP = "predict", PLOTS, "--method=trees", "--resolution=4deg"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    unpack(tmp_path, "0.2.0")
    monkeypatch.chdir(tmp_path)


def edit(file, old, new):
    Project(Path.cwd()).edit(file, old, new)


def refused_and_intact(file, *arguments):
    before = Path(file).read_bytes()
    message = refusal(*arguments)
    assert Path(file).read_bytes() == before
    return message


def test_a_member_of_a_virtual_raster_is_never_overwritten():
    rasterio.shutil.copy("rasters/rain.tif", "rain.vrt", driver="VRT")
    shutil.copy("rasters/rain.tif", "wet.tif")
    rasterio.shutil.copy("wet.tif", "wet.vrt", driver="VRT")
    options = "--out=wet.tif", "--layer=rain=wet.vrt"
    assert "none of the inputs" in refused_and_intact("wet.tif", *MAP, *options)
    cut = "tiles", "plots.csv", "--value=SOC", "--size=4", "--resolution=9000"
    assert "none of the inputs" in refused_and_intact("wet.tif", *cut, *options)


def test_a_layer_that_was_added_since_the_last_run_is_never_overwritten():
    shutil.copy("rasters/rain.tif", "snow.tif")
    edit("tiny.yaml", "      rain:", "      snow: {raster: snow.tif}\n      rain:")
    assert "none of the inputs" in refused_and_intact("snow.tif", *MAP, "--out=snow.tif")
    os.link("snow.tif", "link.tif")
    assert "none of the inputs" in refused_and_intact("link.tif", *MAP, "--out=link.tif")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["soc.png", "soc.tif.aux.xml"])
def test_a_map_replaces_its_own_side_files_and_nobody_elses(file, with_preview):
    for _ in range(2):
        earthadapt(*MAP, "--out=soc.tif")
    Path(file).write_text("mine")
    assert refused_and_intact(file, *MAP, "--out=soc.tif").startswith(f"error: {file}: ")


@pytest.mark.slow
def test_so_does_a_map_of_classes_whose_names_the_font_lacks(with_preview):
    table = pd.read_csv("plots.csv")
    table.assign(use=(table["SOC"] > 20).map({True: "森林", False: "草地"})).to_csv("plots.csv")
    study = json.loads(Path("plots.yaml").read_text())
    study["tasks"]["plots"]["points"] = {"file": "plots.csv", "value": "use", "classes": True}
    Path("plots.yaml").write_text(json.dumps(study | {"methods": ["mean"]}))
    finish("plots.yaml")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        earthadapt("inspect", PLOTS)
        for _ in range(2):
            earthadapt(*MAP, "--out=use.tif")
    for file in ("use_areas.csv", "use_classes.tif", "use_classes.tif.aux.xml"):
        Path(file).write_text("mine")
        assert file in refused_and_intact(file, *MAP, "--out=use.tif")
        Path(file).unlink()


@pytest.mark.slow
def test_inspect_replaces_only_its_own_pictures():
    for _ in range(2):
        earthadapt("inspect", PLOTS)
    Path("plots_tiles.png").write_text("mine")
    assert "another program" in refused_and_intact("plots_tiles.png", "inspect", PLOTS)


def layer_of(study):
    (source,) = load_grid({"study": study}).study.sources.values()
    return [path.name for path in source.modalities["image"].local_files]


def test_init_writes_the_files_that_a_pattern_matched():
    Path("map.tif").unlink()
    for number, band in enumerate(read_raster("rasters/image.tif"), start=1):
        write_raster(Path(f"B{number}.tif"), band)
    earthadapt(
        "init", "plots.csv", "--value=SOC", "--layer=image=*.tif", "--size=4", "--out=a.yaml"
    )
    shutil.copy("B1.tif", "later.tif")
    assert layer_of("a.yaml") == ["B1.tif", "B2.tif", "B3.tif"]


@pytest.mark.slow
def test_a_pattern_passes_over_maps_and_stores_of_this_release_and_the_last(with_preview):
    shutil.move("rasters/image.tif", "image.tif")
    edit("tiny.yaml", "rasters/image.tif", '["*.tif"]')
    finish("plots.yaml")
    keys = plan_of(study="plots.yaml").data_files
    earthadapt(*MAP, "--out=soc.tif")
    assert plan_of(study="plots.yaml").data_files == keys
    shutil.copy(next(Path("data/tiles").rglob("*.nc")), "m.nc")
    shutil.copy("soc.png", "m.png")
    edit("tiny.yaml", "*.tif", "m*")
    assert "matches only earthadapt's outputs" in refusal("status", PLOTS)


def test_a_study_cannot_read_a_file_that_it_writes():
    shutil.copy("plots.csv", file := "results/plots/predictions.csv")
    edit("plots.yaml", "plots.csv", file)
    assert "which it also writes" in refused_and_intact(file, "report", PLOTS)
