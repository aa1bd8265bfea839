"""Scores across tasks, and within groups of tiles."""

from collections.abc import Sequence
from math import nan

import numpy as np

from earthadapt.evaluation import metrics
from earthadapt.evaluation.bootstrap import percentile_interval
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.settings import Bootstrap
from earthadapt.tiles.task_kinds import TASK_KINDS


def interquartile_mean(
    scores_by_task: Sequence[np.ndarray], bootstrap: Bootstrap
) -> tuple[float, float, float]:
    """Return the mean with its 95% interval, from resampling each task's runs, if several."""
    from scipy.stats import trim_mean

    observed = float(trim_mean(np.concatenate(scores_by_task), 0.25))
    if max(map(len, scores_by_task)) == 1:
        return observed, nan, nan
    generator = np.random.default_rng(bootstrap.seed)
    drawn = [generator.choice(each, (bootstrap.resamples, len(each))) for each in scores_by_task]
    return observed, *percentile_interval(trim_mean(np.hstack(drawn), 0.25, axis=1))


def score_within(task_kind: str, columns: Columns, members: np.ndarray) -> float:
    """Score a group: by RMSE, as R² would reward it for varying, or by the classes' metric."""
    own = {name: values[members] for name, values in columns.items()}
    if TASK_KINDS[task_kind].is_regression:
        return metrics.score(metrics.rmse, own)
    if not TASK_KINDS[task_kind].has_several_classes:
        return metrics.score(metrics.metrics_of(task_kind)[metrics.main_metric(task_kind)], own)
    present = (own["label"] > 0).any(axis=0)
    own |= {name: own[name][:, present] for name in ("label", "prediction")}
    return metrics.score(metrics.mean_average_precision, own) if present.any() else nan
