"""The sentences that open the report, its summary figure, and its names."""

import re
from dataclasses import replace
from math import nan

import pandas as pd
import pytest
from matplotlib.colors import to_hex

from earthadapt.report.figures import scores
from earthadapt.report.figures.adaptation import draw_gains
from earthadapt.report.figures.shifts import draw_gaps, draw_robustness
from earthadapt.report.findings import compute_findings, format_findings
from earthadapt.report.names import Names
from earthadapt.report.tables.paper import claims_table
from earthadapt.report.tables.scores import mean_ranks
from earthadapt.report.tables.scores import scores as scores_table
from earthadapt.report.tables.shifts import effective_robustness, gap_recovery
from tests.support.chosen_scores import content_of, write_records
from tests.support.tiny import OTHER_TASKS, plan_of

MINUS = "\N{MINUS SIGN}"
TASK = OTHER_TASKS["mean_height"]
AT_HOME = {
    "mean": 0,
    "ridge": 0.8,
    "trees": 0.9,
    "ft": 0.6,
    "jt": 0.7,
    "ttt_geo": 0.75,
    "assimilate": 0.8,
}
ABROAD = {
    "mean": -0.2,
    "ridge": 0.55,
    "trees": 0.45,
    "ft": 0.2,
    "jt": 0.3,
    "ttt_geo": 0.25,
    "assimilate": 0.5,
}


def chosen(run, split):
    return (ABROAD if split == "geographic_test" else AT_HOME).get(run.method, 0)


def study(score_of=chosen, **changes):
    usual = {
        "tasks": {"height": None, "a": TASK},
        "methods": {"assimilate": {}},
        "bootstrap": {"block_degrees": 5},
    }
    return content_of(write_records(plan_of(**usual | changes), score_of))


def sentences(content):
    return compute_findings(content)[0].sentences


def limits(content):
    return format_findings(compute_findings(content)).partition("Limits:")[2]


def rows_of(panel):
    """Return each method's numbers in a panel of the figure `summary`."""
    rows = [label.get_text() for label in panel.get_yticklabels()]
    return [
        (row, *(t.get_text() for t in panel.texts if t.xy[1] == y)) for y, row in enumerate(rows)
    ]


def test_the_fall_the_gains_the_best_and_the_baselines_are_described(tiny):
    content = study()
    fall, loss, gain, best, baseline, scope = sentences(content)
    assert fall == (
        "With joint training, the score falls from 0.70 on random test tiles to 0.30 in Africa, "
        "where it was not trained."
    )
    assert loss.startswith("Test-time training with geographic batches loses 0.050 against joint")
    assert gain.startswith("Assimilation gains 0.200 over joint training in Africa (95% interval")
    # With one task and seed, the interval is the one in tests.csv.
    (test,) = content.tests.query("method == 'assimilate' and split == 'geographic_test'").iloc
    assert f"+{test['ci_low']:.3f} to +{test['ci_high']:.3f})." in gain
    assert gain.endswith("The change on random test tiles is +0.100.")
    assert best == (
        "The best method in Africa is assimilation (0.50), followed by boosted trees (0.45)."
    )
    assert baseline == f"The other baseline there is the mean label ({MINUS}0.20)."
    assert scope.endswith("a mean over 1 task, 1 encoder and 1 seed, with all labels.")
    assert "The study has one seed" in limits(content)
    assert "lacks its control" in limits(content)
    assert {row[2] for row in claims_table(content).rows} <= {
        f"{verdict}, from one seed" for verdict in ("supported", "contradicted", "undecided")
    }
    (panel,) = scores.draw_summary(content).figure.axes
    assert rows_of(panel)[-3:] == [
        ("Assimilation", "0.80", "0.50", "1"),
        ("No network",),
        ("Boosted trees", "0.90", "0.45", "1"),
    ]
    (low, _), (high, _) = panel.collections[-1].get_segments()[0]
    assert low < 0.45 < high


def test_assimilation_stands_beside_its_control(tiny):
    content = study(methods={"assimilate": {}, "ridge": {}})
    gain = sentences(content)[2]
    assert gain.endswith("in Africa, beside its control with no network, ridge regression (0.55).")
    assert "It scores 0.50 in" in gain
    assert "control" not in limits(content)
    methods = [row[0] for row in scores_table(content).rows]
    assert methods[methods.index("Assimilation") + 1] == "Ridge regression"


