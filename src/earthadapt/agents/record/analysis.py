"""The job that scores a study's EarthRecord episodes, and writes its tables.

A run is one answer to one question. `Analysis` turns the runs into pass^k and the other metrics,
and into the cases of the controls, which show whether an answer came from the record.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import nan
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from earthadapt.agents.jsonl import read_episodes
from earthadapt.agents.record import scoring
from earthadapt.agents.record.questions import (
    INSUFFICIENT,
    ORIGINAL,
    Question,
    Reference,
    is_number,
    read_references,
)
from earthadapt.agents.study.record_settings import record_files
from earthadapt.evaluation.metrics import block_weights, percentile_interval
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import escape_cell

RESAMPLES = 2000
BASELINES = {"always no change": scoring.always_no_change, "majority": scoring.majority}
SCORE_COLUMNS = ["agent", "setting", "class", "questions", "metric", "value", "ci_low", "ci_high"]
CONTROL_COLUMNS = ["agent", "question", "view", "version", "case", "with_alteration", "against"]
ALL = "all"  # the class of all questions that can be answered
ALL_PASSES = "all_passes"  # the metric pass^k
DIRECTIONS = {"decrease": -1, "no_significant_change": 0, "increase": 1}
# Which way the released alterations push a trend.
PUSHES = {"Terra NDVI": -1, "Landsat 8 NDVI": -1, "Terra snow": 1, "Landsat 8 water": 1}


def write_results(
    job: Job, study: str, questions: Sequence[Question], played: Mapping[str, tuple[str, str, str]]
) -> None:
    """Score the episodes. `played` maps each input's role to its agent, setting and view."""
    by_view_and_id = {(question.view, question.id): question for question in questions}
    runs = []
    for role, (agent, setting, view) in played.items():
        for episode in read_episodes(job.inputs[role]):
            question = by_view_and_id[view, episode["question"]]
            run = {"model": agent, "setting": setting, "version": question.version, "view": view}
            outcome = {name: episode[name] for name in ("pass", "status", "tool_calls", "answer")}
            runs.append(run | {"question": question.reference} | outcome)
    analysis = Analysis(runs, questions, read_references(job.inputs["references"]))
    files = record_files(study)
    job.staged(files.runs).write_text("".join(json.dumps(run) + "\n" for run in runs))
    for path, table in ((files.scores, analysis.scores()), (files.controls, analysis.controls())):
        for column in table.columns.intersection(["class", "question", "view"]):
            table[column] = table[column].map(escape_cell)
        table.to_csv(job.staged(path), index=False, float_format="%.9g", lineterminator="\n")


class Analysis:
    """The scored runs of a study.

    Each run has a model, setting, version, view, question (its reference's id), pass and answer.
    """

    def __init__(
        self,
        runs: Iterable[Mapping[str, Any]],
        questions: Sequence[Question],
        references: Mapping[str, Reference],
    ) -> None:
        self._references = references
        self._originals = {q.reference: q for q in questions if q.version == ORIGINAL}
        self._controls = [question for question in questions if question.version != ORIGINAL]
        self.runs = pd.DataFrame(map(self._score_run, runs))

    def _score_run(self, run: Mapping[str, Any]) -> dict[str, Any]:
        reference, answer = self._references[run["question"]], run["answer"] or {}
        confidence = answer.get("confidence")
        class_ = self._originals[reference.id].group if reference.is_answerable else INSUFFICIENT
        return {
            **run,
            "class": class_,
            "right": scoring.is_right(reference, answer),
            "abstained": scoring.abstains(reference, answer),
            "secondary": scoring.secondary_score(reference, answer),
            "confidence": confidence if is_number(confidence) else nan,
            "direction": DIRECTIONS.get(str(answer.get("direction")), nan),
        }

    def scores(self) -> pd.DataFrame:
        """Return the rows of earthrecord.csv: each agent's metrics, and then the baselines'."""
        runs = self.runs[self.runs["version"] == ORIGINAL]
        runs = pd.concat([runs[runs["class"] != INSUFFICIENT].assign(**{"class": ALL}), runs])
        rows: list[tuple[Any, ...]] = []
        for names, group in runs.groupby(["model", "setting", "class"], sort=False):
            rows += [(*names, group["question"].nunique(), *row) for row in _metrics(group)]
        for name, baseline in BASELINES.items():
            right = baseline(self._originals, self._references)
            for class_, group in runs.groupby("class", sort=False):
                solved = np.array([right[question] for question in sorted(set(group["question"]))])
                rows.append((name, "baseline", class_, len(solved), ALL_PASSES, *_share(solved)))
        return pd.DataFrame(rows, columns=SCORE_COLUMNS)

    def controls(self) -> pd.DataFrame:
        """Return the rows of earthrecord_controls.csv: a case for each agent and changed view."""
        rows = []
        for agent, group in self.runs.groupby("model", sort=False):
            runs = dict(list(group.set_index("pass").groupby(["setting", "view", "question"])))
            for control in self._controls:
                question = control.reference
                view = self._originals[question].view
                before = runs.get(("record", view, question))
                after = runs.get(("record", control.view, question))
                if before is None or after is None:
                    continue
                alteration = control.alteration or {}
                pushes = alteration.get("pushes") or PUSHES.get(str(alteration.get("type")), 0)
                changes = pushes * (after["direction"] - before["direction"])
                counts = [(changes > 0).sum(), (changes < 0).sum()] if pushes else [None, None]
                closed_book = runs.get(("closed_book", view, question))
                case = self._case(question, before, after, closed_book)
                rows.append((agent, question, control.view, control.version, case, *counts))
        table = pd.DataFrame(rows, columns=CONTROL_COLUMNS)
        return table.astype({"with_alteration": "Int64", "against": "Int64"})

    def _case(
        self, question: str, before: pd.DataFrame, after: pd.DataFrame, closed: pd.DataFrame | None
    ) -> str:
        """Name the case, from the runs on the original, the changed view and a closed book."""
        if not before["right"].all():
            return "wrong_on_original"
        if not after["right"].all():
            return "moved"
        if scoring.is_no_change(self._originals[question], self._references[question]):
            return "held"
        if closed is None:
            return "unmoved"  # held or beyond, which only the closed book can tell
        return "held" if closed["right"].all() else "beyond"


def _metrics(runs: pd.DataFrame) -> Iterator[tuple[str, float, float, float]]:
    """Yield each metric's name, value and interval. Only pass^k has an interval."""
    yield ALL_PASSES, *_share(runs.groupby("question")["right"].all().to_numpy())
    for name in ("right", "abstained", "secondary"):
        yield name, runs[name].mean(), nan, nan
    answered = runs[~runs["abstained"]].dropna(subset="confidence")
    right = answered.loc[answered["right"], "confidence"]
    wrong = answered.loc[~answered["right"], "confidence"]
    pairs = len(right) * len(wrong)
    auroc = mannwhitneyu(right, wrong).statistic / pairs if pairs else nan
    yield "confidence_auroc", auroc, nan, nan


def _share(solved: np.ndarray) -> tuple[float, float, float]:
    """Return the share that is solved, with its 95% interval from resampling the questions."""
    weights = np.concatenate(list(block_weights(np.arange(len(solved)), RESAMPLES, seed=0)))
    return float(solved.mean()), *percentile_interval(weights @ solved / len(solved))
