"""Keeping the positions and values of a user's own plots out of git.

Plot positions are often confidential, and the manual has users commit results/ and paper/. So each
folder of such a study gets a .gitignore, until the study sets `report.share_plots`.
"""

from collections.abc import Sequence
from pathlib import Path

from earthadapt.runtime.files import add_lines, write_text
from earthadapt.runtime.locations import (
    DATA,
    LOGS,
    PAPER,
    RESULTS,
    SCRATCH,
    git_root,
    ledger_file,
    page_file,
    predictions_file,
)
from earthadapt.study.plan import BasePlan, Plan

GITIGNORE = ".gitignore"
HEADING = "# These give positions or values of plots. `report: {share_plots: true}` shares them."


def has_private_plots(plan: BasePlan) -> bool:
    if not isinstance(plan, Plan) or plan.grid.study.report.share_plots:
        return False
    study = plan.grid.study
    return any(not study.source_of(task).is_a_benchmark for task in study.tasks)


def keep_plots_out_of_git(plan: BasePlan) -> None:
    """Write or withdraw the rules for a study's folders, before anything is written there."""
    name = plan.grid.study.name
    private = (predictions_file(name), ledger_file(name, "*"), page_file(name))
    rules = {
        RESULTS / name: [HEADING, *(f"/{file.name}" for file in private)],
        PAPER / name: [HEADING, "/figures/", "/manuscript.*"],
    }
    if has_private_plots(plan):
        for folder, lines in rules.items():
            add_lines(folder / GITIGNORE, lines)
        add_lines(Path(GITIGNORE), [f"/{folder}" for folder in (DATA, LOGS, SCRATCH)])
    elif isinstance(plan, Plan) and plan.grid.study.report.share_plots:
        for folder, lines in rules.items():
            _remove_lines(folder / GITIGNORE, lines)


def keep_out_of_git(picture: Path) -> None:
    """Have git ignore a file that lies among the user's own, if they are in a repository."""
    if git_root(picture.parent):
        escaped = "".join(f"\\{letter}" if letter in "\\*?[" else letter for letter in picture.name)
        add_lines(picture.parent / GITIGNORE, [f"/{escaped}"])


def _remove_lines(file: Path, unwanted: Sequence[str]) -> None:
    lines = file.read_text("utf-8").splitlines() if file.exists() else []
    if not (kept := [line for line in lines if line not in unwanted]):
        file.unlink(missing_ok=True)
    elif kept != lines:
        write_text(file, "\n".join(kept) + "\n")
