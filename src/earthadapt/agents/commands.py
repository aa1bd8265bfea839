"""The `earthadapt agents` commands, which `cli/app.py` loads by name when they are called."""

import csv
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from earthadapt.agents.jsonl import read_lines
from earthadapt.agents.record.questions import PublishedLine, read_references
from earthadapt.agents.record.scoring import is_right
from earthadapt.cli.options import StrictCommand
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.text import escape_cell

OPTIONAL_COLUMNS = ("setting", "version")
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class StoredRun(PublishedLine):
    """One line of a runs file: a model's answer to a question, in one pass."""

    model: str
    question: str
    number: Annotated[int, Field(alias="pass")]
    answer: dict[str, Any] | None = None
    setting: str | None = None
    version: str | None = None


@app.callback()
def agents() -> None:
    """Evaluate agents. A study of them runs as any other: earthadapt run --config study=..."""


@app.command(cls=StrictCommand)
def score(
    references: Annotated[
        Path,
        typer.Argument(
            metavar="REFERENCES.jsonl", help="The right answers, one a line. It may be gzipped."
        ),
    ],
    runs: Annotated[
        Path,
        typer.Argument(
            metavar="RUNS.jsonl",
            help="A line for each run, with `model`, `question` (a reference's `id`), `pass` "
            "and `answer`. It may be gzipped.",
        ),
    ],
) -> None:
    """Score stored EarthRecord answers, and print CSV: model,question,pass,right.

    `setting` and `version` follow, if the runs have them.
    """
    by_id = read_references(references)
    lines = list(read_lines(runs, StoredRun))
    optional = [name for name in OPTIONAL_COLUMNS if any(getattr(run, name) for _, run in lines)]
    rows: list[tuple[Any, ...]] = [("model", "question", "pass", "right", *optional)]
    for line, run in lines:
        if run.question not in by_id:
            message = unknown_name_message("id", run.question, by_id)
            raise UserError(f"{runs}: line {line}: question: {message}")
        right = is_right(by_id[run.question], run.answer or {})
        model, question = escape_cell(run.model), escape_cell(run.question)
        cells = (escape_cell(getattr(run, name) or "") for name in optional)
        rows.append((model, question, run.number, int(right), *cells))
    csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
