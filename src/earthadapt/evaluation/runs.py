"""Runs, and the pairs of them that are compared."""

from collections.abc import Collection
from typing import NamedTuple

from earthadapt.methods.registry import FULL_BUDGET

NO_ENCODER = "none"


class Run(NamedTuple):
    task: str
    encoder: str
    method: str
    budget: int
    seed: int

    @property
    def slot(self) -> str:
        return f"{self.task}/{self.encoder}/{self.method}/budget{self.budget}-seed{self.seed}"


def paired_runs(
    runs: Collection[Run], task: str, method: str, baseline: str
) -> list[tuple[Run, Run]]:
    """Runs of `method` at the full budget, each with `baseline`'s of the same encoder and seed."""
    pairs = []
    for run in runs:
        if (run.task, run.method, run.budget) == (task, method, FULL_BUDGET):
            partners = (run._replace(method=baseline, encoder=e) for e in (run.encoder, NO_ENCODER))
            if partner := next((each for each in partners if each in runs), None):
                pairs.append((run, partner))
    return pairs
