"""Paired comparisons between methods: the rows of tests.csv."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import block_weights, percentile_interval
from earthadapt.evaluation.metrics import main_metric, metrics_of, score
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.runs import Run, paired_runs
from earthadapt.evaluation.settings import Bootstrap, Comparison
from earthadapt.runtime.errors import UserError

ALPHA = 0.05
COLUMNS = [
    "family", "task", "split", "method", "baseline",
    "n", "mean_gain", "p", "p_holm", "ci_low", "ci_high",
]  # fmt: skip


class ResampledScores:
    """Each run's main metric on a split, as observed and then on every resample."""

    def __init__(self, results: Results, bootstrap: Bootstrap) -> None:
        self._results, self._bootstrap = results, bootstrap
        self._blocks = cache(partial(results.blocks, degrees=bootstrap.block_degrees))
        self.of = cache(self._scores)

    def count_blocks(self, task: str, split: str) -> int:
        return int(self._blocks(task, split).max()) + 1

    def _scores(self, run: Run, split: str) -> np.ndarray:
        record, blocks = self._results.records[run], self._blocks(run.task, split)
        metric = metrics_of(record.task_kind)[main_metric(record.task_kind)]
        columns, resamples = record.splits[split], self._bootstrap.resamples
        if blocks.max() == 0:  # one block resamples to itself, which would look like certainty
            return np.array([score(metric, columns), *[np.nan] * resamples])
        weights = block_weights(blocks, resamples, self._bootstrap.seed)
        return np.concatenate([[score(metric, columns)], *(metric(columns, w) for w in weights)])

    def test(
        self, pairs: Sequence[tuple[Run, Run]], split: str
    ) -> tuple[int, float, float, float, float]:
        gains = np.array([self.of(run, split) - self.of(other, split) for run, other in pairs])
        observed, interval = gains[:, 0], percentile_interval(gains[:, 1:].mean(axis=0))
        return len(pairs), float(observed.mean()), wilcoxon_p(observed), *interval


def compare(
    results: Results,
    comparisons: Mapping[str, Comparison],
    resampled: ResampledScores,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> pd.DataFrame:
    wanted = [
        (family, task, split, method, comparison.baseline)
        for (family, comparison), task in product(sorted(comparisons.items()), results.splits)
        for split, method in product(results.test_sets(task), comparison.methods)
    ]
    rows = []
    for done, (family, task, split, method, baseline) in enumerate(wanted, start=1):
        if pairs := paired_runs(results.records, task, method, baseline):
            _require_same_checkpoints(results, pairs)
            rows.append((family, task, split, method, baseline, *resampled.test(pairs, split)))
        progress(done, len(wanted))
    table = pd.DataFrame(rows, columns=[name for name in COLUMNS if name != "p_holm"])
    table["p_holm"] = table.groupby("family")["p"].transform(holm) if rows else []
    return table[COLUMNS]


def wilcoxon_p(gains: np.ndarray) -> float:
    """Return the one-sided p of gains above zero. Zeros are dropped; with nothing left, p is 1."""
    from scipy.stats import wilcoxon

    nonzero = gains[np.isfinite(gains) & (gains != 0)]
    if not len(nonzero):
        return 1.0
    return float(wilcoxon(nonzero, alternative="greater", correction=False).pvalue)


def holm(p_values: Iterable[float]) -> np.ndarray:
    from statsmodels.stats.multitest import multipletests

    return multipletests(list(p_values), method="holm")[1]


def power_warnings(tests: pd.DataFrame) -> list[str]:
    """A sentence for each family whose pairs are too few to be significant, whatever the gains."""
    sentences = []
    for family, rows in tests.groupby("family"):
        pairs = int(rows["n"].max())
        lowest = min(1.0, len(rows) * 0.5**pairs)
        if lowest > ALPHA:
            needed = int(np.ceil(np.log2(len(rows) / ALPHA)))
            sentences.append(
                f"n = {pairs} is too small to reach {ALPHA} in the {family} family: over its "
                f"{len(rows)} tests, Holm's p cannot fall below {lowest:.3g}. That takes at least "
                f"{needed} pairs (encoders times seeds)."
            )
    return sentences


def _require_same_checkpoints(results: Results, pairs: Sequence[tuple[Run, Run]]) -> None:
    """Refuse pairs with different weights, as other hardware gives: that difference is no gain."""
    for run, baseline in pairs:
        ours, theirs = (results.records[r].provenance.get("checkpoint") for r in (run, baseline))
        if ours and theirs and ours["key"] == theirs["key"] and ours["digest"] != theirs["digest"]:
            stale = [
                str(results.paths[other])
                for other, record in results.records.items()
                if record.provenance.get("checkpoint", {}).get("key") == ours["key"]
            ]
            raise UserError(
                f"{results.paths[run]}: {run.method} and {baseline.method} were scored with "
                "different weights, from two trainings of one checkpoint, so their difference is "
                f"no gain. Delete these records and run again: {' '.join(stale)}"
            )
