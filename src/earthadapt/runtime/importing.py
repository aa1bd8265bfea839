"""Importing code by its path, `module:function`: earthadapt's own, and the user's plug-ins.

Recipes name their functions as text, so that planning imports none of the slow libraries. A
plug-in is imported only if the study names it: a stored file never decides what code runs.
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

from earthadapt.runtime.errors import FieldError, UserError, unknown_name_message

# The positional arguments that each kind of plug-in is called with.
ENCODER_ARGUMENTS = ("channels",)
METHOD_ARGUMENTS = ("encoder", "head", "decoder", "inputs", "targets")
METHOD_CLASS_ARGUMENTS = ("encoder", "head", "decoder", "data")
OBJECTIVE_ARGUMENTS = (*METHOD_ARGUMENTS, "labels")
_allowed_plugins: set[str] = set()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection, then exempt all that the block has made from later collections.

    Modules and plans live until exit, and walking them is a large part of a job's start-up time.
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
    """Import and return `module:attribute`, or `module`."""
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


def require_library(library: str, field: str, extra: str = "encoders") -> None:
    """Raise a FieldError unless this library of one of the package's extras is installed."""
    if not find_spec(library):
        raise FieldError(
            field,
            f"needs {library}. Run `make {extra}` in a clone, or install earthadapt with its "
            f"`{extra}` extra.",
        )


class Plugin(NamedTuple):
    """The user's code: its `module:function`, and the folder in which to look for the module."""

    import_path: str
    folder: Path


def is_import_path(kind: str) -> bool:
    return ":" in kind


def allow_plugin(plugin: Plugin) -> None:
    """Permit `load_plugin` to import this plug-in, which the study names."""
    _allowed_plugins.add(plugin.import_path)
    # Last, so that a file beside the study cannot stand in for a library.
    if (folder := str(plugin.folder.resolve())) not in sys.path:
        sys.path.append(folder)


def load_plugin(
    import_path: str, arguments: Sequence[str], options: Mapping[str, Any]
) -> partial[Any]:
    """Import a plug-in, and return it with its `options` checked, converted and bound.

    `arguments` names the positional arguments that the caller will pass.
    """
    if import_path not in _allowed_plugins:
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
    option_names = list(parameters)[len(arguments) :]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (unknown := sorted(options.keys() - option_names)):
        raise UserError(f"options: {unknown_name_message('option', unknown[0], option_names)}")
    typed = {
        name: _convert_option(function, parameters.get(name), value)
        for name, value in options.items()
    }
    try:
        inspect.signature(function).bind(*arguments, **typed)
    except TypeError as error:
        raise UserError(
            f"options: {import_path} cannot take ({', '.join([*arguments, *typed])}): {error}."
        ) from error
    return partial(function, **typed)


def _convert_option(function: Any, parameter: inspect.Parameter | None, value: Any) -> Any:
    """Convert an option by its annotation or default, since `--config` gives it as text."""
    if parameter is None:
        return value
    try:
        hints = get_type_hints(function.__init__ if inspect.isclass(function) else function)
    except (NameError, TypeError):
        hints = {}
    default_type = type(parameter.default) if type(parameter.default) in (bool, float, int) else Any
    annotation = hints.get(parameter.name, default_type if isinstance(value, str) else Any)
    try:
        adapter = TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]
        return adapter.validate_python([value])[0]
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"options.{parameter.name}: {reason}, not {value!r}.") from error
