"""The revision of each stage, which stands for its code in keys while that code is unedited."""

import csv
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from earthadapt.keys.logic import definitions_used_by, file_of, logic_hash
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import replacing

TABLE = Path(__file__).with_name("revisions.csv")
# Each line has a module, its hash and its imports, as the first release keyed it. Never edit it.
FIRST_MODULES = Path(__file__).with_name("first_modules.txt")
FIRST = 1
# These draw figures in seconds, so any change to their code counts as a change of results.
ALWAYS_RAISED = ":write_report"


class Revision(NamedTuple):
    path: str  # `module:function`, or a module that plug-ins may import
    revision: int
    hash: str
    former_path: str = ""  # keys keep the path that a stage had before it was moved


def revision_of(path: str) -> int | str:
    """Return the stage's revision; or its hash, if its code is not the one in the table."""
    stage = _entry_of(path)
    return stage.revision if stage and stage.hash == logic_hash(path) else logic_hash(path)


def path_in_keys(path: str) -> str:
    stage = _entry_of(path)
    return (stage.former_path or stage.path) if stage else path


def key_parts(path: str, revision: int | str) -> dict[str, str]:
    """Return what the stage adds to a key. At the first revision, that is what it always added."""
    name = path_in_keys(path)
    module = name.partition(":")[0]
    if revision == FIRST and module in _first_modules():
        return _first_hashes(module)
    return {name: str(revision)}


def outdated() -> list[str]:
    """Return the stages whose code is not the one in the table."""
    return [path for path, stage in stages().items() if stage.hash != logic_hash(path)]


def renew(changed: Iterable[str]) -> list[str]:
    """Record each stage's present hash, raise or add the `changed` ones, and say what was done."""
    raised = {_full_path(each) for each in changed}
    raised |= {path for path in outdated() if path.endswith(ALWAYS_RAISED)}
    table, report = dict(stages()), []
    for path in sorted(raised - table.keys()):
        raised.remove(path)
        if moved := _entry_of(path):
            del table[moved.path]
            table[path] = moved._replace(path=path, former_path=path_in_keys(path))
            report.append(f"{path}: moved from {moved.path}")
        else:
            table[path] = Revision(path, FIRST, logic_hash(path))
            report.append(f"{path}: added")
    for path, stage in table.items():
        _require_code(path)
        table[path] = stage._replace(
            revision=stage.revision + (path in raised), hash=logic_hash(path)
        )
        if table[path] != stage:
            verb = "is now at" if path in raised else "stays at"
            report.append(f"{path} {verb} revision {table[path].revision}")
    with replacing(TABLE) as partial, partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Revision._fields, *sorted(table.values())])
    stages.cache_clear()
    return report


@cache
def stages() -> dict[str, Revision]:
    try:
        _, *rows = csv.reader(TABLE.read_text().splitlines())
        return {path: Revision(path, int(revision), *rest) for path, revision, *rest in rows}
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{TABLE}: not a table of revisions ({error}). After a merge, keep the higher revision "
            "of each stage, then run `earthadapt revise`."
        ) from error


def _entry_of(path: str) -> Revision | None:
    """Find a stage by its path; or by its hash, if its module has only been moved."""
    if path in stages():
        return stages()[path]
    same_logic = (each for each in stages().values() if each.hash == logic_hash(path))
    return next((each for each in same_logic if logic_hash(each.path) != each.hash), None)


def _full_path(name: str) -> str:
    """Return the path of the one stage that holds `name` as a part."""
    matches = [path for path in stages() if name in path]
    if name in stages() or name.startswith("earthadapt."):
        return name
    if len(matches) != 1:
        choices = f"Choose from: {', '.join(matches)}." if matches else f"{TABLE} lists them."
        raise UserError(f"{name!r} does not name one stage. {choices}")
    return matches[0]


def _require_code(path: str) -> None:
    if not definitions_used_by(path):
        raise UserError(
            f"{path} is not in {file_of(path.partition(':')[0])}. If it has only moved, give its "
            f"new path. Otherwise, edit its line in {TABLE}."
        )


@cache
def _first_hashes(module: str) -> dict[str, str]:
    found, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found[name], *imported = _first_modules()[name]
            waiting += imported
    return found


@cache
def _first_modules() -> dict[str, list[str]]:
    lines = (line.split() for line in FIRST_MODULES.read_text().splitlines())
    return {module: rest for module, *rest in lines}
