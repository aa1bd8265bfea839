"""Tables on the tiles (splits, modalities, dropped points), and on a task from the user's file."""

from collections import Counter
from math import nan

import numpy as np

from earthadapt.evaluation.metrics import macro_f1, score
from earthadapt.labels.ledger import read_ledger
from earthadapt.report import items
from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.items import ABSENT, Table, format_measurement, format_number, report_item
from earthadapt.tiles.splits import TRAIN
from earthadapt.tiles.summary import STATISTICS

MISSING_TITLES = ("tiles without it (%)", "missing values (%)")  # of `Summary.missing`


@report_item("splits", when=lambda settings: settings.summarised, title="Sizes of the splits")
def splits(content: Content) -> Table:
    names = content.names
    rows = []
    for task, summary in content.summaries.items():
        task_splits = content.results.splits[task]
        for split, indices in task_splits.shown.items():
            tiles = f"{len(indices):,}"
            if split == TRAIN:
                by_budget = map(task_splits.training_rows, content.budgets)
                tiles = " / ".join(f"{len(training):,}" for training in by_budget)
            overlap = format_number(100 * summary.overlap.get(split, nan), 1)
            statistics = list(map(format_measurement, summary.labels_by_split[split]))
            if summary.label.categorical:
                statistics = [ABSENT] * len(STATISTICS)
            rows.append([names.task(task), names.split(split), tiles, overlap, *statistics])
    columns = items.ungrouped("Task", "Split", "Tiles", "Overlapping (%)")
    budgets = " / ".join(f"{budget}%" for budget in content.budgets)
    return Table(
        columns + [("Label", name) for name in STATISTICS],
        rows,
        2,
        f"Tiles and labels of each split; training tiles at {budgets}. Maps pool their labelled "
        "pixels, and a multi-label task counts the classes of a tile. A test tile is overlapping "
        "if it overlaps a tile that its model was trained on, and not if it only abuts one. "
        f"{names.capitalised_phrase('forest')} is not counted: it learns from all plots outside "
        "the test.",
    )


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
    rows = []
    for run in answer.runs:
        if answer.label.categorical:
            errors = [format_number(score(macro_f1, answer.columns(run)))]
        else:
            errors = list(map(format_measurement, answer.errors(run)))
        name = content.names.run(run, in_a_sentence=False)
        main = format_number(content.score(run, answer.split))
        rows.append([name, main, *errors, format_number(answer.training_points(run), 0)])
    titles = ["Macro F1"] if answer.label.categorical else ["Mean absolute error", "RMSE"]
    units = f"Errors are in {answer.label.units or 'the units of the label'}"
    scale = ", and R² is on the log scale. " if answer.label.encodes else ". "
    return Table(
        items.ungrouped("Method", content.metric_name(task), *titles, "Learnt from"),
        rows,
        1,
        f"Each method on {content.names.task(task)} in {answer.tested_on}, with its first seed. "
        + ("" if answer.label.categorical else units + scale)
        + "Every point is predicted by a model that did not learn from it, so the mean may do "
        "worse than one value for all points would. The last column counts the points that each "
        "model learnt from, on average.",
    )


@report_item(
    "accuracy",
    for_each=lambda settings: settings.own_tasks_with(classes=True),
    title="Accuracy by class",
)
def accuracy(content: Content, task: str) -> Table:
    answer = Answer(content, task)
    rows = [
        [name, f"{observed:,}", f"{predicted:,}", *(format_number(a, 0) for a in accuracies)]
        for name, observed, predicted, *accuracies in answer.accuracy_by_class().itertuples()
    ]
    titles = "Class", "Observed", "Predicted", "User's accuracy (%)", "Producer's accuracy (%)"
    return Table(
        items.ungrouped(*titles),
        rows,
        1,
        f"The classes of {content.names.task(task)}, by {answer.best_name} in {answer.tested_on}. "
        "User's accuracy is the share of the points given a class that have it. Producer's "
        "accuracy is the share of a class's points that were given it.",
    )
