"""Ranking the fine-tuned encoders, and comparing that with a published ranking."""

from typing import NamedTuple

import pandas as pd
from scipy.stats import kendalltau

from earthadapt.report.content import Content
from earthadapt.study.registry import FULL_BUDGET
from earthadapt.study.report_options import ALL_TASKS, RANKED_METHOD


class Agreement(NamedTuple):
    encoders: int
    tau: float


def fine_tuning_scores(content: Content) -> pd.DataFrame:
    scores = content.scores
    return scores[(scores["method"] == RANKED_METHOD) & (scores["budget"] == FULL_BUDGET)]


def encoder_order(scores: pd.DataFrame, split: str, task: str) -> list[str]:
    """By mean rank, and then by mean score. An encoder that lacks a run is left out."""
    here = scores[(scores["split"] == split) & ((scores["task"] == task) | (task == ALL_TASKS))]
    table = here.pivot(index="encoder", columns=["task", "seed"], values="value")
    table = table.dropna(axis=1, how="all").dropna()
    means = pd.DataFrame(
        {
            "rank": table.rank(ascending=False, method="min").mean(axis=1),
            "loss": -table.mean(axis=1),
        }
    )
    return list(means.sort_values(["rank", "loss"], kind="stable").index) if table.size else []


def agreement(content: Content, split: str, task: str) -> Agreement | None:
    by_task = content.settings.options.published_ranking.get(split, {})
    scores, published = fine_tuning_scores(content), by_task.get(task, ())
    if task == ALL_TASKS and set(scores["task"]) != set(by_task) - {ALL_TASKS}:
        return None
    ours = encoder_order(scores[scores["encoder"].isin(published)], split, task)
    if len(ours) < 2:
        return None
    tau = kendalltau(range(len(ours)), [published.index(name) for name in ours]).statistic
    return Agreement(len(ours), float(tau))
