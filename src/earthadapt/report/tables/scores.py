"""Tables of scores, ranks and tests.

Tables of scores across tasks, and within groups of tiles.
"""

from collections import defaultdict
from math import isnan, nan

import numpy as np
import pandas as pd

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.evaluation.conformal import PERCENT, Interval, interval_of
from earthadapt.evaluation.metrics import interquartile_mean, score_within
from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.report.content import Content
from earthadapt.report.figures import scores as ranks
from earthadapt.report.items import Subjects, Table, arrange, number, pivot, report_item
from earthadapt.report.settings import ReportSettings


@report_item("scores")
def scores(content: Content) -> Table:
    table, names = content.at_top_budget, content.names
    return pivot(
        names.within(table).assign(
            group=[f"{names.task(task)} ({content.metric_title(task)})" for task in table["task"]],
            column=table["split"].map(names.split),
        ),
        ["method", "encoder"],
        f"Scores with {content.budgets[-1]}% of the labels, on {content.splits_in_words()}. "
        + content.seeds_note("± standard error"),
    )


@report_item(
    "intervals", when=lambda settings: settings.with_intervals, title="Prediction intervals"
)
def intervals(content: Content) -> Table:
    labels = {task: summary.label for task, summary in content.summaries.items()}
    found = [
        (run.task, run.method, run.encoder, *interval[:-1])
        for run, record in content.results.records.items()
        if run.budget == content.budgets[-1]
        and (
            interval := interval_of(
                record,
                content.results.splits[run.task],
                labels.get(run.task),
                content.settings.bounds[run.task],
            )
        )
    ]
    names = ["task", "method", "encoder"]
    means = (
        content.names.within(pd.DataFrame(found, columns=[*names, *Interval._fields[:-1]]))
        .groupby(names, sort=False)
        .mean()
    )
    rows = [
        [*name, f"{width:.3g}", number(100 * inside, 1), number(100 * outside, 1)]
        for name, width, inside, outside in means.itertuples()
    ]
    columns = [("", title) for title in ("Task", "Method", "Encoder", "Mean half-width")]
    places = "Training region", content.names.region if content.settings.hold_out else "Elsewhere"
    return Table(
        columns + [("Coverage (%)", place) for place in places],
        rows,
        3,
        f"{PERCENT}% conformal intervals from the errors of the folds, on the scale that "
        "is modelled. In the training region, each fold is covered by the widths that the others "
        "give. Coverage elsewhere is known only if a region is held out. "
        + content.seeds_note("without errors"),
    )


@report_item(
    "budgets",
    when=lambda settings: settings.is_a_benchmark or settings.has_budgets or settings.shifts,
    for_each=lambda settings: [(task,) for task in settings.tasks],
    title="Score by label budget",
)
def budgets(content: Content, task: str) -> Table:
    table = content.with_shifts[content.with_shifts["task"] == task]
    table = table.sort_values("budget", kind="stable")
    order = content.scores[["method", "encoder"]].drop_duplicates()
    return pivot(
        content.names.within(order.merge(table)).assign(
            group=lambda rows: rows["split"],
            column=lambda rows: rows["budget"].astype(str) + "%",
        ),
        ["method", "encoder"],
        f"{content.metric_title(task)} on {content.names.task(task)} by label budget. "
        + content.seeds_note("± standard error"),
    )


def _methods_and_tasks_with_several_seeds(settings: ReportSettings) -> list[Subjects]:
    seeds = defaultdict(set)
    for run in settings.runs:
        if run.encoder != NO_ENCODER and run.method not in settings.ablations:
            seeds[run.method, run.task].add(run.seed)
    return [subjects for subjects, found in seeds.items() if len(found) > 1]


