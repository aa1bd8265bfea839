"""A study's `local_labels`: what is labelled, what is scored, and what is written."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthadapt import load_study
from earthadapt.evaluation import few_shot
from earthadapt.tiles.store import TileStore
from tests.support.tables import write_rows, write_table_study
from tests.support.tiny import OTHER_TASKS, build, plan_of

REGIONS = {"regions": "zone", "group": "place"}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Each zone's yield has an offset, which no model can know."""
    monkeypatch.chdir(tmp_path)
    rows = write_rows(places=90)
    rows["yield"] += rows["zone"].map({"zone 1": -3, "zone 2": 0, "zone 3": 3})
    rows.to_csv("rows.csv", index=False)
    return rows


def study_with(counts, **changes):
    settings = {"counts": counts, "draws": 3}
    methods = {"trees": {"iterations": 10}, **dict.fromkeys(["lp", "ft", "ttt", "ttt_geo"])}
    return write_table_study(
        REGIONS, splits={"folds": 3}, local_labels=settings, methods=methods, **changes
    )


@given(seed=st.integers(0, 999), count=st.integers(3, 30))
def test_no_scored_tile_overlaps_a_labelled_one_or_shares_its_group(seed, count):
    generator = np.random.default_rng(seed)
    groups, (x, y) = generator.integers(20, size=60), generator.uniform(0, 12, (2, 60))
    shapes = shapely.box(x, y, x + 1, y + 1)
    labelled, scored = few_shot.draw_tiles(groups, shapes, count, generator)
    assert len(set(labelled)) == count
    assert not set(groups[labelled]) & set(groups[scored])
    assert not shapely.overlaps(shapes[labelled, None], shapes[scored]).any()


@pytest.mark.slow
def test_the_tables_and_the_report(rows, blank_figures, recording):
    plan = study_with([5, 20, 500], report={"development": ["zone 1"]})
    recording.check_artifacts("few_shot", *map(plan.recipes.few_shot, plan.grid.few_shot_runs))
    build(plan.report)
    table = pd.read_csv("results/table/few_shot.csv")
    assert ",".join(table) == "task,encoder,method,seed,split,labels,before,after,ci_low,ci_high"
    assert set(table["split"]) == {"spatial_cv", "spatial_cv_far"}
    assert (set(table["method"]), set(table["labels"])) == ({"trees", "jt"}, {5, 20})
    assert table.eval("before + 1 < after and ci_low < after < ci_high").all()
    assert (table.groupby(["method", "split"])["before"].nunique() == 1).all()
    details = load_study("table.yaml").few_shot()
    main = details.query("variant == 'corrected' and split == 'spatial_cv' and labels == 20")
    by_region = main.groupby("region")["after"].mean()
    assert by_region[""] == pytest.approx(by_region[["zone 1", "zone 2", "zone 3"]].mean())
    assert by_region["development regions"] == by_region["zone 1"]
    assert set(details["variant"]) == {"corrected", "refitted", "labels_alone"}
    assert details.query("variant == 'refitted' and region == ''").eval("after > before").all()
    assert "Correcting boosted trees takes it from" in Path("results/table/summary.txt").read_text()


@pytest.mark.slow
def test_the_scored_tiles_labels_are_never_read(rows, monkeypatch):
    plan = study_with([8])
    artifacts = [plan.recipes.few_shot(run) for run in plan.grid.few_shot_runs]
    for artifact in artifacts:
        for source in artifact.upstream:
            build(source)
    read, calls = set(), []
    read_labels, predict = TileStore.read_labels, few_shot.Region.predict

    def spy_on_store(store, wanted):
        read.update(wanted.tolist())
        return read_labels(store, wanted)

    def spy_on_region(region, labelled, labels, scored):
        predictions = predict(region, labelled, labels, scored)
        own_rows = region.tiles.rows
        np.testing.assert_allclose(labels[:, 0], rows["yield"][own_rows[labelled]], 1e-6)
        assert read & set(own_rows) <= set(own_rows[labelled])
        assert not set(own_rows[labelled] // 2) & set(own_rows[scored] // 2)  # two rows a place
        calls.append(bool(read & set(own_rows)))
        read.clear()
        return predictions

    monkeypatch.setattr(TileStore, "read_labels", spy_on_store)
    monkeypatch.setattr(few_shot.Region, "predict", spy_on_region)
    for artifact in artifacts:
        read.clear()
        build(artifact)
    assert (len(calls), sum(calls)) == (18, 9)  # only the trees' refit reads the store's labels


@pytest.mark.slow
def test_one_region_with_several_classes_a_tile_and_with_too_few(tiny, blank_figures):
    changes = {"tasks": {"covers": OTHER_TASKS["covers"]}, "methods": ["ft"]}
    plan = plan_of(local_labels={"counts": 10, "draws": 2, "methods": "ft"}, **changes)
    assert "local_labels leaves out height" in " ".join(plan.grid.notes())
    build(plan.report)
    table = pd.read_csv("results/tiny/few_shot.csv")
    assert table["split"].tolist() == ["geographic_test", "geographic_test_far"]
    build(plan_of(local_labels=[100], **changes).report)
    assert pd.read_csv("results/tiny/few_shot.csv").empty
    build(plan_of(local_labels=[], **changes).report)
    assert not Path("results/tiny/few_shot.csv").exists()
