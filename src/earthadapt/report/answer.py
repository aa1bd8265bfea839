"""The answer for a task from the user's file: the best method, its error, and if it beats the mean.

The findings, and the figures and tables on such a task, all get their numbers from `Answer`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import estimate
from earthadapt.evaluation.conformal import COVERAGE_PERCENT, calibrate_interval
from earthadapt.evaluation.metrics import Metric, area_under_roc, score
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.scoring import observed_and_predicted
from earthadapt.evaluation.settings import Run
from earthadapt.report.content import Content, select
from earthadapt.report.items import format_measurement, format_number
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, SPATIAL_CV, Splits

BASELINE = "mean"


@dataclass(frozen=True)
class Answer:
    """The runs of one task, compared on its test split in the training regions.

    A `Run` here stands for all its seeds, and every number is a mean over them.
    """

    content: Content
    task: str

    @property
    def label(self) -> StoredModality:
        return self.content.summaries[self.task].label

    @property
    def is_binary(self) -> bool:
        return self.label.categorical and self.label.channels == 2

    @property
    def splits(self) -> Splits:
        return self.content.results.splits[self.task]

    @property
    def split(self) -> str:
        return self.content.home_split(self.task)

    @property
    def tested_on(self) -> str:
        return self.splits.cv_description if self.split == SPATIAL_CV else "the random test"

    @cached_property
    def runs(self) -> list[Run]:
        """Each method's first seed at the largest budget, by falling mean score over all seeds."""
        scores = select(self.content.scores, task=self.task, split=self.split)
        scores = scores[scores["budget"] == scores["budget"].max()]
        groups = scores.groupby(["encoder", "method", "budget"], sort=False, as_index=False)
        means = groups.agg({"seed": "first", "value": "mean"})
        ordered = means.sort_values("value", ascending=False, kind="stable")
        return [Run(self.task, *row) for row in ordered[list(Run._fields[1:])].to_numpy().tolist()]

    @property
    def best(self) -> Run:
        """The best run, not counting the mean label unless there is nothing else."""
        return next((run for run in self.runs if run.method != BASELINE), self.runs[0])

    @property
    def best_name(self) -> str:
        return self.content.names.run(self.best)

    def seeds(self, run: Run) -> list[Run]:
        """Return the runs that differ from this one in nothing but their seed, itself included."""
        return [r for r in self.content.settings.runs if r._replace(seed=run.seed) == run]

    def describe_best(self) -> str:
        count = len(self.seeds(self.best))
        seeds = "one seed" if count == 1 else f"{count} seeds"
        return f"{self.best_name} in {self.tested_on}, with {seeds}"

    def columns(self, run: Run, split: str = "") -> list[Columns]:
        """Return the columns of each seed."""
        return [self.content.results.columns(seed, split or self.split) for seed in self.seeds(run)]

    def pairs(self, run: Run, split: str = "") -> np.ndarray:
        """Return (2, seeds, points): observed and predicted, in the label's units or as classes."""
        by_seed = [observed_and_predicted(part, self.label) for part in self.columns(run, split)]
        return np.stack(by_seed, axis=1)

    def score(self, run: Run, split: str = "") -> float:
        return self.content.mean_score(self.seeds(run), split or self.split)

    def mean_of(self, metric: Metric, run: Run, split: str = "") -> float:
        return float(np.mean([score(metric, columns) for columns in self.columns(run, split)]))

    def errors(self, run: Run, split: str = "") -> tuple[float, float]:
        """Return the mean absolute error and the RMSE, in the label's units."""
        errors = np.subtract(*self.pairs(run, split))
        return np.abs(errors).mean(), np.sqrt(np.mean(errors**2, axis=1)).mean()

    def confusion(self) -> pd.DataFrame:
        """Return the best run's counts, with observed classes as rows and predicted as columns."""
        counts = np.zeros((self.label.channels,) * 2)
        np.add.at(counts, tuple(self.pairs(self.best)), 1)
        classes = list(self.label.bands)
        return pd.DataFrame(counts / len(self.seeds(self.best)), classes, classes)

    def accuracy_by_class(self) -> pd.DataFrame:
        """Return each class's counts, and its user's and producer's accuracy in percent."""
        counts = self.confusion()
        table = pd.DataFrame({"observed": counts.sum(axis=1), "predicted": counts.sum(axis=0)})
        hits = 100 * np.diag(counts)
        return table.assign(users=hits / table["predicted"], producers=hits / table["observed"])

    def sentences(self) -> list[str]:
        """Return the answer in words, as it opens the report."""
        count = len(self.splits.rows[self.split])
        opening = f"The best method in {self.tested_on}, on {count:,} points, is {self.best_name}."
        if self.runs[0] != self.best:
            opening = f"No method does better than the mean in {self.tested_on}."
            opening += f" The closest is {self.best_name}."
        error = self._describe_error(self.split)
        sentences = [opening, f"It {error}.", self._compare_with_constant()]
        records, bounds = self.content.results.records, self.content.settings.bounds[self.task]
        intervals = (
            calibrate_interval(records[run], self.splits, self.label, bounds)
            for run in self.seeds(self.best)
        )
        if shares := [i.coverage_inside for i in intervals if i and np.isfinite(i.coverage_inside)]:
            covered = f"{np.mean(shares):.0%} of the validated labels"
            sentences.append(f"Its {COVERAGE_PERCENT}% interval holds {covered}.")
        if GEOGRAPHIC_TEST in self.splits.rows:
            error = self._describe_error(GEOGRAPHIC_TEST)
            sentences.append(
                f"In {self.content.names.region}, where it was not trained, it {error}."
            )
        return sentences

    def _describe_error(self, split: str) -> str:
        main = self.score(self.best, split)
        if self.label.categorical:
            auc = self.mean_of(area_under_roc, self.best, split) if self.is_binary else np.nan
            ranking = "" if np.isnan(auc) else f", with an AUC of {format_number(auc, 2)}"
            return f"gives {main:.0%} of the points their class{ranking}"
        errors = map(format_measurement, self.errors(self.best, split))
        mae, rmse = (f"{error} {self.label.units}".strip() for error in errors)
        scale = " on the log scale" if self.label.encodes else ""
        explained = f"its R²{scale} is {format_number(main, 2)}"
        return f"is off by {mae} on average (RMSE {rmse}), and {explained}"

    def _compare_with_constant(self) -> str:
        """Compare with one value for all points, which is harder to beat than the folds' means."""
        resampled = self.content.resampled
        best = self.columns(self.best)[0]
        labels = best["label"]
        constant = best | {"prediction": np.broadcast_to(labels.mean(axis=0), labels.shape)}
        start = resampled.resample(constant, self.best, self.split)
        gains = {run: resampled.of(run, self.split) - start for run in self.seeds(self.best)}
        gain, low, high, _ = estimate(gains, resampled.bootstrap)
        # The constant's own error is left out, since the table's `mean` has a different one.
        rival = "the commonest class" if self.label.categorical else "one value for all points"
        interval = f"a 95% interval from {format_number(low, 2)} to {format_number(high, 2)}"
        margin = (
            f"the gain in {'accuracy' if self.label.categorical else 'R²'} is "
            f"{format_number(gain, 2)}, with {'no interval' if np.isnan(low) else interval}"
        )
        if not gain > 0 or self.runs[0] != self.best:
            return f"It does not beat {rival}, so do not rely on its differences between places."
        if low > 0:
            return f"It beats {rival}: {margin}."
        return f"It is ahead of {rival}, but that may be chance: {margin}."
