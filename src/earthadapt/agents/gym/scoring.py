"""EO-Gym's metrics, and the job that writes them with each rollout's verdict and trajectory.

Every metric is a ratio. Each question adds to its numerator and its denominator, and the interval
comes from a bootstrap over questions. docs/eogym.md defines the metrics.
"""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import comb, isclose, isnan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from earthadapt.agents.gym import trajectories
from earthadapt.agents.gym.trajectories import Step, parse_json
from earthadapt.agents.jsonl import read_episodes
from earthadapt.agents.study.gym_settings import IMAGE_FOLDERS, gym_files
from earthadapt.evaluation.metrics import block_weights, percentile_interval
from earthadapt.runtime.job import Job

TOLERANCE = 1e-6
RESAMPLES = 2000
CSV_DECIMALS = 6
TOOL_METRICS = ("any_order", "in_order", "exact", "parameters")
RANDOM_ENDING = re.compile(r"_[0-9a-f]{8,}(?=\.[a-zA-Z0-9]+$)")
Ratio = tuple[float, float]  # what one question adds to a numerator and to a denominator


class Rollout(NamedTuple):
    """The scores of one rollout. The fields are columns of eogym_runs.csv."""

    right: bool
    any_order: bool
    in_order: bool
    exact: bool
    parameters: float
    calls: int
    illegal_calls: int
    gold_calls: int


class Estimate(NamedTuple):
    """A metric with its 95% interval. The fields are columns of eogym.csv."""

    value: float
    ci_low: float
    ci_high: float


def write_scores(job: Job, study: str, agents: Sequence[str]) -> None:
    """Score the agents' episodes, and write eogym.csv, eogym_runs.csv and their trajectories."""
    scores: list[tuple[Any, ...]] = []
    runs, exported = [], []
    for agent in agents:
        judged = job.inputs.get(f"{agent} judged")
        judged_episodes = read_episodes(judged) if judged else []
        verdicts = {(line["id"], line["rollout"]): line["right"] for line in judged_episodes}
        by_question = defaultdict(list)
        files = job.inputs[f"{agent} played"], job.inputs["trajectories"]
        for gold, number, trajectory in trajectories.read_rollouts(*files):
            answer = trajectories.final_answer(trajectory.reply)
            matches = trajectories.answers_match(answer, gold.gt_answer)
            right = verdicts.get((gold.id, number), matches)
            rollout = score_rollout(right, trajectory.steps, gold.steps)
            by_question[gold.id].append(rollout)
            runs.append((agent, gold.id, gold.EO_task, number, answer, *rollout))
            extra = {"agent": agent, "question_id": gold.id, "rollout": number, "right": right}
            rollout_id = f"{agent}/{gold.id}/{number}"
            exported.append(trajectory.model_copy(update={"id": rollout_id, **extra}))
        estimates = pool_ratios([question_ratios(rollouts) for rollouts in by_question.values()])
        scores += [(agent, metric, *estimate) for metric, estimate in estimates.items()]
    scores_file, runs_file, trajectories_file = map(job.staged, gym_files(study))
    _write_table(scores_file, ("agent", "metric", *Estimate._fields), scores)
    run_columns = ("agent", "question", "task", "rollout", "answer", *Rollout._fields)
    _write_table(runs_file, run_columns, runs)
    trajectories.write_trajectories(trajectories_file, exported)


def pass_at(k: int, right: Sequence[bool]) -> float:
    """The paper's definition: the chance that k rollouts, drawn from these, hold a right one."""
    return 1 - comb(len(right) - sum(right), k) / comb(len(right), k)


def first_at(k: int, right: Sequence[bool]) -> float:
    """The released code's definition: whether one of the first k is right."""
    return float(any(right[:k]))


