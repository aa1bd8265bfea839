"""Readable names for a study's methods, tasks, encoders and splits.

What figures and tables are made from.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Self

import pandas as pd

from earthadapt.evaluation.metrics import main_metric
from earthadapt.evaluation.results import Results, robustness
from earthadapt.evaluation.settings import NO_ENCODER, Run, paired_runs
from earthadapt.report.settings import ReportSettings
from earthadapt.runtime.locations import tests_file
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV, TRAIN, TUNING, VAL
from earthadapt.tiles.summary import Summary

# Each as a title, and within a sentence.
METHODS = {
    "mean": ("Mean label", "the mean label"),
    "trees": ("Boosted trees", "boosted trees"),
    "forest": ("Forest ensemble", "the forest ensemble"),
    "lp": ("Linear probing", "linear probing"),
    "ft": ("Fine-tuning", "fine-tuning"),
    "jt": ("Joint training", "joint training"),
    "ttt": ("Test-time training, random batches", "test-time training with random batches"),
    "ttt_geo": (
        "Test-time training, geographic batches",
        "test-time training with geographic batches",
    ),
    "assimilate": ("Assimilation (ours)", "assimilation"),
    "ttt_input": ("Test-time training, input only", "test-time training on the input only"),
    "fused": ("Fusion of trees and encoder", "the fusion of trees and encoder"),
}
SPLITS = {
    TRAIN: "Training tiles",
    VAL: "Validation tiles",
    TUNING: "Tuning region",
    RANDOM_TEST: "Random test tiles",
}


class Names:
    """The name in `report.names`, or else a built-in one, or else the identifier with spaces."""

    def __init__(self, settings: ReportSettings, validation: str = "cross-validation") -> None:
        self.validation = validation  # in words, which say what kind it is
        self._settings = settings
        self._given = {
            identifier: " ".join(name.split())
            for identifier, name in settings.options.names.items()
            if name.strip()
        }
        methods = dict.fromkeys(run.method for run in (*settings.runs, *settings.missing))
        self._methods = _distinct({each: self._method_title(each) for each in methods})
        self._tasks = self._distinct_names(settings.tasks)
        self._encoders = self._distinct_names(settings.encoders)
        self.region = self.of(settings.hold_out) or "the held-out region"
        held_out = f"{self.region} (held out)" if settings.hold_out else "Held-out region"
        shifts = {shift: self.of(shift) for shift in settings.shifts}
        self._splits = _distinct(
            SPLITS | {SPATIAL_CV: validation.capitalize(), GEOGRAPHIC_TEST: held_out} | shifts
        )

    def of(self, identifier: str) -> str:
        """Return the name of anything that has no built-in one, such as a modality."""
        return self._given.get(identifier) or identifier.replace("_", " ")

    def task(self, task: str) -> str:
        return self._tasks.get(task) or self.of(task)

    def tasks(self, tasks: Iterable[str]) -> str:
        return ", ".join(map(self.task, tasks))

    def encoder(self, encoder: str) -> str:
        return self._encoders.get(encoder, encoder)

    def method(self, method: str) -> str:
        return self._methods.get(method) or self._method_title(method)

    def is_built_in(self, method: str) -> bool:
        return method in METHODS and self.method(method) == METHODS[method][0]

    def phrase(self, method: str) -> str:
        """Return a method's name as it stands within a sentence."""
        return METHODS[method][1] if self.is_built_in(method) else self.method(method)

    def opening(self, method: str) -> str:
        """Return a method's name as it begins a sentence."""
        phrase = self.phrase(method)
        return phrase[0].upper() + phrase[1:] if self.is_built_in(method) else phrase

    def comparison(self, method: str, baseline: str) -> str:
        return f"{self.method(method)} over {self.phrase(baseline)}"

    def run(self, run: Run, in_a_sentence: bool = True) -> str:
        method = self.phrase(run.method) if in_a_sentence else self.method(run.method)
        return method if run.encoder == NO_ENCODER else f"{method} on {self.encoder(run.encoder)}"

    def split(self, split: str) -> str:
        return self._splits.get(split) or self.of(split)

    def place(self, split: str) -> str:
        """Return a test split with its preposition, such as "in Africa"."""
        places = {
            RANDOM_TEST: "on random test tiles",
            SPATIAL_CV: f"in {self.validation}",
            GEOGRAPHIC_TEST: f"in {self.region}",
        }
        return places.get(split) or f"under the shift “{self.split(split)}”"

    def gap(self, title: str) -> str:
        """Return the name of a gap, whose title is a task or `task:shift`."""
        task, _, shift = title.partition(":")
        return f"{self.task(task)}: {self.split(shift)}" if shift else self.task(task)

    def within(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the table with names in its columns `task`, `method`, `encoder` and `split`."""
        naming = {
            "task": self.gap,
            "method": self.method,
            "encoder": self.encoder,
            "split": self.split,
        }
        return table.assign(**{c: table[c].map(name) for c, name in naming.items() if c in table})

    def key(self, splits: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return by kind the identifier of each name in the report that differs from it."""
        encoders = dict.fromkeys(run.encoder for run in self._settings.runs)
        kinds = {
            "Methods": self._methods,
            "Tasks": self._tasks,
            "Encoders": {encoder: self.encoder(encoder) for encoder in encoders},
            "Test sets": {split: self.split(split) for split in splits},
        }
        differing = {
            kind: {name: identifier for identifier, name in names.items() if name != identifier}
            for kind, names in kinds.items()
        }
        return {kind: names for kind, names in differing.items() if names}

    def _method_title(self, method: str) -> str:
        # A task may well be called "forest", and the name that is given is then the task's.
        is_renamed = method in self._given and method not in self._settings.tasks
        return METHODS[method][0] if method in METHODS and not is_renamed else self.of(method)

    def _distinct_names(self, identifiers: Iterable[str]) -> dict[str, str]:
        return _distinct({identifier: self.of(identifier) for identifier in identifiers})


def _distinct(names: Mapping[str, str]) -> dict[str, str]:
    """Add the identifier to a name that is used twice, since tables would pool the two."""
    uses = Counter(names.values())
    return {each: name if uses[name] == 1 else f"{name} ({each})" for each, name in names.items()}


METRIC_TITLES = {
    "r2": "R²",
    "map": "mAP",
    "accuracy": "Accuracy",
    "miou": "mIoU",
    "f1": "macro F1",
    "f1_micro": "micro F1",
}
NUMBERS_IN_TESTS = ("mean_gain", "p", "p_holm", "ci_low", "ci_high")


@dataclass(frozen=True)
class Content:
    settings: ReportSettings
    results: Results
    tests: pd.DataFrame
    inputs: Mapping[str, Path]

    @classmethod
    def read(cls, settings: ReportSettings, inputs: Mapping[str, Path]) -> Self:
        tests = pd.read_csv(
            tests_file(settings.study),
            keep_default_na=False,  # a method may well be called "null"
            na_values={column: [""] for column in NUMBERS_IN_TESTS},
        )
        return cls(settings, Results.read(settings.runs, inputs), tests, inputs)

    @cached_property
    def names(self) -> Names:
        folded = (splits for splits in self.results.splits.values() if splits.folds is not None)
        kinds = {splits.validation_in_words for splits in folded}
        return Names(self.settings, *kinds) if len(kinds) == 1 else Names(self.settings)

    @cached_property
    def all_scores(self) -> pd.DataFrame:
        """Each run's main metric."""
        scores = self._every_metric
        return scores[scores["metric"] == scores["task"].map(self.metrics)]

    @cached_property
    def _every_metric(self) -> pd.DataFrame:
        return self.results.scores()

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The scores without named shifts and methods that leave a modality out, shown apart."""
        return self._unshifted(self.with_shifts)

    @cached_property
    def with_shifts(self) -> pd.DataFrame:
        return self._unablated(self.all_scores)

    @cached_property
    def robustness(self) -> pd.DataFrame:
        return self._unablated(robustness(self._every_metric, self.settings.gaps))

    def _unablated(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[~table["method"].isin({run.method for run, _ in self.settings.ablated_pairs})]

    def _unshifted(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[~table["split"].isin(self.settings.shifts)]

    @cached_property
    def _score_of(self) -> dict:
        return self.all_scores.set_index([*Run._fields, "split"])["value"].to_dict()

    def score(self, run: Run, split: str) -> float:
        return self._score_of[(*run, split)]

    def rows_of(self, runs: Iterable[Run]) -> pd.DataFrame:
        scores = self._unshifted(self.all_scores)
        return scores[pd.MultiIndex.from_frame(scores[list(Run._fields)]).isin(set(runs))]

    @cached_property
    def adaptation_runs(self) -> list[Run]:
        """Runs that adapt and those that they start from, in the study's order."""
        paired = {run for pair in self.settings.adapted_pairs for run in pair}
        return [run for run in self.settings.runs if run in paired]

    @property
    def adaptation_methods(self) -> list[str]:
        return list(dict.fromkeys(run.method for run in self.adaptation_runs))

    @cached_property
    def gains(self) -> pd.DataFrame:
        """A row for each pair behind tests.csv, apart from the named shifts."""
        rows = []
        tests = self._unshifted(self.tests)[
            ["task", "split", "method", "baseline"]
        ].drop_duplicates()
        for task, split, method, baseline in tests.itertuples(index=False):
            for run, partner in paired_runs(self.results.records, task, method, baseline):
                start = self.score(partner, split)
                gain = self.score(run, split) - start
                relative = gain / (1 - start) if start < 1 else nan
                rows.append((*run, split, baseline, gain, relative))
        return pd.DataFrame(rows, columns=[*Run._fields, "split", "baseline", "gain", "relative"])

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        return {
            task: Summary.read(self.inputs[f"summary {task}"]) for task in self.settings.summarised
        }

    @cached_property
    def metrics(self) -> dict[str, str]:
        return {run.task: main_metric(r.task_kind) for run, r in self.results.records.items()}

    @property
    def tasks(self) -> list[str]:
        return list(self.settings.tasks)

    @property
    def splits(self) -> list[str]:
        """The test splits. The held-out region comes last."""
        return sorted(self.scores["split"].unique(), key=lambda split: split == GEOGRAPHIC_TEST)

    @property
    def encoders(self) -> list[str]:
        present = set(self.scores["encoder"])
        return [name for name in self.settings.encoders if name in present]

    @property
    def budgets(self) -> list[int]:
        return sorted(self.scores["budget"].unique())

    @cached_property
    def at_top_budget(self) -> pd.DataFrame:
        return self.scores[self.scores["budget"] == self.budgets[-1]]

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """Ranks among an encoder's methods and the baselines, by task, split and seed."""
        scores = self.at_top_budget
        fields = pd.concat(
            scores[scores["encoder"].isin([encoder, NO_ENCODER])].assign(encoder=encoder)
            for encoder in self.encoders or [NO_ENCODER]
        ).reset_index(drop=True)
        return self.ranked(fields)

    def ranked(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Rank by encoder, task, split and seed. A field that lacks a run is left out."""
        groups = scores.groupby(["encoder", "task", "split", "seed"])["value"]
        sizes = groups.transform("size")
        whole = sizes == sizes.groupby(scores["encoder"]).transform("max")
        return scores.assign(value=groups.rank(ascending=False, method="min"))[whole]

    def metric_title(self, task: str) -> str:
        return METRIC_TITLES[self.metrics[task]]

    def gap_metrics(self) -> str:
        tasks: dict[str, dict[str, None]] = {}
        for gap in self.settings.gaps:
            tasks.setdefault(METRIC_TITLES[gap.metric], {})[gap.task] = None
        named = [f"{metric} for {self.names.tasks(own)}" for metric, own in tasks.items()]
        return f"The score is {'; '.join(named if len(named) > 1 else tasks)}."

    def home_split(self, task: str) -> str:
        """Return the task's test split in the regions that its models were trained on."""
        return SPATIAL_CV if SPATIAL_CV in self.results.splits[task].rows else RANDOM_TEST

    def split_title(self, split: str) -> str:
        return self.names.split(split)

    def splits_in_words(self) -> str:
        """Return the test splits as they follow "on"."""
        words = {
            RANDOM_TEST: "random test tiles",
            SPATIAL_CV: f"the folds of {self.names.validation}",
            GEOGRAPHIC_TEST: f"held-out tiles in {self.names.region}",
        }
        return " and on ".join(words.get(split) or self.names.split(split) for split in self.splits)

    def seeds_note(self, spread: str) -> str:
        count = self.scores["seed"].nunique()
        amount = f"up to {count}" if self.settings.missing else count
        return "One seed." if count == 1 else f"Mean of {amount} seeds, {spread}."


def summarise(scores: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """`mean` and its standard error `sem` for each group, in the study's order."""
    return scores.groupby(by, sort=False)["value"].agg(["mean", "sem"]).reset_index()
