"""How the inputs are ordered, scaled and spelt changes no prediction of `forest`."""

from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest

from earthadapt.prediction import points
from earthadapt.tiles.store import TileStore
from tests.support.commands import earthadapt
from tests.support.scenes import HEIGHT, STUDY, WIDTH, in_degrees, write_bands
from tests.support.tiny import build, plan_of, record_of, tiles_of

SEEDS = range(2)
COVARIATES = ["rain", "débit", "ph", "slope", "sand"]
QUICK_STUDY = "{extends: first.yaml, methods: {forest: {trees: 10}}, splits: {folds: 2}}"


def train_forest(file, *options):
    """Write a study with `init`, and make only the record of its `forest`."""
    earthadapt("init", file, "--value=v", *options, "--out=first.yaml")
    Path("plots.yaml").write_text(QUICK_STUDY)
    plan = plan_of(study="plots.yaml")
    build(record_of(plan, "forest"))
    return plan


@pytest.fixture
def predicted(tmp_path, monkeypatch):
    """Study a file in a new folder, and return what is predicted for that file."""

    def run(write, *options):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        monkeypatch.chdir(folder)
        file = write()
        train_forest(file, *options)
        earthadapt("predict", file, *STUDY, "--method=forest", "--out=out.csv")
        return pd.read_csv("out.csv")[["prediction", "lower", "upper", "dissimilarity"]]

    return run


def rows_of(seed):
    generator = np.random.default_rng(seed)
    rows = pd.DataFrame(generator.uniform(1, 3, (70, 7)), columns=["lon", "lat", *COVARIATES])
    rows = rows.round(3).assign(rain=generator.integers(900, 2400, 70).astype(float))
    rows.loc[::9, "ph"] = np.nan
    soil = generator.choice(["limoneux", "très lourd", "01"], 70)
    return rows.assign(soil=soil, v=(rows["rain"] / 100 + rows["débit"] + (soil == "01")).round(3))


def as_csv(rows, form="NFC", encoding="utf-8", **options):
    Path("plots.csv").write_text(normalize(form, rows.to_csv(index=False, **options)), encoding)
    return "plots.csv"


def as_german(rows):
    grouped = rows["rain"].map("{:,.0f}".format).str.replace(",", ".")
    return as_csv(rows.assign(rain=grouped), encoding="cp1252", sep=";", decimal=",")


def as_workbook(rows):
    rows.assign(soil=rows["soil"].astype(object).replace("01", 1)).to_excel(
        "plots.xlsx", index=False
    )
    return "plots.xlsx"


def as_parquet(rows):
    rows.to_parquet("plots.parquet")
    return "plots.parquet"


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_table_in_any_order_units_and_spelling(predicted, seed):
    rows, generator = rows_of(seed), np.random.default_rng(seed)
    small, large = generator.choice(COVARIATES, 2, replace=False)
    expected = predicted(lambda: as_csv(rows), "--columns=*")
    assert expected["prediction"].corr(rows["v"]) > 0.9
    for write in (
        lambda: as_csv(rows[generator.permutation(rows.columns)]),
        lambda: as_csv(rows, "NFD", "utf-16", sep="\t"),
        lambda: as_german(rows),
        lambda: as_workbook(rows),
        lambda: as_parquet(rows),
    ):
        np.testing.assert_array_equal(predicted(write, "--columns=*"), expected)
    rescaled = rows.assign(**{small: rows[small] * 1e-9, large: rows[large] * 1e9})
    assert_equal_but_for_ties(predicted(lambda: as_csv(rescaled), "--columns=*"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_bands_in_any_order_and_units(predicted, seed):
    generator = np.random.default_rng(seed)
    bands = dict(zip(["red", "nir", "swir"], generator.random((3, HEIGHT, WIDTH)), strict=True))
    rows, columns = generator.integers(0, [HEIGHT, WIDTH], (70, 2)).T
    lon, lat = in_degrees(rows + 0.5, columns + 0.5)
    plots = pd.DataFrame(
        {"lon": lon, "lat": lat, "v": (bands["nir"] - bands["red"])[rows, columns]}
    )

    def predict_from(bands):
        def write():
            write_bands("image.tif", bands)
            return as_csv(plots)

        return predicted(write, "--layer=image=image.tif", "--size=8")

    expected = predict_from(bands)
    assert expected["prediction"].corr(plots["v"]) > 0.9
    np.testing.assert_array_equal(predict_from(dict(reversed(bands.items()))), expected)
    assert_equal_but_for_ties(
        predict_from(bands | {"red": bands["red"] * 1e-9, "nir": bands["nir"] * 1e9}), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("write", [as_csv, as_german, as_workbook])
def test_predicting_the_training_file_reads_what_training_read(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    file = write(rows_of(0).assign(slope=lambda rows: rows["slope"].mask(rows.index < 3, -9999)))
    plan = train_forest(file, "--columns=*")
    trained, read = TileStore(tiles_of(plan).path), {}

    def recording_store(path):
        store = TileStore(path)
        read.update({name: store.read(name, np.arange(70)) for name in trained.modalities})
        return store

    monkeypatch.setattr(points, "TileStore", recording_store)
    earthadapt("predict", file, *STUDY, "--method=forest", "--out=out.csv")
    for name in trained.modalities:
        np.testing.assert_array_equal(read[name], trained.read(name, np.arange(70)))


def assert_equal_but_for_ties(actual, expected):
    """Rounding may put a value that lies midway between two others on the other side of a split."""
    np.testing.assert_allclose(actual, expected, atol=0.01 * expected["prediction"].std())
