"""How a figure or a table declares its name, its condition and how it is made.

What all tables share.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import isnan
from typing import Generic, TypeVar

import pandas as pd

from earthadapt.report.content import Content, summarise
from earthadapt.report.settings import ReportSettings
from earthadapt.tiles.splits import SPATIAL_CV

Made = TypeVar("Made")
Subjects = tuple[str, ...]


@dataclass(frozen=True)
class ReportItem(Generic[Made]):
    name: str
    make: Callable[..., Made]
    when: Callable[[ReportSettings], object]
    for_each: Callable[[ReportSettings], Iterable[Subjects]]
    title: str

    def __call__(self, content: Content, *subjects: str) -> Made:
        return self.make(content, *subjects)

    def heading(self, content: Content, subjects: Subjects) -> str:
        """Return its entry in the table of contents."""
        names = content.names
        named = [names.task(s) if s in content.tasks else names.method(s) for s in subjects]
        return f"{self.title}: {', '.join(named)}" if named else self.title


def report_item(
    name: str,
    when: Callable[[ReportSettings], object] = lambda settings: True,
    for_each: Callable[[ReportSettings], Iterable[Subjects]] = lambda settings: [()],
    title: str = "",
) -> Callable[[Callable[..., Made]], ReportItem[Made]]:
    """Declare a function of the content as a figure or table, for the studies that `when` takes.

    With `for_each`, it is made once for each tuple of subjects, such as a method or a task. They
    are passed after the content, and end the name. `title` stands in the table of contents, and is
    by default made from the name.
    """
    return lambda make: ReportItem(name, make, when, for_each, title or title_of(name))


def title_of(name: str) -> str:
    return name.replace("_", " ").capitalize()


def planned(
    exhibits: Iterable[ReportItem[Made]], settings: ReportSettings
) -> dict[str, tuple[ReportItem[Made], Subjects]]:
    """Return those that the study gets, by the names of their files."""
    return {
        "_".join((each.name, *subjects)): (each, subjects)
        for each in exhibits
        if each.when(settings)
        for subjects in each.for_each(settings)
    }


ABSENT = "\N{EN DASH}"


@dataclass(frozen=True)
class Table:
    """Rows of text. Each column has a group's title, which may be empty, and its own."""

    columns: list[tuple[str, str]]
    rows: list[list[str]]
    text_columns: int
    caption: str

    @property
    def groups(self) -> list[tuple[str, int]]:
        return [(title, len(list(run))) for title, run in groupby(g for g, _ in self.columns)]


def pivot(values: pd.DataFrame, index: list[str], caption: str, digits: int = 3) -> Table:
    """The mean of `value`, with its standard error, by `index` and under `group` and `column`."""
    cells = summarise(values, [*index, "group", "column"])
    texts = [
        number(mean, digits) + ("" if isnan(sem) else f" ± {sem:.{digits}f}")
        for mean, sem in zip(cells["mean"], cells["sem"], strict=True)
    ]
    return arrange(cells.assign(text=texts), index, caption)


def arrange(cells: pd.DataFrame, index: list[str], caption: str) -> Table:
    """Each `text`, by `index` and under `group` and `column`, in order of appearance."""
    by_row: dict[tuple[str, ...], dict[tuple[str, str], str]] = {}
    for cell in cells.to_dict("records"):
        row = by_row.setdefault(tuple(cell[name] for name in index), {})
        row[cell["group"], cell["column"]] = cell["text"]
    columns = _grouped(list(dict.fromkeys(zip(cells["group"], cells["column"], strict=True))))
    rows = [[*name, *(row.get(each, ABSENT) for each in columns)] for name, row in by_row.items()]
    return Table([("", name.capitalize()) for name in index] + columns, rows, len(index), caption)


def _grouped(columns: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    groups = [group for group, _ in columns]
    return sorted(columns, key=lambda column: groups.index(column[0]))


def short(split: str) -> str:
    """Return what stands for a split in the keys of results.tex."""
    return "spatial CV" if split == SPATIAL_CV else split.removesuffix("_test")


def number(value: float, digits: int = 3) -> str:
    return ABSENT if isnan(value) else f"{value:z.{digits}f}".replace("-", "\N{MINUS SIGN}")


def amount(value: float) -> str:
    """Write a measurement with three digits, or as a whole number."""
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"
    return ABSENT if isnan(value) else text.replace("-", "\N{MINUS SIGN}")
