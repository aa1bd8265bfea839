"""Mean scores and paired gains, with 95% intervals over blocks of test tiles and over seeds.

Every such interval of a study comes from here. So does the rule that withholds one, if the test
tiles fill too few blocks.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import nan
from typing import NamedTuple

import numpy as np

from earthadapt.evaluation import metrics
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.settings import Bootstrap, Run
from earthadapt.tiles.splits import SPATIAL_CV
from earthadapt.tiles.task_kinds import TASK_KINDS

MIN_BLOCKS = 5  # fewer have so few distinct resamples that an interval would look too certain
SUGGESTED_DEGREES = [step / 10**power for power in range(5) for step in (5, 2, 1)]

Tested = tuple[str, ...]  # a task, its test set, and the regions that this is narrowed to, if any


class Estimate(NamedTuple):
    """A mean over runs. The ends of its 95% interval are NaN if it has none."""

    value: float
    low: float
    high: float
    seeds: int  # of the task that has the fewest


def count_blocks(blocks: np.ndarray) -> int:
    """Return Kish's effective number of blocks: how many equal ones would give as exact a mean."""
    sizes = np.bincount(blocks)
    return round(sizes.sum() ** 2 / (sizes @ sizes))


def estimate(by_run: Mapping[Run, np.ndarray], bootstrap: Bootstrap) -> Estimate:
    """Average arrays of shape (1 + resamples,) over each task's runs, and then over the tasks.

    Each resample redraws the seeds too. A run whose observed value is undefined is left out.
    """
    by_task: dict[str, dict[Run, np.ndarray]] = defaultdict(dict)
    for run, values in by_run.items():
        if np.isfinite(values[0]):
            by_task[run.task][run] = values
    if not by_task:
        return Estimate(nan, nan, nan, 0)
    generator = np.random.default_rng(bootstrap.seed)
    means, counts = [], []
    for runs in by_task.values():
        seeds, seed_of_run = np.unique([run.seed for run in runs], return_inverse=True)
        values = np.array(list(runs.values())).T
        drawn = generator.multinomial(len(seeds), [1 / len(seeds)] * len(seeds), len(values))
        drawn[0] = 1  # the observed value has every seed once
        means.append(np.average(values, axis=1, weights=drawn[:, seed_of_run]))
        counts.append(len(seeds))
    mean = np.mean(means, axis=0)
    return Estimate(float(mean[0]), *metrics.percentile_interval(mean[1:]), min(counts))


class ResampledScores:
    """The block bootstrap of each run's main metric.

    `of(run, split, *regions)` has shape (1 + resamples,): the observed score, and then each
    resample's. All runs of a task get the same resamples, so their differences are paired.
    """

    def __init__(self, results: Results, bootstrap: Bootstrap) -> None:
        self._results, self.bootstrap = results, bootstrap
        self._blocks = cache(results.blocks)
        self.of = cache(self._resample_run)

    def mean(self, runs: Sequence[Run], split: str, *regions: str) -> Estimate:
        """Return the mean score of the runs. Its interval stays within what a score can be."""
        mean = estimate({run: self.of(run, split, *regions) for run in runs}, self.bootstrap)
        kinds = (TASK_KINDS[self._results.records[run].task_kind] for run in runs)
        least = -np.inf if any(kind.is_regression for kind in kinds) else 0
        return mean._replace(low=np.maximum(mean.low, least), high=np.minimum(mean.high, 1))

    def gain(self, pairs: Iterable[tuple[Run, Run]], split: str, *regions: str) -> Estimate:
        """Return the mean gain of each pair's first run over its partners."""
        gains = defaultdict(list)
        for run, other in pairs:
            gains[run].append(self.of(run, split, *regions) - self.of(other, split, *regions))
        return estimate({run: np.mean(g, axis=0) for run, g in gains.items()}, self.bootstrap)

    def _resample_run(self, run: Run, split: str, *regions: str) -> np.ndarray:
        return self.resample(self._results.columns(run, split, *regions), run, split, *regions)

    def resample(self, columns: Columns, run: Run, split: str, *regions: str) -> np.ndarray:
        """Like `of`, but score these columns in place of the run's own."""
        from scipy.special import ndtri, stdtrit

        kind, bootstrap = self._results.records[run].task_kind, self.bootstrap
        metric = metrics.task_metrics(kind)[metrics.main_metric(kind)]
        observed = metrics.score(metric, columns)
        blocks = self._blocks(bootstrap.block_degrees, run.task, split, *regions).numbers
        if (count := count_blocks(blocks)) < MIN_BLOCKS:
            return np.array([observed, *[nan] * bootstrap.resamples])
        weights = metrics.block_weights(blocks, bootstrap.resamples, bootstrap.seed)
        resampled = np.concatenate([[observed], *(metric(columns, part) for part in weights)])
        # Percentiles of few blocks cover too little, so they are widened to Student's interval.
        widening = np.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.975) / ndtri(0.975)
        return observed + widening * (resampled - observed)

    def has_interval(self, tested: Tested, degrees: float | None = None) -> bool:
        blocks = self._blocks(degrees or self.bootstrap.block_degrees, *tested).numbers
        return count_blocks(blocks) >= MIN_BLOCKS

    def remedies(self, without_interval: Iterable[Tested]) -> list[str]:
        """Return what would give these test sets an interval, in words."""
        smaller = [size for size in SUGGESTED_DEGREES if size < self.bootstrap.block_degrees]
        sizes, others = [], []
        for tested in without_interval:
            if size := next((size for size in smaller if self.has_interval(tested, size)), None):
                sizes.append(size)
            elif tested[1] != SPATIAL_CV:
                others.append("test tiles in more places")
            elif self._results.splits[tested[0]].block_km:
                others.append("a smaller splits.block_km")
            else:
                others.append("more groups under points.group")
        setting = [f"bootstrap.block_degrees of {min(sizes):g}"] if sizes else []
        return [*setting, *dict.fromkeys(others)]
