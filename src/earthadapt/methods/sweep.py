"""A method's `sweep`: reading its lists, and naming and building a candidate for each combination.

A candidate is called `ft@peak_rate=0.001`, in folders, logs and validation.csv.
"""

import hashlib
import re
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Settings, first_error
from earthadapt.training.settings import Training

SEPARATOR = "@"
MAX_CANDIDATES = 200
MAX_NAME_LENGTH = 120
# These say what a method is and where it runs, so its candidates share them.
FIXED = (
    "kind", "budgets", "encoders", "tasks", "seeds", "most_seeds", "starts_from", "folder", "sweep",
)  # fmt: skip
SettingsT = TypeVar("SettingsT", bound=Settings)


class Candidate(NamedTuple):
    """One combination of a sweep's values, by their dotted keys, and the settings that it gives."""

    values: dict[str, Any]
    settings: Any


def read_sweep(entry: Any, prefix: str = "") -> dict[str, list]:
    """Return the lists of a `sweep` by their dotted keys, such as `training.peak_rate`."""
    if not isinstance(entry, Mapping):
        raise ValueError("give a list for each setting, such as {step_size: [0.01, 0.1]}.")
    lists: dict[str, list] = {}
    for name, values in entry.items():
        if isinstance(values, Mapping):
            lists |= read_sweep(values, f"{prefix}{name}.")
        elif isinstance(values, list | tuple) and values:
            lists[f"{prefix}{name}"] = list(values)
        else:
            raise FieldError(f"{prefix}{name}", "give a list of the values to try.")
    if (count := prod(map(len, lists.values()))) > MAX_CANDIDATES:
        raise ValueError(f"it has {count:,} combinations, and the limit is {MAX_CANDIDATES}.")
    return lists


def candidates_of(
    method: str, settings: Settings, sweep: Mapping[str, list]
) -> dict[str, Candidate]:
    """Return a method's candidates by name. A key of `training` may come without that prefix."""
    fields = type(settings).model_fields
    is_trained = "training" in fields
    keys = [
        f"training.{key}" if is_trained and key in Training.model_fields.keys() - fields else key
        for key in sweep
    ]
    for key in keys:
        if key in FIXED or key.startswith(("objective.kind", "objective.folder")):
            raise FieldError(key, "it cannot be swept. Define a method for each value.")
        if keys.count(key) > 1:
            raise FieldError(key, "it is swept twice. List its values once.")
    candidates = {}
    for combination in product(*sweep.values()) if sweep else ():
        values = dict(zip(keys, combination, strict=True))
        candidates[_name(method, values)] = Candidate(values, _with_values(settings, values))
    return candidates


def method_of(candidate: str) -> str:
    """Return the method that a candidate belongs to. Any other name stands for itself."""
    return candidate.partition(SEPARATOR)[0]


def _name(method: str, values: Mapping[str, Any]) -> str:
    """Return a name that is safe as a folder's. A hash stands in for what has to be left out."""
    text = ",".join(f"{key.rpartition('.')[2]}={values[key]}" for key in sorted(values))
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "", text)[:MAX_NAME_LENGTH]
    suffix = "" if safe == text else f"-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return f"{method}{SEPARATOR}{safe}{suffix}"


def _with_values(settings: SettingsT, values: Mapping[str, Any]) -> SettingsT:
    entry: dict[str, Any] = dict(settings) | {"sweep": {}}
    for key, value in values.items():
        *parents, last = key.split(".")
        section = entry
        for name in parents:
            if not isinstance(inner := section.get(name) or {}, Mapping | Settings):
                raise FieldError(key, f"{name} holds no further settings.")
            section[name] = dict(inner)
            section = section[name]
        section[last] = value
    try:
        return type(settings).model_validate(entry)
    except ValidationError as error:
        location, message = first_error(error)
        raise FieldError(".".join(location), message) from error
