"""Importing files in the release's layout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from typer.testing import CliRunner

from earthadapt.cli.app import app
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file
from earthadapt.sources.release import importing
from earthadapt.sources.release.settings import published_split_sizes
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.summary import Summary
from tests.support.commands import refusal
from tests.support.release import MEASURED, NO_DATA, SPECIES, TASKS, write_release
from tests.support.tiny import build, splits_of

SOIL, SPLIT_FILE = "soil_pH/soil_pH.h5", "soil_pH/soil_pH_split_data.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_release(tmp_path_factory.mktemp("release"), count=40, size=8)


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(original, "données"))


def imported(folder, task, out="out/store.nc"):
    arguments = ["import", str(folder), "--task", task, "--out", out]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def plan_for(folder, **changes):
    source = {"release": {"folder": str(folder)}}
    return Plan(load_grid({"study": "paper", "sources": source, "tasks": ["soil_pH"], **changes}))


@pytest.mark.parametrize("task", TASKS)
def test_import_is_bit_exact_at_float32(folder, task, monkeypatch):
    monkeypatch.setattr(importing, "MIN_TILES_PER_BLOCK", 1)
    assert "warning: 40 tiles, where the published" in imported(folder, task).stderr
    path = folder / task / f"{task}.h5"
    with xarray.open_dataset("out/store.nc") as store, h5py.File(path) as file:
        assert len(store.attrs["modalities"].split()) == 12
        assert store.attrs["source_sha256"] == hash_file(path)
        pairs = [(name, name) for name in store.attrs["modalities"].split()]
        for stored_name, released_name in pairs + [("label", task)] * (task != "species"):
            values = file[released_name][:]
            missing = values == (NO_DATA | {"biomass": -9999}).get(released_name)
            expected = np.where(missing, np.nan, values).astype(np.float32)
            assert store[stored_name].values.astype(np.float32).tobytes() == expected.tobytes(), (
                stored_name
            )
        if task == "species":
            assert list(store["label_band"].values) == SPECIES
            named = [[SPECIES[i] for i in np.flatnonzero(row)] for row in store["label"].values]
            assert named == [json.loads(text) for text in file["species"][:]]
        assert store["DynamicWorld"].dims == ("tile", "y", "x")
        assert store["biome"].dims == ("tile",)
        np.testing.assert_array_equal(np.c_[store["lon"], store["lat"]], file["geolocation"])
        np.testing.assert_array_equal(store["transform"], file["transform"][:, :6])
        np.testing.assert_array_equal(store["id"], file["id"])
        dates = store["date"].values.astype("datetime64[D]").astype(str)
        assert list(dates) == list(file["sentinel2_date"].asstr())


def test_each_chunk_is_read_once(tmp_path, monkeypatch):
    def chunks(values):
        return (15, *[1] * (values.ndim - 3), 4, 4)

    folder = write_release(tmp_path, ["biomass"], count=40, size=8, chunks=chunks)
    reads, read = [], importing.ReleasedFile.read
    monkeypatch.setattr(importing, "MIN_TILES_PER_BLOCK", 1)
    monkeypatch.setattr(importing.ReleasedFile, "read", lambda *a: reads.append(a[1:]) or read(*a))
    imported(folder, "biomass", str(tmp_path / "store.nc"))
    expected = [(slice(start, start + 15), band) for start in (0, 15, 30) for band in range(12)]
    assert [call[1] for call in reads if call[0] == "Sentinel2"] == expected


def test_split_sizes_are_compared_with_the_authors(folder):
    published = published_split_sizes(18_393, in_africa=3_156)
    assert list(published.values()) == [10_665, 5_332, 533, 2_286, 2_286, 3_156]
    stderr = imported(folder, "soil_pH").stderr
    assert "differ from the authors' rule: train has 20 tiles, not 21" in stderr
    assert "geographic_test" not in stderr


def test_the_released_splits_and_statistics_are_used_as_they_are(folder):
    split_data = json.loads((folder / SPLIT_FILE).read_text())
    split_data["temperature_train_5%_means"][0] = 123.456  # no measurement would give it
    (folder / SPLIT_FILE).write_text(json.dumps(split_data))
    splits = Splits.read(build(splits_of(plan_for(folder))))
    for name in ("val", "random_test", "geographic_test"):
        assert splits.rows[name].tolist() == split_data[f"{name}_indices"]
    for budget in (5, 50, 100):
        rows = splits.training_rows(budget)
        assert rows.tolist() == sorted(split_data[f"train_{budget}%_indices"])
        statistics = splits.statistics(budget)
        assert set(statistics) == {*MEASURED, "label"}
        for name in MEASURED:
            means, stds = (
                np.ravel(split_data[f"{name}_train_{budget}%_{x}"]) for x in ("means", "stds")
            )
            assert statistics[name].mean.tolist() == [mean or 0 for mean in means]
            assert statistics[name].std.tolist() == [std or 1 for std in stds]
    assert split_data["Sentinel1_train_5%_stds"][2] == [[None]]


def test_another_hold_out_divides_the_same_store(folder):
    changes = {"splits": {"prescribed": False, "hold_out": "Asia"}, "budgets": [10, 100]}
    own, released = splits_of(plan_for(folder, **changes)), splits_of(plan_for(folder))
    assert own.inputs["tiles"].path == released.inputs["tiles"].path
    splits = Splits.read(build(own))
    assert (splits.lon[splits.rows["geographic_test"]] > 25).all()


def test_the_summary_describes_the_store(folder):
    plan = plan_for(folder)
    summary = Summary.read(build(plan.report.inputs["summary soil_pH"]))
    store, rows = TileStore(splits_of(plan).inputs["tiles"].path), np.arange(40)
    height = store.read("ETH_GCH", rows).astype(float)
    measures = (np.nanmean, np.nanstd, np.nanmin, np.nanmax)
    np.testing.assert_allclose(summary.bands["ETH_GCH"][1], [m(height[:, 1]) for m in measures])
    np.testing.assert_allclose(summary.missing["ETH_GCH"], [1 / 40, np.isnan(height).mean()])
    np.testing.assert_allclose(summary.missing["biome"], [1 / 40, 1 / 40])
    assert np.isnan(summary.bands["Sentinel1"][2]).all()
    labels = store.read_labels(rows[30:])
    expected = [measure(labels) for measure in measures]
    np.testing.assert_allclose(summary.labels_by_split["geographic_test"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budgets": [10, 100]}, r"budgets: the released splits have \[5, 50, 100\]"),
        ({"splits": {"hold_out": "Asia"}}, "hold_out: .* Set prescribed: false"),
        ({"sources": {"release": {"folder": "absent"}}}, "folder: there is no file absent/"),
        ({"tasks": {"biomass": {"id": "biomas"}}}, "Did you mean 'biomass'"),
        ({"methods": {"ttt": {"without": "sentinel1"}}}, "without: .* Did you mean 'Sentinel1'"),
        ({"encoders": {"MPMAE": {"bands": ["B2"]}}}, "bands: give your names for B1, B2"),
        ({"encoders": {"Galileo": {"radar": "biome"}}}, "radar: unknown continuous per-pixel"),
        ({"report": {"label_bins": {"biomass": {"random": [1]}}}}, "Did you mean 'random_test'"),
        ({"encoders": {"GalileoS2": {"twin_of": "Galilei"}}}, "Did you mean 'Galileo'"),
    ],
)
def test_a_study_that_does_not_fit_the_release_is_refused(folder, changes, message):
    with pytest.raises(UserError, match=message):
        plan_for(folder, **changes)


def in_tiles(change, name=SOIL):
    def damage(folder):
        with h5py.File(folder / name, "r+") as file:
            change(file)

    return damage


def in_splits(change):
    def damage(folder):
        content = json.loads((folder / SPLIT_FILE).read_text())
        change(content)
        (folder / SPLIT_FILE).write_text(json.dumps(content))

    return damage


def scramble_a_chunk(folder):
    with h5py.File(folder / SOIL) as file:
        offset = file["ETH_GCH"].id.get_chunk_info(0).byte_offset
    with (folder / SOIL).open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 20)


def shorten(file):
    file["biome"] = file.pop("biome")[:-1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / SOIL, 50_000), "soil_pH.h5: .* cut short"),
        (lambda folder: os.truncate(folder / SPLIT_FILE, 500), "data.json: not JSON, or cut short"),
        (lambda folder: (folder / SOIL).write_text("<html>"), "not an HDF5 file"),
        (lambda folder: (folder / SPLIT_FILE).unlink(), "there is no file .*split_data.json"),
        (scramble_a_chunk, "ETH_GCH cannot be read"),
        (in_tiles(lambda file: file.pop("temperature")), "the key temperature is missing"),
        (in_tiles(lambda file: file.pop("soil_pH")), "the key soil_pH is missing"),
        (in_tiles(shorten), r"biome has the shape \(39,\), not \(40,\)"),
        (in_tiles(lambda file: file["biome"].__setitem__(5, 15)), "class 15 is out of range"),
        (in_tiles(lambda file: file["soil_pH"].__setitem__(5, np.nan)), "row 5 has no label"),
        (in_tiles(lambda file: file["sentinel2_date"].__setitem__(5, "May")), "sentinel2_date"),
        (in_splits(lambda data: data["val_indices"].append(40)), "index 40 is out of range"),
        (in_splits(lambda data: data["val_indices"].append(-1)), "index -1 is out of range"),
        (
            in_splits(lambda data: data["val_indices"].append(39)),
            "39 is in both val and geographic",
        ),
        (in_splits(lambda data: data["train_5%_indices"].append(39)), "has rows outside train_50%"),
        (in_splits(lambda data: data.pop("ETH_GCH_train_5%_stds")), "5%_stds is missing"),
        (in_splits(lambda data: data["Sentinel2_train_5%_means"].pop()), "expected 12 numbers"),
    ],
)
def test_damage_is_named_and_leaves_nothing_behind(folder, damage, message):
    damage(folder)
    with pytest.raises(UserError, match=message):
        imported(folder, "soil_pH", "store.nc")
    assert list(Path().iterdir()) == [folder]


def test_an_unknown_species_is_named(folder):
    in_tiles(lambda file: file["species"].__setitem__(3, '["Yeti"]'), "species/species.h5")(folder)
    with pytest.raises(UserError, match=r"row 3 .*Yeti"):
        imported(folder, "species")


@pytest.mark.slow
def test_the_command_needs_no_torch_and_no_file_of_no_data_values(folder):
    (folder / "no_data_values.json").unlink()
    arguments = ["import", folder, "--out=s.nc"]
    command = [sys.executable, "-X", "importtime", "-m", "earthadapt", *arguments]
    done = subprocess.run([*command, "--task=soil_pH"], capture_output=True, text=True, check=True)
    assert "h5py" in done.stderr
    assert "torch" not in done.stderr
    assert np.isnan(TileStore(Path("s.nc")).read("ETH_GCH", np.array([2]))).all()
    assert "Did you mean 'soil_pH'?" in refusal(*arguments, "--task=soil_ph")
