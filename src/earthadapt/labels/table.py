"""What every kind of label file is read into."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from earthadapt.labels.settings import MOST_POINTS
from earthadapt.runtime.errors import UserError, unknown_name


def plain(name: object) -> str:
    """Return the name without case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", str(name)).casefold())


def without_units(name: object) -> str:
    return plain(re.sub(r"\(.*?\)|\[.*?\]", "", str(name)))


def matches(name: str, columns: Sequence[str]) -> list[int]:
    """Return the columns that match a name, by the closest kind of match that there is."""
    forms: list[Callable[[str], str]] = [str.strip, str.casefold, plain, without_units]
    has_units = re.search(r"[(\[]", name)  # and so does not mean a column in other units
    for form in forms[:-1] if has_units else forms:
        wanted = form(name.strip())
        if wanted and (found := [i for i, each in enumerate(columns) if form(each) == wanted]):
            return found
    return []


def option(name: str) -> str:
    """A setting, as both the command line and a study spell it."""
    return f"--{name} (in a study, points.{name})"


def require_few_enough(path: Path, rows: int) -> None:
    if rows > MOST_POINTS:
        raise UserError(f"{path}: it has over {MOST_POINTS:,} rows, which is the limit. Split it.")


@dataclass(frozen=True)
class LabelTable:
    path: Path
    # Indexed by the row's number in the file. Cells are as the file has them: text, or typed.
    cells: pd.DataFrame
    shapes: np.ndarray | None = None
    crs: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def column(self, name: str, setting: str) -> pd.Series:
        found = matches(name, self.columns)
        if not found:
            named = [each for each in self.columns if each]
            raise UserError(f"{self.path}: {setting}: {unknown_name('column', name, named)}")
        first, *others = (self.cells.iloc[:, position] for position in found)
        if not all(first.equals(other) for other in others):
            names = " and ".join(repr(self.columns[position]) for position in found)
            raise UserError(f"{self.path}: {setting}: {names} differ. Rename one of them.")
        return first

    def usual(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return list(dict.fromkeys(each for each in self.columns if without_units(each) in wanted))

    def only(self, kept: np.ndarray) -> Self:
        shapes = None if self.shapes is None else self.shapes[kept]
        return type(self)(self.path, self.cells[kept], shapes, self.crs)

    def fault(self, row: object, cause: str) -> UserError:
        return UserError(f"{self.path}: row {row}: {cause}")
