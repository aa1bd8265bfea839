"""The paper's claims, each as a difference between the mean scores of two groups of runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import percentile_interval
from earthadapt.evaluation.comparisons import ResampledScores
from earthadapt.evaluation.runs import Run
from earthadapt.evaluation.settings import Bootstrap, Roles
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV

COLUMNS = ["claim", "split", "estimate", "ci_low", "ci_high", "verdict"]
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
    return pd.DataFrame(rows, columns=COLUMNS)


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
