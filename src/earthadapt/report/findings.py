"""Mean scores across tasks, and what they rest on: for the findings and the summary figure.

For a benchmark's tasks: how far scores fall, what adaptation gains, and which method is best.

What a study found, in sentences: the opening of its page, and summary.txt.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import NamedTuple

import numpy as np
import pandas as pd

from earthadapt.evaluation.comparisons import FEWEST_BLOCKS, ResampledScores, over_seeds
from earthadapt.evaluation.metrics import percentile_interval
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report.answer import Answer
from earthadapt.report.content import METHODS, Content
from earthadapt.report.items import number
from earthadapt.tiles.splits import GEOGRAPHIC_TEST

METRICS_IN_WORDS = {
    "r2": "the share of variance explained (R²)",
    "map": "mean average precision",
    "accuracy": "accuracy",
    "miou": "mean intersection over union",
}


def side_by_side(content: Content, tasks: Iterable[str], splits: Sequence[str]) -> pd.DataFrame:
    """Return a row for each run at the largest budget that has a score on all of `splits`.

    The columns are `task`, `encoder`, `method`, `seed` and the splits by their place: 0, 1, ...
    """
    scores, fields = content.with_shifts, ["task", "encoder", "method", "seed"]
    scores = scores[scores["task"].isin(list(tasks)) & (scores["budget"] == content.budgets[-1])]
    runs = scores[fields].drop_duplicates()
    for place, split in enumerate(splits):
        defined = scores[(scores["split"] == split) & (scores["value"].abs() < float("inf"))]
        runs = runs.merge(defined[[*fields, "value"]].rename(columns={"value": place}))
    return runs


def mean_score(runs: pd.DataFrame, place: int) -> float:
    """Average within each task first, so that a task with fewer runs weighs as much."""
    return float(runs.groupby("task")[place].mean().mean())


def shared_runs(runs: pd.DataFrame, methods: Iterable[str]) -> pd.DataFrame:
    """Return the methods' runs on the tasks, encoders and seeds that they all have.

    The first method must use an encoder. A later one that shares no run is left out.
    """
    first, *others = methods
    cells = runs.loc[runs["method"] == first, ["task", "encoder", "seed"]]
    kept = []
    for method in (first, *others):
        own = runs[runs["method"] == method]
        fields = ["task", "seed"] if is_baseline(own) else ["task", "encoder", "seed"]
        if len(shared := cells.merge(own[fields])):
            cells = shared
            kept.append((own, fields))
    matched = [own.merge(cells[fields].drop_duplicates()) for own, fields in kept]
    return pd.concat(matched) if matched else runs.head(0)


def is_baseline(runs: pd.DataFrame) -> bool:
    return bool((runs["encoder"] == NO_ENCODER).all())


def extent(runs: pd.DataFrame) -> str:
    """Say what a mean is over, such as "4 tasks, 2 encoders and 1 seed"."""
    encoders = set(runs["encoder"]) - {NO_ENCODER}
    counts = {
        "task": runs["task"].nunique(),
        "encoder": len(encoders),
        "seed": runs["seed"].nunique(),
    }
    words = listed([counted(count, noun) for noun, count in counts.items() if count])
    cells = runs.loc[runs["encoder"].isin(encoders or [NO_ENCODER]), list(counts)].drop_duplicates()
    is_whole = len(cells) == counts["task"] * max(1, len(encoders)) * counts["seed"]
    return words if is_whole else f"{counted(len(cells), 'run')} on {words}"


def metrics_in_words(content: Content, tasks: Iterable[str]) -> str:
    metrics = dict.fromkeys(METRICS_IN_WORDS[content.metrics[task]] for task in tasks)
    words = listed(list(metrics), "or")
    return f"{words}, by task" if len(metrics) > 1 else words


def labels_in_words(content: Content) -> str:
    budget = content.budgets[-1]
    return "all labels" if budget == 100 else f"{budget}% of the labels"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[str], conjunction: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last


MAIN_ADAPTATIONS = ("ttt", "ttt_geo", "assimilate")
MOST_ADAPTATIONS, MOST_SHIFTS = 4, 3
HOME, TARGET = 0, 1  # the columns of `Overview.runs`


@dataclass(frozen=True)
class Overview:
    """Tasks with the same test splits. Without a held-out region, `target` is `home`."""

    content: Content
    tasks: list[str]
    home: str
    target: str

    def sentences(self) -> list[str]:
        if self.runs.empty:
            return [f"No run has a score {self.content.names.place(self.target)}."]
        sentences = [
            self._fall(),
            *map(self._gain, self.adaptations),
            self._best(),
            self._baselines(),
            *self._shifts(),
            self._scope(),
            self._unscored(),
        ]
        return [sentence for sentence in sentences if sentence]

    @cached_property
    def runs(self) -> pd.DataFrame:
        return side_by_side(self.content, self.tasks, (self.home, self.target))

    @cached_property
    def by_method(self) -> dict[str, pd.DataFrame]:
        return {str(method): runs for method, runs in self.runs.groupby("method", sort=False)}

    @cached_property
    def reference(self) -> str:
        """The method whose fall is told: the one that is adapted, if there is one."""
        settings = self.content.settings
        wanted = (*settings.starting_points.values(), "jt", "ft", *settings.trained, "trees")
        return next(method for method in (*wanted, *self.by_method) if method in self.by_method)

    @cached_property
    def adaptations(self) -> list[str]:
        """The main ways of adapting and the user's own, or else any others."""
        starts = self.content.settings.starting_points
        paired = [m for m in self.by_method if m in starts and len(self._paired(self.runs, m))]
        main = [m for m in paired if m in MAIN_ADAPTATIONS or m not in METHODS]
        return (main or paired)[:MOST_ADAPTATIONS]

    @cached_property
    def _resampled(self) -> ResampledScores:
        return ResampledScores(self.content.results, self.content.settings.bootstrap)

    def _fall(self) -> str:
        names, runs = self.content.names, self.by_method[self.reference]
        home, target = (round(mean_score(runs, place), 2) for place in (HOME, TARGET))
        opening = f"With {names.phrase(self.reference)}, the score"
        at_home = f"{number(home, 2)} {names.place(self.home)}"
        if self.home == self.target:
            return f"{opening} is {at_home}."
        abroad = f"{number(target, 2)} {names.place(self.target)}, which was held out"
        if home == target:
            return f"{opening} is {at_home}, and also {abroad}."
        return f"{opening} {'falls' if target < home else 'rises'} from {at_home} to {abroad}."

    def _gain(self, method: str) -> str:
        names, start = self.content.names, self.content.settings.starting_points[method]
        runs = self._paired(self.runs, method)
        gain, low, high = self._resampled_gain(runs, start)
        notes = [] if isnan(low) else [f"95% interval {_signed(low)} to {_signed(high)}"]
        notes += filter(None, [self._other_extent(runs)])
        sentence = (
            f"{names.opening(method)} {_change(gain)} {names.phrase(start)} "
            f"{names.place(self.target)}"
        )
        if notes:
            sentence += f" ({'; '.join(notes)})"
        may_be_chance = low <= 0 <= high and round(gain, 3) != 0
        return f"{sentence}, which may be chance." if may_be_chance else f"{sentence}."

    def _paired(self, runs: pd.DataFrame, method: str) -> pd.DataFrame:
        """Return those runs of an adapting method whose starting point has a score too."""
        shared = shared_runs(runs, (self.content.settings.starting_points[method], method))
        return shared[shared["method"] == method]

    def _resampled_gain(self, runs: pd.DataFrame, start: str) -> tuple[float, float, float]:
        """Return the mean gain and its interval over blocks and seeds, as for the claims."""
        generator = np.random.default_rng(self.content.settings.bootstrap.seed)
        by_task = []
        for task, own in runs.groupby("task", sort=False):
            by_seed = [self._gain_of_a_seed(each, start) for _, each in own.groupby("seed")]
            by_task.append(over_seeds(by_seed, generator))
            if self._resampled.count_blocks(str(task), self.target) < FEWEST_BLOCKS:
                by_task[-1][1:] = np.nan
        gains = np.mean(by_task, axis=0)
        return float(gains[0]), *percentile_interval(gains[1:])

    def _gain_of_a_seed(self, runs: pd.DataFrame, start: str) -> np.ndarray:
        rows = runs.assign(budget=self.content.budgets[-1])[list(Run._fields)]
        gains = [
            self._resampled.of(run, self.target)
            - self._resampled.of(run._replace(method=start), self.target)
            for run in map(Run._make, rows.itertuples(index=False))
        ]
        return np.mean(gains, axis=0)

    @cached_property
    def _ranked(self) -> list[str]:
        """The methods that have every task, best first."""
        tasks = self.runs["task"].nunique()
        whole = [m for m, runs in self.by_method.items() if runs["task"].nunique() == tasks]
        return sorted(whole, key=lambda method: -self._score(method))

    def _best(self) -> str:
        if len(self._ranked) < 2:
            return ""
        best, second = self._ranked[:2]
        among = "" if len(self._ranked) == len(self.by_method) else ", of those with every task,"
        is_level = round(self._score(best), 2) == round(self._score(second), 2)
        return (
            f"The best method {self.content.names.place(self.target)}{among} is "
            f"{self._scored(best)}, {'level with' if is_level else 'followed by'} "
            f"{self._scored(second)}."
        )

    def _baselines(self) -> str:
        """Give the scores of the baselines that no earlier sentence has."""
        told = [self.reference, *(self._ranked[:2] if len(self._ranked) > 1 else [])]
        baselines = [method for method, runs in self.by_method.items() if is_baseline(runs)]
        untold = sorted((m for m in baselines if m not in told), key=self._score, reverse=True)
        if not untold:
            return ""
        other = "other " if len(untold) < len(baselines) else ""
        subject = "baselines there are" if len(untold) > 1 else "baseline there is"
        return f"The {other}{subject} {listed([self._scored(method) for method in untold])}."

    def _shifts(self) -> list[str]:
        """Tell of the named shifts under which the score falls most."""
        names, found = self.content.names, []
        for shift in self.content.settings.shifts:
            runs = side_by_side(self.content, self.tasks, (self.home, shift))
            own = runs[runs["method"] == self.reference]
            if len(own):
                home, shifted = mean_score(own, HOME), mean_score(own, TARGET)
                tasks = own["task"].unique()
                has_all = len(tasks) == self.runs["task"].nunique()
                note = self._other_extent(own) if has_all else f"on {names.tasks(tasks)}"
                sentence = (
                    f"The score of {names.phrase(self.reference)} goes from {number(home, 2)} to "
                    f"{number(shifted, 2)} {names.place(shift)}"
                )
                found.append((shifted - home, f"{sentence} ({note})." if note else f"{sentence}."))
        sentences = [sentence for _, sentence in sorted(found)[:MOST_SHIFTS]]
        if len(found) > MOST_SHIFTS:
            sentences.append(
                f"None of the study's {len(found)} named shifts costs more than these."
            )
        return sentences

    def _scope(self) -> str:
        runs = self.by_method[self.reference]
        return (
            f"The score is {metrics_in_words(self.content, self.runs['task'].unique())}, and 1 is "
            f"perfect. It is a mean over {extent(runs)}, with {labels_in_words(self.content)}."
        )

    def _unscored(self) -> str:
        unscored = [task for task in self.tasks if task not in set(self.runs["task"])]
        return (
            f"Left out for want of a score: {self.content.names.tasks(unscored)}."
            if unscored
            else ""
        )

    def _score(self, method: str) -> float:
        return mean_score(self.by_method[method], TARGET)

    def _scored(self, method: str) -> str:
        details = [number(self._score(method), 2), self._other_extent(self.by_method[method])]
        return f"{self.content.names.phrase(method)} ({', '.join(filter(None, details))})"

    def _other_extent(self, runs: pd.DataFrame) -> str:
        """Say what a mean is over, if that is not what the reference method's is over."""
        usual = self.by_method[self.reference]
        fields = ["task", "seed"] if is_baseline(runs) else ["task", "seed", "encoder"]
        own, others = (set(each[fields].itertuples(index=False)) for each in (runs, usual))
        if own == others:
            return ""
        return f"over {extent(runs)}" if extent(runs) != extent(usual) else "over other runs"