def test_an_encoder_with_other_runs_is_never_averaged_in(tiny):
    content = study(
        lambda run, split: chosen(run, split) + 0.22 * (run.encoder == "big"),
        encoders={"big": {"kind": "cnn", "input": "image", "methods": ["jt"]}},
    )
    text = " ".join(sentences(content))
    assert "With joint training on cnn, the score falls from 0.70 " in text
    assert "With joint training on big, the score falls from 0.92 " in text
    assert "is joint training on big (0.52), followed by assimilation (0.50)." in text
    rows = rows_of(scores.draw_summary(content).figure.axes[0])
    assert rows[-2:] == [("big",), ("Joint training", "0.92", "0.52", "1")]


def test_no_two_methods_share_a_colour(tiny):
    methods = {f"long_{size}": {"kind": "ttt", "step_size": size} for size in range(1, 9)}
    legend = draw_gaps(study(methods=methods)).figure.legends[0].legend_handles
    assert len({to_hex(entry.get_color()) for entry in legend}) == len(legend) == 13


@pytest.mark.parametrize(
    ("home", "abroad", "share"), [(0.9, 0.5, 0), (0.8, 0.6, 50), (0.1, 0.3, 0), (0.95, 0.35, -50)]
)
def test_recovery_credits_only_the_gain_that_the_random_test_lacks(tiny, home, abroad, share):
    def score_of(run, split):
        if run.method == "assimilate":
            return abroad if split == "geographic_test" else home
        return chosen(run, split) - 0.3 * (run.seed - 1)  # a seed that assimilation lacks

    content = study(score_of, seeds=[1, 2], methods={"assimilate": {"most_seeds": 1}})
    row = gap_recovery(content).set_index("line").loc["Assimilation"]
    assert (row["gap"], row["share"]) == pytest.approx((0.4, share), abs=1e-6)


def test_a_method_with_fewer_seeds_is_compared_on_those_seeds(tiny):
    content = study(
        lambda run, split: chosen(run, split) - 0.2 * (run.seed - 1),
        seeds=[1, 2],
        methods={"assimilate": {"most_seeds": 1}},
    )
    fall, loss, gain, best, *_ = sentences(content)
    assert "from 0.60 on random test tiles to 0.20 in Africa" in fall
    assert "seed" not in loss
    assert re.match(r"Assimilation gains 0\.200 .*; 1 seed\)", gain)
    assert "assimilation (0.50, 1 seed)" in best
    assert "Some methods have one seed" in limits(content)
    rows = rows_of(scores.draw_summary(content).figure.axes[0])
    assert {("Joint training", "0.60", "0.20", "2"), ("Assimilation", "0.80", "0.50", "1")} < set(
        rows
    )
    assert "Mean of 1 to 2 seeds" in scores_table(content).caption


def test_methods_that_differ_in_seeds_are_ranked_by_their_means(tiny):
    def score_of(run, split):
        return {1: 0.4, 2: 0.9}[run.seed] if run.method == "jt" else chosen(run, split)

    table = mean_ranks(study(score_of, seeds=[1, 2], methods={"ft": {"most_seeds": 1}}))
    ranks = dict(zip(table.columns, table.rows[0], strict=True))
    assert ranks["Africa (held out)", "Joint training"] == "1.0"


def test_a_gain_that_depends_on_the_seed_may_be_chance(tiny):
    def score_of(run, split):
        return {1: 0.6, 2: 0.1}[run.seed] if run.method == "assimilate" else chosen(run, split)

    gain = sentences(study(score_of, seeds=[1, 2]))[2]
    assert gain.startswith("Assimilation gains 0.050")
    assert "), which may be chance." in gain


def test_too_few_blocks_give_no_interval(tiny):
    content = study(bootstrap={"block_degrees": 90})
    assert "gains 0.200 over joint training in Africa (no interval)." in sentences(content)[2]
    assert content.tests["ci_low"].isna().all()
    assert {row[2] for row in claims_table(content).rows} == {"undecided, from one seed"}
    for text in (limits(content), claims_table(content).caption, draw_gains(content).caption):
        assert "no interval on random test tiles or in Africa, because" in text
        assert "It takes bootstrap.block_degrees of 5." in text


def test_baselines_alone_without_a_held_out_region(tiny):
    content = study(encoders=[], splits={"hold_out": "none"})
    assert sentences(content)[:2] == [
        "With boosted trees, the score is 0.90 on random test tiles.",
        "The best method on random test tiles is boosted trees (0.90), followed by the mean "
        "label (0.00).",
    ]
    assert not scores.draw_summary.when(content.settings)


