"""What `few_shot` measures for one run, and the tables that a study makes of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from earthadapt.evaluation.settings import FEW_SHOT_ROLE, Run
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance

FORMAT, FORMAT_VERSION = "few-shot scores", 1
VARIANTS = BEFORE, CORRECTED, REFITTED, ALONE = "before", "corrected", "refitted", "labels_alone"
FAR_SHARE = 0.25  # of the scored tiles
FAR_SUFFIX = "_far"
ALL_REGIONS, DEVELOPMENT, OTHERS = "", "development regions", "other regions"
COLUMNS = [
    "task", "encoder", "method", "seed", "split", "labels", "before", "after", "ci_low", "ci_high",
]  # fmt: skip
DETAILS = [*COLUMNS, "region", "variant", "least_km"]


@dataclass(frozen=True)
class FewShotScores:
    """A run's main metric in each held-out region, for each draw of each number of labels."""

    split: str
    regions: list[str]
    counts: list[int]
    scores: np.ndarray  # (regions, draws, counts, VARIANTS, all scored tiles or the far ones)
    far_km: np.ndarray  # (regions, draws, counts): a far tile's least distance to a label

    def write(self, job: Job) -> None:
        header = {"split": self.split, "regions": self.regions, "counts": self.counts}
        arrays = {
            "scores": self.scores.astype(np.float32),
            "far_km": self.far_km.astype(np.float32),
        }
        notes = {"provenance": provenance(job, "cpu")}
        write_archive(job.output, FORMAT, FORMAT_VERSION, header | notes, arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        return cls(header["split"], header["regions"], header["counts"], **arrays)


def few_shot_details(inputs: Mapping[str, Path], development: Collection[str]) -> pd.DataFrame:
    """Return the rows of few_shot_details.csv, from the scores among a job's inputs.

    A score of several regions is the mean of theirs. Its interval is Student's, over the draws.
    """
    from scipy.stats import t

    rows = []
    for role, path in inputs.items():
        if not role.startswith(f"{FEW_SHOT_ROLE} "):
            continue
        run, measured = Run.from_slot(role.split()[1]), FewShotScores.read(path)
        names, draws = np.array(measured.regions), measured.scores.shape[1]
        masks = {ALL_REGIONS: np.ones(len(names), dtype=bool)}
        if 0 < (is_development := np.isin(names, list(development))).sum() < len(names):
            masks |= {DEVELOPMENT: is_development, OTHERS: ~is_development}
        masks |= {name: names == name for name in measured.regions if name}
        for region, mask in masks.items():
            by_draw = measured.scores[mask].mean(axis=0, dtype=np.float64)
            means = by_draw.mean(axis=0)
            margins = t.ppf(0.975, draws - 1) * by_draw.std(axis=0, ddof=1) / np.sqrt(draws)
            least_km = measured.far_km[mask].mean(axis=(0, 1))
            for column, variant, is_far in np.argwhere(np.isfinite(means)):
                after, margin = means[column, variant, is_far], margins[column, variant, is_far]
                split = measured.split + (FAR_SUFFIX if is_far else "")
                names_of_run = run.task, run.encoder, run.method, run.seed
                scores = means[column, 0, is_far], after, after - margin, after + margin
                details = region, VARIANTS[variant], least_km[column] if is_far else np.nan
                rows.append((*names_of_run, split, measured.counts[column], *scores, *details))
    table = pd.DataFrame(rows, columns=DETAILS)
    return table[table["variant"] != BEFORE].reset_index(drop=True)


def few_shot_table(details: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of few_shot.csv: the correction, in the mean of all regions."""
    is_main = (details["region"] == ALL_REGIONS) & (details["variant"] == CORRECTED)
    return details.loc[is_main, COLUMNS].reset_index(drop=True)
