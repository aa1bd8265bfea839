"""Pass@k and the tool-use metrics.

The job that writes the scores, the runs and the played trajectories.
"""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import comb, isclose, isnan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from earthadapt.agents.gym.released import FOLDERS
from earthadapt.agents.gym.trajectories import (
    Step,
    decoded,
    final_answer,
    matches,
    read_played,
    read_trajectories,
    write_trajectories,
)
from earthadapt.agents.jsonl import read_episodes
from earthadapt.agents.study.gym_settings import result_files
from earthadapt.evaluation.metrics import block_weights, percentile_interval
from earthadapt.runtime.job import Job

TOLERANCE = 1e-6
RESAMPLES = 2000
RANDOM_ENDING = re.compile(r"_[0-9a-f]{8,}(?=\.[a-zA-Z0-9]+$)")
Ratio = tuple[float, float]  # a question's part of a numerator and of a denominator


class Rollout(NamedTuple):
    right: bool
    any_order: bool
    in_order: bool
    exact: bool
    parameters: float
    calls: int
    illegal_calls: int
    gold_calls: int


class Estimate(NamedTuple):
    value: float
    ci_low: float
    ci_high: float


def pass_at(k: int, right: Sequence[bool]) -> float:
    """The paper's definition: the chance that k rollouts, drawn from these, hold a right one."""
    return 1 - comb(len(right) - sum(right), k) / comb(len(right), k)


def first_at(k: int, right: Sequence[bool]) -> float:
    """The released code's definition: whether one of the first k is right."""
    return float(any(right[:k]))


def rollout_of(right: bool, played: Sequence[Step], gold: Sequence[Step]) -> Rollout:
    called, wanted = [step.name for step in played], [step.name for step in gold]
    remaining = iter(called)
    return Rollout(
        right,
        any_order=Counter(wanted) <= Counter(called),
        in_order=all(name in remaining for name in wanted),
        exact=called == wanted,
        parameters=_matched_steps(played, gold) / len(gold) if gold else 1.0,
        calls=len(played),
        illegal_calls=sum(_is_illegal(step.output) for step in played),
        gold_calls=len(gold),
    )


def ratios_of(rollouts: Sequence[Rollout]) -> dict[str, Ratio]:
    """Return one question's ratios. Tool metrics take its rollouts up to the first right one."""
    right, ks = [each.right for each in rollouts], range(1, len(rollouts) + 1)
    used = rollouts[: right.index(True) + 1] if any(right) else rollouts
    calls = sum(each.calls for each in used)
    return {
        **{f"pass@{k}": (pass_at(k, right), 1) for k in ks},
        **{f"first@{k}": (first_at(k, right), 1) for k in ks},
        **{
            name: (sum(getattr(each, name) for each in used), len(used))
            for name in ("any_order", "in_order", "exact", "parameters")
        },
        "illegal_rate": (sum(each.illegal_calls for each in used), calls),
        "no_call_rate": (sum(not each.calls for each in used), len(used)),
        "efficiency": (calls, rollouts[0].gold_calls),
    }


def estimates(questions: Sequence[Mapping[str, Ratio]]) -> dict[str, Estimate]:
    """Pool each ratio, with a 95% interval over questions. A ratio of nothing is NaN."""
    count = len(questions)
    weights = np.concatenate([*block_weights(np.arange(count), RESAMPLES, seed=0)])
    found = {}
    for name in questions[0]:
        parts = np.array([question[name] for question in questions], dtype=float)
        (above, below), drawn = parts.sum(axis=0), weights @ parts
        drawn = drawn[drawn[:, 1] > 0]
        bounds = percentile_interval(drawn[:, 0] / drawn[:, 1]) if count > 1 else (np.nan, np.nan)
        found[name] = Estimate(float(above / below) if below else np.nan, *bounds)
    return found


def _matched_steps(played: Sequence[Step], gold: Sequence[Step]) -> int:
    matched, remaining = 0, list(played)
    for step in gold:
        names = [each.name for each in remaining]
        if step.name in names:
            place = names.index(step.name)
            pairs = zip(step[1:], remaining[place][1:], strict=True)
            matched += all(_same(decoded(a or ""), decoded(b or "")) for a, b in pairs)
            del remaining[: place + 1]
    return matched


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = ({key.strip().lower(): each[key] for key in each} for each in (a, b))
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, str) and isinstance(b, str):
        return _plain(a) == _plain(b)
    try:
        return a == b or isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except (TypeError, OverflowError):
        return False


def _plain(text: str) -> list[str]:
    """A path counts from the benchmark's folder on, and without the random ending of a new file."""
    if "/" in text:
        path = re.sub(r"^https?://[^/]*([^?#]*).*", r"\1", text.strip().replace("\\", "/"))
        start = next((path.index(f"{name}/") for name in FOLDERS if f"{name}/" in path), 0)
        text = RANDOM_ENDING.sub("_", re.sub("/+", "/", path[start:]))
    return text.lower().split()


def _is_illegal(output: str | None) -> bool:
    text = (output or "").strip()
    value = decoded(text)
    failed = isinstance(value, dict) and bool(value.get("error"))
    return failed or not text or text.lower().startswith("error")


DIGITS = 6


def write_scores(job: Job, study: str, agents: Sequence[str]) -> None:
    gold = read_trajectories(job.inputs["trajectories"]).values()
    scores: list[tuple[Any, ...]] = []
    runs, trajectories = [], []
    for agent in agents:
        judged = job.inputs.get(f"{agent} judged")
        verdicts = {
            (e["id"], e["rollout"]): e["right"] for e in (judged and read_episodes(judged)) or ()
        }
        by_question = defaultdict(list)
        for question, number, played in read_played(job.inputs[f"{agent} played"], gold):
            answer = final_answer(played.reply)
            right = verdicts.get((question.id, number), matches(answer, question.gt_answer))
            rollout = rollout_of(right, played.steps, question.steps)
            by_question[question.id].append(rollout)
            runs.append((agent, question.id, question.EO_task, number, answer, *rollout))
            notes = {"agent": agent, "question_id": question.id, "rollout": number, "right": right}
            own_id = f"{agent}/{question.id}/{number}"
            trajectories.append(played.model_copy(update={"id": own_id, **notes}))
        found = estimates([*map(ratios_of, by_question.values())])
        scores += [(agent, metric, *estimate) for metric, estimate in found.items()]
    scores_file, runs_file, trajectories_file = map(job.staged, result_files(study))
    _write_table(scores_file, ("agent", "metric", *Estimate._fields), scores)
    _write_table(
        runs_file, ("agent", "question", "task", "rollout", "answer", *Rollout._fields), runs
    )
    write_trajectories(trajectories_file, trajectories)


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        cells = ([*map(_cell, row)] for row in rows)
        csv.writer(file, lineterminator="\n").writerows([header, *cells])


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if isnan(value) else round(value, DIGITS)
    return int(value) if isinstance(value, bool) else value
