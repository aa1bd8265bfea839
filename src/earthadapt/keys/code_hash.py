"""Hashes of the code that a stage runs, computed from the source without importing it.

Starting at the stage's function, names are followed through the package, and every function, class
and constant that is reached counts. Annotations are followed too, which brings in the methods of
the stage's settings. Comments, docstrings, messages and the module in which a definition lies do
not count. The hashes are the same on every Python version.
"""

import ast
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import cache_from_source, resolve_name
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from earthadapt.runtime.locations import PACKAGE

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SIGNATURES = (ast.arg, ast.FunctionDef, ast.AsyncFunctionDef)
_ERRORS = ("UserError", "FieldError", "FatalError", "RuntimeError", "TypeError", "ValueError")
# The arguments of these calls are only shown to the user, so they do not count.
_MESSAGES = (*_ERRORS, "info", "note", "warning")
_IMPORTS = (ast.Import, ast.ImportFrom)
# A recipe names the kinds that it uses, so registering another one is no change to its logic.
REGISTRIES = ("ENCODER_KINDS", "METHOD_KINDS", "PLUGIN_ENCODER", "PLUGIN_METHOD")
ON_IMPORT = "<on import>"  # a module's statements that define nothing
INSPECTED = "<inspected>"  # a module that code handles as an object, so that all its text counts


class Definition(NamedTuple):
    """A top-level function, class or constant of the package."""

    module: str
    name: str


@cache
def logic_hash(stage: str, without: tuple[str, ...] = ()) -> str:
    """Hash the logic of `module:function`, or of all that a `module` defines.

    Names are not followed into the packages in `without`.
    """
    lines = (_hash_line(definition) for definition in definitions_used_by(stage, without))
    return sha256_of_text("\n".join(sorted(filter(None, lines))))[:16]


def definitions_used_by(stage: str, without: tuple[str, ...] = ()) -> set[Definition]:
    """Return all the definitions that `module:function`, or a whole `module`, leads to."""
    module, _, function = stage.partition(":")
    if not file_of(module).is_file():
        return set()
    names = [function] if function else _module(module).statements
    waiting = [target for name in names for target in _resolved(module, name)]
    reached: set[Definition] = set()
    while waiting:
        target = waiting.pop()
        if (
            isinstance(target, Definition)
            and target not in reached
            and _is_followed(target, without)
        ):
            reached.add(target)
            waiting += _references_of(target)
    return reached


def file_of(module: str) -> Path:
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if (path / "__init__.py").is_file() else path.with_suffix(".py")


def read_source(file: Path) -> bytes:
    """Read a module, and delete its bytecode if that is older than the file.

    Python would reuse the bytecode after an edit that keeps the file's size and modification time.
    """
    with suppress(OSError):
        bytecode = Path(cache_from_source(str(file)))
        if bytecode.stat().st_mtime_ns < file.stat().st_ctime_ns:
            bytecode.unlink()
    return file.read_bytes()


def forget_sources() -> None:
    """Clear the caches, so that the next hash reads the files again."""
    for cached_function in (logic_hash, _module, _is_module, _resolved, _references_of, _hash_line):
        cached_function.cache_clear()


def sha256_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def source_digest(source: bytes) -> str:
    """Hash a whole file, apart from its comments, docstrings and layout."""
    return sha256_of_text(ascii(_canonical(ast.parse(source), _without_docstring)))


def literal_digest(node: ast.AST) -> str:
    """Hash all that a program could find by inspecting the code, docstrings included."""
    return sha256_of_text(ascii(_canonical(node, _fields_of)))


