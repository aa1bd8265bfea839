"""What a study found, in sentences: the opening of its page, and summary.txt.

A task from the user's file gets an `Answer`. A benchmark's tasks get an `_Overview` together: how
far the score falls, what adaptation gains, and which method is best. The figure `summary` uses the
helpers at the end too, so that it averages as the sentences do.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import NamedTuple

import numpy as np
import pandas as pd

from earthadapt.evaluation.comparisons import MIN_BLOCKS, ResampledScores, mean_over_seeds
from earthadapt.evaluation.metrics import percentile_interval
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report.answer import Answer
from earthadapt.report.content import METHOD_NAMES, Content
from earthadapt.report.items import format_number
from earthadapt.tiles.splits import GEOGRAPHIC_TEST

METRICS_IN_WORDS = {
    "r2": "the share of variance explained (R²)",
    "map": "mean average precision",
    "accuracy": "accuracy",
    "miou": "mean intersection over union",
}
MAIN_ADAPTATIONS = ("ttt", "ttt_geo", "assimilate")
MAX_ADAPTATIONS = 4
MAX_SHIFTS = 3


class Finding(NamedTuple):
    """A paragraph about one task from the user's file, or about several of a benchmark's."""

    title: str  # its tasks; empty if they are all of the study's
    sentences: list[str]
    own_task: str = ""  # the task from the user's file that it answers


def compute_findings(content: Content) -> list[Finding]:
    """Return the answer for each of the user's own tasks, and overviews of the others."""
    names, own_tasks = content.names, content.settings.own_tasks
    findings = [Finding(names.task(t), Answer(content, t).sentences(), t) for t in own_tasks]
    tasks_by_splits: dict[tuple[str, str], list[str]] = {}
    for task in content.tasks:
        if task not in own_tasks:
            home = target = content.home_split(task)
            if GEOGRAPHIC_TEST in content.results.splits[task].rows:
                target = GEOGRAPHIC_TEST
            tasks_by_splits.setdefault((home, target), []).append(task)
    for splits, tasks in tasks_by_splits.items():
        title = "" if tasks == content.tasks else names.tasks(tasks)
        findings.append(Finding(title, _Overview(content, tasks, *splits).sentences()))
    return findings


def format_findings(findings: Iterable[Finding], missing_runs: int = 0) -> str:
    """Return plain text with one sentence on each line, and an empty line between findings."""
    paragraphs = [
        "\n".join([f"{title}:", *sentences] if title else sentences)
        for title, sentences, _ in findings
    ]
    if missing_runs:
        paragraphs.append(f"The study is incomplete: it lacks {_plural(missing_runs, 'run')}.")
    return "\n\n".join(paragraphs) + "\n"


