"""What every figure and table is made from.

`Content` holds a study's records and tests, and computes tables of scores from them on demand.
Its `names` turn the identifiers of methods, tasks, encoders and splits into readable names.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import MIN_BLOCKS, ResampledScores, Tested
from earthadapt.evaluation.few_shot_scores import few_shot_details
from earthadapt.evaluation.metrics import main_metric
from earthadapt.evaluation.results import Results, robustness
from earthadapt.evaluation.settings import NO_ENCODER, Run, paired_runs
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.report.names import METRIC_NAMES, Line, Names, join_words
from earthadapt.report.settings import ReportSettings
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.locations import tests_file
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV, VAL, Splits
from earthadapt.tiles.summary import Summary


@dataclass(frozen=True)
class Content:
    """A study's results, as the report reads them.

    The tables of scores have the columns of scores.csv, and hold each task's main metric only.
    """

    settings: ReportSettings
    results: Results
    tests: pd.DataFrame  # tests.csv
    inputs: Mapping[str, Path]  # of the report's job

    @classmethod
    def read(cls, settings: ReportSettings, inputs: Mapping[str, Path]) -> Self:
        tests = pd.read_csv(
            tests_file(settings.study),
            keep_default_na=False,  # a method may well be called "null"
            na_values={name: [""] for name in ("mean_gain", "p", "p_holm", "ci_low", "ci_high")},
        )
        results = Results.read(settings.runs, inputs)
        known = [name for regions in results.regions.values() for name in regions]
        for name in settings.options.development:
            if name not in known and settings.has_every_task:
                message = unknown_name_message("region", name, known)
                raise UserError(f"report.development: {message}")
        return cls(settings, results, tests, inputs)

    @cached_property
    def resampled(self) -> ResampledScores:
        return ResampledScores(self.results, self.settings.bootstrap)

    @cached_property
    def names(self) -> Names:
        folded = (splits for splits in self.results.splits.values() if splits.folds is not None)
        kinds = {splits.cv_description for splits in folded}
        return Names(self.settings, *kinds) if len(kinds) == 1 else Names(self.settings)

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        """The statistics of each task's tiles."""
        tasks = self.settings.summarised
        return {task: Summary.read(self.inputs[f"summary {task}"]) for task in tasks}

    @cached_property
    def few_shot(self) -> pd.DataFrame:
        """The rows of few_shot_details.csv."""
        return few_shot_details(self.inputs, self.settings.options.development)

    @cached_property
    def metrics(self) -> dict[str, str]:
        """The main metric of each task."""
        return {run.task: main_metric(r.task_kind) for run, r in self.results.records.items()}

    @property
    def tasks(self) -> list[str]:
        return list(self.settings.tasks)

    @property
    def splits(self) -> list[str]:
        """The test splits, without named shifts. The held-out region comes last."""
        return sorted(self.scores["split"].unique(), key=lambda split: split == GEOGRAPHIC_TEST)

    @property
    def encoders(self) -> list[str]:
        present = set(self.scores["encoder"])
        return [name for name in self.settings.encoders if name in present]

    @property
    def budgets(self) -> list[int]:
        return sorted(self.scores["budget"].unique())

    @cached_property
    def scores_of_every_metric(self) -> pd.DataFrame:
        return self.results.scores()

    @cached_property
    def all_scores(self) -> pd.DataFrame:
        """The score of every run on every test set."""
        scores = self.scores_of_every_metric
        return scores[scores["metric"] == scores["task"].map(self.metrics)]

    @cached_property
    def scores_with_shifts(self) -> pd.DataFrame:
        """The scores without ablations: the methods that leave a modality out."""
        return self._without_ablations(self.all_scores)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The scores without ablations and named shifts, which have figures of their own."""
        return self._without_shifts(self.scores_with_shifts)

    @cached_property
    def at_top_budget(self) -> pd.DataFrame:
        return self.scores[self.scores["budget"] == self.budgets[-1]]

    @cached_property
    def robustness(self) -> pd.DataFrame:
        """The rows of robustness.csv, without ablations."""
        return self._without_ablations(robustness(self.scores_of_every_metric, self.settings.gaps))

    def _without_ablations(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[~table["method"].isin({run.method for run, _ in self.settings.ablated_pairs})]

    def _without_shifts(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[~table["split"].isin(self.settings.shifts)]

    @cached_property
    def _score_lookup(self) -> dict:
        return self.all_scores.set_index([*Run._fields, "split"])["value"].to_dict()

    def score(self, run: Run, split: str) -> float:
        """Return a run's main metric on one test set."""
        return self._score_lookup[(*run, split)]

    def scores_of(self, runs: Iterable[Run]) -> pd.DataFrame:
        """Return the scores of these runs, without named shifts."""
        scores = self._without_shifts(self.all_scores)
        return scores[pd.MultiIndex.from_frame(scores[list(Run._fields)]).isin(set(runs))]

    @cached_property
    def adaptation_runs(self) -> list[Run]:
        """The runs that adapt and those that they start from, in the study's order."""
        paired = {run for pair in self.settings.adapted_pairs for run in pair}
        return [run for run in self.settings.runs if run in paired]

    @cached_property
    def start_of(self) -> dict[Run, Run]:
        """For each run that adapts, the one that it starts from."""
        return dict(self.settings.adapted_pairs)

    def adapted_pairs(self, runs: Iterable[Run]) -> list[tuple[Run, Run]]:
        return [(run, self.start_of[run]) for run in runs if run in self.start_of]

    @cached_property
    def _first_of_group(self) -> dict[str, str]:
        """For each encoder, the first of its group. The baselines follow the fullest group."""
        groups = self.settings.encoder_groups
        ordered = [*groups[:1], [NO_ENCODER], *groups[1:]]
        return {name: group[0] for group in ordered for name in group}

    def line_of(self, method: str, encoder: str) -> Line:
        return Line(method, self._first_of_group[encoder])

    def by_line(self, runs: Iterable[Run]) -> dict[Line, list[Run]]:
        """Group runs by line, in an order that puts `assimilate` just before `ridge`."""
        lines = defaultdict(list)
        for run in runs:
            lines[self.line_of(run.method, run.encoder)].append(run)
        encoders = list(self._first_of_group)
        places = {"assimilate": 1, "ridge": -1}  # last of its encoder, and first of the baselines

        def place(line: Line) -> tuple[int, int]:
            return encoders.index(line.encoder), places.get(self.settings.kinds[line.method], 0)

        return {line: lines[line] for line in sorted(lines, key=place)}

    def line_names(self, table: pd.DataFrame) -> list[str]:
        """Return the name of each row's line, from its `method` and `encoder`."""
        return list(map(self.names.line, map(self.line_of, table["method"], table["encoder"])))

    def lines(self, tasks: Sequence[str], *splits: str) -> dict[Line, list[Run]]:
        """Return the tasks' runs at the largest budget that have a score on all these test sets."""
        rows = self.at_top_budget[list(Run._fields)].drop_duplicates()
        return self.by_line(
            run
            for run in map(Run._make, rows.itertuples(index=False))
            if run.task in tasks
            and all(np.isfinite(self._score_lookup.get((*run, split), nan)) for split in splits)
        )

    def mean_score(self, runs: Sequence[Run], split: str) -> float:
        """Average within each task first, so that a task with fewer runs weighs as much."""
        scores = pd.Series([self.score(run, split) for run in runs], [run.task for run in runs])
        return float(scores.groupby(level=0).mean().mean())

    @cached_property
    def gains(self) -> pd.DataFrame:
        """A row for each pair of runs behind tests.csv, without named shifts.

        `gain` is over the run of `baseline`, and `relative` is its share of 1 minus that score.
        """
        tests = self._without_shifts(self.tests)[["task", "split", "method", "baseline"]]
        rows = []
        for task, split, method, baseline in tests.drop_duplicates().itertuples(index=False):
            for run, baseline_run in paired_runs(self.results.records, task, method, baseline):
                start = self.score(baseline_run, split)
                gain = self.score(run, split) - start
                rows.append((*run, split, baseline, gain, gain / (1 - start) if start < 1 else nan))
        return pd.DataFrame(rows, columns=[*Run._fields, "split", "baseline", "gain", "relative"])

    def home_split(self, task: str) -> str:
        """Return the task's test split in the regions that its models were trained on."""
        return SPATIAL_CV if SPATIAL_CV in self.results.splits[task].rows else RANDOM_TEST

    def target_split(self, task: str) -> str:
        """Return the task's test split in held-out regions, or else its only one."""
        is_held_out = GEOGRAPHIC_TEST in self.results.splits[task].rows
        return GEOGRAPHIC_TEST if is_held_out else self.home_split(task)

    def main_splits(self, task: str) -> list[str]:
        """Return the task's `home_split`, and its `target_split` if that is another."""
        return list(dict.fromkeys([self.home_split(task), self.target_split(task)]))

    def region_split(self, task: str) -> str:
        """Return the test split in which each of the task's regions is held out in turn."""
        return SPATIAL_CV if self.results.splits[task].regions is None else GEOGRAPHIC_TEST

    def region_sets(self, task: str) -> dict[tuple[str, ...], str]:
        """Return the titles of each region, of the development ones and the others, and of all.

        A key holds the regions whose tiles are pooled. The empty one stands for all.
        """
        regions = self.results.regions[task]
        development = tuple(name for name in regions if name in self.settings.options.development)
        others = tuple(name for name in regions if name not in development)
        titles: dict[tuple[str, ...], str] = {(name,): name for name in development + others}
        for pool, title in ((development, "Development regions"), (others, "Other regions")):
            if 1 < len(pool) < len(regions):
                titles[pool] = title
        return titles | {(): "All regions"}

    def region_tests(self, task: str) -> list[Tested]:
        return [(task, self.region_split(task), *regions) for regions in self.region_sets(task)]

    def is_development(self, task: str, regions: tuple[str, ...]) -> bool:
        """Return whether a key of `region_sets` has only regions that settings were chosen on."""
        return set(regions or self.results.regions[task]) <= set(self.settings.options.development)

    def count_labels(self, task: str, split: str, budget: int) -> tuple[float, float, float]:
        """Return a network's training and validation tiles, and a baseline's tiles, as counts.

        They are those of the models that predict `split`, as means over any folds. NaN is unknown.
        """
        whole = self.results.splits[task]
        parts = [whole]
        if split == whole.tested_by_folds:
            paths = (path for role, path in self.inputs.items() if role.startswith(f"fold {task} "))
            parts = list(map(Splits.read, paths))
        counts = []
        for part in parts:
            train, val = part.training_rows(budget), part.validation_rows(budget)
            baseline = np.union1d(train, val)
            if task in self.settings.with_whole_validation:
                val = part.rows[VAL]
            if split == SPATIAL_CV:
                baseline = np.setdiff1d(whole.training_rows(budget), part.rows[SPATIAL_CV])
            counts.append((len(train), len(val), len(baseline)))
        return tuple(np.mean(counts, axis=0)) if counts else (nan, nan, nan)

    def metric_name(self, task: str) -> str:
        return METRIC_NAMES[self.metrics[task]]

    def metric_phrase(self, task: str) -> str:
        """Return the metric's name as it stands within a sentence."""
        return self.metric_name(task).replace("Accuracy", "accuracy")

    def describe_metrics(self) -> str:
        return join_words(list(dict.fromkeys(map(self.metric_phrase, self.tasks))), "or")

    def describe_splits(self) -> str:
        """Return the test splits in words, to follow "on"."""
        words = {
            RANDOM_TEST: "random test tiles",
            SPATIAL_CV: f"the folds of {self.names.validation}",
            GEOGRAPHIC_TEST: f"the tiles of {self.names.region}",
        }
        return " and on ".join(words.get(split) or self.names.split(split) for split in self.splits)

    @cached_property
    def seed_counts(self) -> pd.Series:
        return self.scores.groupby(["task", "encoder", "method", "budget"])["seed"].nunique()

    def describe_seeds(self, spread: str) -> str:
        """Return a caption's sentence on the seeds. `spread` says how their spread is shown."""
        low, high = self.seed_counts.min(), self.seed_counts.max()
        amount = high if low == high else f"{low} to {high}"
        return "One seed." if high == 1 else f"Mean of {amount} seeds, {spread}."

    def describe_fitting(self) -> str:
        others = "assimilation and the" if self.settings.of_kind("assimilate") else "the"
        text = (
            "A network is fitted to the training tiles and makes its choices on the validation "
            f"tiles, while {others} baselines are fitted to both."
        )
        if self.settings.with_whole_validation and self.budgets[0] < FULL_BUDGET:
            text += (
                " On the released splits, all validation tiles choose a network's epoch, as in the "
                "paper, and the baselines get only the budget's share of them."
            )
        return text

    def describe_regions(self, task: str) -> str:
        """Return a caption's sentences on the scores by region."""
        sentences = [
            f"{self.metric_name(task)} on {self.names.task(task)} in each region, by models that "
            "did not learn from that region. A score of several regions pools their tiles, and "
            "says nothing of further regions."
        ]
        if self.metrics[task] in ("r2", "map"):
            sentences.append("It depends on a region's labels, so compare within a region only.")
        if any(self.is_development(task, (name,)) for name in self.results.regions[task]):
            sentences.append("Settings were chosen with the development regions' scores in view.")
        return " ".join(sentences)

    def describe_absent_intervals(self, tested: Iterable[Tested]) -> str:
        """Say which of these test sets have no interval, why, and what would give them one."""
        absent = [case for case in tested if not self.resampled.has_interval(case)]
        places = dict.fromkeys(
            f"in {self.region_sets(task)[tuple(regions)]}"
            if regions
            else self.names.on_split(split)
            for task, split, *regions in absent
        )
        if not places:
            return ""
        tasks = dict.fromkeys(case[0] for case in absent)
        subject = f" for {self.names.tasks(tasks)}" if len(tasks) < len(self.tasks) else ""
        return (
            f"There is no interval{subject} {join_words(list(places), 'or')}, because the tiles "
            f"fill fewer than {MIN_BLOCKS} blocks, where unequal blocks count as fewer. It takes "
            f"{join_words(self.resampled.remedies(absent))}."
        )

    def describe_intervals(self, tested: Sequence[Tested] = ()) -> str:
        """Return a caption's sentences on the intervals of these test sets, by default of all."""
        tested = tested or self.test_sets
        degrees = self.settings.bootstrap.block_degrees
        blocks = dict.fromkeys(self.results.blocks(degrees, *case).description for case in tested)
        text = f"95% intervals resample {join_words(list(blocks), 'or')}, and the seeds."
        if self.seed_counts.min() == 1:
            text += " With one seed, they leave out the chance in training."
        return f"{text} {self.describe_absent_intervals(tested)}".strip()

    @property
    def test_sets(self) -> list[Tested]:
        return [(task, split) for task in self.tasks for split in self.results.test_sets(task)]


def summarise(scores: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return each group's `mean` of `value` and standard error `sem`, in order of appearance."""
    return scores.groupby(by, sort=False)["value"].agg(["mean", "sem"]).reset_index()


def select(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    """Return the rows whose columns have these values."""
    return table[(table[list(values)] == list(values.values())).all(axis=1)]


def rank_methods(scores: pd.DataFrame) -> pd.DataFrame:
    """Replace `value` by the method's rank (1 is best) within its encoder, task, split and seed.

    If an encoder's methods differ in seeds, their means over seeds are ranked. A group that lacks
    one of its encoder's methods is left out.
    """
    by_method = scores.groupby(["encoder", "task", "split", "method"], sort=False, as_index=False)
    if by_method["seed"].nunique().groupby("encoder")["seed"].nunique().max() > 1:
        scores = by_method.agg({"value": "mean"}).assign(seed=0)
    groups = scores.groupby(["encoder", "task", "split", "seed"])["value"]
    sizes = groups.transform("size")
    is_complete = sizes == sizes.groupby(scores["encoder"]).transform("max")
    return scores.assign(value=groups.rank(ascending=False, method="min"))[is_complete]
