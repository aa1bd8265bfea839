"""EO-Gym's metrics and its trajectory format."""

import json
from math import isnan

import pytest

from earthadapt.agents.gym.scoring import (
    first_at,
    pass_at,
    pool_ratios,
    question_ratios,
    score_rollout,
)
from earthadapt.agents.gym.trajectories import (
    Step,
    answers_match,
    final_answer,
    read_gold,
    write_trajectories,
)
from earthadapt.runtime.errors import UserError
from tests.support.gym import GOLD

TOOL_METRICS = ("any_order", "in_order", "exact", "parameters", "efficiency")


def steps(names):
    return [Step(name, "{}", "error: no" if name == "x" else "1") for name in names]


def test_the_two_definitions_of_pass_at_k_differ():
    right = [False, True, True]
    assert [pass_at(k, right) for k in (1, 2, 3)] == pytest.approx([2 / 3, 1, 1])
    assert [first_at(k, right) for k in (1, 2, 3)] == [0, 1, 1]
    assert pass_at(2, [True, False, False, False]) == 0.5


@pytest.mark.parametrize(
    ("called", "expected"),
    [
        ("aab", (True, True, True, 1)),
        ("axab", (True, True, False, 1)),
        ("baa", (True, False, False, 2 / 3)),
        ("ab", (False, False, False, 2 / 3)),
        ("", (False, False, False, 0)),
    ],
)
def test_calls_are_compared_as_multisets_subsequences_and_sequences(called, expected):
    assert score_rollout(True, steps(called), steps("aab"))[1:5] == expected


def test_parameters_need_the_next_calls_arguments_and_its_output():
    gold = [Step("a", '{"x": 1, "name": "Big  pond"}', '{"n": [2]}')]
    alike = Step("a", '{"NAME": "big pond", "x": 1.0000001}', '{"n": [2.0]}')
    other = alike._replace(output='{"n": [3]}')
    rollouts = [alike], [other], [other, alike], [alike._replace(arguments='{"x": 1}')]
    assert [score_rollout(True, calls, gold).parameters for calls in rollouts] == [1, 0, 0, 0]


def test_tool_metrics_pool_the_rollouts_up_to_the_first_right_one():
    first = [(False, ""), (True, "axb"), (True, "xxxxxx")]
    second = [(False, "ab"), (False, "ba"), (False, "x")]
    questions = [
        question_ratios(
            [score_rollout(right, steps(called), steps("ab")) for right, called in rollouts]
        )
        for rollouts in (first, second)
    ]
    estimates = pool_ratios(questions)
    expected = {"pass@1": 1 / 3, "first@1": 0, "pass@3": 1 / 2, "any_order": 3 / 5, "exact": 1 / 5}
    expected |= {"in_order": 2 / 5, "illegal_rate": 2 / 8, "no_call_rate": 1 / 5, "efficiency": 2}
    assert {name: estimates[name].value for name in expected} == pytest.approx(expected)
    assert estimates["pass@3"] == (0.5, 0, 1)
    assert estimates == pool_ratios(questions)
    silent = pool_ratios([question_ratios([score_rollout(False, [], steps("a"))])])
    assert isnan(silent["illegal_rate"].value)
    assert isnan(silent["pass@1"].ci_low)


def test_gold_trajectories_score_1_against_themselves():
    gold = read_gold(GOLD).values()
    rights = [answers_match(final_answer(q.reply), q.gt_answer) for q in gold]
    estimates = pool_ratios(
        [question_ratios([score_rollout(True, q.steps, q.steps)]) for q in gold]
    )
    assert all(rights)
    assert {estimates[name] for name in TOOL_METRICS} == {(1, 1, 1)}


def test_the_answer_follows_the_last_mark():
    assert final_answer("Final Answer: 1\nNo. final answer : 2 ") == "2"
    assert final_answer("two") == "two"
    assert answers_match("** North  East.", "north east")
    assert answers_match("14400.0", "14400")
    assert not any(answers_match(answer, "5") for answer in ("", "-5", ".5", "5 or 6", "nan"))


def test_the_format_survives_a_round_trip_with_keys_that_are_not_ours(tmp_path):
    records = [json.loads(line) | {"note": ["é"]} for line in GOLD.read_text().splitlines()]
    lines = (json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "in").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    write_trajectories(tmp_path / "out", read_gold(tmp_path / "in").values())
    assert [*map(json.loads, (tmp_path / "out").read_text().splitlines())] == records


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"radar"', '"buildings"', "line 1 has the id"),
        ('"gt_answer"', '"answer"', "gt_answer: Field required"),
        ('"images"', "images", "Invalid JSON"),
        ('"user"', '"system"', "no message of the user"),
        ("get_sar_from_optical", "get_sar", "unknown tool 'get_sar'"),
        ('"tool_call_id": "call_2"', '"tool_call_id": "other"', "no tool message answers"),
        ('"arguments": "{', '"arguments": "', "no JSON object"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, old, new, message):
    first, second, *_ = GOLD.read_text().splitlines()
    (tmp_path / "gold.jsonl").write_text(f"{first}\n{second.replace(old, new)}")
    with pytest.raises(UserError, match=f"gold.jsonl: line 2: .*{message}"):
        read_gold(tmp_path / "gold.jsonl")
