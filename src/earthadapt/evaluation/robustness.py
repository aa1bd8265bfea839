"""Gaps under shifts, and effective robustness (Taori et al., arXiv:2007.00644): robustness.csv."""

from collections.abc import Sequence
from math import nan

import numpy as np
import pandas as pd

from earthadapt.evaluation.settings import Gap
from earthadapt.methods.registry import FULL_BUDGET

COLUMNS = ["shift", "task", "encoder", "method", "id", "ood", "gap", "effective_robustness"]
FEWEST_POINTS = 3
REFITS, BAND_SEED = 1000, 42  # as in EarthShift


def robustness(scores: pd.DataFrame, gaps: Sequence[Gap]) -> pd.DataFrame:
    """Compute the rows of robustness.csv from those of scores.csv."""
    rows = []
    for gap in gaps:
        own = scores[
            (scores[["task", "metric", "budget"]] == [gap.task, gap.metric, FULL_BUDGET]).all(
                axis=1
            )
        ]
        for (encoder, method), runs in own.groupby(["encoder", "method"], sort=False):
            means = runs.groupby("split")["value"].mean()
            rows.append((gap.shift, gap.title, encoder, method, *means[[gap.inside, gap.outside]]))
    table = pd.DataFrame(rows, columns=COLUMNS[:6]).astype({"id": float, "ood": float})
    table = table.assign(gap=table["id"] - table["ood"], effective_robustness=nan)
    for _, points in table.dropna(subset="gap").groupby(["shift", "method"]):
        slope, intercept = fitted_line(points["id"].to_numpy(), points["ood"].to_numpy())
        expected = slope * points["id"] + intercept
        table.loc[points.index, "effective_robustness"] = points["ood"] - expected
    return table


def fitted_line(inside: np.ndarray, outside: np.ndarray) -> tuple[float, float]:
    """Slope and intercept by least squares. NaN with too few points, or one ID score for all."""
    if len(inside) < FEWEST_POINTS or np.ptp(inside) < 1e-12:
        return nan, nan
    centred = inside - inside.mean()
    slope = centred @ outside / (centred @ centred)
    return float(slope), float(outside.mean() - slope * inside.mean())


def line_band(inside: np.ndarray, outside: np.ndarray, at: np.ndarray) -> np.ndarray:
    """(2, `at`): the 95% band of the line, from refits on resampled points."""
    draws = np.random.default_rng(BAND_SEED).integers(len(inside), size=(REFITS, len(inside)))
    slopes, intercepts = np.array([fitted_line(inside[d], outside[d]) for d in draws]).T
    return np.nanpercentile(np.outer(slopes, at) + intercepts[:, None], [2.5, 97.5], axis=0)
