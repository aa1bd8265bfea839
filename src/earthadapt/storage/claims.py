"""Which files under data/ each study has asked for. Pruning never touches another study's."""

import os
from collections.abc import Iterable
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.locations import (
    DEFAULT_STUDY,
    RESULTS,
    SHIPPED_STUDIES,
    WHOLE_DEFAULT_STUDY,
)
from earthadapt.study.plan import Named

FILE_NAME = "artifacts.txt"
OWNER = "# study: "  # the first line: a shipped study's name, or a file's path


def claims_of(study: str) -> set[Path]:
    return set(map(Path, _lines(study)[1:]))


def claims_of_others(study: str) -> set[Path]:
    others = {file.parent.name for file in RESULTS.glob(f"*/{FILE_NAME}")} - {study}
    return {path for other in others for path in claims_of(other)}


def set_claims(grid: Named, paths: Iterable[Path]) -> None:
    file = _owning_file(grid)
    shipped = file.resolve().parent == SHIPPED_STUDIES
    owner = file.stem if shipped else Path(os.path.relpath(file)).as_posix()
    lines = [OWNER + owner, *sorted(path.as_posix() for path in paths)]
    write_text(RESULTS / grid.study.name / FILE_NAME, "\n".join(lines) + "\n")


def require_own_name(grid: Named) -> None:
    """Refuse a second study file under one name, which would overwrite the first one's results."""
    name = grid.study.name
    for line in _lines(name)[:1]:
        owner = line.removeprefix(OWNER)
        file = next(
            (f for f in (SHIPPED_STUDIES / f"{owner}.yaml", Path(owner)) if f.is_file()), None
        )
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


def _lines(study: str) -> list[str]:
    file = RESULTS / study / FILE_NAME
    return file.read_text("utf-8").splitlines() if file.exists() else []
