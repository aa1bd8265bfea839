"""What every kind of label file is read into."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from earthadapt.labels.settings import MOST_POINTS
from earthadapt.runtime.errors import UserError, unknown_name


def plain(name: object) -> str:
    """Return the name without case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", str(name)).casefold())


def without_units(name: object) -> str:
    return plain(re.sub(r"\(.*?\)|\[.*?\]", "", str(name)))


def spelling(name: str) -> str:
    """Return the name as `plain` does, but with its signs, and with B1_1 still unlike B11."""
    text = re.sub(r"(?<=\d)[\W_]+(?=\d)", "#", unicodedata.normalize("NFKD", name).casefold())
    return re.sub(r"(?![+#]|-(\d|$))[\W_]", "", text)


def _spelling_without_units(name: str) -> str:
    return spelling(re.sub(r"\(.*?\)|\[.*?\]", "", name).strip())


def matches(name: str, columns: Sequence[str]) -> list[int]:
    """Return the columns that match a name, by the closest kind of match that there is."""
    forms: list[Callable[[str], str]] = [str.strip, str.casefold, spelling, _spelling_without_units]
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
    # How it was read, as settings of points: its encoding, separator, header and sheet.
    layout: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def places_of(self, name: str) -> list[int]:
        """Return `matches` among its columns, at once for an exact name."""
        return self._places_by_name.get(name) or matches(name, self.columns)

    @cached_property
    def _places_by_name(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.columns):
            places[name].append(place)
        return places

    def column(self, name: str, setting: str) -> pd.Series:
        found = self.places_of(name) if name else []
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
        return [name for name, bare in self._bare_names.items() if bare in wanted]

    @cached_property
    def _bare_names(self) -> dict[str, str]:
        return {name: without_units(name) for name in self.columns}

    def only(self, kept: np.ndarray) -> Self:
        shapes = None if self.shapes is None else self.shapes[kept]
        return replace(self, cells=self.cells[kept], shapes=shapes)

    def fault(self, row: object, cause: str) -> UserError:
        return UserError(f"{self.path}: row {row}: {cause}")
