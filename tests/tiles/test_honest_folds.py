"""Validation that does not flatter: its folds, its name, and what each method learns from."""

import re
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely

from earthadapt.evaluation.evaluate import read_training_data
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from tests.support.scenes import BOUNDS, CRS, LAYERS, finished, write_scene
from tests.support.tiny import build, record_of, splits_of

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_clusters(columns):
    """Twenty clusters of four plots each, and each plot is measured twice."""
    generator = np.random.default_rng(0)
    centres = np.repeat(generator.uniform(0, 20, (20, 2)), 4, axis=0)
    lon, lat = np.repeat(centres + generator.uniform(0, 0.001, (80, 2)), 2, axis=0).T
    rain, v = generator.random((2, 160))
    rows = {"lon": lon, "lat": lat, "plot_id": np.arange(160) // 2, "rain": rain, "v": v}
    pd.DataFrame(rows)[[*columns, "rain", "v"]].to_csv("plots.csv", index=False)


def folds_of(plan):
    splits = Splits.read(splits_of(plan).path)
    return splits.folds[np.argsort(splits.rows[SPATIAL_CV])]


def words_of_the_report(plan):
    """Return the text of the report's page."""
    build(plan.report)
    page = Path("results/plots/report.html").read_text("utf-8")
    return re.sub(r"<(script|style|svg).*?</\1>|<[^>]*>", " ", page, flags=re.S)


@pytest.mark.slow
def test_small_groups_lie_inside_spatial_blocks():
    write_clusters(["lon", "lat", "plot_id"])
    plan, _ = finished("--value=v", "--columns=rain", "--group=plot_id", folds=5)
    assert not np.ptp(folds_of(plan).reshape(20, 8), axis=1).any()


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "kind"), [(["plot_id"], "grouped"), ([], "random")])
def test_without_positions_nothing_is_called_spatial(columns, kind):
    write_clusters(columns)
    plan, _ = finished("--value=v", "--columns=rain")
    assert np.ptp(folds_of(plan).reshape(80, 2), axis=1).any() == (kind == "random")
    words = words_of_the_report(plan)
    assert f"{kind} cross-validation" in words
    assert not re.findall(r".{30}[Ss]patial(?!_cv).{30}", words)


@pytest.mark.slow
def test_all_methods_without_a_network_learn_from_the_same_plots_and_the_report_counts_them():
    plots = write_scene()
    geopandas.GeoSeries([shapely.box(*BOUNDS)], crs=CRS).to_file("area.gpkg")
    plan, _ = finished("--value=count", *LAYERS, "--map-area=area.gpkg")
    learnt = [
        read_training_data(
            record_of(plan, method).inputs["fold 0"].input_paths, 100
        ).train.rows.tolist()
        for method in ("forest", "trees", "mean")
    ]
    assert learnt[0] == learnt[1] == learnt[2]
    assert len(learnt[0]) == np.sum(folds_of(plan) == 1)
    table = words_of_the_report(plan).partition("Learnt from")[2].partition("Each method")[0]
    assert table.split().count(f"{(~plots['on_no_data']).sum() / 2:.0f}") == 3
