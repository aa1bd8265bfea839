"""Tables of scores across tasks, and within groups of tiles."""

from math import isnan

import numpy as np
import pandas as pd

from earthadapt.evaluation.aggregates import interquartile_mean, score_within
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.tables.base import Table, arrange, number

FEWEST_TILES_IN_A_GROUP = 20
OTHERS, WORST = "all others", "worst group"


@exhibit(
    "interquartile_means", when=lambda settings: len(settings.tasks) > 1 and settings.ranks_methods
)
def interquartile_means(content: Content) -> Table:
    cells = []
    for split, scores in content.at_top_budget.dropna(subset="value").groupby("split", sort=False):
        for method, runs in scores.groupby("method", sort=False):
            by_task = [each.to_numpy() for _, each in runs.groupby("task")["value"]]
            if len(by_task) == scores["task"].nunique():
                mean, low, high = interquartile_mean(by_task, content.settings.bootstrap)
                interval = f" [{number(low)}, {number(high)}]" if not isnan(low) else ""
                cells.append((method, "", content.split_title(str(split)), number(mean) + interval))
    return arrange(
        content.names.within(pd.DataFrame(cells, columns=["method", "group", "column", "text"])),
        ["method"],
        "The interquartile mean of each task's main metric, over tasks, encoders and seeds. The "
        "95% interval resamples the runs of each task, and so leaves test sampling out.",
    )


@exhibit(
    "groups",
    when=lambda settings: settings.options.group_by,
    for_each=lambda settings: [(task,) for task in settings.summarised],
    title="Scores within groups",
)
def groups(content: Content, task: str) -> Table:
    summary, splits = content.summaries[task], content.results.splits[task]
    modality = next(m for m in summary.modalities if m.name == content.settings.options.group_by)
    assert summary.groups is not None
    names = content.names
    runs = content.at_top_budget.query("task == @task")
    by_error, cells = content.metrics[task] == "r2", []
    for split in splits.test_splits:
        members = _members(summary.groups[splits.rows[split]], modality.bands)
        for method in runs["method"].unique():
            records = [
                record
                for run, record in content.results.records.items()
                if (run.task, run.method, run.budget) == (task, method, content.budgets[-1])
            ]
            means = pd.Series(
                {
                    name: np.mean(
                        [score_within(r.task_kind, r.splits[split], own) for r in records]
                    )
                    for name, own in members.items()
                }
            )
            rows = [(name, f"{members[str(name)].sum():,}", mean) for name, mean in means.items()]
            rows.append((WORST, "", means.max() if by_error else means.min()))
            place, column = names.split(split), names.method(method)
            cells += [(place, *group, "", column, number(mean)) for *group, mean in rows]
    index = ["split", names.of(modality.name) + " class", "tiles"]
    metric = "RMSE (lower is better)" if by_error else content.metric_title(task)
    return arrange(
        pd.DataFrame(cells, columns=[*index, "group", "column", "text"]),
        index,
        f"{metric} on {names.task(task)} by each tile's {names.of(modality.name)}, as a mean "
        f"over encoders and seeds. Groups of under {FEWEST_TILES_IN_A_GROUP} tiles are pooled."
        + (
            " Only the classes that occur in a group count there."
            if content.metrics[task] == "map"
            else ""
        ),
    )


def _members(classes: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    members = {name: classes == position for position, name in enumerate(names)}
    large = {name: own for name, own in members.items() if own.sum() >= FEWEST_TILES_IN_A_GROUP}
    rest = ~np.any([np.zeros(len(classes), dtype=bool), *large.values()], axis=0)
    return large | ({OTHERS: rest} if rest.any() else {})
