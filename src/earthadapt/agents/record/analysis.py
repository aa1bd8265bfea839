"""From runs to pass^k, and to the outcomes of the controls.

The job that scores a study's EarthRecord episodes.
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
from earthadapt.agents.study.locations import record_files
from earthadapt.evaluation.metrics import block_weights, percentile_interval
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import as_cell

DRAWS, SEED = 2000, 0
BASELINES = {"always no change": scoring.always_no_change, "majority": scoring.majority}
SCORES = ["agent", "setting", "class", "questions", "metric", "value", "ci_low", "ci_high"]
CONTROLS = ["agent", "question", "view", "version", "case", "with_alteration", "against"]
ALL, ALL_PASSES = "all", "all_passes"
DIRECTIONS = {"decrease": -1, "no_significant_change": 0, "increase": 1}
# Which way the released alterations push a trend.
PUSHES = {"Terra NDVI": -1, "Landsat 8 NDVI": -1, "Terra snow": 1, "Landsat 8 water": 1}


class Analysis:
    """A run has a model, setting, version, view, question (a reference's id), pass and answer."""

    def __init__(
        self,
        runs: Iterable[Mapping[str, Any]],
        questions: Sequence[Question],
        references: Mapping[str, Reference],
    ) -> None:
        self._references = references
        self._originals = {each.reference: each for each in questions if each.version == ORIGINAL}
        self._pairs = [each for each in questions if each.version != ORIGINAL]
        self.runs = pd.DataFrame(map(self._scored, runs))

    def _scored(self, run: Mapping[str, Any]) -> dict[str, Any]:
        reference, answer = self._references[run["question"]], run["answer"] or {}
        confidence = answer.get("confidence")
        return {
            **run,
            "class": self._originals[reference.id].group
            if reference.is_answerable
            else INSUFFICIENT,
            "right": scoring.is_right(reference, answer),
            "abstained": scoring.abstains(reference, answer),
            "secondary": scoring.secondary_score(reference, answer),
            "confidence": confidence if is_number(confidence) else nan,
            "direction": DIRECTIONS.get(str(answer.get("direction")), nan),
        }

    def scores(self) -> pd.DataFrame:
        """Return the scores. `all` leaves out questions whose answer is insufficient evidence."""
        runs = self.runs[self.runs["version"] == ORIGINAL]
        runs = pd.concat([runs[runs["class"] != INSUFFICIENT].assign(**{"class": ALL}), runs])
        rows: list[tuple[Any, ...]] = []
        for names, own in runs.groupby(["model", "setting", "class"], sort=False):
            rows += [(*names, own["question"].nunique(), *each) for each in _metrics(own)]
        for name, baseline in BASELINES.items():
            right = baseline(self._originals, self._references)
            for group, own in runs.groupby("class", sort=False):
                solved = np.array([right[question] for question in sorted(set(own["question"]))])
                rows.append((name, "baseline", group, len(solved), ALL_PASSES, *_share(solved)))
        return pd.DataFrame(rows, columns=SCORES)

    def controls(self) -> pd.DataFrame:
        rows = []
        for agent, own in self.runs.groupby("model", sort=False):
            runs = dict(list(own.set_index("pass").groupby(["setting", "view", "question"])))
            for pair in self._pairs:
                question, view = pair.reference, self._originals[pair.reference].view
                before, after, closed = (
                    runs.get((*place, question))
                    for place in (("record", view), ("record", pair.view), ("closed_book", view))
                )
                if before is None or after is None:
                    continue
                described = pair.alteration or {}
                pushes = described.get("pushes") or PUSHES.get(str(described.get("type")), 0)
                changes = pushes * (after["direction"] - before["direction"])
                counts = [(changes > 0).sum(), (changes < 0).sum()] if pushes else [None, None]
                case = self._case(question, before, after, closed)
                rows.append((agent, question, pair.view, pair.version, case, *counts))
        return pd.DataFrame(rows, columns=CONTROLS).astype(dict.fromkeys(CONTROLS[-2:], "Int64"))

    def _case(
        self, question: str, before: pd.DataFrame, after: pd.DataFrame, closed: pd.DataFrame | None
    ) -> str:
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
    yield ALL_PASSES, *_share(runs.groupby("question")["right"].all().to_numpy())
    for name in ("right", "abstained", "secondary"):
        yield name, runs[name].mean(), nan, nan
    answered = runs[~runs["abstained"]].dropna(subset="confidence")
    right, wrong = (answered.loc[answered["right"] == each, "confidence"] for each in (True, False))
    pairs = len(right) * len(wrong)
    yield (
        "confidence_auroc",
        mannwhitneyu(right, wrong).statistic / pairs if pairs else nan,
        nan,
        nan,
    )


def _share(solved: np.ndarray) -> tuple[float, float, float]:
    """Return the share that is solved, with its 95% interval from resampling the questions."""
    weights = np.concatenate([*block_weights(np.arange(len(solved)), DRAWS, SEED)])
    return float(solved.mean()), *percentile_interval(weights @ solved / len(solved))


def write_results(
    job: Job, study: str, questions: Sequence[Question], played: Mapping[str, tuple[str, str, str]]
) -> None:
    """Score the episodes. `played` has the agent, setting and view of each input."""
    versions = {(each.view, each.id): each for each in questions}
    runs = []
    for role, (agent, setting, view) in played.items():
        for episode in read_episodes(job.inputs[role]):
            question = versions[view, episode["question"]]
            place = {"model": agent, "setting": setting, "version": question.version, "view": view}
            kept = {name: episode[name] for name in ("pass", "status", "tool_calls", "answer")}
            runs.append(place | {"question": question.reference} | kept)
    analysis = Analysis(runs, questions, read_references(job.inputs["references"]))
    files = record_files(study)
    job.staged(files.runs).write_text("".join(json.dumps(run) + "\n" for run in runs))
    for path, table in ((files.scores, analysis.scores()), (files.controls, analysis.controls())):
        texts = {
            name: table[name].map(as_cell)
            for name in ("class", "question", "view")
            if name in table
        }
        table.assign(**texts).to_csv(
            job.staged(path), index=False, float_format="%.9g", lineterminator="\n"
        )
