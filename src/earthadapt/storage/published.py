"""The published record: a small DVC remote inside the repository."""

from collections.abc import Iterable
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_of
from earthadapt.storage.claims import set_claims
from earthadapt.storage.damage import require_whole
from earthadapt.storage.listing import POINTER, PUBLISHED, stored_files, uses_dvc
from earthadapt.storage.manifests import manifest_file
from earthadapt.storage.sharing import has_private_plots
from earthadapt.storage.tracking import dvc_repository, replace_the_record, tracked_files
from earthadapt.study.plan import BasePlan

MOST_BYTES = 15_000_000


def publish(*plans: BasePlan) -> str:
    """Replace the remote's contents, and data.dvc, with what the plans' reports are made from."""
    files = _report_inputs(plans)
    if not uses_dvc():
        raise UserError("this folder has no .dvc/. Publish from the root of a clone.")
    if private := [plan.grid.file for plan in plans if has_private_plots(plan)]:
        raise UserError(
            f"{private[0]}: its record gives the position and value of each of your plots, and git "
            f"tracks {PUBLISHED}/. To publish them, set `report: {{share_plots: true}}`."
        )
    if missing := [path for path in files if not path.exists()]:
        raise UserError(
            f"{missing[0]} is missing, with {len(missing) - 1} more. Run the study, then publish."
        )
    files += [manifest_file(path) for path in files if require_whole(path)]
    size = sum(path.stat().st_size for path in files)
    if size >= MOST_BYTES:
        raise UserError(
            f"the record would take {size:,} bytes, and the limit is {MOST_BYTES:,}. Push a study "
            "this large to a remote of your own."
        )
    replace_the_record({path: hash_of(path, "md5") for path in files})
    for plan in plans:
        set_claims(plan.grid, plan.data_files)
    return f"{PUBLISHED}/ and {POINTER} now hold {len(files)} files ({size:,} bytes). Commit both."


def check(*plans: BasePlan) -> list[str]:
    """Refuse a remote that differs from data.dvc; return a warning for stale keys."""
    with dvc_repository() as repository:
        tracked = tracked_files(repository)
    objects = {file.parent.name + file.name: file for file in stored_files(PUBLISHED)}
    remedy = "Run `earthadapt publish`, or restore both with git."
    for path, digest in tracked.items():
        if digest not in objects or hash_of(objects[digest], "md5") != digest:
            raise UserError(f"{POINTER} lists {path}, which {PUBLISHED}/ lacks. {remedy}")
    if len(objects) != len(set(tracked.values())) + 1:  # one more for the listing itself
        raise UserError(f"{PUBLISHED}/ holds other objects than {POINTER} lists. {remedy}")
    files = _report_inputs(plans)
    stale = [path for path in files if path not in tracked]
    if not stale:
        return []
    return [
        f"the published record is stale: {len(stale)} of {len(files)} keys have "
        "changed, so `dvc pull` leaves work to do. Run the study, then `earthadapt publish`."
    ]


def _report_inputs(plans: Iterable[BasePlan]) -> list[Path]:
    return list(dict.fromkeys(artifact.path for plan in plans for artifact in plan.report_inputs))
