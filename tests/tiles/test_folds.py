"""Spatial cross-validation, intervals and single labels."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from earthadapt.evaluation.conformal import calibrate_interval, half_width
from earthadapt.evaluation.metrics import accuracy, macro_f1, score
from earthadapt.evaluation.records import Record
from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.lattice import tiles_around
from earthadapt.tiles import folds
from earthadapt.tiles.regions import outlines_from_grids, overlaps_any, tile_outlines
from earthadapt.tiles.settings import SplitSettings, TileGrid
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.summary import Summary
from tests.support.plots import write_plots, write_study
from tests.support.tiny import build, plan_of, record_of, splits_of, tiles_of


def shapes_at(lon, lat, metres):
    tiles = tiles_around(TileGrid(crs="utm", resolution=metres / 8, tile_size=8), lon, lat)
    return outlines_from_grids(tiles.crs, tiles.transforms, 8)


@given(st.integers(0, 2**32), st.sampled_from([(12, 45), (180, -17), (-60, 0)]))
def test_every_plot_is_tested_once_and_never_beside_one_that_was_learnt_from(seed, centre):
    lon, lat = (np.random.default_rng(seed).uniform(-0.5, 0.5, (80, 2)) + centre).T
    shapes = shapes_at((lon + 180) % 360 - 180, lat, 8000)
    blocks, fold_of, km = folds.assign_folds(
        (lon + 180) % 360 - 180, lat, shapes, SplitSettings(folds=4)
    )
    assert km >= 15
    assert set(fold_of) == {0, 1, 2, 3}
    assert all(len(set(fold_of[blocks == block])) == 1 for block in blocks)
    unwrapped = shapely.transform(
        shapes, lambda xy: np.column_stack([(xy[:, 0] + 90) % 360, xy[:, 1]])
    )
    for fold in range(4):
        train, val = folds.split_train_val(shapes, blocks, fold_of == fold, 15, seed)
        meets = shapely.intersects(unwrapped[:, None], unwrapped[fold_of == fold]).any(axis=1)
        assert sorted([*train, *val]) == np.flatnonzero(~meets).tolist()


def test_plots_in_one_field_cannot_be_validated():
    lon, lat = np.full(30, 10.0), np.full(30, 50.0)
    with pytest.raises(UserError, match="fill 1 blocks, which is too few"):
        folds.assign_folds(lon, lat, shapes_at(lon, lat, 80), SplitSettings(folds=5))


def test_own_points_default_to_folds_and_no_tile_crosses_a_held_out_boundary(tiny):
    write_plots(tiny)
    write_study(tiny, {"value": "SOC"}, splits={})
    default = Splits.read(build(splits_of(plan_of(study="plots.yaml"))))
    assert default.test_splits == ["spatial_cv"]
    assert set(default.folds) == set(range(5))
    assert len(default.rows["train"]) == 120

    plan = plan_of(study="plots.yaml", splits={"hold_out": "Europe", "folds": 0})
    rows, shapes = (
        Splits.read(build(splits_of(plan))).rows,
        tile_outlines(TileStore(tiles_of(plan).path)),
    )
    home = np.concatenate([rows[name] for name in ("train", "val", "random_test")])
    assert len(home) + len(rows["geographic_test"]) < 120
    assert not shapely.intersects(shapes[home, None], shapes[rows["geographic_test"]]).any()
    summary = Summary.read(build(plan.report.inputs["summary plots"]))
    share = (
        shapely.intersects(shapes[rows["random_test"], None], shapes[rows["train"]])
        .any(axis=1)
        .mean()
    )
    assert summary.overlap == {"random_test": share, "geographic_test": 0}
    assert share > 0
    lattice = tile_outlines(TileStore(build(tiles_of(plan_of()))))
    assert not overlaps_any(lattice[:1], lattice[1:]).any()


def test_plots_off_every_layer_are_in_no_split(tiny):
    write_plots(tiny)
    with (tiny / "plots.csv").open("a") as file:
        file.write("100,0,5,low\n")
    write_study(tiny, {"value": "SOC"}, methods=["trees"])
    record = record_of(plan_of(study="plots.yaml"), "trees")
    build(record)
    assert sorted(Record.read(record.path).splits["spatial_cv"]["row"]) == list(range(120))


@pytest.mark.slow
def test_a_refit_takes_its_epoch_and_steps_from_the_folds_whose_predictions_it_pools(tiny):
    write_plots(tiny)
    write_study(tiny, {"value": "land use", "classes": True}, splits={"folds": 3})
    artifact = record_of(plan_of(study="plots.yaml", training={"epochs": 4}), "ttt_geo")
    record = Record.read(build(artifact))
    parts = [Record.read(artifact.inputs[f"fold {fold}"].path) for fold in range(3)]
    assert record.provenance["steps"] == np.median([p.provenance["steps"] for p in parts])
    pooled = record.splits["spatial_cv"]
    assert pooled["row"].tolist() == list(range(120))
    np.testing.assert_allclose(pooled["prediction"].sum(axis=1), 1, 1e-6)
    for part in (fold.splits["spatial_cv"] for fold in parts):
        np.testing.assert_array_equal(pooled["prediction"][part["row"]], part["prediction"])
    epochs = [fit.provenance["checkpoint"]["best_epoch"] for fit in (record, *parts)]
    assert epochs[0] == np.median(epochs[1:])
    assert score(accuracy, pooled) > 0.75


@given(st.integers(0, 2**32))
def test_accuracy_and_f1_agree_with_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    truth, chances = generator.integers(0, 4, 12), generator.random((12, 6))
    columns = {"row": np.arange(12), "label": np.eye(6)[truth], "prediction": chances}
    assert score(accuracy, columns) == pytest.approx(accuracy_score(truth, chances.argmax(axis=1)))
    expected = f1_score(truth, chances.argmax(axis=1), average="macro")
    assert score(macro_f1, columns) == pytest.approx(expected)


def test_an_interval_covers_like_errors_and_shows_when_it_does_not():
    assert (half_width(np.arange(1.0, 20)), half_width(np.ones(8))) == (18, np.inf)
    generator, rows = np.random.default_rng(0), np.arange(4000)

    def columns(spread):
        return {
            "row": rows,
            "label": generator.normal(0, 1, (4000, 1)) * spread,
            "prediction": np.zeros((4000, 1)),
        }

    splits = Splits({}, rows, {}, rows, rows, rows, folds=rows % 2)
    tested = {"spatial_cv": columns(1), "geographic_test": columns(2)}
    interval = calibrate_interval(Record("tile_regression", tested, {}), splits)
    assert interval[:3] == pytest.approx((1.645, 0.9, 0.589), rel=0.04)
    tested["spatial_cv"] = columns(np.where(rows % 2, 1, 100)[:, None])
    assert calibrate_interval(Record("tile_regression", tested, {}), splits).coverage_inside < 0.55
