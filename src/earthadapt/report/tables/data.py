"""Tables about the tiles.

Tables for a task from the user's file.
"""

from collections import Counter

import numpy as np

from earthadapt.evaluation.metrics import macro_f1, score
from earthadapt.labels.ledger import read_ledger
from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.items import ABSENT, Table, amount, number, report_item
from earthadapt.tiles.splits import TRAIN
from earthadapt.tiles.summary import STATISTICS


@report_item("splits", when=lambda settings: settings.summarised, title="Sizes of the splits")
def splits(content: Content) -> Table:
    rows = []
    for task, summary in content.summaries.items():
        members = content.results.splits[task]
        for split in members.shown:
            statistics = summary.labels_by_split[split]
            if summary.label.categorical:
                statistics = np.full(len(STATISTICS), np.nan)
            budgets = content.budgets if split == TRAIN else []
            sizes = [len(members.training_rows(budget)) for budget in budgets]
            tiles = " / ".join(f"{size:,}" for size in sizes or [len(members.rows[split])])
            rows.append(
                [
                    content.names.task(task),
                    content.split_title(split),
                    tiles,
                    *map(amount, statistics),
                ]
            )
    columns = [("", title) for title in ("Task", "Split", "Tiles")]
    budgets_text = " / ".join(f"{budget}%" for budget in content.budgets)
    return Table(
        columns + [("Label", name) for name in STATISTICS],
        rows,
        2,
        f"Tiles and labels of each split; training tiles at {budgets_text}. Maps pool their "
        "labelled pixels, and a multi-label task counts the classes of a tile.",
    )


@report_item("modalities", when=lambda settings: settings.summarised)
def modalities(content: Content) -> Table:
    cells: dict[tuple[str, str], dict[str, list[str]]] = {}
    for task, summary in content.summaries.items():
        for modality in (each for each in summary.modalities if not each.categorical):
            for band, statistics in zip(modality.bands, summary.bands[modality.name], strict=True):
                cells.setdefault((modality.name, band), {})[task] = [*map(amount, statistics[:2])]
    rows = [
        [
            content.names.of(name),
            band,
            *(text for task in content.summaries for text in row.get(task, [ABSENT] * 2)),
        ]
        for (name, band), row in cells.items()
    ]
    columns = [
        (content.names.task(task), name) for task in content.summaries for name in STATISTICS[:2]
    ]
    caption = "Each band over all of a task's tiles, in the units of its source."
    return Table([("", "Modality"), ("", "Band"), *columns], rows, 2, caption)


@report_item(
    "overlap", when=lambda settings: settings.summarised, title="Overlap with training tiles"
)
def overlap(content: Content) -> Table:
    rows = [
        [
            content.names.task(task),
            content.split_title(split),
            f"{len(content.results.splits[task].rows[split]):,}",
            number(100 * share, 1),
        ]
        for task, summary in content.summaries.items()
        for split, share in summary.overlap.items()
    ]
    return Table(
        [("", title) for title in ("Task", "Split", "Tiles", "Overlapping (%)")],
        rows,
        2,
        "The share of test tiles that overlap a tile which their model was trained on. Tiles that "
        f"only abut do not count. {content.names.opening('forest')} is not counted: it "
        "learns from all plots outside the test.",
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
        [("", title) for title in ("Task", "Outcome", "Cause", "Points")],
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
    answer, rows = Answer(content, task), []
    for run in answer.runs:
        rows.append(
            [content.names.run(run, in_a_sentence=False), number(content.score(run, answer.split))]
        )
        if answer.label.categorical:
            rows[-1].append(number(score(macro_f1, answer.columns(run))))
        else:
            rows[-1] += map(amount, answer.errors(run))
        rows[-1].append(number(answer.training_points(run), 0))
    others = ["Macro F1"] if answer.label.categorical else ["Mean absolute error", "RMSE"]
    units = f"Errors are in {answer.label.units or 'the units of the label'}"
    scale = ", and R² is on the log scale. " if answer.label.encodes else ". "
    return Table(
        [("", title) for title in ("Method", content.metric_title(task), *others, "Learnt from")],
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
    counts = answer.confusion()
    hits, observed, predicted = np.diag(counts), counts.sum(axis=1), counts.sum(axis=0)
    columns = counts.index, observed, predicted, 100 * hits / predicted, 100 * hits / observed
    rows = [
        [name, f"{seen:,}", f"{given:,}", number(users, 0), number(producers, 0)]
        for name, seen, given, users, producers in zip(*columns, strict=True)
    ]
    titles = "Class", "Observed", "Predicted", "User's accuracy (%)", "Producer's accuracy (%)"
    return Table(
        [("", title) for title in titles],
        rows,
        1,
        f"The classes of {content.names.task(task)}, by {answer.best_name} in "
        f"{answer.tested_on}. User's accuracy "
        "is the share of the points given a class that have it. Producer's accuracy is the share "
        "of a class's points that were given it.",
    )
