"""Importing by name, so that a job loads only the libraries that it uses.

Calling the user's own code. Only a study can name it: a stored file never decides what runs.
"""

import gc
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from earthadapt.runtime.errors import FieldError, UserError, unknown_name


@contextmanager
def gc_paused() -> Iterator[None]:
    """Keep the garbage collector away from what the block makes, such as modules or a plan.

    Its passes over them, then and again at exit, are a large part of a job's start-up cost.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def load(import_path: str) -> Any:
    """Resolve `module:attribute`, or `module`."""
    module_name, _, attribute = import_path.partition(":")
    try:
        with gc_paused():
            module = import_module(module_name)
    except (ImportError, MemoryError, OSError) as error:
        raise UserError(
            f"cannot import {module_name}: {str(error) or 'out of memory'}. Check that the "
            "installation is whole, and that no limit such as `ulimit -v` keeps a library from "
            "loading. PyTorch needs several GB of address space."
        ) from error
    return getattr(module, attribute) if attribute else module


def require_library(library: str, field: str) -> None:
    """Raise a FieldError unless this library of the `encoders` extra is installed."""
    if not find_spec(library):
        raise FieldError(
            field,
            f"needs {library}. Run `make encoders` in a clone, or install earthadapt with its "
            "`encoders` extra.",
        )


ENCODER_ARGUMENTS = ("channels",)
METHOD_ARGUMENTS = ("encoder", "head", "decoder", "inputs", "targets")
METHOD_CLASS_ARGUMENTS = ("encoder", "head", "decoder", "data")
OBJECTIVE_ARGUMENTS = (*METHOD_ARGUMENTS, "labels")
_allowed: set[str] = set()


class Plugin(NamedTuple):
    import_path: str
    folder: Path


def is_import_path(kind: str) -> bool:
    return ":" in kind


def allow(plugin: Plugin) -> None:
    _allowed.add(plugin.import_path)
    # Last, so that a file beside the study cannot stand in for a library.
    if (folder := str(plugin.folder.resolve())) not in sys.path:
        sys.path.append(folder)


def with_options(
    import_path: str, arguments: Sequence[str], options: Mapping[str, Any]
) -> partial[Any]:
    """The function, waiting for `arguments` by position."""
    if import_path not in _allowed:
        raise UserError(
            f"kind: a checkpoint asks for {import_path}, which the study does not name."
        )
    try:
        function = resolve_name(import_path)
        parameters = inspect.signature(function).parameters
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(f"kind: cannot load {import_path}: {error}.") from error
    if tuple(arguments) == METHOD_ARGUMENTS and inspect.isclass(function):
        if not callable(getattr(function, "predict", None)):
            raise UserError(f"kind: the class {import_path} needs predict(self, inputs, targets).")
        arguments = METHOD_CLASS_ARGUMENTS
    own = list(parameters)[len(arguments) :]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (unknown := sorted(options.keys() - own)):
        raise UserError(f"options: {unknown_name('option', unknown[0], own)}")
    typed = {name: _typed(function, parameters.get(name), value) for name, value in options.items()}
    try:
        inspect.signature(function).bind(*arguments, **typed)
    except TypeError as error:
        raise UserError(
            f"options: {import_path} cannot take ({', '.join([*arguments, *typed])}): {error}."
        ) from error
    return partial(function, **typed)


def _typed(function: Any, parameter: inspect.Parameter | None, value: Any) -> Any:
    """Convert an option by its annotation or default, since `--config` gives it as text."""
    if parameter is None:
        return value
    try:
        hints = get_type_hints(function.__init__ if inspect.isclass(function) else function)
    except (NameError, TypeError):
        hints = {}
    by_default = type(parameter.default) if type(parameter.default) in (bool, float, int) else Any
    wanted = hints.get(parameter.name, by_default if isinstance(value, str) else Any)
    try:
        adapter = TypeAdapter(list[wanted], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]
        return adapter.validate_python([value])[0]
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"options.{parameter.name}: {reason}, not {value!r}.") from error
