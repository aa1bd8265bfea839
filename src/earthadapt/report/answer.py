"""The answer for a task from the user's file: the best method, its error, and if it beats the mean.

The findings, and the figures and tables on such a task, all get their numbers from `Answer`.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from earthadapt.evaluation.conformal import COVERAGE_PERCENT, calibrate_interval
from earthadapt.evaluation.metrics import block_weights, percentile_interval, task_metrics
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.scoring import observed_and_predicted
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report.content import Content, select
from earthadapt.report.items import format_measurement, format_number
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, SPATIAL_CV, Splits

BASELINE = "mean"


@dataclass(frozen=True)
class Answer:
    """The runs of one task, compared on its test split in the training regions."""

    content: Content
    task: str

    @property
    def label(self) -> StoredModality:
        return self.content.summaries[self.task].label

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

    def columns(self, run: Run, split: str = "") -> Columns:
        return self.content.results.records[run].splits[split or self.split]

    def pairs(self, run: Run, split: str = "") -> list[np.ndarray]:
        """Return the observed and the predicted values in the label's units, or the classes."""
        return observed_and_predicted(self.columns(run, split), self.label)

    def errors(self, run: Run, split: str = "") -> tuple[float, float]:
        """Return the mean absolute error and the RMSE, in the label's units."""
        errors = np.subtract(*self.pairs(run, split))
        return np.abs(errors).mean(), np.sqrt(np.mean(errors**2))

    def training_points(self, run: Run) -> float:
        """Return how many points a run learnt from, as a mean over any folds. NaN is unknown."""
        rows, folds = self.splits.training_rows(run.budget), self.splits.folds
        if folds is None:
            return len(rows)
        if run.encoder == NO_ENCODER:
            return len(rows) * (1 - 1 / len(np.unique(folds)))
        sizes = self.content.summaries[self.task].fold_sizes
        return np.nan if sizes is None else float(sizes[:, run.budget - 1].mean())

    def confusion(self) -> pd.DataFrame:
        """Return the best run's counts, with observed classes as rows and predicted as columns."""
        counts = np.zeros((self.label.channels,) * 2, dtype=int)
        np.add.at(counts, tuple(self.pairs(self.best)), 1)
        return pd.DataFrame(counts, list(self.label.bands), list(self.label.bands))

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
        record = self.content.results.records[self.best]
        bounds = self.content.settings.bounds[self.task]
        interval = calibrate_interval(record, self.splits, self.label, bounds)
        if interval and np.isfinite(interval.coverage_inside):
            covered = f"{interval.coverage_inside:.0%} of the validated labels"
            sentences.append(f"Its {COVERAGE_PERCENT}% interval holds {covered}.")
        if GEOGRAPHIC_TEST in self.splits.rows:
            error = self._describe_error(GEOGRAPHIC_TEST)
            sentences.append(f"In {self.content.names.region}, which was held out, it {error}.")
        return sentences

    def _describe_error(self, split: str) -> str:
        score = self.content.score(self.best, split)
        if self.label.categorical:
            return f"gives {score:.0%} of the points their class"
        errors = map(format_measurement, self.errors(self.best, split))
        mae, rmse = (f"{error} {self.label.units}".strip() for error in errors)
        scale = " on the log scale" if self.label.encodes else ""
        explained = f"its R²{scale} is {format_number(score, 2)}"
        return f"is off by {mae} on average (RMSE {rmse}), and {explained}"

    def _compare_with_constant(self) -> str:
        """Compare with one value for all points, which is harder to beat than the folds' means."""
        content, best = self.content, self.columns(self.best)
        labels = best["label"]
        kind = content.results.records[self.best].task_kind
        constant = best | {"prediction": np.broadcast_to(labels.mean(axis=0), labels.shape)}
        metric = task_metrics(kind)[content.metrics[self.task]]
        bootstrap = content.settings.bootstrap
        blocks = content.results.blocks(self.task, self.split, bootstrap.block_degrees)
        if not blocks.any():  # all in one block, which every resample would repeat
            blocks = np.arange(len(blocks))
        resampled = block_weights(blocks, bootstrap.resamples, bootstrap.seed)
        weights = chain([np.ones((1, len(blocks)))], resampled)
        gains = np.concatenate([metric(best, part) - metric(constant, part) for part in weights])
        gain = gains[0]  # of the tiles as they are; the rest are of resamples
        low, high = percentile_interval(gains[1:])
        # The constant's own error is left out, since the table's `mean` has a different one.
        rival = "the commonest class" if self.label.categorical else "one value for all points"
        margin = (
            f"the gain in {'accuracy' if self.label.categorical else 'R²'} is "
            f"{format_number(gain, 2)}, with a 95% interval from "
            f"{format_number(low, 2)} to {format_number(high, 2)}"
        )
        if not gain > 0 or self.runs[0] != self.best:
            return f"It does not beat {rival}, so do not rely on its differences between places."
        if low > 0:
            return f"It beats {rival}: {margin}."
        return f"It is ahead of {rival}, but that may be chance: {margin}."
