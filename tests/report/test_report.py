"""Figures, tables and the page, for grids of several shapes."""

import random
import re
from pathlib import Path

import pytest
from matplotlib.colors import to_hex

from earthadapt.report import build as report
from earthadapt.report.figures.adaptation import draw_gains
from earthadapt.report.figures.scores import draw_budgets, draw_random_vs_geographic
from earthadapt.report.items import planned_items
from earthadapt.report.tables.data import modalities
from earthadapt.report.tables.scores import mean_ranks
from earthadapt.report.tables.scores import scores as scores_table
from tests.support.chosen_scores import content_of, write_records
from tests.support.tiny import OTHER_TASKS, build, plan_of

SECOND_ENCODER = {"second": {"kind": "cnn", "input": "image", "widths": [8], "strides": [2]}}


def trained(**changes):
    plan = plan_of(training={"epochs": 1}, **changes)
    for artifact in plan.report_inputs:
        build(artifact)
    return plan


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"encoders": []},
        {"budgets": [5, 50]},
        {"methods": ["ttt"], "tasks": OTHER_TASKS},
        {"comparisons": {"trees": {"methods": ["ft", "mean"], "baseline": "trees"}}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_any_slice_gets_a_whole_self_contained_report(tiny, changes, request):
    if "tasks" not in changes:
        request.getfixturevalue("without_figures_of_tiles")
    plan = trained(**changes)
    build(plan.report)
    settings = plan.report_settings
    exports = (path for path in plan.report.exports if path.suffix not in (".rst", ".txt"))
    assert all(path.stat().st_size > 300 for path in exports)
    page = Path("results/tiny/report.html").read_text()
    figures, tables = (
        planned_items(report.FIGURES, settings),
        planned_items(report.TABLES, settings),
    )
    assert page.count("<figcaption><b>") == len(figures) + len(tables)
    assert {link[:15] for link in re.findall(r'(?:src|href)="([^#"]+)', page)} == {
        "data:image/png;"
    }
    for table in Path("paper/tiny/tables").iterdir():
        if not table.name.startswith(("scores", "tests", "ranks", "budgets", "seeds")):
            continue
        text = table.read_text().replace(r"\\", " ")  # a heading may take several lines
        assert "Mean label" in text, table
        assert "Boosted trees" in text, table


@pytest.mark.slow
def test_tables_and_colours_with_several_seeds_and_encoders(tiny):
    def score_of(run, split):
        return random.Random(f"{run} {split}").random()

    changes = {"seeds": [1, 2, 3], "encoders": SECOND_ENCODER, "budgets": [50, 100]}
    changes["tasks"] = {"height": None, "mean_height": OTHER_TASKS["mean_height"]}
    content = content_of(write_records(plan_of(**changes), score_of))
    scores = content.at_top_budget.query("split == 'random_test'")
    values = scores.query("method == 'ft' and encoder == 'cnn'")["value"]
    (row,) = (row for row in scores_table(content).rows if row[:2] == ["Fine-tuning", "cnn"])
    assert row[2:4] == ["3", f"{values.mean():.3f} ± {values.std() / 3**0.5:.3f}"]

    rivals = scores.query("encoder != 'cnn'").pivot(index="seed", columns="method", values="value")
    expected = rivals.rank(axis=1, ascending=False).mean()[scores["method"].unique()]
    (row,) = (row for row in mean_ranks(content).rows if row[0] == "second")
    assert [cell[:3] for cell in row[1:6]] == [f"{rank:.1f}" for rank in expected]

    def colours(shown):
        figures = draw_gains(shown), draw_random_vs_geographic(shown), draw_budgets(shown, "ft")
        entries = [entry for drawn in figures for entry in drawn.figure.legends[0].legend_handles]
        return [to_hex(entry.get_color()) for entry in entries if entry.get_label() == "second"]

    (tiny / "wider.yaml").write_text(f"extends: tiny.yaml\nencoders: {SECOND_ENCODER}")
    alone = content_of(plan_of(**changes | {"study": "wider.yaml", "encoders": ["second"]}))
    assert colours(content) == colours(alone) == ["#d55e00"] * 3


def test_the_table_of_modalities_has_rows_for_gaps_only_where_there_are_some(tiny):
    content = content_of(trained(encoders=[]))
    summary = content.summaries["height"]
    rows = {tuple(row[:2]): row[2] for row in modalities(content).rows}
    assert (
        rows["image", "missing values (%)"] == f"{100 * summary.missing['image'][1]:.1f}" != "0.0"
    )
    assert rows["image", "tiles without it (%)"] == "0.0"
    assert [row for modality, row in rows if modality in ("rain", "cover")] == ["rain"]
