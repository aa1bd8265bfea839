"""What figures and tables are made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from earthadapt.evaluation.metrics import main_metric
from earthadapt.evaluation.results import Results
from earthadapt.study.locations import tests_file
from earthadapt.study.registry import NO_ENCODER
from earthadapt.study.report_settings import ReportSettings
from earthadapt.tiles.splits import GEOGRAPHIC_TEST

METRIC_TITLES = {"r2": "R²", "map": "mAP"}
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
    def scores(self) -> pd.DataFrame:
        """Each run's main metric."""
        scores = self.results.scores()
        return scores[scores["metric"] == scores["task"].map(self.metrics)]

    @cached_property
    def metrics(self) -> dict[str, str]:
        return {run.task: main_metric(r.task_kind) for run, r in self.results.records.items()}

    @property
    def tasks(self) -> list[str]:
        return list(self.settings.tasks)

    @property
    def splits(self) -> list[str]:
        return list(self.scores["split"].unique())

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.scores["encoder"].unique() if name != NO_ENCODER]

    @property
    def budgets(self) -> list[int]:
        return sorted(self.scores["budget"].unique())

    @cached_property
    def at_top_budget(self) -> pd.DataFrame:
        return self.scores[self.scores["budget"] == self.budgets[-1]]

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """Among an encoder's methods and the baselines, by task, split and seed. 1 is best."""
        scores = self.at_top_budget
        fields = pd.concat(
            scores[scores["encoder"].isin([encoder, NO_ENCODER])].assign(encoder=encoder)
            for encoder in self.encoders or [NO_ENCODER]
        ).reset_index(drop=True)
        groups = fields.groupby(["encoder", "task", "split", "seed"])["value"]
        return fields.assign(value=groups.rank(ascending=False, method="min"))

    def metric_title(self, task: str) -> str:
        return METRIC_TITLES[self.metrics[task]]

    def split_title(self, split: str) -> str:
        title = split.replace("_", " ").capitalize()
        return f"{title} ({self.settings.hold_out})" if split == GEOGRAPHIC_TEST else title

    def seeds_note(self, spread: str) -> str:
        count = self.scores["seed"].nunique()
        return "One seed." if count == 1 else f"Mean of {count} seeds, {spread}."


def summarise(scores: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """`mean` and its standard error `sem` for each group, in the study's order."""
    return scores.groupby(by, sort=False)["value"].agg(["mean", "sem"]).reset_index()