class Logic:
    """A digest of some statements, without their docstrings, annotations, imports and messages.

    `used` holds the names that they read, such as `np` or `folds.assign_folds`, and `annotated` the
    names in their annotations.
    """

    def __init__(self, statements: list[ast.stmt]) -> None:
        self.used: set[str] = set()
        self.annotated: set[str] = set()
        self._in_classes: set[ast.AST] = set()
        self.digest = sha256_of_text(ascii(_canonical(statements, self._logic_of)))

    def _logic_of(self, node: ast.AST) -> tuple[str, dict[str, Any]]:
        if name := _dotted_name(node):
            self.used.add(name)
            return "Name", {"id": name}
        kind, fields = _without_docstring(node)
        if isinstance(node, ast.ClassDef):
            self._in_classes.update(node.body)
            fields["body"] = [child for child in fields["body"] if not _is_docstring(child)]
        elif isinstance(node, _SIGNATURES):
            self._add_annotation(fields.pop("annotation", None) or fields.pop("returns", None))
        elif isinstance(node, ast.AnnAssign) and node not in self._in_classes:
            # In a class it counts, because pydantic converts values by it.
            self._add_annotation(node.annotation)
            return "Assign", {"targets": [node.target], "value": node.value}
        elif isinstance(node, ast.Call) and _last_name(node.func) in _MESSAGES:
            return kind, {"func": node.func}
        if isinstance(fields.get("body"), list):
            fields["body"] = [child for child in fields["body"] if not isinstance(child, _IMPORTS)]
        return kind, fields

    def _add_annotation(self, annotation: ast.AST | None) -> None:
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            self.annotated.update(re.findall(r"[\w.]+", annotation.value))
        elif name := _dotted_name(annotation):
            self.annotated.add(name)
        elif annotation:
            for child in ast.iter_child_nodes(annotation):
                self._add_annotation(child)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _dotted_name(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _last_name(node: ast.AST) -> str:
    return (_dotted_name(node) or "").rpartition(".")[2]


def _canonical(node: Any, describe: Callable[[ast.AST], tuple[str, dict[str, Any]]]) -> Any:
    # `ast.dump` will not do: versions differ in empty fields and in empty parts of f-strings.
    if isinstance(node, list):
        return [_canonical(item, describe) for item in node]
    if not isinstance(node, ast.AST):
        return node
    kind, fields = describe(node)
    filled = sorted(name for name, value in fields.items() if value is not None and value != [])
    return kind, [(name, _canonical(fields[name], describe)) for name in filled]


def _fields_of(node: ast.AST) -> tuple[str, dict[str, Any]]:
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return type(node).__name__, fields


def _without_docstring(node: ast.AST) -> tuple[str, dict[str, Any]]:
    kind, fields = _fields_of(node)
    if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
        fields["body"] = node.body[1:]
    return kind, fields


class _Module:
    """A parsed module: its top-level statements by the names that they define, and its imports."""

    def __init__(self, source: bytes, package: str) -> None:
        self.tree = ast.parse(source)
        self._package = package
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in self.tree.body:
            for name in _names_defined_by(statement):
                self.statements[name].append(statement)
        self.logic = cache(lambda name: Logic(self.statements.get(name, [])))

    @cached_property
    def imports(self) -> dict[str, set[str]]:
        """What each name is imported as, anywhere in the module."""
        origins = defaultdict(set)
        for node in _statements_in(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    origins[alias.asname or top].add(alias.name if alias.asname else top)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), self._package)
                for alias in node.names:
                    origins[alias.asname or alias.name].add(f"{origin}.{alias.name}")
        return dict(origins)


_parsed = cache(_Module)


@cache
def _module(name: str) -> _Module:
    file = file_of(name)
    return _parsed(read_source(file), name if file.stem == "__init__" else name.rpartition(".")[0])


@cache
def _is_module(name: str) -> bool:
    return name.partition(".")[0] == PACKAGE.name and file_of(name).is_file()


def _is_followed(definition: Definition, without: tuple[str, ...] = ()) -> bool:
    skipped = (__package__, *(f"{PACKAGE.name}.{package}." for package in without))
    return definition.name not in REGISTRIES and not definition.module.startswith(skipped)


@cache
def _resolved(module: str, dotted_name: str) -> tuple[Definition | str, ...]:
    """Return what a name means in a module: our definitions, or other libraries' dotted names."""
    first, *rest = dotted_name.split(".")
    targets: list[Definition | str] = []
    if first in _module(module).statements:
        targets.append(Definition(module, first))
    for origin in _module(module).imports.get(first, ()):
        parts = [*origin.split("."), *rest]
        homes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        home = next(filter(_is_module, homes), None)
        if home is None:
            targets.append(origin)
        elif inner := parts[home.count(".") + 1 :]:
            targets += _resolved(home, ".".join(inner))
        else:
            targets.append(Definition(home, INSPECTED))
    return tuple(targets)


@cache
def _references_of(definition: Definition) -> tuple[Definition | str, ...]:
    """Return what a definition refers to, and what its module runs on import."""
    module = _module(definition.module)
    logic = module.logic(definition.name)
    names = module.statements if definition.name == INSPECTED else logic.used | logic.annotated
    if definition.name == ON_IMPORT:
        names = {*names, *(node.name for node in module.tree.body if _may_register_itself(node))}
    named = (target for name in names for target in _resolved(definition.module, name))
    return (Definition(definition.module, ON_IMPORT), *named)


@cache
def _hash_line(definition: Definition) -> str:
    """Return a definition's digest, with the digest or origin of each name that it uses."""
    module = _module(definition.module)
    if definition.name != INSPECTED and definition.name not in module.statements:
        return ""
    meanings = (
        f"{name}={target if isinstance(target, str) else _own_digest(target)}"
        for name in module.logic(definition.name).used
        for target in _resolved(definition.module, name)
    )
    return " ".join([_own_digest(definition), *sorted(meanings)])


def _own_digest(definition: Definition) -> str:
    module = _module(definition.module)
    if not _is_followed(definition):
        return definition.name
    if definition.name == INSPECTED:
        defining = (statement for statement in module.tree.body if _names_defined_by(statement))
        return "".join(map(literal_digest, defining))
    return module.logic(definition.name).digest


def _names_defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        nodes = [node for target in targets for node in ast.walk(target)]
        if not any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
            return [node.id for node in nodes if isinstance(node, ast.Name)]
    return [] if _does_nothing(statement) else [ON_IMPORT]


def _may_register_itself(statement: ast.stmt) -> TypeGuard[ast.FunctionDef | ast.ClassDef]:
    """Whether a decorator such as `@modelapi(name=...)` may let a library call this by itself."""
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    calls = (decorator for decorator in statement.decorator_list if isinstance(decorator, ast.Call))
    return any(ast.unparse(decorator.func) != "dataclass" for decorator in calls)


def _does_nothing(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_does_nothing, (*statement.body, *statement.orelse)))
    return _is_docstring(statement) or isinstance(statement, _IMPORTS)


def _statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, and much quicker, because it does not enter expressions."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from _statements_in(child)