@pytest.mark.slow
def test_undefined_scores_are_left_out_and_metrics_are_kept_apart(tiny):
    def score_of(run, split):
        is_undefined = run.task == "c" or (run.task, run.method) == ("b", "assimilate")
        return nan if is_undefined else chosen(run, split)

    content = study(score_of, tasks={"height": None, "a": TASK, "b": TASK, "c": TASK})
    assert "of those with every task, is boosted trees (0.45)" in sentences(content)[3]
    assert sentences(content)[-1] == "Left out for want of a score: c."
    assert "nan" not in " ".join(sentences(content))
    content.metrics["b"] = "map"
    assert [finding.title for finding in compute_findings(content)] == ["a, c", "b", "Limits"]
    panels = scores.draw_summary(content).figure.axes
    assert [panel.get_xlabel() for panel in panels] == ["R²: a, c", "mAP: b"]


def test_a_study_without_any_score_says_so(tiny):
    content = study(lambda run, split: nan)
    assert sentences(content) == ["No run has a score in Africa."]
    assert rows_of(scores.draw_summary(content).figure.axes[0])[0][0] == "No score"


def test_the_shifts_that_cost_most_are_described(tiny):
    content, costs = study(), {"s1": 0.1, "s2": 0.4, "s3": -0.1, "s4": 0.2}
    home = content.all_scores.query("split == 'random_test'")
    shifted = [home.assign(split=name, value=home["value"] - cost) for name, cost in costs.items()]
    scores = pd.concat([content.all_scores, *shifted])
    content = replace(content, settings=replace(content.settings, shifts=dict.fromkeys(costs, "")))
    vars(content)["all_scores"] = scores
    mentioned = re.findall(
        r"from 0\.70 to (\S+) under the shift “(\w+)”", " ".join(sentences(content))
    )
    assert mentioned == [("0.30", "s2"), ("0.50", "s4"), ("0.60", "s1")]


def test_two_tasks_of_one_name_stay_apart(tiny):
    content = study(
        tasks={"height": None, "a": TASK, "b": TASK}, report={"names": {"a": "Same", "b": "Same"}}
    )
    titles = [title for title, _ in scores_table(content).groups]
    assert titles == ["", "Same (a) (R²)", "Same (b) (R²)"]


@pytest.mark.parametrize(
    ("changes", "method", "expected"),
    [
        ({}, "jt", "Joint training"),
        ({"methods": {"my_FT": {"kind": "ft"}}}, "my_FT", "my FT"),
        ({"methods": {"ft": {"kind": "lp"}}}, "ft", "ft"),
        ({"report": {"names": {"jt": "Ours"}}}, "jt", "Ours"),
        (
            {"tasks": {"trees": TASK}, "report": {"names": {"trees": "Oaks"}}},
            "trees",
            "Boosted trees",
        ),
        (
            {"methods": {"weights": {"kind": "ft"}}, "report": {"names": {"weights": "W"}}},
            "weights",
            "W",
        ),
    ],
)
def test_the_names_of_methods(tiny, changes, method, expected):
    names = Names(plan_of(**changes).report_settings)
    assert names.method(method) == expected
    assert names.identifiers([])["Methods"].get(expected, expected) == method


def test_names_change_no_key_but_the_reports(tiny):
    plain, named = plan_of(), plan_of(report={"names": {"height": "Tree height"}})
    assert named.scores.key == plain.scores.key
    assert named.report.key != plain.report.key


def test_only_methods_with_enough_encoders_get_a_panel_and_effective_robustness(tiny):
    only_ft = {"kind": "cnn", "input": "image", "methods": ["ft"]}
    content = study(
        lambda run, split: chosen(run, split) - 0.1 * (run.task == "b") - len(run.encoder) / 100,
        tasks={"height": None, "a": TASK, "b": TASK},
        encoders={"other": only_ft, "another": only_ft},
    )
    assert [panel.get_title() for panel in draw_robustness(content).figure.axes] == ["Fine-tuning"]
    assert [row[0] for row in effective_robustness(content).rows] == ["Fine-tuning"] * 3
    ranks = {row[0]: row[1:] for row in mean_ranks(content).rows}
    assert ranks["other"][:3] == ["3.0 ± 0.0", "1.0 ± 0.0", "2.0 ± 0.0"]  # mean, trees, ft


def test_what_would_say_nothing_is_left_out(tiny):
    def files(**changes):
        return {f"{path.parent.name}/{path.stem}" for path in plan_of(**changes).report.exports}

    cnn = {"kind": "cnn", "input": "image"}
    comparisons = {"figures/robustness", "figures/relative_gains", "tables/effective_robustness"}
    assert not comparisons & files(encoders={"b": cnn})
    assert comparisons < files(encoders={"b": cnn, "c": cnn})
    on_shifts = {"figures/shift_gaps", "tables/budgets_height"}
    assert not on_shifts & files()
    assert on_shifts < files(shifts={"coarse": {"kind": "scale", "coarsen": {"image": 8}}})