def score_rollout(right: bool, steps: Sequence[Step], gold: Sequence[Step]) -> Rollout:
    """Compare a rollout's tool calls with the gold ones."""
    called, expected = [step.name for step in steps], [step.name for step in gold]
    remaining = iter(called)
    return Rollout(
        right,
        any_order=Counter(expected) <= Counter(called),
        in_order=all(name in remaining for name in expected),  # `in` consumes the iterator
        exact=called == expected,
        parameters=_count_matching_steps(steps, gold) / len(gold) if gold else 1.0,
        calls=len(steps),
        illegal_calls=sum(_is_illegal(step.output) for step in steps),
        gold_calls=len(gold),
    )


def question_ratios(rollouts: Sequence[Rollout]) -> dict[str, Ratio]:
    """Return one question's ratios. Tool metrics take its rollouts up to the first right one."""
    right = [rollout.right for rollout in rollouts]
    ratios: dict[str, Ratio] = {}
    for name, metric in (("pass", pass_at), ("first", first_at)):
        ratios |= {f"{name}@{k}": (metric(k, right), 1) for k in range(1, len(right) + 1)}
    used = rollouts[: right.index(True) + 1] if any(right) else rollouts
    for name in TOOL_METRICS:
        ratios[name] = sum(getattr(rollout, name) for rollout in used), len(used)
    calls = sum(rollout.calls for rollout in used)
    ratios["illegal_rate"] = sum(rollout.illegal_calls for rollout in used), calls
    ratios["no_call_rate"] = sum(not rollout.calls for rollout in used), len(used)
    ratios["efficiency"] = calls, rollouts[0].gold_calls
    return ratios


def pool_ratios(questions: Sequence[Mapping[str, Ratio]]) -> dict[str, Estimate]:
    """Pool each ratio over the questions, with a 95% interval. A zero denominator gives NaN."""
    count = len(questions)
    weights = np.concatenate(list(block_weights(np.arange(count), RESAMPLES, seed=0)))
    estimates = {}
    for name in questions[0]:
        ratios = np.array([question[name] for question in questions], dtype=float)
        numerator, denominator = ratios.sum(axis=0)
        draws = weights @ ratios
        draws = draws[draws[:, 1] > 0]
        bounds = percentile_interval(draws[:, 0] / draws[:, 1]) if count > 1 else (np.nan, np.nan)
        value = float(numerator / denominator) if denominator else np.nan
        estimates[name] = Estimate(value, *bounds)
    return estimates


def _count_matching_steps(steps: Sequence[Step], gold: Sequence[Step]) -> int:
    """Count the gold steps whose next call of the same tool has their arguments and output."""
    matching = 0
    remaining = list(steps)
    for step in gold:
        names = [call.name for call in remaining]
        if step.name in names:
            index = names.index(step.name)
            call = remaining[index]
            pairs = (step.arguments, call.arguments), (step.output, call.output)
            matching += all(_is_same(parse_json(a or ""), parse_json(b or "")) for a, b in pairs)
            del remaining[: index + 1]
    return matching


def _is_same(a: Any, b: Any) -> bool:
    """Compare two JSON values, apart from case, spacing and rounding."""
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = ({key.strip().lower(): side[key] for key in side} for side in (a, b))
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, str) and isinstance(b, str):
        return _normalise_text(a) == _normalise_text(b)
    try:
        return a == b or isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except (TypeError, OverflowError):
        return False


def _normalise_text(text: str) -> list[str]:
    """Return a text's words. A path loses its leading folders and a new file's random ending."""
    if "/" in text:
        path = re.sub(r"^https?://[^/]*([^?#]*).*", r"\1", text.strip().replace("\\", "/"))
        start = next((path.index(f"{name}/") for name in IMAGE_FOLDERS if f"{name}/" in path), 0)
        text = RANDOM_ENDING.sub("_", re.sub("/+", "/", path[start:]))
    return text.lower().split()


def _is_illegal(output: str | None) -> bool:
    text = (output or "").strip()
    value = parse_json(text)
    failed = isinstance(value, dict) and bool(value.get("error"))
    return failed or not text or text.lower().startswith("error")


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        cells = (map(_cell, row) for row in rows)
        csv.writer(file, lineterminator="\n").writerows([header, *cells])


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if isnan(value) else round(value, CSV_DECIMALS)
    return int(value) if isinstance(value, bool) else value
