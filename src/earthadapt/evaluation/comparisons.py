"""Paired comparisons between methods: the rows of tests.csv.

The paper's claims, each as a difference between the mean scores of two groups of runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from earthadapt.evaluation.metrics import (
    block_weights,
    main_metric,
    metrics_of,
    percentile_interval,
    score,
)
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.settings import Bootstrap, Comparison, Roles, Run, paired_runs
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV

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


CLAIM_COLUMNS = ["claim", "split", "estimate", "ci_low", "ci_high", "verdict"]
MARGIN = 0.05  # how far behind training from scratch may be, and still compete
ROUNDING = 1e-6  # two runs that do the same can differ by this much
FEWEST_BLOCKS = 5  # fewer have so few resamples that an interval would look too certain
CLAIMS = {
    "scores_fall": "Scores fall in the held-out region",
    "pretraining_helps": "Pretraining helps with few labels",
    "scratch_competes": "Training from scratch competes with all labels",
    "multimodal_helps": "Multimodal pretraining helps",
    "ttt_helps": "TTT-MMR helps",
    "geographic_batches_help": "Geographic batches beat random ones",
}
Scored = tuple[Run, str]  # a run, and the split that it is scored on


class Contrast(NamedTuple):
    """The scores that a claim expects to be higher, and lower, for one task and seed."""

    higher: list[Scored]
    lower: list[Scored]


@dataclass(frozen=True)
class Cell:
    """The runs of one task and seed."""

    runs: Sequence[Run]
    roles: Roles
    splits: Sequence[str]

    def contrasts(self) -> Iterator[tuple[str, str, Contrast]]:
        """Yield each claim with a split. Either side is empty if the study lacks its runs."""
        if GEOGRAPHIC_TEST in self.splits:
            runs = self._fine_tuned(FULL_BUDGET) or self._of(self.roles.trained, FULL_BUDGET)
            home, abroad = ([(run, split) for run in runs] for split in self.splits)
            yield "scores_fall", GEOGRAPHIC_TEST, Contrast(home, abroad)
        fewest = min((r.budget for r in self.runs if r.method == self.roles.fine_tuning), default=0)
        few = fewest if fewest < FULL_BUDGET else 0
        pretrained = ("unimodal", "multimodal")
        groups = {
            "pretraining_helps": (
                self._fine_tuned(few, pretrained),
                self._fine_tuned(few, ["none"]),
            ),
            "scratch_competes": (
                self._fine_tuned(FULL_BUDGET, ["none"]),
                self._fine_tuned(FULL_BUDGET, pretrained),
            ),
            "multimodal_helps": (
                self._fine_tuned(fewest, ["multimodal"]),
                self._fine_tuned(fewest, ["unimodal"]),
            ),
            "ttt_helps": self._paired(self.roles.adapting),
            "geographic_batches_help": self._paired(self.roles.geographic),
        }
        for claim, sides in groups.items():
            for split in self.splits:
                higher, lower = ([(run, split) for run in side] for side in sides)
                yield claim, split, Contrast(higher, lower)

    def _of(self, methods: Sequence[str], budget: int) -> list[Run]:
        return [run for run in self.runs if run.method in methods and run.budget == budget]

    def _fine_tuned(self, budget: int, pretraining: Sequence[str] = ()) -> list[Run]:
        runs = self._of([self.roles.fine_tuning], budget)
        groups = self.roles.pretraining
        return [run for run in runs if not pretraining or groups.get(run.encoder) in pretraining]

    def _paired(self, partners: Mapping[str, str]) -> tuple[list[Run], list[Run]]:
        pairs = {
            run: partner
            for run in self._of(list(partners), FULL_BUDGET)
            if (partner := run._replace(method=partners[run.method])) in self.runs
        }
        return list(pairs), list(pairs.values())


def judge_claims(
    runs: Sequence[Run],
    test_sets: Callable[[str], Sequence[str]],
    roles: Roles,
    scores: ResampledScores,
    bootstrap: Bootstrap,
) -> pd.DataFrame:
    """Return the rows of claims.csv. An estimate above 0 is a difference in the claim's favour."""
    cells = defaultdict(list)
    for run in runs:
        cells[run.task, run.seed].append(run)
    differences: dict[tuple[str, str], dict[str, list[np.ndarray]]] = defaultdict(dict)
    for (task, _), own in cells.items():
        splits = [s for s in (RANDOM_TEST, SPATIAL_CV, GEOGRAPHIC_TEST) if s in test_sets(task)]
        for claim, split, contrast in Cell(own, roles, splits).contrasts():
            if all(contrast):
                higher, lower = (
                    np.mean([scores.of(*s) for s in side], axis=0) for side in contrast
                )
                difference, used = higher - lower, {contrast.higher[0][1], split}
                if min(scores.count_blocks(task, each) for each in used) < FEWEST_BLOCKS:
                    difference[1:] = np.nan
                differences[claim, split].setdefault(task, []).append(difference)
    rows = []
    for claim, split in sorted(differences, key=lambda each: list(CLAIMS).index(each[0])):
        generator = np.random.default_rng(bootstrap.seed)
        by_task = [over_seeds(each, generator) for each in differences[claim, split].values()]
        estimate, *resampled = np.mean(by_task, axis=0)
        low, high = percentile_interval(np.array(resampled))
        threshold = -MARGIN if claim == "scratch_competes" else 0
        rows.append((claim, split, estimate, low, high, verdict(low, high, threshold)))
    return pd.DataFrame(rows, columns=CLAIM_COLUMNS)


def verdict(low: float, high: float, threshold: float) -> str:
    if low > threshold + ROUNDING:
        return "supported"
    return "contradicted" if high < threshold - ROUNDING else "undecided"


def over_seeds(by_seed: list[np.ndarray], generator: np.random.Generator) -> np.ndarray:
    """Average the observed differences, and each resample's over seeds that are drawn anew."""
    values = np.array(by_seed)
    drawn = generator.integers(len(values), size=values.shape)
    drawn[:, 0] = np.arange(len(values))
    return np.take_along_axis(values, drawn, axis=0).mean(axis=0)
