"""Statistical comparisons of a study's runs, on the main metric of each task.

`compare` makes tests.csv: each method against its baseline, by a Wilcoxon test over pairs of runs
with Holm's correction. `judge_claims` makes claims.csv: each of the paper's hypotheses, as a
difference between the mean scores of two groups of runs. Both take their 95% intervals from
`bootstrap`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from earthadapt.evaluation.bootstrap import ResampledScores, estimate
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.settings import Comparison, Roles, Run, paired_runs
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV

ALPHA = 0.05
TEST_COLUMNS = [
    "family", "task", "split", "method", "baseline",
    "n", "mean_gain", "p", "p_holm", "ci_low", "ci_high",
]  # fmt: skip
CLAIM_COLUMNS = ["claim", "split", "estimate", "ci_low", "ci_high", "verdict", "seeds"]
CLAIMS = {
    "scores_fall": "Scores fall in the held-out region",
    "pretraining_helps": "Pretraining helps with few labels",
    "scratch_competes": "Training from scratch competes with all labels",
    "multimodal_helps": "Multimodal pretraining helps",
    "ttt_helps": "TTT-MMR helps",
    "geographic_batches_help": "Geographic batches beat random ones",
}
SCRATCH_MARGIN = 0.05  # how far behind training from scratch may be, and still compete
TOLERANCE = 1e-6  # two runs that do the same can differ by this much

Group = list[tuple[Run, str]]  # runs, each with the split that it is scored on


def compare(
    results: Results,
    comparisons: Mapping[str, Comparison],
    scores: ResampledScores,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> pd.DataFrame:
    """Return the rows of tests.csv: one for each family of tests, task, test set and method."""
    tests = [
        (family, task, split, method, comparison.baseline)
        for (family, comparison), task in product(sorted(comparisons.items()), results.splits)
        for split, method in product(results.test_sets(task), comparison.methods)
    ]
    rows = []
    for done, test in enumerate(tests, start=1):
        _, task, split, method, baseline = test
        if pairs := paired_runs(results.records, task, method, baseline):
            _require_same_checkpoints(results, pairs)
            gains = np.array([scores.of(a, split)[0] - scores.of(b, split)[0] for a, b in pairs])
            mean, low, high, _ = scores.gain(pairs, split)
            rows.append((*test, len(pairs), mean, wilcoxon_p(gains), low, high))
        progress(done, len(tests))
    table = pd.DataFrame(rows, columns=[name for name in TEST_COLUMNS if name != "p_holm"])
    table["p_holm"] = table.groupby("family")["p"].transform(holm) if rows else []
    return table[TEST_COLUMNS]


def wilcoxon_p(gains: np.ndarray) -> float:
    """Return the one-sided p of gains above zero. Zeros are dropped; with nothing left, p is 1."""
    from scipy.stats import wilcoxon

    nonzero = gains[np.isfinite(gains) & (gains != 0)]
    if not len(nonzero):
        return 1.0
    return float(wilcoxon(nonzero, alternative="greater", correction=False).pvalue)


def holm(p_values: Iterable[float]) -> np.ndarray:
    """Return the p-values corrected for multiple tests by Holm's method."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(list(p_values), method="holm")[1]


def power_warnings(tests: pd.DataFrame) -> list[str]:
    """Return a sentence for each family of tests that has too few pairs ever to be significant."""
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
    """Refuse a pair whose shared checkpoint was trained twice, say on two machines, and differs."""
    for run, baseline in pairs:
        first, second = (results.records[r].provenance.get("checkpoint") for r in (run, baseline))
        if not (first and second):
            continue
        if first["key"] == second["key"] and first["digest"] != second["digest"]:
            stale = [
                str(results.paths[other])
                for other, record in results.records.items()
                if record.provenance.get("checkpoint", {}).get("key") == first["key"]
            ]
            raise UserError(
                f"{results.paths[run]}: {run.method} and {baseline.method} were scored with "
                "different weights, from two trainings of one checkpoint, so their difference is "
                "no gain. Delete these records, and those of any folds beside them, and run again: "
                + " ".join(stale)
            )


