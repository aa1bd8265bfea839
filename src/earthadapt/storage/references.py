"""Which files under data/ each study references. Pruning never deletes another study's.

A study's references are listed in results/<study>/artifacts.txt. If data/ is a link, the project
also writes them into data/.claims/, where the other projects that share the folder find them.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from earthadapt.keys.code_hash import sha256_of_text
from earthadapt.runtime import locations
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.locations import DATA, RESULTS, SHIPPED_STUDIES
from earthadapt.runtime.provenance import is_outside, public_path
from earthadapt.study.plan import StudyWithFile

FILE_NAME = "artifacts.txt"
OWNER = "# study: "  # the first line: a shipped study's name, or a file's path
SHARED_REFERENCES = DATA / ".claims"


def references_of(study: str) -> set[Path]:
    """Return every file that a study has asked for and that has not been pruned."""
    return _read_references(RESULTS / study / FILE_NAME)


def references_in(project: Path, but: str = "") -> set[Path]:
    """Return the references of all studies in a project's folder, except the study `but`."""
    files = (project / RESULTS).glob(f"*/{FILE_NAME}")
    return {path for file in files if file.parent.name != but for path in _read_references(file)}


def references_of_others(study: str) -> set[Path]:
    """Return the references of all other studies, in this project and in any that shares data/."""
    return references_in(Path(), but=study).union(*references_of_other_projects().values())


def references_of_other_projects() -> dict[Path, set[Path]]:
    """Return the references of the projects that share data/, by the path that holds them."""
    _share_references()
    files = set(SHARED_REFERENCES.glob("*.txt")) - {_shared_file()}
    references = {file: _read_references(file) for file in sorted(files)}
    other_project = DATA.resolve().parent
    if other_project != Path.cwd():  # the link may lead to another project's own data/
        references[other_project / RESULTS] = references_in(other_project)
    return references


def write_references(grid: StudyWithFile, paths: Iterable[Path]) -> None:
    """Write a study's references, under a first line that names the study's file."""
    file, name = _owning_file(grid), grid.study.name
    owner = public_path(file)
    if file.resolve().parent == SHIPPED_STUDIES:
        owner = file.stem
    elif is_outside(file):
        write_text(_private_owner_file(name), os.path.relpath(file))
    _share_references()
    _write(RESULTS / name / FILE_NAME, OWNER + owner, paths)
    _share_references()


def _share_references() -> None:
    """If data/ is a link, leave this project's references in it."""
    if not DATA.is_symlink():
        return
    references, shared_file = references_in(Path()), _shared_file()
    # A copy of a project inherits these, so the first to write here cannot tell whose they are.
    if not SHARED_REFERENCES.exists() and (existing := list(filter(Path.exists, references))):
        heading = "# any project that used this folder earlier"
        _write(SHARED_REFERENCES / "unknown.txt", heading, existing)
    if not shared_file.exists() or _read_references(shared_file) != references:
        _write(shared_file, f"# project: {Path.cwd()}", references)


def require_own_name(grid: StudyWithFile) -> None:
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


def _owning_file(grid: StudyWithFile) -> Path:
    """Return the study's file. The default study writes under the name of the whole one."""
    if grid.file.resolve() == SHIPPED_STUDIES / f"{locations.DEFAULT_STUDY}.yaml":
        return SHIPPED_STUDIES / f"{locations.WHOLE_DEFAULT_STUDY}.yaml"
    return grid.file


def _private_owner_file(study: str) -> Path:
    return locations.private_folder(study) / "owner.txt"


def _shared_file() -> Path:
    return SHARED_REFERENCES / f"{sha256_of_text(ascii(Path.cwd()))[:16]}.txt"


def _write(file: Path, heading: str, paths: Iterable[Path]) -> None:
    write_text(file, "\n".join([heading, *sorted(path.as_posix() for path in paths)]) + "\n")


def _read_references(file: Path) -> set[Path]:
    return set(map(Path, _lines(file)[1:]))


def _lines(file: Path) -> list[str]:
    return file.read_text("utf-8").splitlines() if file.exists() else []
