"""An edit that changes no value trains nothing, and any other trains what it touches."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.evaluation.records import Record
from earthadapt.models.model import Checkpoint
from earthadapt.storage.manifests import Manifest, digest_of_file, manifest_file
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.summary import Summary
from tests.support.released import BASELINES, finish, plan_then
from tests.support.tiny import (
    build,
    changed_store,
    checkpoint_of,
    plan_of,
    read_raster,
    record_of,
    tiles_of,
    write_raster,
)

pytestmark = pytest.mark.usefixtures("released")


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def write_band_statistics():
    with rasterio.open("rasters/image.tif") as raster:
        raster.stats()
    assert Path("rasters/image.tif.aux.xml").exists()


def add_a_note():
    edit("plots.csv", ",low\n", ",low (grazed)\n")


def save_as_a_workbook():
    pd.read_csv("plots.csv").to_excel("plots.xlsx", index=False)
    edit("plots.yaml", "plots.csv", "plots.xlsx")


def export_a_shapefile():
    table = pd.read_csv("plots.csv")
    places = geopandas.points_from_xy(table.lon, table.lat, crs=4326)
    geopandas.GeoDataFrame(table, geometry=places).to_file("plots.shp")


def use_windows_line_endings():
    Path("plots.csv").write_bytes(Path("plots.csv").read_bytes().replace(b"\n", b"\r\n"))


def rename_the_encoder():
    edit("tiny.yaml", "  cnn: {", "  small: {")


HARMLESS = {
    "band statistics": ("tiny.yaml", write_band_statistics),
    "a note": ("plots.yaml", add_a_note),
    "a workbook": ("plots.yaml", save_as_a_workbook),
    "a shapefile beside it": ("plots.yaml", export_a_shapefile),
    "line endings": ("plots.yaml", use_windows_line_endings),
    "the label's units": ("plots.yaml", lambda: edit("plots.yaml", "g/kg", "g per kg")),
    "a layer's units": (
        "tiny.yaml",
        lambda: edit("tiny.yaml", "rain.tif,", "rain.tif, units: mm,"),
    ),
    "a column's case": ("plots.yaml", lambda: edit("plots.yaml", "SOC", "soc")),
    "the default resampling": (
        "tiny.yaml",
        lambda: edit("tiny.yaml", "image.tif,", "image.tif, resampling: bilinear,"),
    ),
    "the default folds": (
        "tiny.yaml",
        lambda: edit("tiny.yaml", "seeds:", "splits: {folds: 0}\nseeds:"),
    ),
    "a task's name": ("tiny.yaml", lambda: edit("tiny.yaml", "  height: {", "  relief: {")),
    "an encoder's name": ("plots.yaml", rename_the_encoder),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_trains_and_evaluates_nothing(name):
    study, change = HARMLESS[name]
    finish(study)
    before = {record.path for record in plan_of(study=study).records.values()}
    change()
    assert {record.path for record in plan_of(study=study).records.values()} != before
    assert finish(study) == []


@pytest.mark.slow
def test_a_second_harmless_edit_needs_only_the_files_of_the_first():
    finish("plots.yaml")
    save_as_a_workbook()
    assert finish("plots.yaml") == []
    kept = plan_of(study="plots.yaml").data_files
    for path in Path("data").rglob("*.*"):
        if path.with_name(".".join(path.name.split(".")[:2])) not in kept:
            path.unlink()
    pd.read_excel("plots.xlsx", engine="calamine").to_excel(
        "plots.xlsx", index=False, freeze_panes=(1, 0)
    )
    edit("plots.yaml", '"folds": 2', '"folds": 2, "train_percent": 60')  # unused with folds
    assert plan_of(study="plots.yaml").data_files.isdisjoint(kept)
    assert finish("plots.yaml") == []


@pytest.mark.slow
def test_new_units_reach_the_store_and_the_summary():
    finish("plots.yaml", tasks={"plots": {"points": {"units": "first"}}})
    changes = {"tasks": {"plots": {"points": {"units": "second"}}}}
    assert finish("plots.yaml", **changes) == []
    plan = plan_of(study="plots.yaml", **changes)
    assert TileStore(tiles_of(plan).path).label.units == "second"
    assert Summary.read(plan.report.input_paths["summary plots"]).label.units == "second"


@pytest.mark.slow
def test_one_changed_pixel_or_a_new_band_name_trains_again():
    trained = {"checkpoints/ft", "checkpoints/jt", "records/trees", "records/ttt_geo"}
    image = read_raster("rasters/image.tif")
    image[1, 40, 40] += 1
    write_raster(Path("rasters/image.tif"), image, nodata=np.nan)
    assert trained < set(finish("tiny.yaml"))
    edit("tiny.yaml", "[red,", "[rot,")
    assert trained < set(finish("tiny.yaml"))


def test_a_file_that_is_deleted_is_made_anew_and_not_taken_over_again():
    write_band_statistics()
    assert finish("tiny.yaml") == BASELINES
    record_of(plan_of(), "trees").path.unlink()
    assert finish("tiny.yaml") == ["records/trees"]


def test_a_record_of_other_weights_is_not_taken_over():
    path = checkpoint_of(plan_then(), "ft").path
    old = Checkpoint.read(path)
    Checkpoint(
        old.spec, {name: 2 * tensor for name, tensor in old.tensors.items()}, old.notes
    ).write(path)
    # As if another machine had trained it.
    shutil.rmtree(".dvc")
    manifest_file(path).unlink()
    write_band_statistics()
    assert finish("tiny.yaml") == ["records/ft", *BASELINES]


def test_checkpoints_that_were_dropped_are_not_trained_again():
    drop = {"machine": {"checkpoints": "keep_joint"}}
    for plan, change in ((plan_then, write_band_statistics), (plan_of, rename_the_encoder)):
        checkpoint_of(plan(), "ft").path.unlink()
        change()
        assert set(finish("tiny.yaml", **drop)) <= set(BASELINES)
    checkpoint_of(plan_of(), "ft").path.unlink()
    assert finish("tiny.yaml", training={"epochs": 2}, methods=["ft"], **drop) == [
        "checkpoints/ft",
        "records/ft",
    ]


def test_digests_are_of_values_and_not_of_bytes_or_provenance():
    then, now = ((tiles_of(plan), checkpoint_of(plan, "ft")) for plan in (plan_then(), plan_of()))
    for first, artifact in zip(then, now, strict=True):
        first.path.rename(old := Path("old").with_suffix(artifact.suffix))
        build(artifact)
        assert old.read_bytes() != artifact.path.read_bytes()
        if artifact.suffix == ".safetensors":
            assert digest_of_file(old) == Checkpoint.read(old).digest
        else:
            assert digest_of_file(old) == Manifest.read(artifact.path).digest
    path = build(record_of(plan_of(), "mean"))
    record = Record.read(path)
    replace(record, provenance=record.provenance | {"commit": "other"}).write(Path("other.npz"))
    assert digest_of_file(Path("other.npz")) == Manifest.read(path).digest


def test_a_stores_digest_changes_if_and_only_if_a_value_does():
    write_band_statistics()
    original = build(tiles_of(plan_of()))
    digest = digest_of_file(original)

    @given(st.sampled_from(["image", "cover", "rain", "label", "lon", "transform"]), st.data())
    def check(name, data):
        copy = Path(f"copy{len([*Path().glob('copy*')])}.nc")
        with changed_store(original, copy) as file:
            place = tuple(data.draw(st.integers(0, size - 1)) for size in file[name].shape)
            is_changed = data.draw(st.booleans())
            if is_changed:
                file[name][place] = 12345
        assert (digest_of_file(copy) != digest) == is_changed

    check()


def test_a_manifest_names_no_folder_of_this_machine(released):
    write_band_statistics()
    finish("tiny.yaml")
    manifests = [file.read_text() for file in Path("data").rglob("*.json")]
    assert len(manifests) == 11 + 34  # the new ones, and those that the migration wrote
    assert not any('"/' in text for text in manifests)
    assert {json.loads(text)["format_version"] for text in manifests} == {1}
