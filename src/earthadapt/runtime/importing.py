"""Importing by name, so that a job loads only the libraries that it uses."""

import gc
from pkgutil import resolve_name
from typing import Any


def load(import_path: str) -> Any:
    """Resolve `module:attribute` with the garbage collector out of the way.

    Its passes over torch's and Lightning's objects, during import and again at exit, are a large
    part of a job's start-up cost.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return resolve_name(import_path)
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
