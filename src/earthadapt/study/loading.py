"""Reading a study file, and the files that it extends, as plain data.

From Snakemake's `--config` values to a checked study and its grid.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.runtime.errors import FieldError, UserError, unknown_name
from earthadapt.runtime.importing import is_import_path
from earthadapt.runtime.locations import DEFAULT_STUDY, SHIPPED_STUDIES, WHOLE_DEFAULT_STUDY
from earthadapt.runtime.settings import first_error
from earthadapt.runtime.text import read_text
from earthadapt.sources.rasters.settings import ATLAS_PREFIX
from earthadapt.sources.registry import path_fields
from earthadapt.study.grid import Grid
from earthadapt.study.schema import Study
from earthadapt.tiles.settings import REGIONS

LARGEST_FILE_BYTES = 1_000_000
MOST_VALUES = 100_000
DEEPEST_NESTING = 20
PATH_KEYS = (
    "weights", "embeddings", "folder", "published_scores", "key_file", "timeline",
    "data_folder", "downloads_folder", "scratch_folder",
)  # fmt: skip
IsPath = Callable[[tuple[str, ...], str], bool]  # of the keys that lead to a text, and that text


@dataclass(frozen=True)
class Document:
    origin: str
    content: dict[str, Any]

    def depth_of(self, location: tuple[str, ...]) -> int:
        """How many leading parts of `location` this document sets."""
        node: Any = self.content
        for depth, part in enumerate(location):
            if not isinstance(node, Mapping) or part not in node:
                return depth
            node = node[part]
        return len(location)


def find_study(reference: str, folder: Path, named_in: str) -> Path:
    """A shipped study by name, or any study by its path from `folder`."""
    shipped = {path.stem: path for path in sorted(SHIPPED_STUDIES.glob("*.yaml"))}
    if reference in shipped:
        return shipped[reference]
    path = _anchored(reference, folder)
    if path.is_file():
        return path
    if looks_like_a_path(reference):
        raise UserError(f"{named_in}: there is no file {path}. Check the path.")
    raise UserError(f"{named_in}: {unknown_name('study', reference, shipped)}")


def read_documents(
    path: Path, is_path: IsPath, extended_by: tuple[Path, ...] = ()
) -> list[Document]:
    """The study at `path` last, after all that it extends."""
    if path.resolve() in extended_by:
        raise UserError(f"{path}: extends: the study extends itself. Break the circle.")
    content = _read_yaml(path)
    parent = content.pop("extends", None)
    document = as_document(str(path), content, path.parent, is_path)
    if parent is None:
        return [document]
    parent_path = find_study(str(parent), path.parent, f"{path}: extends")
    return [*read_documents(parent_path, is_path, (*extended_by, path.resolve())), document]


def as_document(origin: str, content: Mapping[str, Any], folder: Path, is_path: IsPath) -> Document:
    """Copy `content`, with its paths anchored at `folder`."""
    seen = 0

    def copy(keys: tuple[str, ...], value: Any) -> Any:
        nonlocal seen
        seen += 1
        # YAML aliases let a short file unfold without end.
        if seen > MOST_VALUES or len(keys) > DEEPEST_NESTING:
            raise _too_large(origin)
        if isinstance(value, Mapping):
            copied = {str(name): copy((*keys, str(name)), item) for name, item in value.items()}
            is_an_entry = len(keys) == 2 or keys[2:] == ("objective",)
            names_plugin = is_an_entry and is_import_path(str(value.get("kind")))
            return {"folder": folder} | copied if names_plugin else copied
        if isinstance(value, list | tuple):
            return [copy((*keys, ""), item) for item in value]
        # A plug-in's options are its own, and none is taken for a path.
        if isinstance(value, str) and "options" not in keys[2:4] and is_path(keys, value):
            return _anchored(value, folder)
        return value

    return Document(origin, copy((), content))


def _anchored(path: str, folder: Path) -> Path:
    return folder / (Path(path).expanduser() if path.startswith("~/") else path)


def names_a_path(keys: tuple[str, ...], value: str) -> bool:
    key = keys[-1]
    if keys[:2] == ("report", "names"):  # an encoder may well be called "embeddings"
        return False
    if keys[0] == "tasks" and keys[2:3] == ("points",):
        return keys[3:] in (("file",), ("region",), ("folder",))
    if keys[0] == "shifts":
        return keys[2:] == ("region",) and looks_like_a_path(value)
    if keys[0] in ("sources", "tasks") and len(keys) == 3:
        return key in path_fields()
    if key == "raster" or keys[-2:] == ("raster", ""):
        return not value.startswith(ATLAS_PREFIX)
    return key in PATH_KEYS or (key in (*REGIONS, "map_area") and looks_like_a_path(value))


def looks_like_a_path(text: str) -> bool:
    return "/" in text or "." in text


def _too_large(origin: object) -> UserError:
    return UserError(
        f"{origin}: too large for a study. The limits are {LARGEST_FILE_BYTES:,} bytes, "
        f"{MOST_VALUES:,} values and {DEEPEST_NESTING} levels."
    )


def _read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise _too_large(path)
    try:
        content = _parsed(read_text(path))
    except (RecursionError, OverflowError) as error:
        raise _too_large(path) from error
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}: " if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise UserError(
            f"{path}: {where}{problem}. A study is YAML, saved as UTF-8 and indented with spaces."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: a study holds `key: value` settings, such as `extends: atlas`.")
    return dict(content)


class _StudyConstructor(SafeConstructor):
    """Builds a study's values. It limits their number first, and says where a faulty one is."""

    def construct_document(self, node: Node) -> Any:
        # Aliases and merge keys let a short file unfold without end.
        waiting = [node]
        for _ in range(2 * MOST_VALUES):  # keys count too
            if not waiting:
                return super().construct_document(node)
            if isinstance(part := waiting.pop(), MappingNode):
                for key, value in part.value:
                    if not isinstance(key, ScalarNode):
                        problem = "a key must be a name. Check the braces and brackets"
                        raise ConstructorError(None, None, problem, key.start_mark)
                    waiting += key, value
            elif isinstance(part, SequenceNode):
                waiting += part.value
            if len(waiting) > 2 * MOST_VALUES:
                break
        raise OverflowError

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError) as error:  # such as the day 2021-02-30
            problem = f"cannot read {node.value!r:.60}: {error}"
            raise ConstructorError(None, None, problem, node.start_mark) from error


@lru_cache(maxsize=16)
def _parsed(text: str) -> Any:
    """Parse YAML, and keep it: every job reads its study twice, for its kind and its settings."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _StudyConstructor
    return yaml.load(text)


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
        raise blame(documents, *first_error(error)) from error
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
