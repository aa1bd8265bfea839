"""How code enters keys: by the revision of each built-in stage, and by the text of each plug-in.

revisions.csv holds every stage's revision and code hash. While the code has that hash, keys use the
revision, so a refactoring followed by `earthadapt revise` changes no key. Otherwise they use the
hash, so an edit reruns what it touches.
"""

import ast
import csv
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

import earthadapt
from earthadapt.keys import code_hash
from earthadapt.keys.code_hash import logic_hash, read_source, sha256_of_text, source_digest
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.importing import Plugin
from earthadapt.runtime.locations import WORKFLOW

TABLE = Path(__file__).with_name("revisions.csv")
# Each line has a module, its hash and its imports, as release 0.1.0 keyed it. Never edit it.
FIRST_MODULES = Path(__file__).with_name("first_modules.txt")
FIRST_REVISION = 1
# These draw figures in seconds, so any change to their code counts as a change of results.
ALWAYS_RAISED = ":write_report"
# The public names of release 0.1.0, which `import earthadapt` in a plug-in always stands for.
FIRST_NAMES = ("Modality", "ModalityDecoder", "adapted", "geographic_batches")


class Revision(NamedTuple):
    """One row of revisions.csv."""

    path: str  # `module:function`, or a module that plug-ins may import
    revision: int
    hash: str
    former_path: str = ""  # keys keep the path that a stage had before it was moved


class PluginCode(NamedTuple):
    """The code that a plug-in consists of."""

    files: dict[str, Path]  # by module
    borrowed: set[str]  # the modules of earthadapt that it imports


@cache
def code_digest(import_paths: tuple[str, ...], plugins: tuple[Plugin, ...] = ()) -> str:
    """Return the part of a key that stands for these stages and plug-ins."""
    parts = plugin_digests(plugins)
    for stage in stages_of(import_paths, plugins):
        parts |= key_parts(stage, revision_of(stage))
    return _digest_of(parts)


def first_code_digest(import_paths: tuple[str, ...]) -> str:
    """Return the `code_digest` that release 0.1.0 gave these stages."""
    parts = (part for stage in import_paths for part in key_parts(stage, FIRST_REVISION).items())
    return _digest_of(dict(parts))


@cache
def stages_of(import_paths: tuple[str, ...], plugins: tuple[Plugin, ...]) -> tuple[str, ...]:
    """Return the named stages, and the modules of earthadapt that the plug-ins import."""
    borrowed = (name for plugin in plugins for name in plugin_code(plugin).borrowed)
    return (*import_paths, *sorted(name for name in borrowed if code_hash.file_of(name).is_file()))


def plugin_files(plugins: tuple[Plugin, ...]) -> dict[str, Path]:
    return {name: file for plugin in plugins for name, file in plugin_code(plugin).files.items()}


def plugin_digests(plugins: tuple[Plugin, ...]) -> dict[str, str]:
    return {name: source_digest(read_source(file)) for name, file in plugin_files(plugins).items()}


def clear_code_caches() -> None:
    """Forget all that was read from the source, so that a later edit is noticed."""
    code_digest.cache_clear()
    stages_of.cache_clear()
    code_hash.forget_sources()


def _digest_of(parts: dict[str, str]) -> str:
    return sha256_of_text(" ".join(f"{name}={part}" for name, part in sorted(parts.items())))


def revision_of(path: str) -> int | str:
    """Return the stage's revision; or its hash, if its code is not the one in the table."""
    stage = _row_of(path)
    return stage.revision if stage and stage.hash == logic_hash(path) else logic_hash(path)


def path_in_keys(path: str) -> str:
    """Return the path by which keys know a stage: the one that it had before any move."""
    stage = _row_of(path)
    return (stage.former_path or stage.path) if stage else path


def key_parts(path: str, revision: int | str) -> dict[str, str]:
    """Return what a stage adds to a key. At revision 1, that is release 0.1.0's module hashes."""
    name = path_in_keys(path)
    module = name.partition(":")[0]
    if revision == FIRST_REVISION and module in _first_modules():
        return _first_hashes(module)
    return {name: str(revision)}


def outdated() -> list[str]:
    """Return the stages whose code is not the one in the table."""
    return [path for path, stage in stages().items() if stage.hash != logic_hash(path)]


def update_revisions(changed_stages: Iterable[str]) -> list[str]:
    """Write every stage's present hash to the table, and return a line about each change.

    The `changed_stages` get their next revision. Those among them that are new or have moved are
    added or renamed instead.
    """
    raised = {_full_path(name) for name in changed_stages}
    raised |= {path for path in outdated() if path.endswith(ALWAYS_RAISED)}
    table, messages = dict(stages()), []
    for path in sorted(raised - table.keys()):
        raised.remove(path)
        if moved := _row_of(path):
            del table[moved.path]
            table[path] = moved._replace(path=path, former_path=path_in_keys(path))
            messages.append(f"{path}: moved from {moved.path}")
        else:
            table[path] = Revision(path, FIRST_REVISION, logic_hash(path))
            messages.append(f"{path}: added")
    for path, stage in table.items():
        _require_code(path)
        revision = stage.revision + 1 if path in raised else stage.revision
        table[path] = stage._replace(revision=revision, hash=logic_hash(path))
        if table[path] != stage:
            verb = "is now at" if path in raised else "stays at"
            messages.append(f"{path} {verb} revision {revision}")
    with atomic_write(TABLE) as partial, partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Revision._fields, *sorted(table.values())])
    stages.cache_clear()
    return messages


