"""`earthadapt agents`."""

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
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.text import as_cell

FURTHER = ("setting", "version")
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class StoredRun(PublishedLine):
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
    known, stored, rows = read_references(references), [*read_lines(runs, StoredRun)], []
    further = [name for name in FURTHER if any(getattr(run, name) for _, run in stored)]
    for line, run in stored:
        if run.question not in known:
            raise UserError(
                f"{runs}: line {line}: question: {unknown_name('id', run.question, known)}"
            )
        right = is_right(known[run.question], run.answer or {})
        cells = (as_cell(getattr(run, name) or "") for name in further)
        rows.append((as_cell(run.model), as_cell(run.question), run.number, int(right), *cells))
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        [("model", "question", "pass", "right", *further), *rows]
    )
