"""Importing by name, so that a job loads only the libraries that it uses."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from earthadapt.runtime.errors import FieldError, UserError


@contextmanager
def making_lasting_objects() -> Iterator[None]:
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
        with making_lasting_objects():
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