def _change(gain: float) -> str:
    if round(gain, 3) == 0:
        return "scores the same as"
    return f"gains {number(gain)} over" if gain > 0 else f"loses {number(-gain)} against"


def _signed(value: float) -> str:
    return f"+{number(value)}" if round(value, 3) > 0 else number(value)


class Finding(NamedTuple):
    title: str  # its tasks; empty if they are all of a benchmark's
    sentences: list[str]
    own_task: str = ""  # the task from the user's file that it answers


def findings_of(content: Content) -> list[Finding]:
    """Return the answer for each of the user's own tasks, and an overview of the others."""
    names, own_tasks = content.names, content.settings.own_tasks
    findings = [Finding(names.task(t), Answer(content, t).sentences(), t) for t in own_tasks]
    alike: dict[tuple[str, str], list[str]] = {}
    for task in content.tasks:
        if task not in own_tasks:
            home = content.home_split(task)
            is_held_out = GEOGRAPHIC_TEST in content.results.splits[task].rows
            alike.setdefault((home, GEOGRAPHIC_TEST if is_held_out else home), []).append(task)
    for splits, tasks in alike.items():
        title = "" if tasks == content.tasks else names.tasks(tasks)
        findings.append(Finding(title, Overview(content, tasks, *splits).sentences()))
    return findings


def as_text(findings: Iterable[Finding], missing_runs: int = 0) -> str:
    """Return plain text: a sentence a line, and an empty line between findings."""
    paragraphs = [
        "\n".join([f"{each.title}:", *each.sentences] if each.title else each.sentences)
        for each in findings
    ]
    if missing_runs:
        paragraphs.append(f"The study is incomplete: it lacks {counted(missing_runs, 'run')}.")
    return "\n\n".join(paragraphs) + "\n"
