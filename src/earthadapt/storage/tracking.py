"""Keeping data.dvc in step with data/."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import naming_a_full_disk
from earthadapt.study.locations import DATA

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
            changes = repository.data_status(granular=True)["uncommitted"]
            listed = {Path(name) for kind in changes.values() for name in kind}
            targets = present = sorted(listed.intersection(present))
        else:
            targets = [DATA]
        if targets:
            repository.add([str(path) for path in targets], relink=False)
    return f"{POINTER} tracks {DATA}/ ({len(present)} files new or changed)."


def untrack(deleted: Sequence[Path]) -> None:
    """Drop deleted files from data.dvc, so that `dvc pull` does not bring them back."""
    if not (uses_dvc() and POINTER.exists()):
        return
    with dvc_repository() as repository:
        tracked = tracked_files(repository)
        if targets := [str(path) for path in deleted if path in tracked]:
            DATA.mkdir(exist_ok=True)
            repository.add(targets, relink=False)


def tracked_files(repository: Any) -> dict[Path, str]:
    """What data.dvc lists, with each file's MD5. The listing is fetched if need be."""
    (output,) = repository.find_outs_by_path(str(Path(repository.root_dir) / DATA))
    listing = output.get_dir_cache()
    if listing is None:
        raise UserError(f"{POINTER}: its listing is in neither DVC's cache nor the default remote.")
    return {DATA.joinpath(*parts): digest.value for parts, _, digest in listing}
