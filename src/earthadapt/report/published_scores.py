"""Reading the CSV file that `report.published_scores` names.

The workflow checks the file before a study starts, and the figure `published_scores` plots it.
"""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from earthadapt.evaluation.settings import Run
from earthadapt.labels.delimited import read_delimited
from earthadapt.labels.settings import TablePoints
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import SAVE_AS_UTF8

REQUIRED_COLUMNS = ("task", "encoder", "method", "split", "value")
MAIN_METRICS = ("", "r2", "r²", "map")
NO_VALUE = ("", "na", "n/a", "nan", "null", "-", "\N{EN DASH}")
MAX_FILE_BYTES = 10_000_000


class PublishedScore(NamedTuple):
    """A row of the file, with the identifiers spelt as in the study."""

    task: str
    encoder: str
    method: str
    budget: int
    split: str
    value: float


def read_published_scores(path: Path, runs: Sequence[Run]) -> tuple[list[PublishedScore], int]:
    """Return the scores of a main metric that match one of `runs`, and how many match none."""

    def file_error(cause: str) -> UserError:
        return UserError(f"{path}: report.published_scores: {cause}")

    if path.stat().st_size > MAX_FILE_BYTES:
        raise file_error(f"the limit is {MAX_FILE_BYTES:,} bytes.")
    table = read_delimited(path, TablePoints(file=path, value="value"), SAVE_AS_UTF8)
    header = [name.lower() for name in table.columns]
    if absent := [name for name in REQUIRED_COLUMNS if name not in header]:
        required = ", ".join(REQUIRED_COLUMNS)
        raise file_error(f"no column {absent[0]}. It takes {required}, as in scores.csv.")
    known = {tuple(str(part).lower() for part in run[:4]): run[:4] for run in runs}
    scores, unmatched = [], 0
    for line, *cells in table.cells.itertuples():
        row = {name: cell.strip().lower() for name, cell in zip(header, cells, strict=True)}
        if row["value"] in NO_VALUE or row.get("metric", "") not in MAIN_METRICS:
            continue
        try:
            value = float(row["value"].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
            budget = round(float(row.get("budget", "").rstrip("%") or FULL_BUDGET))
        except (ValueError, OverflowError) as error:
            raise file_error(f"line {line}: the value and the budget must be numbers.") from error
        if not isfinite(value) or value > 1:
            remedy = "Give shares, not percentages."
            raise file_error(f"line {line}: {value:g} is no R² or mAP. {remedy}")
        split = row["split"].replace(" ", "_").removesuffix("_test") + "_test"
        if run := known.get((row["task"], row["encoder"], row["method"], str(budget))):
            scores.append(PublishedScore(*run, split, value))
        else:
            unmatched += 1
    return scores, unmatched
