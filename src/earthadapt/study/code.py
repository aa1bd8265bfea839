"""Fingerprints of the code that a job uses."""

import ast
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import grimp

from earthadapt.runtime.plugins import Plugin
from earthadapt.study.locations import PACKAGE
from earthadapt.study.plugin_code import plugin_code

# Settings are keyed by their values, and plumbing changes no result.
UNKEYED_PACKAGES = ("earthadapt.study", "earthadapt.runtime", "earthadapt.agents.study")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@cache
def code_digest(import_paths: tuple[str, ...], plugins: tuple[Plugin, ...] = ()) -> str:
    """Hash the modules that are named, and all that those import from this package or a plug-in."""
    files = sorted(keyed_files(import_paths, plugins).items())
    return _sha256(" ".join(f"{module}={_file_digest(file)}" for module, file in files))


def read_code_again() -> None:
    code_digest.cache_clear()
    _file_digest.cache_clear()


def keyed_files(import_paths: tuple[str, ...], plugins: tuple[Plugin, ...]) -> dict[str, Path]:
    theirs = [plugin_code(plugin) for plugin in plugins]
    borrowed = [name for code in theirs for name in code.borrowed if name in _imports().modules]
    files = {module: _file_of(module) for module in keyed_modules((*import_paths, *borrowed))}
    return files | {module: file for code in theirs for module, file in code.files.items()}


def keyed_modules(import_paths: tuple[str, ...]) -> set[str]:
    found: set[str] = set()
    waiting = [path.partition(":")[0] for path in import_paths]
    while waiting:
        module = waiting.pop()
        if module not in found and not module.startswith(UNKEYED_PACKAGES):
            found.add(module)
            waiting += _imports().find_modules_directly_imported_by(module)
    return found


@cache
def source_digest(source: bytes) -> str:
    """A hash that ignores comments, docstrings and layout, on every Python version."""
    return _sha256(ascii(_canonical(ast.parse(source))))


def _canonical(node: Any) -> Any:
    # `ast.dump` will not do: versions differ in empty fields and in empty parts of f-strings.
    if isinstance(node, list):
        return [_canonical(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
        fields["body"] = node.body[1:]
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    filled = sorted(name for name, value in fields.items() if value is not None and value != [])
    return type(node).__name__, [(name, _canonical(fields[name])) for name in filled]


@cache
def _imports() -> grimp.ImportGraph:
    return grimp.build_graph("earthadapt", exclude_type_checking_imports=True, cache_dir=None)


def _file_of(module: str) -> Path:
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _file_digest(file: Path) -> str:
    return source_digest(file.read_bytes())


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
