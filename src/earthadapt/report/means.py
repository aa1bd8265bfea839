"""Mean scores across tasks, and what they rest on: for the findings and the summary figure."""

from collections.abc import Iterable, Sequence

import pandas as pd

from earthadapt.evaluation.runs import NO_ENCODER
from earthadapt.report.content import Content

METRICS_IN_WORDS = {
    "r2": "the share of variance explained (R²)",
    "map": "mean average precision",
    "accuracy": "accuracy",
    "miou": "mean intersection over union",
}


def side_by_side(content: Content, tasks: Iterable[str], splits: Sequence[str]) -> pd.DataFrame:
    """Return a row for each run at the largest budget that has a score on all of `splits`.

    The columns are `task`, `encoder`, `method`, `seed` and the splits by their place: 0, 1, ...
    """
    scores, fields = content.with_shifts, ["task", "encoder", "method", "seed"]
    scores = scores[scores["task"].isin(list(tasks)) & (scores["budget"] == content.budgets[-1])]
    runs = scores[fields].drop_duplicates()
    for place, split in enumerate(splits):
        defined = scores[(scores["split"] == split) & (scores["value"].abs() < float("inf"))]
        runs = runs.merge(defined[[*fields, "value"]].rename(columns={"value": place}))
    return runs


def mean_score(runs: pd.DataFrame, place: int) -> float:
    """Average within each task first, so that a task with fewer runs weighs as much."""
    return float(runs.groupby("task")[place].mean().mean())


def shared_runs(runs: pd.DataFrame, methods: Iterable[str]) -> pd.DataFrame:
    """Return the methods' runs on the tasks, encoders and seeds that they all have.

    The first method must use an encoder. A later one that shares no run is left out.
    """
    first, *others = methods
    cells = runs.loc[runs["method"] == first, ["task", "encoder", "seed"]]
    kept = []
    for method in (first, *others):
        own = runs[runs["method"] == method]
        fields = ["task", "seed"] if is_baseline(own) else ["task", "encoder", "seed"]
        if len(shared := cells.merge(own[fields])):
            cells = shared
            kept.append((own, fields))
    matched = [own.merge(cells[fields].drop_duplicates()) for own, fields in kept]
    return pd.concat(matched) if matched else runs.head(0)


def is_baseline(runs: pd.DataFrame) -> bool:
    return bool((runs["encoder"] == NO_ENCODER).all())


def extent(runs: pd.DataFrame) -> str:
    """Say what a mean is over, such as "4 tasks, 2 encoders and 1 seed"."""
    encoders = set(runs["encoder"]) - {NO_ENCODER}
    counts = {
        "task": runs["task"].nunique(),
        "encoder": len(encoders),
        "seed": runs["seed"].nunique(),
    }
    words = listed([counted(count, noun) for noun, count in counts.items() if count])
    cells = runs.loc[runs["encoder"].isin(encoders or [NO_ENCODER]), list(counts)].drop_duplicates()
    is_whole = len(cells) == counts["task"] * max(1, len(encoders)) * counts["seed"]
    return words if is_whole else f"{counted(len(cells), 'run')} on {words}"


def metrics_in_words(content: Content, tasks: Iterable[str]) -> str:
    metrics = dict.fromkeys(METRICS_IN_WORDS[content.metrics[task]] for task in tasks)
    words = listed(list(metrics), "or")
    return f"{words}, by task" if len(metrics) > 1 else words


def labels_in_words(content: Content) -> str:
    budget = content.budgets[-1]
    return "all labels" if budget == 100 else f"{budget}% of the labels"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[str], conjunction: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last
