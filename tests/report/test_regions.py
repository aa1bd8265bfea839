"""Scores by region, the answer on the user's own task over several seeds, and the examples."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from sklearn.metrics import r2_score

from earthadapt.evaluation.evaluate import read_training_data
from earthadapt.evaluation.records import ExampleTiles, Record
from earthadapt.report.answer import Answer
from earthadapt.report.figures.data import draw_split_map
from earthadapt.report.figures.examples import draw_examples
from earthadapt.report.figures.regions import draw_regions
from earthadapt.report.findings import compute_findings, format_findings
from earthadapt.report.tables import data, shifts
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.store import TileStore
from tests.support.chosen_scores import content_of, write_records
from tests.support.tables import write_rows, write_table_study
from tests.support.tiny import OTHER_TASKS, build, plan_of, record_of, tiles_of

IN_TURN = {"Maghreb": ["Algeria", "Morocco"], "=Libya <b>": "Libya", "East": "Egypt"}
SCORES = {"mean": 0, "trees": 0.4, "ft": 0.5, "jt": 0.6, "ttt_geo": 0.7}


def in_turn(**changes):
    usual = {
        "tasks": {"height": None, "a": OTHER_TASKS["mean_height"]},
        "splits": {"hold_out": IN_TURN},
        "report": {"development": ["Maghreb", "East"]},
    }
    return plan_of(**usual | changes)


def with_chosen_scores(plan, score_of):
    for artifact in plan.report_inputs:
        if not artifact.slot.startswith(("data/records", "data/examples")):
            build(artifact)
    return content_of(write_records(plan, score_of))


@pytest.mark.slow
def test_each_region_and_each_pool_is_scored_on_its_own_tiles(tiny):
    plan = in_turn()
    content = with_chosen_scores(plan, lambda run, split: SCORES[run.method])
    regions = content.results.splits["a"].regions

    def expected(method, split, *names):
        columns = Record.read(record_of(plan, method).path).splits[split]
        inside = np.isin(regions[columns["row"]], names)
        return r2_score(columns["label"][inside], columns["prediction"][inside])

    table = pd.read_csv("results/tiny/regions.csv")
    assert list(table) == [*pd.read_csv("results/tiny/scores.csv"), "region"]
    assert set(table["region"]) == {"Maghreb", "'=Libya <b>", "East"}
    assert set(table["split"]) == {"random_test", "geographic_test"}
    for row in table.query("metric == 'r2'").itertuples():
        assert row.value == pytest.approx(expected(row.method, row.split, row.region.lstrip("'")))

    scores = shifts.region_scores(content)
    column = scores.columns.index(("", "Joint training"))
    cells = {row[0]: float(row[column].replace("\N{MINUS SIGN}", "-")) for row in scores.rows}
    pooled = expected("jt", "geographic_test", "East", "Maghreb")
    assert list(cells)[:3] == ["East (development)", "Maghreb (development)", "=Libya <b>"]
    assert cells["Development regions"] == pytest.approx(pooled, abs=1e-3)
    assert cells["All regions"] == 0.6

    gain = np.subtract(*(expected(m, "geographic_test", "=Libya <b>") for m in ("ttt_geo", "jt")))
    assert shifts.region_gains(content).rows[2][2:] == [f"+{gain:.3f}", "\N{EN DASH}"]
    text = format_findings(compute_findings(content))
    assert "0.60 in the held-out regions" in text
    assert "is a gain in 3 of 3." in text
    assert f"Outside the development regions, it is +{gain:.3f} (no interval)." in text
    drawn = draw_regions(content)
    assert drawn.figure.axes[2].lines[0].get_ydata()[2] == pytest.approx(gain)
    assert "It takes bootstrap.block_degrees of" in drawn.caption
    legend = [text.get_text() for text in draw_split_map(content).figure.legends[0].texts]
    assert legend == ["In no region", *(f"Held out: {name}" for name in sorted(IN_TURN))]

    # The counts are those of the labels that the jobs read.
    folds = [record_of(plan, "trees").inputs[f"fold {fold}"].input_paths for fold in range(3)]
    learnt = np.mean([len(read_training_data(inputs, 100).train) for inputs in folds])
    train, val, baseline = content.count_labels("a", "geographic_test", 100)
    assert train + val == pytest.approx(baseline) == pytest.approx(learnt)
    assert learnt < content.count_labels("a", "random_test", 100)[2]

    content_of(write_records(in_turn(splits={}, report={}), lambda run, split: 0.5))
    assert not Path("results/tiny/regions.csv").exists()


def test_the_counts_follow_the_validation_tiles_that_networks_get(tiny):
    content = with_chosen_scores(in_turn(splits={}, report={}, budgets=[30, 100]), lambda *_: 0.5)
    val = len(content.results.splits["a"].rows["val"])
    train, budgeted, baseline = content.count_labels("a", "random_test", 30)
    assert budgeted < val
    released = replace(content, settings=replace(content.settings, with_whole_validation=["a"]))
    assert released.count_labels("a", "random_test", 30) == (train, val, baseline)
    assert data.splits(content).rows[1][2] == f"{budgeted:.0f} / {val}"
    assert data.splits(released).rows[1][2] == f"{val}"
    assert "all validation tiles choose" in data.label_counts(released).caption


def test_the_regions_of_a_table_exclude_others_in_turn(tiny):
    write_rows()
    with pytest.raises(UserError, match=r"splits\.hold_out: crop already holds out"):
        write_table_study({"regions": "zone"}, splits={"hold_out": IN_TURN})


def test_a_development_region_must_be_one_of_the_studys(tiny):
    with pytest.raises(UserError, match=r"report\.development.*Did you mean 'Maghreb'"):
        in_turn(report={"development": "Magreb"})


def own_plots(**changes):
    rows = write_rows()
    rows["zone"] = rows["zone"].replace({"zone 1": "Süd, West", "zone 2": "NA"})
    rows.loc[0, "yield"] = np.nan
    rows.to_csv("rows.csv", index=False)
    plan = write_table_study({"regions": "zone"}, splits={"folds": 3}, seeds=[1, 2], **changes)
    first_seed_flatters = {("jt", 1): 0.9, ("jt", 2): 0.1, ("trees", 1): 0.4, ("trees", 2): 0.8}
    return rows, with_chosen_scores(
        plan, lambda r, _: first_seed_flatters.get((r.method, r.seed), 0)
    )


def test_the_regions_of_a_table_keep_their_names(tiny):
    rows, content = own_plots()
    table = pd.read_csv("results/table/regions.csv", keep_default_na=False)
    assert set(table["split"]) == {"spatial_cv"}
    assert set(table["region"]) == set(rows["zone"])
    sizes = {row[0]: int(row[1]) for row in shifts.region_scores(content).rows}
    assert sizes == rows["zone"][1:].value_counts().to_dict() | {"All regions": len(rows) - 1}
    with pytest.raises(UserError, match=r"report\.development: unknown region 'zone 4'"):
        own_plots(report={"development": "zone 4"})


def test_the_opening_table_and_sentences_average_the_seeds(tiny):
    _, content = own_plots()
    table = data.methods(content, "crop")
    assert [(row[0], row[1], row[4]) for row in table.rows[:2]] == [
        ("Boosted trees", "0.600", "2"),
        ("Joint training on mlp", "0.500", "2"),
    ]
    scores = pd.read_csv("results/table/scores.csv").query("method == 'trees' and metric == 'rmse'")
    assert table.rows[0][3] == f"{scores['value'].mean():.3g}"
    _, error, margin, *_ = Answer(content, "crop").sentences()
    assert error.endswith("its R² is 0.60.")
    assert margin.endswith("may be chance: the gain in R² is 0.60, with no interval.")
    assert "more groups under points.group" in format_findings(compute_findings(content))


@pytest.mark.slow
def test_examples_show_labels_and_predictions_and_a_class_keeps_its_colour(tiny):
    plan = plan_of(tasks={"a": OTHER_TASKS["mean_height"]}, methods=["jt"], training={"epochs": 1})
    for artifact in plan.report_inputs:
        build(artifact)
    content = content_of(plan)
    figures = {task: draw_examples(content, task).figure for task in ("height", "a")}
    first, second = (
        {patch.get_label(): to_hex(patch.get_facecolor()) for patch in f.legends[0].legend_handles}
        for f in figures.values()
    )
    assert first == second
    # A task whose tiles lack a class must not pass its colour on to another.
    path = plan.recipes.examples(plan.grid.example_runs[1]).path
    tiles = ExampleTiles.read(path)
    for arrays in (tiles.observed, tiles.reconstructed):
        arrays["cover"] = arrays["cover"].clip(min=2)
    tiles.write(path)
    fewer, every = (draw_examples(content, task).figure.legends[0] for task in ("a", "height"))
    (high,) = fewer.legend_handles
    assert high.get_facecolor() == every.legend_handles[2].get_facecolor()

    maps, numbers = (
        ExampleTiles.read(plan.recipes.examples(run).path) for run in plan.grid.example_runs
    )
    labels = TileStore(tiles_of(plan, "height").path).read_labels(maps.rows)
    np.testing.assert_array_equal(maps.observed["label"], labels)
    assert "prediction\ncnn" in [panel.get_ylabel() for panel in figures["height"].axes]
    record = Record.read(record_of(plan, "jt", "a").path).splits["geographic_test"]
    (index,) = np.flatnonzero(record["row"] == numbers.rows[-1])
    shown = [float(figures["a"].axes[last].texts[0].get_text()) for last in (-9, -1)]
    expected = [record[name][index, 0] for name in ("label", "prediction")]
    assert shown == pytest.approx(expected, rel=0.006)
