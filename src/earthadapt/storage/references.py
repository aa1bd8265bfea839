"""Which files under data/ each study has asked for. Pruning never touches another study's.

A study's claims are in results/<study>/artifacts.txt. A project whose data/ is a link also puts
its claims into that folder, where the other projects that share it find them.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from earthadapt.keys.code_hash import sha256_of_text
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.locations import (
    DATA,
    DEFAULT_STUDY,
    RESULTS,
    SHIPPED_STUDIES,
    WHOLE_DEFAULT_STUDY,
    private_folder,
)
from earthadapt.runtime.provenance import is_outside, public_path
from earthadapt.study.plan import Named

FILE_NAME = "artifacts.txt"
OWNER = "# study: "  # the first line: a shipped study's name, or a file's path
SHARED_CLAIMS = DATA / ".claims"


def claims_of(study: str) -> set[Path]:
    return _claims_in_file(RESULTS / study / FILE_NAME)


def claims_in(project: Path, but: str = "") -> set[Path]:
    """Return the claims of all studies in a project's folder, but for the one that is named."""
    files = (project / RESULTS).glob(f"*/{FILE_NAME}")
    return {path for file in files if file.parent.name != but for path in _claims_in_file(file)}


def claims_of_others(study: str) -> set[Path]:
    return claims_in(Path(), but=study).union(*claims_of_other_projects().values())


def claims_of_other_projects() -> dict[Path, set[Path]]:
    """Return the claims of the projects that share data/, by the file or folder that holds them."""
    share_claims()
    files = set(SHARED_CLAIMS.glob("*.txt")) - {_shared_file()}
    claims = {file: _claims_in_file(file) for file in sorted(files)}
    holder = DATA.resolve().parent
    if holder != Path.cwd():  # the link may lead to another project's own data/
        claims[holder / RESULTS] = claims_in(holder)
    return claims


def set_claims(grid: Named, paths: Iterable[Path]) -> None:
    file, name = _owning_file(grid), grid.study.name
    owner = public_path(file)
    if file.resolve().parent == SHIPPED_STUDIES:
        owner = file.stem
    elif is_outside(file):
        write_text(_private_owner_file(name), os.path.relpath(file))
    share_claims()
    _write(RESULTS / name / FILE_NAME, OWNER + owner, paths)
    share_claims()


def share_claims() -> None:
    """If data/ is a link, leave this project's claims in it."""
    if not DATA.is_symlink():
        return
    claims, own = claims_in(Path()), _shared_file()
    # A copy of a project inherits its claims, so the first to sign in cannot tell whose these are.
    if not SHARED_CLAIMS.exists() and (found := [path for path in claims if path.exists()]):
        _write(SHARED_CLAIMS / "unknown.txt", "# any project that used this folder earlier", found)
    if not own.exists() or _claims_in_file(own) != claims:
        _write(own, f"# project: {Path.cwd()}", claims)


def require_own_name(grid: Named) -> None:
    """Refuse a second study file under one name, which would overwrite the first one's results."""
    name = grid.study.name
    for line in _lines(RESULTS / name / FILE_NAME)[:1]:
        owner = line.removeprefix(OWNER)
        outside = map(Path, _lines(_private_owner_file(name)))
        candidates = [SHIPPED_STUDIES / f"{owner}.yaml", Path(owner)]
        candidates += [file for file in outside if public_path(file) == owner]
        file = next(filter(Path.is_file, candidates), None)
        if file and not file.samefile(_owning_file(grid)):
            raise UserError(
                f"{grid.file}: name: {RESULTS / name} belongs to the study {owner}. Give this one "
                "another `name`."
            )


def _owning_file(grid: Named) -> Path:
    """Return the study's file. The default study writes under the name of the whole one."""
    if grid.file.resolve() == SHIPPED_STUDIES / f"{DEFAULT_STUDY}.yaml":
        return SHIPPED_STUDIES / f"{WHOLE_DEFAULT_STUDY}.yaml"
    return grid.file


def _private_owner_file(study: str) -> Path:
    return private_folder(study) / "owner.txt"


def _shared_file() -> Path:
    return SHARED_CLAIMS / f"{sha256_of_text(ascii(Path.cwd()))[:16]}.txt"


def _write(file: Path, heading: str, paths: Iterable[Path]) -> None:
    write_text(file, "\n".join([heading, *sorted(path.as_posix() for path in paths)]) + "\n")


def _claims_in_file(file: Path) -> set[Path]:
    return set(map(Path, _lines(file)[1:]))


def _lines(file: Path) -> list[str]:
    return file.read_text("utf-8").splitlines() if file.exists() else []
