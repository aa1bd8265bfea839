"""The methods, splits and statistics that the paper does not have."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.evaluation.metrics import score_group
from earthadapt.evaluation.records import Record
from earthadapt.methods.interface import Context
from earthadapt.report.content import Content
from earthadapt.report.tables import scores
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.study.loading import load_grid
from earthadapt.tiles.folds import assign_blocks
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles, TrainingData
from tests.support.reports import skip_rendering
from tests.support.tiny import (
    OTHER_TASKS,
    build,
    changed_store,
    plan_of,
    record_of,
    splits_of,
    tiles_of,
)

ADDED = ["assimilate", "ttt_input", "fused"]
TUNED = {"tune_on": "north.gpkg"}


@pytest.fixture(autouse=True)
def north(tiny):
    geopandas.GeoSeries([shapely.box(-8, 53, 32, 56)], crs=4326).to_file("north.gpkg")


def prepared(plan, method, task=None):
    """The method's predictor, its context, and every tile's row by split."""
    record = record_of(plan, method, task)
    for upstream in record.upstream:
        build(upstream)
    job = Job(method, record.key, record.input_paths, Path("unused"), Path(), Path("unused"))
    splits = Splits.read(job.inputs["splits"])
    context = Context(job, TrainingData.of(TileStore(job.inputs["tiles"]), splits, 100), seed=1)
    return load(record.settings["predictor"])(record.settings["method"], context), context, splits


def predicted(predictor, tiles):
    indices, values = zip(*predictor.predict(tiles), strict=True)
    return np.concatenate(values)[np.argsort(np.concatenate(indices))]


def test_they_run_only_where_they_are_named():
    assert set(ADDED) & set(load_grid({}).methods) == {"assimilate"}
    assert set(ADDED) <= set(load_grid({"study": "atlas_full"}).methods)
    selected = load_grid({"study": "atlas_full", "methods": ["ft"]}).methods
    assert selected == ["mean", "trees", "ft", "ridge"]
    study = plan_of(methods={"fused": {"max_encoder_share": 0.5}}).grid.study
    assert study.methods["fused"].max_encoder_share == 0.5
    assert "fused" in study.comparisons
    with pytest.raises(UserError, match=r"group_by: .*Did you mean 'cover'"):
        plan_of(report={"group_by": "covers"})


@pytest.mark.slow
def test_regions_are_kept_out_of_training():
    splits = Splits.read(build(splits_of(plan_of(splits=TUNED))))
    assert set(splits.lat[splits.rows["tuning"]]) == {54}
    assert "tuning" not in splits.test_splits
    assert all(
        splits.lat[splits.rows[name]].max() <= 50 for name in ("train", "val", "random_test")
    )
    regions = {"hold_out": "north.gpkg", "leave_out": "Africa"}
    without = Splits.read(build(splits_of(plan_of(splits=regions))))
    assert not set(np.concatenate([*without.rows.values()])) & set(splits.rows["geographic_test"])
    with pytest.raises(UserError, match="each name another region"):
        plan_of(splits={"tune_on": "Africa"})
    with pytest.raises(UserError, match=r"splits\.tune_on: holding out Oceania"):
        build(splits_of(plan_of(splits={"tune_on": "Oceania"})))


@pytest.mark.parametrize("seed", range(3))
def test_a_blocked_random_split_divides_no_block(seed):
    splits = Splits.read(build(splits_of(plan_of(splits={"block_km": 700, "seed": seed}))))
    blocks = assign_blocks(splits.lon, splits.lat, 700)
    parts = [set(blocks[splits.rows[name]]) for name in ("train", "val", "random_test")]
    assert sum(map(len, parts)) == len(set.union(*parts)) < len(splits.rows["train"])
    assert len(splits.rows["train"]) > 2 * len(splits.rows["random_test"])


@pytest.mark.slow
def test_every_method_reaches_the_report_without_reading_a_test_label(monkeypatch):
    skip_rendering(monkeypatch)
    monkeypatch.setattr(scores, "MIN_TILES_PER_GROUP", 5)
    tasks = {"covers": OTHER_TASKS["covers"]}
    plan = plan_of(methods=ADDED, splits=TUNED, tasks=tasks, report={"group_by": "cover"})
    build(plan.report)
    content = Content.read(plan.report.settings["settings"], plan.report.input_paths)
    assert set(content.tests["method"]) == set(ADDED)
    assert {"cost", "groups_height"} < {p.stem for p in plan.report.exports}
    table = scores.groups(content, "height")
    *groups, worst = (row[2:] for row in table.rows if row[0] == "Africa (held out)")
    splits = content.results.splits["height"]
    assert sum(int(row[0]) for row in groups) == len(splits.rows["geographic_test"])
    assert len(groups) > 1
    assert worst[1:] == [max(c, key=float) for c in zip(*groups, strict=True)][1:]

    read, rows_read = TileStore.read_labels, set()
    monkeypatch.setattr(
        TileStore, "read_labels", lambda store, rows: (rows_read.update(rows), read(store, rows))[1]
    )
    for method in ADDED:
        predictor, context, _ = prepared(plan, method, "height")
        predicted(
            predictor, Tiles(TileStore(context.job.inputs["tiles"]), splits.rows["geographic_test"])
        )
    assert rows_read == {row for name in ("train", "val") for row in splits.rows[name]}


@pytest.mark.slow
def test_ttt_input_is_ttt_geo_without_the_other_modalities():
    steps = {"min_steps": 2, "step_size": 0.1}
    others = {"kind": "ttt_geo", "without": ["cover", "rain", "location"]}
    plan = plan_of(methods={"ttt_input": steps, "others": others | steps, "ttt_geo": steps})
    errors = [
        Record.read(build(record_of(plan, method))).splits["random_test"]["squared_error"].tolist()
        for method in ("ttt_input", "others", "ttt_geo")
    ]
    assert errors[0] == errors[1] != errors[2]


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["image", "rain"])
def test_fused_does_without_a_modality_that_training_always_had(lost):
    plan = plan_of(tasks=OTHER_TASKS, methods=["fused"])
    fused, _, splits = prepared(plan, "fused", "mean_height")
    source = tiles_of(plan, "mean_height").path
    with changed_store(source, "gaps.nc") as file:
        file[lost][::2] = np.nan
    rows = splits.rows["geographic_test"]
    complete, gaps = (
        predicted(fused, Tiles(TileStore(p), rows)) for p in (source, Path("gaps.nc"))
    )
    labels, changed = TileStore(source).read_labels(rows), rows % 2 == 0
    np.testing.assert_allclose(gaps[~changed], complete[~changed], rtol=1e-6)
    assert np.mean((gaps - labels)[changed] ** 2) < 0.5 * labels[changed].var()


@given(st.integers(0, 999))
def test_a_groups_score_is_that_of_its_tiles_alone(seed):
    generator = np.random.default_rng(seed)
    members, labels = np.arange(12) < 6, generator.normal(size=(12, 1))
    columns = {
        "row": np.arange(12),
        "label": labels,
        "prediction": labels + 2 + 9 * ~members[:, None],
    }
    assert score_group("tile_regression", columns, members) == pytest.approx(2)
    classes = np.column_stack([labels[:, 0] >= labels[0], ~members]).astype(float)
    columns |= {"label": classes, "prediction": np.hstack([labels, labels])}
    assert score_group("multilabel", columns, members) == 1
