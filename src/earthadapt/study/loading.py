"""From Snakemake's `--config` values to a checked study and its grid."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.runtime.errors import FieldError, UserError, unknown_name
from earthadapt.runtime.locations import DEFAULT_STUDY, WHOLE_DEFAULT_STUDY
from earthadapt.runtime.plugins import is_import_path
from earthadapt.runtime.settings import first_fault
from earthadapt.study.documents import (
    Document,
    IsPath,
    as_document,
    find_study,
    names_a_path,
    read_documents,
)
from earthadapt.study.grid import Grid
from earthadapt.study.schema import Study

COMMAND_LINE = "--config"
PAPERS_COMPARISON = {"methods": ["ttt", "ttt_geo"], "baseline": "jt"}
SELECTABLE = ("tasks", "encoders", "methods")


def load_grid(config: Mapping[str, Any]) -> Grid:
    """Load the study that `config` names under `study`. Its other entries change that study."""
    path, documents = documents_of(config)
    merged, selected = _merge(documents)
    try:
        return Grid(merged, selected, path)
    except ValidationError as error:
        raise blame(documents, *first_fault(error)) from error
    except FieldError as error:
        raise blame(documents, error.location, str(error)) from error


def documents_of(
    config: Mapping[str, Any], is_path: IsPath = names_a_path
) -> tuple[Path, list[Document]]:
    """The study's file; and what it extends, itself and the command line, in that order."""
    changes = _with_nulls(config)
    # Changes apply to the whole study, since they may select runs that its quick part lacks.
    reference = changes.pop("study", WHOLE_DEFAULT_STUDY if changes else DEFAULT_STUDY)
    path = find_study(str(reference), Path(), f"{COMMAND_LINE}: study")
    *parents, own = read_documents(path, is_path)
    # A study never inherits its name, which would overwrite its parent's results.
    own = Document(own.origin, {"name": re.sub(r"[^\w-]|^-", "_", path.stem)} | own.content)
    return path, [*parents, own, as_document(COMMAND_LINE, changes, Path(), is_path)]


def is_about_agents(config: Mapping[str, Any]) -> bool:
    *files, _ = documents_of(config)[1]
    return any({"agents", "earthrecord", "eogym"} & each.content.keys() for each in files)


def _with_nulls(value: Any) -> Any:
    # Snakemake hands nested values over as strings.
    if isinstance(value, Mapping):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value == "null" else value


def _merge(documents: list[Document]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Merge the documents, later over earlier. A list of tasks, encoders or methods selects."""
    merged: dict[str, Any] = {
        "methods": {
            name: {"kind": name} for name, kind in METHOD_KINDS.items() if not kind.on_request
        },
        "comparisons": {"adaptation": PAPERS_COMPARISON},
    }
    selected: dict[str, list[str]] = {}
    for document in documents:
        # A section whose lines are all commented out changes nothing.
        content = {key: value for key, value in document.content.items() if value is not None}
        for key in document.content:
            if key not in Study.model_fields:
                reference = "study" if document.origin == COMMAND_LINE else "extends"
                message = unknown_name("key", key, [*Study.model_fields, reference])
                raise UserError(f"{document.origin}: {key}: {message}")
        for section in SELECTABLE:
            entries = content.get(section)
            if isinstance(entries, list | str):
                del content[section]
                names = [entries] if isinstance(entries, str) else entries
                selected[section] = [str(name) for name in names]
            elif isinstance(entries, dict) and section in selected:
                kept = [name for name in selected[section] if entries.get(name, {}) is not None]
                selected[section] = kept + [n for n in entries if entries[n] is not None]
        merged = overlay(merged, _dropping_what_needs_jt(content))
        merged = _with_requested_methods(merged, selected.get("methods", []))
    return _compare_added_methods(_fit_the_papers_comparison(merged)), selected


def _dropping_what_needs_jt(content: dict[str, Any]) -> dict[str, Any]:
    """A study that removes `jt` need not know that the study it extends has `assimilate`."""
    methods = content.get("methods")
    if isinstance(methods, dict) and methods.get("jt", {}) is None:
        return content | {"methods": {"assimilate": None} | methods}
    return content


def _with_requested_methods(merged: dict[str, Any], selected: list[str]) -> dict[str, Any]:
    """Define those methods beyond the paper that a study names. No older study gains a run."""
    methods = merged["methods"]
    if not isinstance(methods, dict):
        return merged
    requested = {
        name: {"kind": name} | methods.get(name, {})
        for name, kind in METHOD_KINDS.items()
        if kind.on_request
        and name in (*methods, *selected)
        and isinstance(methods.get(name, {}), dict)
    }
    return merged | {"methods": methods | requested}


def _fit_the_papers_comparison(merged: dict[str, Any]) -> dict[str, Any]:
    """Fit the default comparison to the methods that are left. The user never wrote it."""
    comparisons, methods = merged["comparisons"], merged["methods"]
    if not (isinstance(comparisons, dict) and isinstance(methods, dict)):
        return merged
    if comparisons.get("adaptation") is not PAPERS_COMPARISON:
        return merged
    left = [name for name in PAPERS_COMPARISON["methods"] if name in methods]
    fitted = {"methods": left} if left and PAPERS_COMPARISON["baseline"] in methods else None
    return overlay(merged, {"comparisons": {"adaptation": fitted}})


def _is_added(kind: str) -> bool:
    if kind not in METHOD_KINDS:
        return is_import_path(kind)
    return METHOD_KINDS[kind].on_request and not METHOD_KINDS[kind].baseline


def _compare_added_methods(merged: dict[str, Any]) -> dict[str, Any]:
    """Give each added method that no family names its own, which changes no other test."""
    comparisons, methods = merged["comparisons"], merged["methods"]
    if not (isinstance(comparisons, dict) and isinstance(methods, dict)):
        return merged
    listed = [each.get("methods") for each in comparisons.values() if isinstance(each, dict)]
    named = [name for names in listed if isinstance(names, list) for name in names]
    own = {
        name: {"methods": [name], "baseline": entry.get("starts_from", "jt")}
        for name, entry in methods.items()
        if isinstance(entry, dict) and _is_added(str(entry.get("kind"))) and name not in named
    }
    return merged | {"comparisons": own | comparisons}


def overlay(base: Any, changes: Any) -> Any:
    """Merge mappings key by key; `null` removes a key."""
    if not isinstance(changes, dict):
        return changes
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif key == "options" and isinstance(value, dict):  # a plug-in may well want None
            earlier = result.get(key)
            result[key] = (earlier if isinstance(earlier, dict) else {}) | value
        else:
            result[key] = overlay(result.get(key), value)
    return result


def blame(documents: list[Document], location: tuple[str, ...], message: str) -> UserError:
    *files, command_line = documents
    candidates = [command_line] if command_line.depth_of(location) else []
    culprit = max([*candidates, *reversed(files)], key=lambda item: item.depth_of(location))
    return UserError(f"{culprit.origin}: {'.'.join(location)}: {message}")
