"""robustness.csv, and the figures and tables about shifts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.evaluation.results import fit_line, line_band, robustness
from earthadapt.evaluation.settings import Gap
from earthadapt.report.content import Content
from earthadapt.report.tables import shifts
from tests.support.tiny import OTHER_TASKS, build, plan_of

COLUMNS = ["task", "encoder", "method", "budget", "seed", "split", "metric", "value"]
SCALE = Gap("scale", "t", "t", "random_test", "coarse", "accuracy")


def scores_of(inside, outside, method="ft", split="coarse"):
    """Two seeds around each mean, and rows that must not count."""
    rows = []
    for number, pair in enumerate(zip(inside, outside, strict=True)):
        for name, value in zip(("random_test", split), pair, strict=True):
            run = "t", f"e{number}", method
            rows += [(*run, 100, seed, name, "accuracy", value + seed / 10) for seed in (-1, 1)]
            rows += [(*run, 5, 1, name, "accuracy", 9.0), (*run, 100, 1, name, "f1", 9.0)]
    return pd.DataFrame(rows, columns=COLUMNS)


def test_the_worked_example():
    inside, outside = np.array([0.6, 0.7, 0.8]), np.array([0.40, 0.55, 0.55])
    assert fit_line(inside, outside) == pytest.approx((0.75, -0.025))
    table = robustness(scores_of(inside, outside), [SCALE])
    assert table["id"].tolist() == pytest.approx(inside)
    assert table["gap"].tolist() == pytest.approx([0.2, 0.15, 0.25])
    assert table["effective_robustness"].tolist() == pytest.approx([-0.025, 0.05, -0.025])


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(3, 8))
def test_each_kind_and_method_has_its_own_line(seed, count):
    inside, *outsides = np.random.default_rng(seed).random((4, count))
    cases = [("scale", "ft", "coarse"), ("scale", "lp", "coarse"), ("sensor", "ft", "radar")]
    parts = [scores_of(inside, ood, *case[1:]) for ood, case in zip(outsides, cases, strict=True)]
    parts.append(scores_of(inside, inside, "lp", "radar"))
    gaps = [SCALE, SCALE._replace(shift="sensor", outside="radar")]
    table = robustness(pd.concat(parts), gaps).groupby(["shift", "method"])
    for outside, case in zip(outsides, cases, strict=True):
        expected = outside - np.polyval(np.polyfit(inside, outside, 1), inside)
        actual = table.get_group(case[:2])["effective_robustness"]
        assert actual.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("inside", [[0.6, 0.7], [0.6, 0.7, np.nan], [0.5, 0.5, 0.5]])
def test_there_is_no_line_through_two_points_or_one_score(inside):
    table = robustness(scores_of(inside, [0.1, 0.3, 0.4][: len(inside)]), [SCALE])
    assert len(table) == len(inside)
    assert table["effective_robustness"].isna().all()


def test_the_band_has_the_width_of_the_lines_standard_error_and_repeats():
    generator = np.random.default_rng(0)
    inside = generator.random(400)
    outside, at = inside + generator.normal(0, 0.1, 400), np.array([inside.mean()])
    (low,), (high,) = band = line_band(inside, outside, at)
    assert high - low == pytest.approx(2 * 1.96 * 0.1 / 20, rel=0.15)
    assert low < outside.mean() < high
    assert np.array_equal(band, line_band(inside, outside, at))


@pytest.mark.slow
def test_the_file_follows_from_the_scores_and_the_report_shows_it(tiny, without_figures_of_tiles):
    named = {
        "coarse": {"kind": "scale", "coarsen": {"image": 8}},
        "swapped": {"kind": "sensor", "bands": {"image": {"red": "green", "green": "red"}}},
        "blind": {"kind": "sensor", "tasks": "covers", "bands": {"image": {"red": "none"}}},
    }
    named["blind"] |= {"metric": "f1_micro", "description": "<b>No red"}
    adapting = {"ft": None, "ttt_geo": {"min_steps": 1, "max_steps": 1, "step_size": 0.3}}
    plan = plan_of(shifts=named, tasks=OTHER_TASKS, methods=adapting)
    build(plan.report)
    path = Path("results/tiny/robustness.csv")
    assert path.read_text().startswith(
        "shift,task,encoder,method,id,ood,gap,effective_robustness\n"
    )
    table = pd.read_csv(path).set_index(["shift", "task", "method"]).sort_index()
    scores = pd.read_csv("results/tiny/scores.csv").set_index(["task", "method", "metric", "split"])
    for shift, title, metric, split in [
        ("geographic", "height", "r2", "geographic_test"),
        ("scale", "mean_height", "r2", "coarse"),
        ("sensor", "covers:swapped", "map", "swapped"),
        ("sensor", "covers:blind", "f1_micro", "blind"),
    ]:
        task_scores = scores["value"].sort_index()[title.partition(":")[0], "jt", metric]
        actual = table.loc[(shift, title, "jt"), ["id", "ood"]].tolist()
        assert actual == pytest.approx([task_scores["random_test"], task_scores[split]])
    assert table.loc["sensor", "height", "jt"]["gap"] > 0.5
    assert set(pd.read_csv("results/tiny/tests.csv")["split"]) > set(named)

    content = Content.read(plan.report.settings["settings"], plan.report.input_paths)
    shares = shifts.gap_recovery(content).set_index(["shift", "task"])["share"]
    start, adapted = (table.loc["sensor", "height", method] for method in ("jt", "ttt_geo"))
    gains = adapted[["id", "ood"]] - start[["id", "ood"]]
    expected = 100 * (gains["ood"] - max(gains["id"], 0)) / start["gap"]
    assert shares["sensor", "height"] == pytest.approx(expected, rel=1e-4)
    assert expected != 0
    page = Path("results/tiny/report.html").read_text()
    for name in ("robustness", "shift_gaps", "table-recovery"):
        assert f'<figure id="{name}">' in page
    assert "&lt;b&gt;No red" in page

    build(plan_of(splits={"hold_out": "none"}, encoders=[]).scores)
    assert not path.exists()
