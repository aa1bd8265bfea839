"""The report's tables, as rows of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import isnan

import pandas as pd

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.report.content import Content, summarise
from earthadapt.report.figures import ranks
from earthadapt.study.registry import NO_ENCODER

ABSENT = "\N{EN DASH}"


@dataclass(frozen=True)
class Table:
    """Each column has a group's title, which may be empty, and its own."""

    columns: list[tuple[str, str]]
    rows: list[list[str]]
    text_columns: int
    caption: str

    @property
    def groups(self) -> list[tuple[str, int]]:
        return [(title, len(list(run))) for title, run in groupby(g for g, _ in self.columns)]


def scores(content: Content) -> Table:
    table = content.at_top_budget
    return _pivot(
        table.assign(
            group=[f"{task} ({content.metric_title(task)})" for task in table["task"]],
            column=table["split"].map(_short),
        ),
        ["method", "encoder"],
        f"Scores with {content.budgets[-1]}% of the labels, on the random test and on the "
        f"geographic test ({content.settings.hold_out}). {content.seeds_note('± standard error')}",
    )


def budgets(content: Content, task: str) -> Table:
    table = content.scores[content.scores["task"] == task]
    table = table.sort_values("budget", kind="stable")
    order = content.scores[["method", "encoder"]].drop_duplicates()
    return _pivot(
        order.merge(table).assign(
            group=lambda rows: rows["split"].map(content.split_title),
            column=lambda rows: rows["budget"].astype(str) + "%",
        ),
        ["method", "encoder"],
        f"{content.metric_title(task)} on {task} by label budget. "
        + content.seeds_note("± standard error"),
    )


def mean_ranks(content: Content) -> Table:
    table = content.ranks
    grouped = table.assign(group=table["encoder"], column=table["split"].map(_short))
    return _pivot(grouped, ["method"], ranks.describe(content), digits=1)


def tests(content: Content) -> Table:
    scores = content.at_top_budget
    baselines = scores[scores["encoder"] == NO_ENCODER]
    names = list(baselines["method"].unique())
    means = scores.groupby(["task", "split", "method"])["value"].mean()
    rows = [
        [
            *(test["task"], _short(test["split"]), f"{test['method']} over {test['baseline']}"),
            *(str(test["n"]), _number(test["mean_gain"])),
            f"[{_number(test['ci_low'])}, {_number(test['ci_high'])}]",
            *(f"{test[p]:.2g}" for p in ("p", "p_holm")),
            *(_number(means[test["task"], test["split"], m], 2) for m in (test["method"], *names)),
        ]
        for test in content.tests.to_dict("records")
    ]
    columns = [
        *(("", title) for title in ("Task", "Split", "Comparison", "n")),
        *(("Gain", title) for title in ("Mean", "95% interval", "p", "Holm")),
        *(("Mean score", title) for title in ("Method", *names)),
    ]
    caption = (
        "Paired gains in each task's main metric, with all labels. p is the one-sided Wilcoxon "
        "signed-rank test over n pairs of an encoder and a seed, taken as independent; Holm's "
        "correction applies within a family. The interval is a spatial block bootstrap, and covers "
        "test sampling only."
    )
    return Table(columns, rows, 3, " ".join([caption, *power_warnings(content.tests)]))


def _pivot(values: pd.DataFrame, index: list[str], caption: str, digits: int = 3) -> Table:
    cells: dict[tuple[str, ...], dict[tuple[str, str], str]] = {}
    for cell in summarise(values, [*index, "group", "column"]).to_dict("records"):
        spread = "" if isnan(cell["sem"]) else f" ± {cell['sem']:.{digits}f}"
        row = cells.setdefault(tuple(cell[name] for name in index), {})
        row[cell["group"], cell["column"]] = _number(cell["mean"], digits) + spread
    columns = _grouped(list(dict.fromkeys(column for row in cells.values() for column in row)))
    rows = [
        [*name, *(row.get(column, ABSENT) for column in columns)] for name, row in cells.items()
    ]
    return Table([("", name.capitalize()) for name in index] + columns, rows, len(index), caption)


def _grouped(columns: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    groups = [group for group, _ in columns]
    return sorted(columns, key=lambda column: groups.index(column[0]))


def _short(split: str) -> str:
    return split.removesuffix("_test")


def _number(value: float, digits: int = 3) -> str:
    return ABSENT if isnan(value) else f"{value:z.{digits}f}".replace("-", "\N{MINUS SIGN}")
