"""Figures, tables and the page, for grids of several shapes."""

import re
from pathlib import Path

import pytest
from matplotlib.colors import to_hex

from earthadapt.report.build import FIGURES, TABLES
from earthadapt.report.content import Content
from earthadapt.report.figures import adaptation
from earthadapt.report.figures import scores as budgets
from earthadapt.report.figures import scores as random_vs_geographic
from earthadapt.report.figures import scores as ranks
from earthadapt.report.items import planned
from earthadapt.report.tables.scores import scores as scores_table
from tests.support.tiny import OTHER_TASKS, build, plan_of

TWO_ENCODERS = {"second": {"kind": "cnn", "input": "image", "widths": [8], "strides": [2]}}


def content_of(plan):
    build(plan.report)
    return Content.read(plan.report.settings["settings"], plan.report.input_paths)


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
def test_any_slice_gets_a_whole_self_contained_report(tiny, changes):
    plan = plan_of(**changes)
    settings = content_of(plan).settings
    exports = (path for path in plan.report.exports if path.suffix not in (".rst", ".txt"))
    assert all(path.stat().st_size > 300 for path in exports)
    page = Path("results/tiny/report.html").read_text()
    assert page.count("<figcaption><b>") == len(planned(FIGURES, settings)) + len(
        planned(TABLES, settings)
    )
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
    changes = {"seeds": [1, 2, 3], "encoders": TWO_ENCODERS, "training": {"epochs": 1}}
    changes |= {"budgets": [50, 100], "methods": {"ttt_geo": {"min_steps": 1}}}
    content = content_of(plan_of(**changes))
    values = content.at_top_budget.query(
        "method == 'ft' and encoder == 'cnn' and split == 'random_test'"
    )["value"]
    (row,) = (row for row in scores_table(content).rows if row[:2] == ["Fine-tuning", "cnn"])
    assert (
        row[2].replace("\N{MINUS SIGN}", "-")
        == f"{values.mean():.3f} ± {values.std() / 3**0.5:.3f}"
    )

    field = content.ranks.query("encoder == 'second' and split == 'random_test' and seed == 2")
    scores = content.at_top_budget.query(
        "encoder != 'cnn' and split == 'random_test' and seed == 2"
    )
    assert (
        list(field.sort_values("value")["method"])
        == list(scores.sort_values("value")["method"])[::-1]
    )

    def colours(shown):
        plates = [module.draw(shown) for module in (adaptation, random_vs_geographic, ranks)]
        legends = [
            plate.figure.legends[0] for plate in (*plates, budgets.draw_budgets(shown, "ft"))
        ]
        keys = [key for legend in legends for key in legend.legend_handles]
        return [to_hex(key.get_color()) for key in keys if key.get_label() == "second"]

    (tiny / "wider.yaml").write_text(f"extends: tiny.yaml\nencoders: {TWO_ENCODERS}")
    alone = content_of(plan_of(**changes | {"study": "wider.yaml", "encoders": ["second"]}))
    assert colours(content) == colours(alone) == ["#d55e00"] * 4


@pytest.mark.slow
def test_too_few_pairs_are_called_out_and_users_text_stays_text(tiny):
    text = r"<script>50% & $\undefined$ {{ 7 * 7 }}"
    content_of(
        plan_of(
            description=text, tasks={"height": {"description": text, "label": {"credit": text}}}
        )
    )
    page = Path("results/tiny/report.html").read_text()
    assert "<script>" not in page
    assert page.count(r"&lt;script&gt;50% &amp; $\undefined$ {{ 7") == 3
    assert "n = 1 is too small to reach 0.05" in page
    assert "n = 1 is too small to reach 0.05" in Path("paper/tiny/tables/tests.tex").read_text()