@dataclass(frozen=True)
class _Overview:
    """The sentences on tasks that have the same test splits.

    `home` is the split in the training regions. `target` is the held-out region, or else `home`.
    """

    content: Content
    tasks: list[str]
    home: str
    target: str

    def sentences(self) -> list[str]:
        if self.runs.empty:
            return [f"No run has a score {self.content.names.on_split(self.target)}."]
        sentences = [
            self._describe_fall(),
            *map(self._describe_gain, self.adaptations),
            self._describe_best(),
            self._describe_baselines(),
            *self._describe_shifts(),
            self._describe_score(),
        ]
        if unscored := [task for task in self.tasks if task not in set(self.runs["task"])]:
            sentences.append(f"Left out for want of a score: {self.content.names.tasks(unscored)}.")
        return [sentence for sentence in sentences if sentence]

    @cached_property
    def runs(self) -> pd.DataFrame:
        return scores_side_by_side(self.content, self.tasks, self.home, self.target)

    @cached_property
    def by_method(self) -> dict[str, pd.DataFrame]:
        return {str(method): runs for method, runs in self.runs.groupby("method", sort=False)}

    @cached_property
    def reference(self) -> str:
        """The method whose fall is described: the one that adaptation starts from, if any."""
        settings = self.content.settings
        preferred = (*settings.starting_points.values(), "jt", "ft", *settings.trained, "trees")
        return next(method for method in (*preferred, *self.by_method) if method in self.by_method)

    @cached_property
    def adaptations(self) -> list[str]:
        """The main adaptation methods and the user's own, or else any others."""
        starts = self.content.settings.starting_points
        paired = [m for m in self.by_method if m in starts and len(self._paired_runs(m))]
        main = [m for m in paired if m in MAIN_ADAPTATIONS or m not in METHOD_NAMES]
        return (main or paired)[:MAX_ADAPTATIONS]

    @cached_property
    def ranking(self) -> list[str]:
        """The methods that have every task, best first."""
        tasks = self.runs["task"].nunique()
        complete = [m for m, runs in self.by_method.items() if runs["task"].nunique() == tasks]
        return sorted(complete, key=lambda method: -self._score(method))

    @cached_property
    def resampled(self) -> ResampledScores:
        return ResampledScores(self.content.results, self.content.settings.bootstrap)

    def _describe_fall(self) -> str:
        names, runs = self.content.names, self.by_method[self.reference]
        home, target = round(mean_score(runs, "home"), 2), round(mean_score(runs, "target"), 2)
        opening = f"With {names.phrase(self.reference)}, the score"
        at_home = f"{format_number(home, 2)} {names.on_split(self.home)}"
        if self.home == self.target:
            return f"{opening} is {at_home}."
        at_target = f"{format_number(target, 2)} {names.on_split(self.target)}, which was held out"
        if home == target:
            return f"{opening} is {at_home}, and also {at_target}."
        return f"{opening} {'falls' if target < home else 'rises'} from {at_home} to {at_target}."

    def _describe_gain(self, method: str) -> str:
        names, start = self.content.names, self.content.settings.starting_points[method]
        runs = self._paired_runs(method)
        gain, low, high = self._gain_with_interval(runs, start)
        if round(gain, 3) == 0:
            change = "scores the same as"
        elif gain > 0:
            change = f"gains {format_number(gain)} over"
        else:
            change = f"loses {format_number(-gain)} against"
        sentence = f"{names.capitalised_phrase(method)} {change} {names.phrase(start)}"
        sentence += f" {names.on_split(self.target)}"
        interval = "" if isnan(low) else f"95% interval {_signed(low)} to {_signed(high)}"
        if notes := "; ".join(filter(None, [interval, self._scope_if_unusual(runs)])):
            sentence += f" ({notes})"
        may_be_chance = low <= 0 <= high and round(gain, 3) != 0
        return f"{sentence}, which may be chance." if may_be_chance else f"{sentence}."

    def _paired_runs(self, method: str) -> pd.DataFrame:
        """Return those runs of an adaptation method whose starting point has a score too."""
        shared = shared_runs(self.runs, (self.content.settings.starting_points[method], method))
        return shared[shared["method"] == method]

    def _gain_with_interval(self, runs: pd.DataFrame, start: str) -> tuple[float, float, float]:
        """Return the mean gain and its 95% interval over blocks and seeds, as for the claims."""
        generator = np.random.default_rng(self.content.settings.bootstrap.seed)
        by_task = []
        for task, task_runs in runs.groupby("task", sort=False):
            by_seed = [self._gains(seed_runs, start) for _, seed_runs in task_runs.groupby("seed")]
            by_task.append(mean_over_seeds(by_seed, generator))
            if self.resampled.count_blocks(str(task), self.target) < MIN_BLOCKS:
                by_task[-1][1:] = np.nan
        gains = np.mean(by_task, axis=0)
        return float(gains[0]), *percentile_interval(gains[1:])

    def _gains(self, runs: pd.DataFrame, start: str) -> np.ndarray:
        """Return the mean gain over `start`, of shape (1 + resamples,), the observed one first."""
        rows = runs.assign(budget=self.content.budgets[-1])[list(Run._fields)]
        gains = [
            self.resampled.of(run, self.target)
            - self.resampled.of(run._replace(method=start), self.target)
            for run in map(Run._make, rows.itertuples(index=False))
        ]
        return np.mean(gains, axis=0)

    def _describe_best(self) -> str:
        if len(self.ranking) < 2:
            return ""
        best, second = self.ranking[:2]
        among = "" if len(self.ranking) == len(self.by_method) else ", of those with every task,"
        is_level = round(self._score(best), 2) == round(self._score(second), 2)
        return (
            f"The best method {self.content.names.on_split(self.target)}{among} is "
            f"{self._name_with_score(best)}, {'level with' if is_level else 'followed by'} "
            f"{self._name_with_score(second)}."
        )

    def _describe_baselines(self) -> str:
        """Give the scores of the baselines that no earlier sentence mentions."""
        mentioned = [self.reference, *(self.ranking[:2] if len(self.ranking) > 1 else [])]
        baselines = [method for method, runs in self.by_method.items() if _is_baseline(runs)]
        rest = sorted((m for m in baselines if m not in mentioned), key=self._score, reverse=True)
        if not rest:
            return ""
        other = "other " if len(rest) < len(baselines) else ""
        subject = "baselines there are" if len(rest) > 1 else "baseline there is"
        return f"The {other}{subject} {_join([self._name_with_score(m) for m in rest])}."

    def _describe_shifts(self) -> list[str]:
        """Describe the named shifts under which the reference method's score falls most."""
        names = self.content.names
        changes = []
        for shift in self.content.settings.shifts:
            runs = scores_side_by_side(self.content, self.tasks, self.home, shift)
            runs = runs[runs["method"] == self.reference]
            if runs.empty:
                continue
            home, shifted = mean_score(runs, "home"), mean_score(runs, "target")
            tasks = runs["task"].unique()
            has_every_task = len(tasks) == self.runs["task"].nunique()
            note = self._scope_if_unusual(runs) if has_every_task else f"on {names.tasks(tasks)}"
            sentence = (
                f"The score of {names.phrase(self.reference)} goes from "
                f"{format_number(home, 2)} to {format_number(shifted, 2)} {names.on_split(shift)}"
            )
            changes.append((shifted - home, f"{sentence} ({note})." if note else f"{sentence}."))
        sentences = [sentence for _, sentence in sorted(changes)[:MAX_SHIFTS]]
        closing = f"None of the study's {len(changes)} named shifts costs more than these."
        return [*sentences, closing] if len(changes) > MAX_SHIFTS else sentences

    def _describe_score(self) -> str:
        runs = self.by_method[self.reference]
        return (
            f"{describe_metrics(self.content, runs)} It is a mean over {describe_scope(runs)}, "
            f"with {describe_budget(self.content)}."
        )

    def _score(self, method: str) -> float:
        return mean_score(self.by_method[method], "target")

    def _name_with_score(self, method: str) -> str:
        details = format_number(self._score(method), 2)
        if scope := self._scope_if_unusual(self.by_method[method]):
            details += f", {scope}"
        return f"{self.content.names.phrase(method)} ({details})"

    def _scope_if_unusual(self, runs: pd.DataFrame) -> str:
        """Say what a mean of `runs` is over, unless the reference method has the same runs."""
        usual, fields = self.by_method[self.reference], _matching_fields(runs)
        if set(runs[fields].itertuples(index=False)) == set(usual[fields].itertuples(index=False)):
            return ""
        scope = describe_scope(runs)
        return f"over {scope}" if scope != describe_scope(usual) else "over other runs"


