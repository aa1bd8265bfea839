"""What all tables share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import isnan

import pandas as pd

from earthadapt.report.content import summarise
from earthadapt.tiles.splits import SPATIAL_CV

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
