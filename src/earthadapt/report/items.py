"""How a figure or table is declared, and the `Table` class with its helpers.

`@report_item` gives a function its file name, and says which studies get it. Planning asks
`planned_items` for those names before any record exists, so the conditions read the settings alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from math import isnan
from typing import Generic, TypeVar

import pandas as pd

from earthadapt.report.content import Content, summarise
from earthadapt.report.settings import ReportSettings

ABSENT = "\N{EN DASH}"  # the text of a cell without a value

Output = TypeVar("Output")
Subjects = tuple[str, ...]


@dataclass(frozen=True)
class ReportItem(Generic[Output]):
    """A kind of figure or table. Calling it makes one. `report_item` explains the fields."""

    name: str
    make: Callable[..., Output]
    when: Callable[[ReportSettings], object]
    for_each: Callable[[ReportSettings], Iterable[Subjects]]
    title: str

    def __call__(self, content: Content, *subjects: str) -> Output:
        return self.make(content, *subjects)

    def heading(self, content: Content, subjects: Subjects) -> str:
        """Return the item's entry in the table of contents."""
        names = content.names
        titles = [names.task(s) if s in content.tasks else names.method(s) for s in subjects]
        return f"{self.title}: {', '.join(titles)}" if titles else self.title


def report_item(
    name: str,
    when: Callable[[ReportSettings], object] = lambda settings: True,
    for_each: Callable[[ReportSettings], Iterable[Subjects]] = lambda settings: [()],
    title: str = "",
) -> Callable[[Callable[..., Output]], ReportItem[Output]]:
    """Declare a function of `Content` as a figure or table.

    A study gets it if `when` is true of its settings. With `for_each`, it is made once for each
    tuple of subjects, such as a method and a task, which are passed after the content and appended
    to the file's name. `title` stands in the table of contents, and defaults to the name in words.
    """
    title = title or name.replace("_", " ").capitalize()
    return lambda make: ReportItem(name, make, when, for_each, title)


def planned_items(
    items: Iterable[ReportItem[Output]], settings: ReportSettings
) -> dict[str, tuple[ReportItem[Output], Subjects]]:
    """Return the items that the study gets, each with its subjects, by the stem of its file."""
    return {
        "_".join((item.name, *subjects)): (item, subjects)
        for item in items
        if item.when(settings)
        for subjects in item.for_each(settings)
    }


@dataclass(frozen=True)
class Table:
    """Rows of text under a heading of two lines, for both the page and LaTeX."""

    columns: list[tuple[str, str]]  # the title of the column's group, or "", and its own title
    rows: list[list[str]]
    text_columns: int  # how many of the first columns are aligned left
    caption: str

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The title of each group of columns, and how many columns it spans."""
        titles = (group for group, _ in self.columns)
        return [(title, len(list(repeats))) for title, repeats in groupby(titles)]


def ungrouped(*titles: str) -> list[tuple[str, str]]:
    """Return columns of a `Table` that belong to no group."""
    return [("", title) for title in titles]


def arrange_cells(cells: pd.DataFrame, index: list[str], caption: str) -> Table:
    """Lay out a frame that has a row for each cell, in order of appearance.

    The frame's `index` columns say which row a cell is in, `group` and `column` say which column,
    and `text` is what it holds.
    """
    by_row: dict[tuple[str, ...], dict[tuple[str, str], str]] = {}
    for cell in cells.to_dict("records"):
        row = by_row.setdefault(tuple(cell[name] for name in index), {})
        row[cell["group"], cell["column"]] = cell["text"]
    groups = list(cells["group"].unique())
    columns = list(dict.fromkeys(zip(cells["group"], cells["column"], strict=True)))
    columns.sort(key=lambda column: groups.index(column[0]))
    rows = [[*labels, *(row.get(c, ABSENT) for c in columns)] for labels, row in by_row.items()]
    return Table(ungrouped(*map(str.capitalize, index)) + columns, rows, len(index), caption)


def arrange_means(values: pd.DataFrame, index: list[str], caption: str, digits: int = 3) -> Table:
    """Like `arrange_cells`, but a cell holds the mean and standard error of its rows' `value`."""
    cells = summarise(values, [*index, "group", "column"])
    texts = [
        format_number(mean, digits) + ("" if isnan(sem) else f" ± {sem:.{digits}f}")
        for mean, sem in zip(cells["mean"], cells["sem"], strict=True)
    ]
    return arrange_cells(cells.assign(text=texts), index, caption)


def format_number(value: float, digits: int = 3) -> str:
    """Format a value with `digits` decimals and a true minus sign."""
    return ABSENT if isnan(value) else f"{value:z.{digits}f}".replace("-", "\N{MINUS SIGN}")


def format_signed(value: float) -> str:
    return f"+{format_number(value)}" if round(value, 3) > 0 else format_number(value)


def format_interval(low: float, high: float) -> str:
    return ABSENT if isnan(low) else f"[{format_number(low)}, {format_number(high)}]"


def format_measurement(value: float) -> str:
    """Format a value with three significant digits, or as a whole number from 100 upwards."""
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"
    return ABSENT if isnan(value) else text.replace("-", "\N{MINUS SIGN}")
