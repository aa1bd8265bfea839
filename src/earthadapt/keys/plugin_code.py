"""Which files a plug-in is made of, found without importing it."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

import earthadapt
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import WORKFLOW
from earthadapt.runtime.plugins import Plugin

FIRST_NAMES = ("Modality", "ModalityDecoder", "adapted", "geographic_batches")


class PluginCode(NamedTuple):
    files: dict[str, Path]  # by module
    borrowed: set[str]  # what it imports from this package


def plugin_code(plugin: Plugin) -> PluginCode:
    """Find its files, by following imports within its own package and within its folder."""
    entry = plugin.import_path.partition(":")[0]
    code, seen, waiting = PluginCode({}, set()), set(), [entry]
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        top = module.partition(".")[0]
        if top == earthadapt.__name__:
            names = FIRST_NAMES if module == top else [module.removeprefix(f"{top}.")]
            code.borrowed.update(earthadapt._HOMES.get(name, module) for name in names)
        elif top == entry.partition(".")[0] or _lies_in(plugin.folder, top):
            spec = _find(module, plugin.folder)
            if spec and spec.origin and spec.origin.endswith(".py"):
                code.files[module] = Path(spec.origin)
                waiting += _imported_by(spec)
            if "." in module:
                waiting.append(module.rpartition(".")[0])
    if earthadapt.__name__ in seen:
        code.borrowed.update(earthadapt._HOMES[name] for name in _mentioned_names(code))
    return code


def _mentioned_names(code: PluginCode) -> list[str]:
    """A name that came after the first release counts only where used, so that it moves no key."""
    nodes = (
        node for file in code.files.values() for node in ast.walk(ast.parse(file.read_bytes()))
    )
    used = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
    return [name for name in earthadapt._HOMES if name in used]


def module_file(plugin: Plugin) -> Path:
    """Return the user's module's file. Raise ValueError unless the import would find it."""
    module = plugin.import_path.partition(":")[0]
    top = module.partition(".")[0]
    beside, installed = _in_folder(plugin.folder, top), _installed(top)
    if beside and beside.origin and installed and not _lies_in(plugin.folder, top):
        raise ValueError(f"{beside.origin} has the name of an installed module. Rename it.")
    spec = _find(module, plugin.folder)
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        file = plugin.folder / f"{module.replace('.', '/')}.py"
        raise ValueError(f"there is no file {file}, and no installed module {module}.")
    return Path(spec.origin)


def _lies_in(folder: Path, top: str) -> bool:
    beside, installed = _in_folder(folder, top), _installed(top)
    return bool(beside) and (not installed or installed.origin == getattr(beside, "origin", None))


def _in_folder(folder: Path, top: str) -> ModuleSpec | None:
    return PathFinder.find_spec(top, [str(folder.resolve())])


def _installed(top: str) -> ModuleSpec | None:
    if top in sys.modules:
        return getattr(sys.modules[top], "__spec__", None)
    # Snakemake can import from these two folders, and its jobs cannot.
    search_path, hidden = sys.path, (Path.cwd(), WORKFLOW)
    sys.path = [entry for entry in search_path if Path(entry).resolve() not in hidden]
    try:
        return find_spec(top)
    finally:
        sys.path = search_path


def _find(module: str, folder: Path) -> ModuleSpec | None:
    top, *parts = module.split(".")
    spec = _installed(top) or _in_folder(folder, top)
    for part in parts:
        places = list(spec.submodule_search_locations or []) if spec else []
        # By the bare name: a dotted one would have its parent imported.
        spec = PathFinder.find_spec(part, places) if places else None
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
