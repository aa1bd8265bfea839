"""The sentences that open the report, its summary figure, and its names."""

import re
from dataclasses import replace
from math import nan

import pandas as pd
import pytest

from earthadapt.report.content import Names
from earthadapt.report.figures import scores
from earthadapt.report.figures.shifts import draw_robustness
from earthadapt.report.findings import compute_findings, format_findings
from earthadapt.report.tables.scores import mean_ranks
from earthadapt.report.tables.scores import scores as scores_table
from earthadapt.report.tables.shifts import effective_robustness
from tests.support.chosen_scores import content_of, write_records
from tests.support.tiny import OTHER_TASKS, plan_of

MINUS = "\N{MINUS SIGN}"
TASK = OTHER_TASKS["mean_height"]
AT_HOME = {"mean": 0, "trees": 0.9, "ft": 0.6, "jt": 0.7, "ttt_geo": 0.75, "assimilate": 0.8}
ABROAD = {"mean": -0.2, "trees": 0.45, "ft": 0.2, "jt": 0.3, "ttt_geo": 0.25, "assimilate": 0.5}


def chosen(run, split):
    return (ABROAD if split == "geographic_test" else AT_HOME)[run.method]


def study(score_of=chosen, **changes):
    usual = {
        "tasks": {"height": None, "a": TASK},
        "methods": {"assimilate": {}},
        "bootstrap": {"block_degrees": 5},
    }
    return content_of(write_records(plan_of(**usual | changes), score_of))


def sentences(content):
    return format_findings(compute_findings(content)).splitlines()


def bars(drawn):
    return [round(bar.get_width(), 3) for bar in drawn.figure.axes[0].patches]


def test_the_fall_the_gains_the_best_and_the_baselines_are_described(tiny):
    content = study()
    fall, loss, gain, best, baseline, scope = sentences(content)
    assert fall == (
        "With joint training, the score falls from 0.70 on random test tiles to 0.30 in Africa, "
        "which was held out."
    )
    assert loss.startswith("Test-time training with geographic batches loses 0.050 against joint")
    assert gain.startswith("Assimilation gains 0.200 over joint training in Africa (95% interval")
    # With one task and seed, the interval is the one in tests.csv.
    (test,) = content.tests.query("method == 'assimilate' and split == 'geographic_test'").iloc
    assert gain.endswith(f"+{test['ci_low']:.3f} to +{test['ci_high']:.3f}).")
    assert best == (
        "The best method in Africa is assimilation (0.50), followed by boosted trees (0.45)."
    )
    assert baseline == f"The other baseline there is the mean label ({MINUS}0.20)."
    assert scope.endswith("a mean over 1 task, 1 encoder and 1 seed, with all labels.")
    assert bars(scores.draw_summary(content)) == [0.7, 0.75, 0.8, 0.9, 0.3, 0.25, 0.5, 0.45]


def test_a_method_with_fewer_seeds_is_compared_on_those_seeds(tiny):
    content = study(
        lambda run, split: chosen(run, split) - 0.2 * (run.seed - 1),
        seeds=[1, 2],
        methods={"assimilate": {"most_seeds": 1}},
    )
    fall, loss, gain, best, *_ = sentences(content)
    assert "from 0.60 on random test tiles to 0.20 in Africa" in fall
    assert "seed" not in loss
    assert re.match(r"Assimilation gains 0\.200 .*over 1 task, 1 encoder and 1 seed\)", gain)
    assert "assimilation (0.50, over 1 task, 1 encoder and 1 seed)" in best
    drawn = scores.draw_summary(content)
    assert bars(drawn)[4:] == [0.3, 0.25, 0.5, 0.45]
    assert "1 random seed" in drawn.figure.get_supxlabel()
    assert "seeds that all of them share" in drawn.caption


def test_a_gain_that_depends_on_the_seed_may_be_chance(tiny):
    def score_of(run, split):
        return {1: 0.6, 2: 0.1}[run.seed] if run.method == "assimilate" else chosen(run, split)

    gain = sentences(study(score_of, seeds=[1, 2]))[2]
    assert gain.startswith("Assimilation gains 0.050")
    assert gain.endswith("which may be chance.")


def test_too_few_blocks_give_no_interval(tiny):
    gain = sentences(study(bootstrap={"block_degrees": 90}))[2]
    assert gain == "Assimilation gains 0.200 over joint training in Africa."


def test_baselines_alone_without_a_held_out_region(tiny):
    content = study(encoders=[], splits={"hold_out": "none"})
    assert sentences(content)[:2] == [
        "With boosted trees, the score is 0.90 on random test tiles.",
        "The best method on random test tiles is boosted trees (0.90), followed by the mean "
        "label (0.00).",
    ]
    assert not scores.draw_summary.when(content.settings)


@pytest.mark.slow
def test_undefined_scores_are_left_out_and_metrics_may_differ(tiny):
    def score_of(run, split):
        is_undefined = run.task == "c" or (run.task, run.method) == ("b", "assimilate")
        return nan if is_undefined else chosen(run, split)

    content = study(score_of, tasks={"height": None, "a": TASK, "b": TASK, "c": TASK})
    assert "of those with every task, is boosted trees (0.45)" in sentences(content)[3]
    assert sentences(content)[-1] == "Left out for want of a score: c."
    assert "nan" not in " ".join(sentences(content))
    content.metrics["b"] = "map"
    assert "(R²) or mean average precision, by task" in sentences(content)[-2]


def test_a_study_without_any_score_says_so(tiny):
    content = study(lambda run, split: nan)
    assert sentences(content) == ["No run has a score in Africa."]
    assert "No run of joint training has a score" in scores.draw_summary(content).caption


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
