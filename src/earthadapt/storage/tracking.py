"""Keeping data.dvc in step with data/."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import move_into_place, naming_a_full_disk, write_text
from earthadapt.study.locations import DATA, SCRATCH

POINTER = Path("data.dvc")


@contextmanager
def dvc_repository(folder: Path = Path()) -> Iterator[Any]:
    os.environ["DVC_NO_ANALYTICS"] = "1"
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    root = folder.resolve()
    # A source archive has .dvc/ but no git repository.
    in_git = any((parent / ".git").exists() for parent in (root, *root.parents))
    config = {} if in_git else {"core": {"no_scm": True}}
    try:
        with naming_a_full_disk(root), Repo(str(root), config=config) as repository:
            repository.scm_context.quiet = True  # its advice to commit data.dvc is often wrong here
            yield repository
    except DvcException as error:
        raise UserError(
            f"{POINTER}: DVC failed: {error}. The files under {DATA}/ are whole. Check "
            "that the remote holds what data.dvc lists, then run `earthadapt snapshot`."
        ) from error


def uses_dvc() -> bool:
    return Path(".dvc").is_dir()


def snapshot() -> str:
    """Track new and changed files one by one: `dvc add data` would drop all that was not pulled."""
    if not uses_dvc():
        return (
            f"{DATA}/ is not versioned, as this folder has no .dvc/. `dvc init` would start that."
        )
    present = [path for path in DATA.rglob("[!.]*") if path.is_file()]
    if not present:
        return f"{DATA}/ holds nothing to track."
    with dvc_repository() as repository:
        if POINTER.exists():
            status = repository.data_status(granular=True)
            kinds = [*status["uncommitted"].values(), status["not_in_cache"]]
            # A new file with the bytes of one that was not pulled is listed as a renaming.
            entries = [entry for kind in kinds for entry in kind]
            changed = {Path(each["new"] if isinstance(each, dict) else each) for each in entries}
            targets = present = sorted(changed.intersection(present))
        else:
            targets = [DATA]
        _add(repository, targets)
    return f"{POINTER} tracks {DATA}/ ({len(present)} files new or changed)."


def untrack(deleted: Sequence[Path]) -> None:
    """Drop deleted files from data.dvc, so that `dvc pull` does not bring them back."""
    if not (deleted and uses_dvc() and POINTER.exists()):
        return
    with dvc_repository() as repository:
        tracked = tracked_files(repository)
        _add(repository, [path for path in deleted if path in tracked])


def _add(repository: Any, targets: Sequence[Path]) -> None:
    """DVC rewrites data.dvc in place, and also when it failed to store what the file lists."""
    if not targets:
        return
    earlier = SCRATCH / "earlier_pointer.yaml"
    earlier.unlink(missing_ok=True)
    if POINTER.exists():
        write_text(earlier, POINTER.read_text("utf-8"))
    try:
        if DATA.is_symlink():
            _add_through_the_link(repository, targets)
        else:
            repository.add([str(path) for path in targets], relink=False)
        _require_stored(repository, set(targets))
    except BaseException:
        if earlier.exists():
            move_into_place(earlier, POINTER)
        else:
            POINTER.unlink(missing_ok=True)
        raise


def _add_through_the_link(repository: Any, targets: Sequence[Path]) -> None:
    """`dvc add` refuses a linked folder, though every other command follows the link."""
    from dvc.repo import lock_repo

    if not POINTER.exists():
        write_text(POINTER, f"outs:\n- path: {DATA}\n  hash: md5\n")
    with lock_repo(repository):
        (stage,) = repository.stage.collect(str(POINTER))
        for path in targets:
            stage.add_outs(str(path.absolute()), relink=False)
        stage.dump()


def _require_stored(repository: Any, targets: set[Path]) -> None:
    """DVC only logs a failed copy into its cache."""
    cache = repository.cache.local
    for path, digest in tracked_files(repository).items():
        if targets & {path, DATA} and not cache.exists(digest):
            if shutil.disk_usage(cache.path).free < path.stat().st_size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            raise UserError(
                f"{path}: DVC could not copy it to {cache.path}. Check that folder's permissions "
                "and quota, then run `earthadapt snapshot`."
            )


def tracked_files(repository: Any) -> dict[Path, str]:
    """What data.dvc lists, with each file's MD5. The listing is fetched if need be."""
    (output,) = repository.find_outs_by_path(str(Path(repository.root_dir) / DATA))
    listing = output.get_dir_cache()
    if listing is None:
        raise UserError(f"{POINTER}: its listing is in neither DVC's cache nor the default remote.")
    return {DATA.joinpath(*parts): digest.value for parts, _, digest in listing}
