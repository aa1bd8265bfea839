"""Tables on the tiles (splits, modalities, dropped points), and on a task from the user's file."""

from collections import Counter
from math import nan

import numpy as np

from earthadapt.evaluation.metrics import area_under_roc, macro_f1
from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.labels.ledger import read_ledger
from earthadapt.report import items
from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.items import ABSENT, Table, format_measurement, format_number, report_item
from earthadapt.tiles.splits import TRAIN, VAL
from earthadapt.tiles.summary import STATISTICS

MISSING_TITLES = ("tiles without it (%)", "missing values (%)")  # of `Summary.missing`
IN_TURN = " Regions in turn share their tiles with the other splits, and each has its own models."


@report_item("splits", when=lambda settings: settings.summarised, title="Sizes of the splits")
def splits(content: Content) -> Table:
    names = content.names
    rows = []
    for task, summary in content.summaries.items():
        task_splits = content.results.splits[task]
        for split, indices in task_splits.shown.items():
            by_budget = [indices]
            if split == TRAIN:
                by_budget = list(map(task_splits.training_rows, content.budgets))
            elif split == VAL and task not in content.settings.with_whole_validation:
                by_budget = list(map(task_splits.validation_rows, content.budgets))
            tiles = " / ".join(f"{len(part):,}" for part in by_budget)
            overlap = format_number(100 * summary.overlap.get(split, nan), 1)
            statistics = list(map(format_measurement, summary.labels_by_split[split]))
            if summary.label.categorical:
                statistics = [ABSENT] * len(STATISTICS)
            rows.append([names.task(task), names.split(split), tiles, overlap, *statistics])
    columns = items.ungrouped("Task", "Split", "Tiles", "Overlapping (%)")
    return Table(
        columns + [("Label", name) for name in STATISTICS],
        rows,
        2,
        "Tiles and labels of each split; where a budget limits a network's tiles, at "
        f"{_describe_budgets(content)}. Maps pool their labelled pixels, and a multi-label task "
        "counts the classes of a tile. A test tile is overlapping if it overlaps a tile that its "
        "network was trained on, and not if it only abuts one."
        + (IN_TURN if any(s.regions is not None for s in content.results.splits.values()) else ""),
    )


@report_item("label_counts")
def label_counts(content: Content) -> Table:
    names, rows = content.names, []
    for task in content.tasks:
        for split in content.main_splits(task):
            by_budget = [content.count_labels(task, split, budget) for budget in content.budgets]
            by_column = np.transpose(by_budget)
            cells = [" / ".join(map(format_measurement, counts)) for counts in by_column]
            rows.append([names.task(task), names.split(split), *cells])
    of_networks = [("Networks", "Training"), ("Networks", "Validation")]
    return Table(
        [*items.ungrouped("Task", "Tested on"), *of_networks, ("", "Baselines")],
        rows,
        2,
        f"The labelled tiles that a model learns from, at {_describe_budgets(content)}, as a mean "
        f"over any folds. {content.describe_fitting()} In cross-validation, baselines also get the "
        "tiles that overlap the test fold.",
    )


def _describe_budgets(content: Content) -> str:
    return " / ".join(f"{budget}%" for budget in content.budgets)


@report_item("modalities", when=lambda settings: settings.summarised)
def modalities(content: Content) -> Table:
    cells: dict[str, dict[str, dict[str, list[str]]]] = {}  # by modality, row and task
    for task, summary in content.summaries.items():
        for modality in summary.modalities:
            by_row = cells.setdefault(modality.name, {})
            if not modality.categorical:
                for band, values in zip(modality.bands, summary.bands[modality.name], strict=True):
                    by_row.setdefault(band, {})[task] = list(map(format_measurement, values[:2]))
            if any(np.any(s.missing.get(modality.name, 0)) for s in content.summaries.values()):
                shares = summary.missing[modality.name]
                for title, share in zip(MISSING_TITLES, shares, strict=True):
                    by_row.setdefault(title, {})[task] = [format_number(100 * share, 1), ""]
    names, tasks = content.names, list(content.summaries)
    rows = [
        [names.readable(name), row, *(text for t in tasks for text in texts.get(t, [ABSENT] * 2))]
        for name, by_row in cells.items()
        for row, texts in by_row.items()
    ]
    columns = [(names.task(task), name) for task in tasks for name in STATISTICS[:2]]
    return Table(
        items.ungrouped("Modality", "Band") + columns,
        rows,
        2,
        "Each band over all of a task's tiles, in the units of its source. A modality with gaps "
        "has two more rows: the tiles that lack it wholly, and its missing values over all bands.",
    )


