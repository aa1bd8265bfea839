"""Whole imports of the real samples of EarthShift's data sets."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from earthadapt.keys import input_files
from earthadapt.sources.datasets import sen1floods11
from earthadapt.study.loading import load_grid
from earthadapt.study.recipes import Recipes
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from tests.support.real_data import REAL_DATA, needs_real_data
from tests.support.tiny import build, read_raster

pytestmark = needs_real_data
SAMPLES = REAL_DATA / "datasets"


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch, loopback_only):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(input_files.CHECKSUMS_VARIABLE, "{}")


def imported(name):
    sources = {name: {"folder": "files"}}
    recipes = Recipes(load_grid({"study": "earthshift_data", "tasks": [name], "sources": sources}))
    splits = Splits.read(build(recipes.splits(name)))
    return TileStore(recipes.tiles(name).path), splits


def test_bigearthnet():
    Path("files").mkdir()
    shutil.copy(SAMPLES / "geobench_benv2.tortilla", "files")
    store, splits = imported("bigearthnet")
    rows = np.arange(len(store))
    assert sum(map(len, splits.rows.values())) == len(store) == 9
    vv, vh = store.read("radar", rows).mean(axis=(2, 3)).T
    assert (vv > vh).all()
    assert store.read_labels(rows).any(axis=1).all()
    assert ((store.lat > 36) & (store.lat < 68) & (store.lon > -11) & (store.lon < 32)).all()


@pytest.mark.slow
def test_sen1floods11():
    """The sample is one chip, so it stands in each split under another event's name."""
    sample, names = SAMPLES / "sen1floods11", ["Spain_7370579", "Mekong_1", "Sri-Lanka_1"]
    layers = sen1floods11.LAYERS
    for name, listing in zip(names, sen1floods11.LISTS.values(), strict=True):
        for file in (listing, *(sen1floods11.file_of(name, layer) for layer in layers)):
            Path("files", file).parent.mkdir(parents=True, exist_ok=True)
        Path("files", listing).write_text(f"{name}_S1Hand.tif,{name}_LabelHand.tif\n")
        for layer in layers:
            target = Path("files", sen1floods11.file_of(name, layer))
            shutil.copyfile(sample / f"{names[0]}_{layer}.tif", target)
    shutil.copy(sample / sen1floods11.EVENTS, "files")
    store, _ = imported("sen1floods11")
    assert store.date.astype("datetime64[D]").astype("datetime64[Y]").astype(str).tolist() == [
        "2019",
        "2018",
        "2017",
    ]
    assert (store.lon[0], store.lat[0]) == pytest.approx((-0.8, 38.1), abs=0.2)
    mask = read_raster(sample / f"{names[0]}_LabelHand.tif")[0]
    water = store.read_labels(np.arange(1))[0, 1]
    np.testing.assert_array_equal(water, np.where(mask < 0, np.nan, mask))
