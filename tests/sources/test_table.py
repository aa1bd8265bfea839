"""Tables as a source: a user's own columns, and the published sets of field labels."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from earthadapt.evaluation.records import Record
from earthadapt.runtime.errors import UserError
from earthadapt.sources.table.settings import FIELD_DATA
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from tests.support.commands import earthadapt, refusal
from tests.support.real_data import REAL_DATA, needs_real_data
from tests.support.tables import field_plan, write_field_files, write_rows, write_table_study
from tests.support.tiny import build, record_of, splits_of, tiles_of


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_rows()


def store_of(plan, task=None):
    return TileStore(build(tiles_of(plan, task)))


def everything(store):
    return {name: store.read(name, np.arange(len(store))) for name in store.modalities}


def test_columns_become_modalities(rows):
    store = store_of(write_table_study())
    values = everything(store)
    assert store.modalities["optical"].bands == ("red_1", "nir_1", "red_2", "nir_2")
    assert np.allclose(values["optical"], rows[["red_1", "nir_1", "red_2", "nir_2"]])
    assert np.allclose(values["weather"], rows[["rain"]], equal_nan=True)
    soils = np.array(store.modalities["soil"].bands)[values["soil"]]
    assert soils.tolist() == rows["soil"].str.replace(" ", "_").tolist()


def test_a_messy_file_gives_the_same_store(rows):
    clean = everything(store_of(write_table_study()))
    messy = rows.assign(rain=rows["rain"].fillna(-9999), soil=" " + rows["soil"].str.upper())
    messy = messy.rename(columns=str.upper).iloc[:, ::-1]
    messy.to_csv("rows.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    for name, values in everything(store_of(write_table_study())).items():
        assert np.array_equal(values, clean[name], equal_nan=True)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("yield", "holds the labels"), ("soil", "categorical: true"), ("rian", "Did you mean 'rain'")],
)
def test_a_column_that_cannot_serve_is_named(columns, message):
    with pytest.raises(UserError, match=message):
        store_of(write_table_study(modalities={"weather": {"columns": columns}}))


def test_each_region_is_a_fold_and_each_place_stays_together(rows):
    plan = write_table_study({"regions": "zone", "group": "place"}, splits={"folds": 3})
    splits = Splits.read(build(splits_of(plan)))
    assert (splits.folds == rows["zone"].str[-1].astype(int) - 1).all()
    assert (rows.assign(block=splits.blocks).groupby("lon")["block"].nunique() == 1).all()
    assert len(set(splits.blocks)) == rows["lon"].nunique()


@pytest.mark.parametrize(
    ("points", "folds", "message"),
    [({}, 2, "has 3 regions .* Set folds: 3"), ({"group": "soil"}, 3, "rows in several")],
)
def test_regions_that_do_not_fit_are_refused(points, folds, message):
    plan = write_table_study({"regions": "zone"} | points, splits={"folds": folds})
    with pytest.raises(UserError, match=message):
        build(splits_of(plan))


def test_init_takes_covariates_and_no_label_position_or_name():
    earthadapt(
        "init",
        "rows.csv",
        "--value",
        "yield",
        "--columns",
        "optical=red*,nir*",
        "--columns",
        "*",
        "--regions",
        "zone",
    )
    study = load_grid({"study": "rows.yaml"}).study
    columns = {name: group.columns for name, group in study.sources["table"].modalities.items()}
    assert columns == {
        "optical": ("red_1", "red_2", "nir_1", "nir_2"),
        "covariates": ("rain",),
        "soil": ("soil",),
    }
    assert study.splits.folds == 3
    assert "holds the labels" in refusal(
        "init", "rows.csv", "--value", "yield", "--columns", "yield", "--out", "b.yaml"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_rows_without_positions_go_from_init_to_a_report_and_predictions(rows):
    rows.drop(columns=["lon", "lat"]).to_csv("rows.csv", index=False)
    _, stderr = earthadapt("init", "rows.csv", "--value", "yield", "--columns", "*")
    assert "the folds are random" in stderr
    changes = {"extends": "rows.yaml", "splits": {"folds": 2}, "methods": {"forest": {"trees": 10}}}
    Path("few.yaml").write_text(json.dumps(changes))
    plan = Plan(load_grid({"study": "few.yaml"}))
    build(plan.report)
    assert pd.read_csv("results/few/predictions.csv")["lon"].isna().all()
    new = rows.head(3).assign(soil=["peat", *rows["soil"][1:3]]).iloc[:, ::-1].drop(columns="yield")
    new.to_csv("new.csv", index=False)
    asking = "predict", "new.csv", "--method", "forest", "--config", "study=few.yaml", "--out"
    _, stderr = earthadapt(*asking, "out.csv")
    assert "did not see, taken as missing: ['peat']" in stderr
    assert np.allclose(
        pd.read_csv("out.csv")["prediction"], rows["yield"][:3], atol=rows["yield"].std()
    )
    assert "no layers to map" in refusal(*asking, "map.tif")
    new.drop(columns="rain").to_csv("new.csv", index=False)
    assert "unknown column 'rain'" in refusal(*asking, "out.csv")


@pytest.mark.slow
def test_predict_repeats_what_assimilate_was_scored_on(rows):
    plan = write_table_study(splits={"folds": 0}, methods=["assimilate"])
    build(plan.scores)
    columns = Record.read(record_of(plan, "assimilate").path).splits["random_test"]
    asking = "predict", "rows.csv", "--config", "study=table.yaml", "--method"
    earthadapt(*asking, "assimilate", "--out", "all.csv")
    predicted = pd.read_csv("all.csv")["prediction"]
    assert np.allclose(predicted[columns["row"]], columns["prediction"][:, 0], atol=1e-4)
    earthadapt(
        *asking, "assimilate", "--out", "few.csv", "--without", "weather", "--without", "soil"
    )
    earthadapt(*asking, "jt", "--out", "jt.csv")
    without, jt = (pd.read_csv(name)["prediction"] for name in ("few.csv", "jt.csv"))
    assert without.equals(jt)
    assert not np.allclose(predicted, jt, atol=0.01)


def test_the_field_study_reads_files_in_the_published_layouts():
    arrays, polygons = write_field_files()
    plan = field_plan("fuel", "crops")
    fuel, crops = (everything(store_of(plan, task)) for task in ("fuel_moisture", "cropland"))
    series = arrays["s1_s2_era5_srtm"]
    assert np.allclose(fuel["Sentinel1"][:, -2:], series[:, 2, :2])
    assert np.allclose(
        fuel["Sentinel2"][:, 8:12], np.c_[series[:, 0, [11, 12, 17]], arrays["month"][:, 0] + 1]
    )
    assert np.allclose(store_of(plan, "fuel_moisture").lat, arrays["latlon"][:, 0])
    assert np.allclose(crops["Sentinel2"][:, 16], 10_000 * polygons["nir_S2"], rtol=1e-5)
    folds = [Splits.read(build(splits_of(plan, task))).folds for task in plan.grid.tasks]
    assert [len(set(task_folds)) for task_folds in folds] == [3, 8]


def test_a_folder_that_lacks_a_file_is_refused():
    write_field_files()
    Path("crops/sahel.txt").unlink()
    with pytest.raises(UserError, match=r"points\.folder: crops lacks sahel\.txt"):
        field_plan("fuel", "crops")


@needs_real_data
@pytest.mark.slow
def test_the_real_files_are_the_pinned_ones():
    folders = REAL_DATA / "series/fuel_moisture", REAL_DATA / "series/deafrica_cropland"
    plan = field_plan(*folders, rows_a_region=None)
    for (task, data), folder in zip(FIELD_DATA.items(), folders, strict=True):
        for name, checksum in data.checksums.items():
            assert (
                hashlib.sha256((folder / f"{name}{data.suffix}").read_bytes()).hexdigest()
                == checksum
            )
        assert len(store_of(plan, task)) == data.rows
    folds = Splits.read(build(splits_of(plan, "fuel_moisture"))).folds
    assert sorted(np.bincount(folds)) == [395, 675, 1243]