@report_item("ledger", when=lambda settings: settings.with_ledger, title="Dropped points")
def ledger(content: Content) -> Table:
    rows = []
    for task in content.settings.with_ledger:
        name = content.names.task(task)
        entries = read_ledger(content.inputs[f"ledger {task}"])
        counts = Counter((entry.outcome, entry.cause) for entry in entries)
        rows += [[name, *kind, f"{count:,}"] for kind, count in sorted(counts.items())]
        if not counts:
            rows.append([name, "all whole", ABSENT, ABSENT])
    return Table(
        items.ungrouped("Task", "Outcome", "Cause", "Points"),
        rows,
        3,
        "Points that were dropped or failed, and are in no split; tiles that lack a modality; and "
        "labels that were merged or estimated. Each task's ledger, beside scores.csv, lists them.",
    )


@report_item(
    "methods",
    for_each=lambda settings: [(task,) for task in settings.own_tasks],
    title="Errors of each method",
)
def methods(content: Content, task: str) -> Table:
    """Tabulate each method's errors on the user's task. The page shows this under its answer."""
    answer = Answer(content, task)
    metrics = {"Macro F1": macro_f1} | ({"AUC": area_under_roc} if answer.is_binary else {})
    rows = []
    for run in answer.runs:
        if answer.label.categorical:
            errors = [format_number(answer.mean_of(metric, run)) for metric in metrics.values()]
        else:
            errors = list(map(format_measurement, answer.errors(run)))
        name = content.names.run(run, in_a_sentence=False)
        counts = content.count_labels(task, answer.split, run.budget)
        train, val, baseline = (format_number(count, 0) for count in counts)
        learnt = baseline if run.encoder == NO_ENCODER else f"{train} + {val}"
        main, seeds = format_number(answer.score(run)), str(len(answer.seeds(run)))
        rows.append([name, main, *errors, seeds, learnt])
    titles = list(metrics) if answer.label.categorical else ["Mean absolute error", "RMSE"]
    units = f"Errors are in {answer.label.units or 'the units of the label'}"
    scale = ", and R² is on the log scale. " if answer.label.encodes else ". "
    return Table(
        items.ungrouped("Method", content.metric_name(task), *titles, "Seeds", "Learnt from"),
        rows,
        1,
        f"Each method on {content.names.task(task)} in {answer.tested_on}, averaged over seeds. "
        + ("" if answer.label.categorical else units + scale)
        + "Every point is predicted by a model that did not learn from it, so the mean may do "
        "worse than one value for all points would. The last column counts the points that each "
        "model learnt from, on average: for a network, training plus validation.",
    )


@report_item(
    "accuracy",
    for_each=lambda settings: settings.own_tasks_with(classes=True),
    title="Accuracy by class",
)
def accuracy(content: Content, task: str) -> Table:
    answer = Answer(content, task)
    rows = [
        [name, f"{observed:,.0f}", f"{predicted:,.0f}", *(format_number(a, 0) for a in accuracies)]
        for name, observed, predicted, *accuracies in answer.accuracy_by_class().itertuples()
    ]
    titles = "Class", "Observed", "Predicted", "User's accuracy (%)", "Producer's accuracy (%)"
    return Table(
        items.ungrouped(*titles),
        rows,
        1,
        f"The classes of {content.names.task(task)}, by {answer.describe_best()}, as means. "
        "User's accuracy is the share of the points given a class that have it. Producer's "
        "accuracy is the share of a class's points that were given it.",
    )
