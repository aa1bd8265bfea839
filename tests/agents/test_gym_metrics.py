"""EO-Gym's metrics and its trajectory format."""

import json
from math import isnan

import pytest

from earthadapt.agents.gym.scoring import estimates, first_at, pass_at, ratios_of, rollout_of
from earthadapt.agents.gym.trajectories import (
    Step,
    final_answer,
    matches,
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
    assert rollout_of(True, steps(called), steps("aab"))[1:5] == expected


def test_parameters_need_the_next_calls_arguments_and_its_output():
    gold = [Step("a", '{"x": 1, "name": "Big  pond"}', '{"n": [2]}')]
    alike = Step("a", '{"NAME": "big pond", "x": 1.0000001}', '{"n": [2.0]}')
    other = alike._replace(output='{"n": [3]}')
    plays = [alike], [other], [other, alike], [alike._replace(arguments='{"x": 1}')]
    assert [rollout_of(True, each, gold).parameters for each in plays] == [1, 0, 0, 0]


def test_tool_metrics_pool_the_rollouts_up_to_the_first_right_one():
    first = [(False, ""), (True, "axb"), (True, "xxxxxx")]
    second = [(False, "ab"), (False, "ba"), (False, "x")]
    questions = [
        ratios_of([rollout_of(right, steps(called), steps("ab")) for right, called in each])
        for each in (first, second)
    ]
    found = estimates(questions)
    expected = {"pass@1": 1 / 3, "first@1": 0, "pass@3": 1 / 2, "any_order": 3 / 5, "exact": 1 / 5}
    expected |= {"in_order": 2 / 5, "illegal_rate": 2 / 8, "no_call_rate": 1 / 5, "efficiency": 2}
    assert {name: found[name].value for name in expected} == pytest.approx(expected)
    assert found["pass@3"] == (0.5, 0, 1)
    assert found == estimates(questions)
    silent = estimates([ratios_of([rollout_of(False, [], steps("a"))])])
    assert isnan(silent["illegal_rate"].value)
    assert isnan(silent["pass@1"].ci_low)


def test_gold_trajectories_score_1_against_themselves():
    gold = read_gold(GOLD).values()
    rights = [matches(final_answer(each.reply), each.gt_answer) for each in gold]
    found = estimates([ratios_of([rollout_of(True, each.steps, each.steps)]) for each in gold])
    assert all(rights)
    assert {found[name] for name in TOOL_METRICS} == {(1, 1, 1)}


def test_the_answer_follows_the_last_mark():
    assert final_answer("Final Answer: 1\nNo. final answer : 2 ") == "2"
    assert final_answer("two") == "two"
    assert matches("** North  East.", "north east")
    assert matches("14400.0", "14400")
    assert not any(matches(each, "5") for each in ("", "-5", ".5", "5 or 6", "nan"))


def test_the_format_survives_a_round_trip_with_keys_that_are_not_ours(tmp_path):
    records = [json.loads(line) | {"note": ["é"]} for line in GOLD.read_text().splitlines()]
    lines = (json.dumps(each, ensure_ascii=False) for each in records)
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