@cache
def stages() -> dict[str, Revision]:
    """Return the rows of revisions.csv, by path."""
    try:
        _, *rows = csv.reader(TABLE.read_text().splitlines())
        return {path: Revision(path, int(revision), *rest) for path, revision, *rest in rows}
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{TABLE}: not a table of revisions ({error}). After a merge, keep the higher revision "
            "of each stage, then run `earthadapt revise`."
        ) from error


def _row_of(path: str) -> Revision | None:
    """Find a stage by its path; or by its hash, if its module has only been moved."""
    if path in stages():
        return stages()[path]
    same_logic = (stage for stage in stages().values() if stage.hash == logic_hash(path))
    return next((stage for stage in same_logic if logic_hash(stage.path) != stage.hash), None)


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
    if not code_hash.definitions_used_by(path):
        file = code_hash.file_of(path.partition(":")[0])
        raise UserError(
            f"{path} is not in {file}. If it has only moved, give its new path. Otherwise, edit "
            f"its line in {TABLE}."
        )


@cache
def _first_hashes(module: str) -> dict[str, str]:
    hashes, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        if name not in hashes:
            hashes[name], *imported = _first_modules()[name]
            waiting += imported
    return hashes


@cache
def _first_modules() -> dict[str, list[str]]:
    lines = (line.split() for line in FIRST_MODULES.read_text().splitlines())
    return {module: rest for module, *rest in lines}


def plugin_code(plugin: Plugin) -> PluginCode:
    """Find a plug-in's files, by following the imports in its package and folder as text."""
    entry = plugin.import_path.partition(":")[0]
    code = PluginCode({}, set())
    seen, waiting = set(), [entry]
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        top = module.partition(".")[0]
        if top == earthadapt.__name__:
            names = FIRST_NAMES if module == top else [module.removeprefix(f"{top}.")]
            code.borrowed.update(earthadapt._HOMES.get(name, module) for name in names)
        elif top == entry.partition(".")[0] or _is_in_folder(plugin.folder, top):
            spec = _find_spec(module, plugin.folder)
            if spec and spec.origin and spec.origin.endswith(".py"):
                code.files[module] = Path(spec.origin)
                waiting += _imported_by(spec)
            if "." in module:
                waiting.append(module.rpartition(".")[0])
    if earthadapt.__name__ in seen:
        code.borrowed.update(earthadapt._HOMES[name] for name in _mentioned_names(code))
    return code


def _mentioned_names(code: PluginCode) -> list[str]:
    """Return the public names that a plug-in uses, so that adding a name changes no key."""
    trees = (ast.parse(file.read_bytes()) for file in code.files.values())
    nodes = (node for tree in trees for node in ast.walk(tree))
    used = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
    return [name for name in earthadapt._HOMES if name in used]


def module_file(plugin: Plugin) -> Path:
    """Return the user's module's file. Raise ValueError unless the import would find it."""
    module = plugin.import_path.partition(":")[0]
    top = module.partition(".")[0]
    beside, installed = _spec_in_folder(plugin.folder, top), _installed_spec(top)
    if beside and beside.origin and installed and not _is_in_folder(plugin.folder, top):
        raise ValueError(f"{beside.origin} has the name of an installed module. Rename it.")
    spec = _find_spec(module, plugin.folder)
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        file = plugin.folder / f"{module.replace('.', '/')}.py"
        raise ValueError(f"there is no file {file}, and no installed module {module}.")
    return Path(spec.origin)


def _is_in_folder(folder: Path, top: str) -> bool:
    beside, installed = _spec_in_folder(folder, top), _installed_spec(top)
    return bool(beside) and (not installed or installed.origin == getattr(beside, "origin", None))


def _spec_in_folder(folder: Path, top: str) -> ModuleSpec | None:
    return PathFinder.find_spec(top, [str(folder.resolve())])


def _installed_spec(top: str) -> ModuleSpec | None:
    if top in sys.modules:
        return getattr(sys.modules[top], "__spec__", None)
    # Snakemake can import from these two folders, and its jobs cannot.
    search_path, hidden = sys.path, (Path.cwd(), WORKFLOW)
    sys.path = [entry for entry in search_path if Path(entry).resolve() not in hidden]
    try:
        return find_spec(top)
    finally:
        sys.path = search_path


def _find_spec(module: str, folder: Path) -> ModuleSpec | None:
    top, *parts = module.split(".")
    spec = _installed_spec(top) or _spec_in_folder(folder, top)
    for part in parts:
        folders = list(spec.submodule_search_locations or []) if spec else []
        # By the bare name: a dotted one would have its parent imported.
        spec = PathFinder.find_spec(part, folders) if folders else None
    if spec and parts:
        spec.name = module
    return spec


def _imported_by(spec: ModuleSpec) -> Iterator[str]:
    try:
        tree = ast.parse(Path(str(spec.origin)).read_bytes())
    except SyntaxError as error:
        raise UserError(f"{spec.origin}: line {error.lineno}: {error.msg}.") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                origin = resolve_name("." * node.level + (node.module or ""), spec.parent)
            except ImportError:  # the real import will say so
                continue
            yield from (f"{origin}.{alias.name}" for alias in node.names)
            if origin != earthadapt.__name__:
                yield origin