@report_item("seeds", for_each=_methods_and_tasks_with_several_seeds, title="Every seed")
def seeds(content: Content, method: str, task: str) -> Table:
    scores = content.scores[content.scores["task"] == task]
    own = scores["method"] == method
    beside = (scores["encoder"] == NO_ENCODER) & scores["budget"].isin(scores.loc[own, "budget"])
    table = scores[own | beside].sort_values(["split", "budget"], ascending=[False, True])
    names = content.names
    table = names.within(table)
    return pivot(
        table.assign(
            group=table["split"] + ", " + table["budget"].astype(str) + "%",
            column=table["seed"].astype(str),
        ),
        ["method", "encoder"],
        f"{content.metric_title(task)} of {names.phrase(method)} on {names.task(task)}, for "
        "each split, budget and seed.",
    )


@report_item("ranks", when=lambda settings: settings.ranks_methods, title="Mean ranks")
def mean_ranks(content: Content) -> Table:
    table = content.names.within(content.ranks)
    grouped = table.assign(group=table["split"], column=table["method"])
    return pivot(grouped, ["encoder"], ranks.describe(content), digits=1)


@report_item(
    "classes",
    for_each=lambda settings: [(task,) for task in settings.with_classes],
    title="Recall by class",
)
def classes(content: Content, task: str) -> Table:
    cells, names = [], content.summaries[task].label.bands
    for run, record in content.results.records.items():
        wanted = (run.task, run.budget) == (task, content.budgets[-1])
        for split, columns in record.splits.items() if wanted else ():
            truth, found = (columns[name].argmax(axis=1) for name in ("label", "prediction"))
            for position in np.unique(truth):
                title = content.names.method(run.method) + (
                    f" ({content.names.encoder(run.encoder)})"
                    if run.encoder != NO_ENCODER and len(content.encoders) > 1
                    else ""
                )
                members = truth == position
                cells.append(
                    (
                        content.split_title(split),
                        names[position],
                        f"{members.sum():,}",
                        "Recall",
                        title,
                        np.mean(found[members] == position),
                    )
                )
    index = ["split", "class", "tiles"]
    name = content.names.task(task)
    caption = f"The share of each class's tiles in {name} that were given that class. "
    values = pd.DataFrame(cells, columns=[*index, "group", "column", "value"])
    return pivot(values, index, caption + content.seeds_note("± standard error"), digits=2)


@report_item("tests", when=lambda settings: settings.has_tests, title="Tests of the gains")
def tests(content: Content) -> Table:
    scores = content.all_scores[content.all_scores["budget"] == FULL_BUDGET]
    names = content.names
    baselines = list(scores.loc[scores["encoder"] == NO_ENCODER, "method"].unique())
    means = scores.groupby(["task", "split", "method"])["value"].mean()
    rows = [
        [
            names.task(test["task"]), names.split(test["split"]),
            names.comparison(test["method"], test["baseline"]),
            str(test["n"]), number(test["mean_gain"]),
            f"[{number(test['ci_low'])}, {number(test['ci_high'])}]",
            *(f"{test[p]:.2g}" for p in ("p", "p_holm")),
            *(
                number(means.get((test["task"], test["split"], m), nan), 2)
                for m in (test["method"], *baselines)
            ),
        ]
        for test in content.tests.to_dict("records")
    ]  # fmt: skip
    columns = [
        *(("", title) for title in ("Task", "Split", "Comparison", "n")),
        *(("Gain", title) for title in ("Mean", "95% interval", "p", "Holm")),
        *(("Mean score", title) for title in ("Method", *map(names.method, baselines))),
    ]
    caption = (
        "Paired gains in each task's main metric, with all labels. p is the one-sided Wilcoxon "
        "signed-rank test over n pairs of an encoder and a seed, taken as independent; Holm's "
        "correction applies within a family. The interval is a block bootstrap, and covers "
        "test sampling only."
    )
    return Table(columns, rows, 3, " ".join([caption, *power_warnings(content.tests)]))


FEWEST_TILES_IN_A_GROUP = 20
OTHERS, WORST = "all others", "worst group"


@report_item(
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


@report_item(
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
