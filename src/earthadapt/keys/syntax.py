"""Hashes of Python source that are the same on every Python version."""

import ast
import hashlib
import re
from collections.abc import Callable
from functools import cache
from typing import Any

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SIGNATURES = (ast.arg, ast.FunctionDef, ast.AsyncFunctionDef)
# What these are given is only ever shown to the user.
_MESSAGES = ("UserError", "FieldError", "Halt", "RuntimeError", "TypeError", "ValueError", "say")
_IMPORTS = (ast.Import, ast.ImportFrom)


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
    """What some statements do, apart from docstrings, annotations, imports and messages.

    `used` holds the names that they read, such as `np` or `folds.lay_out`, and `annotated` those
    that their annotations hold.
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
            fields["body"] = [each for each in fields["body"] if not _describes_a_field(each)]
        elif isinstance(node, _SIGNATURES):
            self._note(fields.pop("annotation", None) or fields.pop("returns", None))
        elif isinstance(node, ast.AnnAssign) and node not in self._in_classes:
            # In a class it counts, because pydantic converts values by it.
            self._note(node.annotation)
            return "Assign", {"targets": [node.target], "value": node.value}
        elif isinstance(node, ast.Call) and _last_name(node.func) in _MESSAGES:
            return kind, {"func": node.func}
        if isinstance(fields.get("body"), list):
            fields["body"] = [each for each in fields["body"] if not isinstance(each, _IMPORTS)]
        return kind, fields

    def _note(self, annotation: ast.AST | None) -> None:
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            self.annotated.update(re.findall(r"[\w.]+", annotation.value))
        elif name := _dotted_name(annotation):
            self.annotated.add(name)
        elif annotation:
            for child in ast.iter_child_nodes(annotation):
                self._note(child)


def _describes_a_field(statement: ast.stmt) -> bool:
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
