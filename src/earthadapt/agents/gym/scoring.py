"""The job that writes the scores, the runs and the played trajectories."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import isnan
from pathlib import Path
from typing import Any

from earthadapt.agents.episodes import read_episodes
from earthadapt.agents.gym.answers import final_answer, matches
from earthadapt.agents.gym.metrics import Estimate, Rollout, estimates, ratios_of, rollout_of
from earthadapt.agents.gym.played import read_played
from earthadapt.agents.gym.trajectories import read_trajectories, write_trajectories
from earthadapt.agents.study.gym_settings import result_files
from earthadapt.runtime.job import Job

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
