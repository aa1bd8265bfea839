"""What a project shares through git: the published results, and by default no user's plots.

The published results are a small DVC remote in published/, from which a clone draws every figure.
Plot positions are often confidential, and users commit results/ and paper/. So a study of the
user's own file gets .gitignore rules there, until it sets `report.share_plots`.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from earthadapt.runtime import locations
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import add_lines, hash_file, write_text
from earthadapt.runtime.locations import DATA, LOGS, PAPER, RESULTS, SCRATCH, ledger_file, page_file
from earthadapt.storage.listing import POINTER, PUBLISHED, stored_files, uses_dvc
from earthadapt.storage.manifests import manifest_file, verify_checksum
from earthadapt.storage.references import write_references
from earthadapt.storage.tracking import dvc_repository, replace_published_files, tracked_files
from earthadapt.study.plan import BasePlan, Plan

GITIGNORE = ".gitignore"
HEADING = "# These give positions or values of plots. `report: {share_plots: true}` shares them."
MAX_PUBLISHED_BYTES = 25_000_000


def has_private_plots(plan: BasePlan) -> bool:
    """Whether a study reads the user's own plots, and has not chosen to share them."""
    if not isinstance(plan, Plan) or plan.grid.study.report.share_plots:
        return False
    study = plan.grid.study
    return any(not study.source_of(task).is_a_benchmark for task in study.tasks)


def keep_plots_out_of_git(plan: BasePlan) -> None:
    """Write or withdraw the rules for a study's folders, before anything is written there."""
    name = plan.grid.study.name
    private = (locations.predictions_file(name), ledger_file(name, "*"), page_file(name))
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
    if locations.git_root(picture.parent):
        escaped = "".join(f"\\{letter}" if letter in "\\*?[" else letter for letter in picture.name)
        add_lines(picture.parent / GITIGNORE, [f"/{escaped}"])


def _remove_lines(file: Path, unwanted: Sequence[str]) -> None:
    lines = file.read_text("utf-8").splitlines() if file.exists() else []
    if not (remaining := [line for line in lines if line not in unwanted]):
        file.unlink(missing_ok=True)
    elif remaining != lines:
        write_text(file, "\n".join(remaining) + "\n")


def publish(*plans: BasePlan) -> str:
    """Replace the remote's contents, and data.dvc, with what the plans' reports are made from."""
    files = _report_inputs(plans)
    if not uses_dvc():
        raise UserError("this folder has no .dvc/. Publish from the root of a clone.")
    if private := [plan.grid.file for plan in plans if has_private_plots(plan)]:
        raise UserError(
            f"{private[0]}: its results give the position and value of each of your plots, and git "
            f"tracks {PUBLISHED}/. To publish them, set `report: {{share_plots: true}}`."
        )
    if missing := [path for path in files if not path.exists()]:
        raise UserError(
            f"{missing[0]} is missing, with {len(missing) - 1} more. Run the study, then publish."
        )
    files += [manifest_file(path) for path in files if verify_checksum(path)]
    size = sum(path.stat().st_size for path in files)
    if size >= MAX_PUBLISHED_BYTES:
        raise UserError(
            f"these results take {size:,} bytes, and the limit is {MAX_PUBLISHED_BYTES:,}. "
            "Push a study this large to a remote of your own."
        )
    replace_published_files({path: hash_file(path, "md5") for path in files})
    for plan in plans:
        write_references(plan.grid, plan.data_files)
    return f"{PUBLISHED}/ and {POINTER} now hold {len(files)} files ({size:,} bytes). Commit both."


def check(*plans: BasePlan) -> list[str]:
    """Raise a `UserError` if published/ differs from data.dvc. Return warnings about stale keys."""
    with dvc_repository() as repository:
        tracked = tracked_files(repository)
    objects = {file.parent.name + file.name: file for file in stored_files(PUBLISHED)}
    remedy = "Run `earthadapt publish`, or restore both with git."
    for path, digest in tracked.items():
        if digest not in objects or hash_file(objects[digest], "md5") != digest:
            raise UserError(f"{POINTER} lists {path}, which {PUBLISHED}/ lacks. {remedy}")
    if len(objects) != len(set(tracked.values())) + 1:  # one more for the listing itself
        raise UserError(f"{PUBLISHED}/ holds other objects than {POINTER} lists. {remedy}")
    files = _report_inputs(plans)
    stale = [path for path in files if path not in tracked]
    if not stale:
        return []
    return [
        f"the published results are stale: {len(stale)} of {len(files)} keys have "
        "changed, so `dvc pull` leaves work to do. Run the study, then `earthadapt publish`."
    ]


def _report_inputs(plans: Iterable[BasePlan]) -> list[Path]:
    return list(dict.fromkeys(artifact.path for plan in plans for artifact in plan.report_inputs))