def judge_claims(
    runs: Sequence[Run],
    test_sets: Callable[[str], Sequence[str]],
    roles: Roles,
    scores: ResampledScores,
) -> pd.DataFrame:
    """Return the rows of claims.csv. An estimate above 0 is a difference in the claim's favour.

    Each run is compared with the other group's mean in the same task and seed.
    """
    by_task_and_seed = defaultdict(list)
    for run in runs:
        by_task_and_seed[run.task, run.seed].append(run)
    differences: dict[tuple[str, str], dict[Run, np.ndarray]] = defaultdict(dict)
    for (task, _), own_runs in by_task_and_seed.items():
        splits = [s for s in (RANDOM_TEST, SPATIAL_CV, GEOGRAPHIC_TEST) if s in test_sets(task)]
        for claim, split, higher, lower in _contrasts(own_runs, roles, splits):
            if higher and lower:
                other = np.mean([scores.of(*scored) for scored in lower], axis=0)
                differences[claim, split] |= {run: scores.of(run, s) - other for run, s in higher}
    rows = []
    for claim, split in sorted(differences, key=lambda key: list(CLAIMS).index(key[0])):
        mean, low, high, seeds = estimate(differences[claim, split], scores.bootstrap)
        threshold = -SCRATCH_MARGIN if claim == "scratch_competes" else 0
        rows.append((claim, split, mean, low, high, verdict(low, high, threshold), seeds))
    return pd.DataFrame(rows, columns=CLAIM_COLUMNS)


def _contrasts(
    runs: Sequence[Run], roles: Roles, splits: Sequence[str]
) -> Iterator[tuple[str, str, Group, Group]]:
    """Yield each claim and split, with the groups that should score higher and lower.

    `runs` are those of one task and seed. A group is empty if the study lacks its runs.
    """

    def select(methods: Sequence[str], budget: int) -> list[Run]:
        return [run for run in runs if run.method in methods and run.budget == budget]

    def fine_tuned(budget: int, *pretraining: str) -> list[Run]:
        candidates = select([roles.fine_tuning], budget)
        return [run for run in candidates if roles.pretraining.get(run.encoder) in pretraining]

    def paired(baselines: Mapping[str, str]) -> tuple[list[Run], list[Run]]:
        pairs = {
            run: baseline
            for run in select(list(baselines), FULL_BUDGET)
            if (baseline := run._replace(method=baselines[run.method])) in runs
        }
        return list(pairs), list(pairs.values())

    if GEOGRAPHIC_TEST in splits:
        trained = select([roles.fine_tuning] if roles.fine_tuning else roles.trained, FULL_BUDGET)
        inside, held_out = ([(run, split) for run in trained] for split in splits)
        yield "scores_fall", GEOGRAPHIC_TEST, inside, held_out
    lowest = min((run.budget for run in runs if run.method == roles.fine_tuning), default=0)
    few = lowest if lowest < FULL_BUDGET else 0  # no run has a budget of 0
    pretrained = ("unimodal", "multimodal")
    groups = {
        "pretraining_helps": (fine_tuned(few, *pretrained), fine_tuned(few, "none")),
        "scratch_competes": (fine_tuned(FULL_BUDGET, "none"), fine_tuned(FULL_BUDGET, *pretrained)),
        "multimodal_helps": (fine_tuned(lowest, "multimodal"), fine_tuned(lowest, "unimodal")),
        "ttt_helps": paired(roles.adapting),
        "geographic_batches_help": paired(roles.geographic),
    }
    for (claim, (higher, lower)), split in product(groups.items(), splits):
        yield claim, split, [(run, split) for run in higher], [(run, split) for run in lower]


def verdict(low: float, high: float, threshold: float) -> str:
    """Judge a claim by whether its interval lies above or below the threshold."""
    if low > threshold + TOLERANCE:
        return "supported"
    return "contradicted" if high < threshold - TOLERANCE else "undecided"