def scores_side_by_side(
    content: Content, tasks: Iterable[str], home: str, target: str
) -> pd.DataFrame:
    """Return a row for each run at the largest budget that has a finite score on both splits.

    The columns are `task`, `encoder`, `method` and `seed`, and the scores `home` and `target`.
    """
    fields = ["task", "encoder", "method", "seed"]
    scores = content.scores_with_shifts
    scores = scores[scores["task"].isin(list(tasks)) & (scores["budget"] == content.budgets[-1])]
    runs = scores[fields].drop_duplicates()
    for column, split in (("home", home), ("target", target)):
        finite = scores[(scores["split"] == split) & np.isfinite(scores["value"])]
        runs = runs.merge(finite[[*fields, "value"]].rename(columns={"value": column}))
    return runs


def mean_score(runs: pd.DataFrame, column: str) -> float:
    """Average a column within each task first, so that a task with fewer runs weighs as much."""
    return float(runs.groupby("task")[column].mean().mean())


def shared_runs(runs: pd.DataFrame, methods: Sequence[str]) -> pd.DataFrame:
    """Return the methods' runs on the tasks, encoders and seeds that they all have.

    The first method must use an encoder. A later one that shares no run is left out.
    """
    shared = runs.loc[runs["method"] == methods[0], ["task", "encoder", "seed"]]
    included = []
    for method in methods:
        method_runs = runs[runs["method"] == method]
        if len(narrowed := shared.merge(method_runs[_matching_fields(method_runs)])):
            shared = narrowed
            included.append(method_runs)
    matched = [part.merge(shared[_matching_fields(part)].drop_duplicates()) for part in included]
    return pd.concat(matched) if matched else runs.head(0)


def _matching_fields(runs: pd.DataFrame) -> list[str]:
    """Return the columns on which a method's runs are matched with another's."""
    return ["task", "seed"] if _is_baseline(runs) else ["task", "encoder", "seed"]


def _is_baseline(runs: pd.DataFrame) -> bool:
    return bool((runs["encoder"] == NO_ENCODER).all())


def describe_scope(runs: pd.DataFrame) -> str:
    """Say what a mean is over, such as "4 tasks, 2 encoders and 1 seed"."""
    encoders = set(runs["encoder"]) - {NO_ENCODER}
    counts = {
        "task": runs["task"].nunique(),
        "encoder": len(encoders),
        "seed": runs["seed"].nunique(),
    }
    words = _join([_plural(count, noun) for noun, count in counts.items() if count])
    cells = runs.loc[runs["encoder"].isin(encoders or [NO_ENCODER]), list(counts)].drop_duplicates()
    is_full_grid = len(cells) == counts["task"] * max(1, len(encoders)) * counts["seed"]
    return words if is_full_grid else f"{_plural(len(cells), 'run')} on {words}"


def describe_metrics(content: Content, runs: pd.DataFrame) -> str:
    """Return a sentence that says what the runs' score is."""
    metrics = list(dict.fromkeys(METRICS_IN_WORDS[content.metrics[task]] for task in runs["task"]))
    by_task = ", by task" if len(metrics) > 1 else ""
    return f"The score is {_join(metrics, 'or')}{by_task}, and 1 is perfect."


def describe_budget(content: Content) -> str:
    budget = content.budgets[-1]
    return "all labels" if budget == 100 else f"{budget}% of the labels"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _join(items: Sequence[str], conjunction: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _signed(value: float) -> str:
    return f"+{format_number(value)}" if round(value, 3) > 0 else format_number(value)
