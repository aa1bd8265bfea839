"""Tables for a task from the user's file."""

import numpy as np

from earthadapt.evaluation.metrics import macro_f1, score
from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.tables.base import Table, amount, number


@exhibit(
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


@exhibit(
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
