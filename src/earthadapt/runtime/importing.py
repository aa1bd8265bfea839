"""Importing by name, so that a job loads only the libraries that it uses."""

import gc
from importlib import import_module
from typing import Any

from earthadapt.runtime.errors import UserError


def load(import_path: str) -> Any:
    """Resolve `module:attribute` with the garbage collector out of the way.

    Its passes over torch's and Lightning's objects, during import and again at exit, are a large
    part of a job's start-up cost.
    """
    module_name, _, attribute = import_path.partition(":")
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        module = import_module(module_name)
        return getattr(module, attribute) if attribute else module
    except (ImportError, MemoryError, OSError) as error:
        raise UserError(
            f"cannot import {module_name}: {str(error) or 'out of memory'}. Check that the "
            "installation is whole, and that no limit such as `ulimit -v` keeps a library from "
            "loading. PyTorch needs several GB of address space."
        ) from error
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
