"""The published record: a small DVC remote inside the repository."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import move_into_place
from earthadapt.runtime.locations import DATA, SCRATCH
from earthadapt.storage.claims import set_claims
from earthadapt.storage.damage import require_whole
from earthadapt.storage.listing import POINTER, PUBLISHED_REMOTE, uses_dvc
from earthadapt.storage.manifests import manifest_file
from earthadapt.storage.tracking import dvc_repository, tracked_files
from earthadapt.study.plan import BasePlan

REMOTE = Path(PUBLISHED_REMOTE)
OBJECTS = REMOTE / "files" / "md5"
MOST_BYTES = 15_000_000


def publish(*plans: BasePlan) -> str:
    """Replace the remote's contents, and data.dvc, with what the plans' reports are made from."""
    files = _report_inputs(plans)
    if not uses_dvc():
        raise UserError("this folder has no .dvc/. Publish from the root of a clone.")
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
    with TemporaryDirectory(dir=SCRATCH) as name:
        staging = Path(name).resolve()
        _stage(files, staging)
        fresh = {path.relative_to(staging) for path in _files_in(staging / REMOTE)}
        # In this order, data.dvc never lists an object that the remote lacks.
        for path in (*fresh, POINTER):
            move_into_place(staging / path, path)
        for path in _files_in(REMOTE) - fresh:
            path.unlink()
    for plan in plans:
        set_claims(plan.grid, plan.data_files)
    return f"{REMOTE}/ and {POINTER} now hold {len(files)} files ({size:,} bytes). Commit both."


def check(*plans: BasePlan) -> list[str]:
    """Refuse a remote that differs from data.dvc; return a warning for stale keys."""
    with dvc_repository() as repository:
        tracked = tracked_files(repository)
    objects = {file.parent.name + file.name: file for file in _files_in(OBJECTS)}
    remedy = "Run `earthadapt publish`, or restore both with git."
    for path, digest in tracked.items():
        if digest not in objects or hashlib.md5(objects[digest].read_bytes()).hexdigest() != digest:
            raise UserError(f"{POINTER} lists {path}, which {REMOTE}/ lacks. {remedy}")
    if len(objects) != len(set(tracked.values())) + 1:  # one more for the listing itself
        raise UserError(f"{REMOTE}/ holds other objects than {POINTER} lists. {remedy}")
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


def _stage(files: list[Path], staging: Path) -> None:
    for path in files:
        (staging / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, staging / path)
    (staging / ".dvc").mkdir()
    (staging / ".dvc" / "config").write_text(
        f"[core]\nno_scm = true\nremote = record\n['remote \"record\"']\nurl = ../{REMOTE}\n"
    )
    with dvc_repository(staging) as repository:
        repository.add(str(staging / DATA))
        repository.push()


def _files_in(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_file()}
