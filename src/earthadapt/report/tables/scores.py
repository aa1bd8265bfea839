"""Tables of scores: by task, budget, seed, class and group, across tasks, and their tests."""

from collections import defaultdict
from math import nan

import numpy as np
import pandas as pd

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.evaluation.conformal import COVERAGE_PERCENT, calibrate_interval
from earthadapt.evaluation.metrics import score_group
from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.report import items
from earthadapt.report.content import Content, rank_methods, select
from earthadapt.report.items import Subjects, Table, format_number, report_item
from earthadapt.report.settings import ReportSettings

MIN_TILES_PER_GROUP = 20


@report_item("scores")
def scores(content: Content) -> Table:
    names, lines = content.names, content.lines(content.tasks).values()
    table = pd.DataFrame([run for runs in lines for run in runs]).merge(content.at_top_budget)
    counts = table.groupby(["method", "encoder", "task"])["seed"].transform("nunique")
    table["seeds"] = counts.groupby([table["method"], table["encoder"]]).transform("min").map(str)
    return items.arrange_means(
        names.apply_to(table).assign(
            group=[f"{names.task(task)} ({content.metric_name(task)})" for task in table["task"]],
            column=table["split"].map(names.split),
        ),
        ["method", "encoder", "seeds"],
        f"Scores with {content.budgets[-1]}% of the labels, on {content.describe_splits()}. "
        + content.describe_seeds("± standard error"),
    )


@report_item("tests", when=lambda settings: settings.has_tests, title="Tests of the gains")
def tests(content: Content) -> Table:
    """Tabulate tests.csv, beside the mean scores of the tested method and of the baselines."""
    names = content.names
    scores = select(content.all_scores, budget=FULL_BUDGET)
    baselines = list(select(scores, encoder=NO_ENCODER)["method"].unique())
    means = scores.groupby(["task", "split", "method"])["value"].mean()
    rows = []
    for test in content.tests.to_dict("records"):
        task, split, method = test["task"], test["split"], test["method"]
        row = [names.task(task), names.split(split), names.comparison(method, test["baseline"])]
        row += [str(test["n"]), format_number(test["mean_gain"])]
        row += [items.format_interval(test["ci_low"], test["ci_high"])]
        row += [f"{test['p']:.2g}", f"{test['p_holm']:.2g}"]
        row += [format_number(means.get((task, split, m), nan), 2) for m in (method, *baselines)]
        rows.append(row)
    columns = items.ungrouped("Task", "Split", "Comparison", "n")
    columns += [("Gain", title) for title in ("Mean", "95% interval", "p", "Holm")]
    columns += [("Mean score", title) for title in ("Method", *map(names.method, baselines))]
    caption = (
        "Paired gains in each task's main metric, with all labels. p is the one-sided Wilcoxon "
        "signed-rank test over n pairs of an encoder and a seed, taken as independent; Holm's "
        "correction applies within a family. So p describes the seeds on one test set, and says "
        "nothing of other regions. A row pools the encoders that have both methods, and a mean "
        f"score is over all of a method's runs. {content.describe_intervals()}"
    )
    return Table(columns, rows, 3, " ".join([caption, *power_warnings(content.tests)]))


@report_item("ranks", when=lambda settings: settings.ranks_methods, title="Mean ranks")
def mean_ranks(content: Content) -> Table:
    scores = content.at_top_budget
    with_baselines = [
        scores[scores["encoder"].isin([encoder, NO_ENCODER])].assign(encoder=encoder)
        for encoder in content.encoders or [NO_ENCODER]
    ]
    ranks = content.names.apply_to(rank_methods(pd.concat(with_baselines, ignore_index=True)))
    return items.arrange_means(
        ranks.assign(group=ranks["split"], column=ranks["method"]),
        ["encoder"],
        f"Mean rank of each method with {content.budgets[-1]}% of the labels. An encoder's methods "
        "and the baselines are ranked for each task and seed, or by their means if they differ in "
        "seeds. Ties share the better rank. The spread is the standard error over those ranks.",
        digits=1,
    )


@report_item(
    "intervals", when=lambda settings: settings.with_intervals, title="Prediction intervals"
)
def intervals(content: Content) -> Table:
    labels = {task: summary.label for task, summary in content.summaries.items()}
    fields = ["task", "method", "encoder"]
    measures = ["half_width", "coverage_inside", "coverage_outside"]
    by_run = []
    for run, record in content.results.records.items():
        if run.budget == content.budgets[-1]:
            splits, bounds = content.results.splits[run.task], content.settings.bounds[run.task]
            if interval := calibrate_interval(record, splits, labels.get(run.task), bounds):
                by_run.append(run._asdict() | interval._asdict())
    table = content.names.apply_to(pd.DataFrame(by_run, columns=fields + measures))
    rows = [
        [*names, f"{width:.3g}", format_number(100 * inside, 1), format_number(100 * outside, 1)]
        for names, width, inside, outside in table.groupby(fields, sort=False).mean().itertuples()
    ]
    regions = "Training region", content.names.region if content.settings.hold_out else "Elsewhere"
    columns = items.ungrouped("Task", "Method", "Encoder", "Mean half-width")
    return Table(
        columns + [("Coverage (%)", region) for region in regions],
        rows,
        3,
        f"{COVERAGE_PERCENT}% conformal intervals from the errors of the folds, on the scale that "
        "is modelled. In the training region, each fold is covered by the widths that the others "
        "give. Coverage elsewhere is known only if a region is held out. "
        + content.describe_seeds("without errors"),
    )


@report_item(
    "groups",
    when=lambda settings: settings.options.group_by,
    for_each=lambda settings: [(task,) for task in settings.summarised],
    title="Scores within groups",
)
def groups(content: Content, task: str) -> Table:
    """Tabulate each method's score within the classes of the modality `report.group_by`."""
    names = content.names
    summary, splits = content.summaries[task], content.results.splits[task]
    modality = next(m for m in summary.modalities if m.name == content.settings.options.group_by)
    assert summary.groups is not None
    is_error = content.metrics[task] == "r2"  # a regression's groups are scored by RMSE
    cells = []
    for split in splits.test_splits:
        masks = _group_masks(summary.groups[splits.rows[split]], modality.bands)
        for line, runs in content.lines([task]).items():
            records = [content.results.records[run] for run in runs]
            rows = []
            for name, mask in masks.items():
                by_run = [score_group(r.task_kind, r.splits[split], mask) for r in records]
                rows.append((name, f"{mask.sum():,}", float(np.mean(by_run))))
            means = pd.Series([mean for _, _, mean in rows])
            rows.append(("worst group", "", means.max() if is_error else means.min()))
            cells += [
                (names.split(split), name, tiles, "", names.line(line), format_number(mean))
                for name, tiles, mean in rows
            ]
    index = ["split", f"{names.readable(modality.name)} class", "tiles"]
    metric = "RMSE (lower is better)" if is_error else content.metric_name(task)
    caption = (
        f"{metric} on {names.task(task)} by each tile's {names.readable(modality.name)}, as a mean "
        f"over encoders and seeds. Groups of under {MIN_TILES_PER_GROUP} tiles are pooled."
    )
    if content.metrics[task] == "map":
        caption += " Only the classes that occur in a group count there."
    table = pd.DataFrame(cells, columns=[*index, "group", "column", "text"])
    return items.arrange_cells(table, index, caption)


def _group_masks(classes: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Return a mask of the tiles of each class that has enough, and one of all other tiles."""
    large = [code for code in range(len(names)) if np.sum(classes == code) >= MIN_TILES_PER_GROUP]
    masks = {names[code]: classes == code for code in large}
    rest = ~np.isin(classes, large)
    return masks | ({"all others": rest} if rest.any() else {})


@report_item(
    "classes",
    for_each=lambda settings: [(task,) for task in settings.with_classes],
    title="Recall by class",
)
def classes(content: Content, task: str) -> Table:
    names, class_names = content.names, content.summaries[task].label.bands
    cells = []
    for run, record in content.results.records.items():
        if (run.task, run.budget) != (task, content.budgets[-1]):
            continue
        title = names.method(run.method)
        if run.encoder != NO_ENCODER and len(content.encoders) > 1:
            title += f" ({names.encoder(run.encoder)})"
        for split, columns in record.splits.items():
            observed, predicted = (columns[name].argmax(axis=1) for name in ("label", "prediction"))
            for code in np.unique(observed):
                hits = predicted[observed == code] == code
                row = names.split(split), class_names[code], f"{len(hits):,}"
                cells.append((*row, "Recall", title, hits.mean()))
    index = ["split", "class", "tiles"]
    return items.arrange_means(
        pd.DataFrame(cells, columns=[*index, "group", "column", "value"]),
        index,
        f"The share of each class's tiles in {names.task(task)} that were given that class. "
        + content.describe_seeds("± standard error"),
        digits=2,
    )


@report_item(
    "budgets",
    when=lambda settings: settings.has_budgets or settings.shifts,  # else it repeats `scores`
    for_each=lambda settings: [(task,) for task in settings.tasks],
    title="Score by label budget",
)
def budgets(content: Content, task: str) -> Table:
    """Tabulate a task's scores at each budget, on the test splits and under the named shifts."""
    scores = select(content.scores_with_shifts, task=task).sort_values("budget", kind="stable")
    order = content.scores[["method", "encoder"]].drop_duplicates()
    table = content.names.apply_to(order.merge(scores))
    return items.arrange_means(
        table.assign(group=table["split"], column=table["budget"].astype(str) + "%"),
        ["method", "encoder"],
        f"{content.metric_name(task)} on {content.names.task(task)} by label budget. "
        + content.describe_seeds("± standard error"),
    )


def _methods_and_tasks_with_several_seeds(settings: ReportSettings) -> list[Subjects]:
    seeds = defaultdict(set)
    for run in settings.runs:
        if run.encoder != NO_ENCODER and run.method not in settings.ablations:
            seeds[run.method, run.task].add(run.seed)
    return [subjects for subjects in seeds if len(seeds[subjects]) > 1]


@report_item("seeds", for_each=_methods_and_tasks_with_several_seeds, title="Every seed")
def seeds(content: Content, method: str, task: str) -> Table:
    """Tabulate a method's score for every seed, beside the baselines of the same budgets."""
    names, scores = content.names, select(content.scores, task=task)
    of_method = scores["method"] == method
    beside = (scores["encoder"] == NO_ENCODER) & scores["budget"].isin(scores["budget"][of_method])
    scores = scores[of_method | beside].sort_values(["split", "budget"], ascending=[False, True])
    table = names.apply_to(scores)
    return items.arrange_means(
        table.assign(
            group=table["split"] + ", " + table["budget"].astype(str) + "%",
            column=table["seed"].astype(str),
        ),
        ["method", "encoder"],
        f"{content.metric_name(task)} of {names.phrase(method)} on {names.task(task)}, for "
        "each split, budget and seed.",
    )
