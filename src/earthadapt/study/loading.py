"""From Snakemake's `--config` values to a validated study and its grid.

`load_grid` reads the study's file and those that it extends as `Document`s of plain data, and
merges them with the command line. An error names the document that holds the mistake.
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
from earthadapt.runtime.errors import FieldError, UserError, unknown_name_message
from earthadapt.runtime.importing import is_import_path
from earthadapt.runtime.locations import DEFAULT_STUDY, SHIPPED_STUDIES, WHOLE_DEFAULT_STUDY
from earthadapt.runtime.settings import first_error
from earthadapt.runtime.text import read_text
from earthadapt.sources.rasters.settings import ATLAS_PREFIX
from earthadapt.sources.registry import path_fields
from earthadapt.study.grid import Grid
from earthadapt.study.schema import Study
from earthadapt.tiles.settings import REGIONS

COMMAND_LINE = "--config"
DEFAULT_COMPARISON = {"methods": ["ttt", "ttt_geo"], "baseline": "jt"}
SELECTABLE = ("tasks", "encoders", "methods")
MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 20
PATH_KEYS = (
    "weights", "embeddings", "folder", "published_scores", "key_file", "timeline",
    "data_folder", "downloads_folder", "scratch_folder",
)  # fmt: skip
IsPath = Callable[[tuple[str, ...], str], bool]  # given the keys that lead to a text, and the text


@dataclass(frozen=True)
class Document:
    """The settings of one study file, or of the command line. `origin` names it in errors."""

    origin: str
    content: dict[str, Any]

    def depth_of(self, location: tuple[str, ...]) -> int:
        """Return how many leading parts of `location` this document sets."""
        node: Any = self.content
        for depth, part in enumerate(location):
            if not isinstance(node, Mapping) or part not in node:
                return depth
            node = node[part]
        return len(location)


def is_path_setting(keys: tuple[str, ...], value: str) -> bool:
    """Whether the text under these keys is a path, in a study of encoders and methods."""
    key = keys[-1]
    if keys[:2] == ("report", "names"):  # an encoder may well be called "embeddings"
        return False
    if keys[0] == "tasks" and keys[2:3] == ("points",):
        return keys[3:] in (("file",), ("region",), ("folder",))
    if keys[:2] == ("splits", "hold_out") and key:  # one region, or one of several by name
        return looks_like_a_path(value)
    if keys[0] == "shifts":
        return keys[2:] == ("region",) and looks_like_a_path(value)
    if keys[0] in ("sources", "tasks") and len(keys) == 3:
        return key in path_fields()
    if key == "raster" or keys[-2:] == ("raster", ""):
        return not value.startswith(ATLAS_PREFIX)
    return key in PATH_KEYS or (key in (*REGIONS, "map_area") and looks_like_a_path(value))


def load_grid(config: Mapping[str, Any]) -> Grid:
    """Load the study that `config` names under `study`. Its other entries change that study."""
    path, documents = load_documents(config)
    merged, selected = _merge(documents)
    try:
        return Grid(merged, selected, path)
    except ValidationError as error:
        raise locate_error(documents, *first_error(error)) from error
    except FieldError as error:
        raise locate_error(documents, error.location, str(error)) from error


def is_agent_study(config: Mapping[str, Any]) -> bool:
    *files, _ = load_documents(config)[1]
    return any({"agents", "earthrecord", "eogym"} & file.content.keys() for file in files)


def load_documents(
    config: Mapping[str, Any], is_path: IsPath = is_path_setting
) -> tuple[Path, list[Document]]:
    """Return the study's file, and the documents of its parents, itself and the command line."""
    changes = _restore_nulls(config)
    # Changes apply to the whole study, since they may select runs that its quick part lacks.
    reference = changes.pop("study", WHOLE_DEFAULT_STUDY if changes else DEFAULT_STUDY)
    path = find_study(str(reference), Path(), f"{COMMAND_LINE}: study")
    *parents, own = read_documents(path, is_path)
    # A study never inherits its name, which would overwrite its parent's results.
    own = Document(own.origin, {"name": re.sub(r"[^\w-]|^-", "_", path.stem)} | own.content)
    return path, [*parents, own, as_document(COMMAND_LINE, changes, Path(), is_path)]


def find_study(reference: str, folder: Path, named_in: str) -> Path:
    """Return the file of a shipped study by its name, or of any by its path from `folder`."""
    shipped = {path.stem: path for path in sorted(SHIPPED_STUDIES.glob("*.yaml"))}
    if reference in shipped:
        return shipped[reference]
    path = _resolve_path(reference, folder)
    if path.is_file():
        return path
    if looks_like_a_path(reference):
        raise UserError(f"{named_in}: there is no file {path}. Check the path.")
    raise UserError(f"{named_in}: {unknown_name_message('study', reference, shipped)}")


def read_documents(
    path: Path, is_path: IsPath, extended_by: tuple[Path, ...] = ()
) -> list[Document]:
    """Return the documents of all that the study at `path` extends, and then its own."""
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
    """Return a copy of `content`, whose paths are taken relative to `folder`.

    A plug-in's entry also gets that folder, where its module is looked for.
    """
    count = 0

    def copy(keys: tuple[str, ...], value: Any) -> Any:
        nonlocal count
        count += 1
        # YAML aliases let a short file unfold without end.
        if count > MAX_VALUES or len(keys) > MAX_DEPTH:
            raise _too_large_error(origin)
        if isinstance(value, Mapping):
            copied = {str(name): copy((*keys, str(name)), item) for name, item in value.items()}
            is_an_entry = len(keys) == 2 or keys[2:] == ("objective",)
            names_plugin = is_an_entry and is_import_path(str(value.get("kind")))
            return {"folder": folder} | copied if names_plugin else copied
        if isinstance(value, list | tuple):
            return [copy((*keys, ""), item) for item in value]
        # A plug-in's options are its own, and none is taken for a path.
        if isinstance(value, str) and "options" not in keys[2:4] and is_path(keys, value):
            return _resolve_path(value, folder)
        return value

    return Document(origin, copy((), content))


def looks_like_a_path(text: str) -> bool:
    return "/" in text or "." in text


def merge_settings(base: Any, changes: Any) -> Any:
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
            result[key] = merge_settings(result.get(key), value)
    return result


def locate_error(documents: list[Document], location: tuple[str, ...], message: str) -> UserError:
    """Return an error that names the last document to set the most parts of `location`."""
    *files, command_line = documents
    candidates = [command_line] if command_line.depth_of(location) else []
    culprit = max([*candidates, *reversed(files)], key=lambda document: document.depth_of(location))
    return UserError(f"{culprit.origin}: {'.'.join(location)}: {message}")


def _merge(documents: list[Document]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the settings, later documents over earlier, and the names selected in each section.

    A list of tasks, encoders or methods selects among those defined, and does not replace them.
    """
    methods = {name: {"kind": name} for name, kind in METHOD_KINDS.items() if not kind.on_request}
    merged: dict[str, Any] = {"methods": methods, "comparisons": {"adaptation": DEFAULT_COMPARISON}}
    selected: dict[str, list[str]] = {}
    for document in documents:
        for key in document.content:
            if key not in Study.model_fields:
                reference = "study" if document.origin == COMMAND_LINE else "extends"
                message = unknown_name_message("key", key, [*Study.model_fields, reference])
                raise UserError(f"{document.origin}: {key}: {message}")
        # A section whose lines are all commented out changes nothing.
        content = {key: value for key, value in document.content.items() if value is not None}
        for section in SELECTABLE:
            entries = content.get(section)
            if isinstance(entries, list | str):
                del content[section]
                names = [entries] if isinstance(entries, str) else entries
                selected[section] = [str(name) for name in names]
            elif isinstance(entries, dict) and section in selected:
                # New entries join an inherited selection, and those set to null leave it.
                names = [*selected[section], *entries]
                selected[section] = [name for name in names if entries.get(name, {}) is not None]
        # A study that removes `jt` need not know that the study it extends has `assimilate`.
        if isinstance(content.get("methods"), dict) and content["methods"].get("jt", {}) is None:
            content["methods"] = {"assimilate": None} | content["methods"]
        merged = merge_settings(merged, content)
        if isinstance(merged["methods"], dict):  # otherwise validation refuses it
            _define_requested_methods(merged["methods"], selected.get("methods", []))
    if isinstance(merged["methods"], dict) and isinstance(merged["comparisons"], dict):
        merged["comparisons"] = _complete_comparisons(merged["comparisons"], merged["methods"])
    return merged, selected


def _define_requested_methods(methods: dict[str, Any], selected: list[str]) -> None:
    """Give its `kind` to each method beyond the paper that the study names, in place."""
    for name, kind in METHOD_KINDS.items():
        entry = methods.get(name, {})
        if kind.on_request and name in (*methods, *selected) and isinstance(entry, dict):
            methods[name] = {"kind": name} | entry


def _complete_comparisons(comparisons: dict[str, Any], methods: dict[str, Any]) -> dict[str, Any]:
    """Fit the default comparison to the methods that are left, and add one for each added method.

    An added method that no family names gets a family of its own, which changes no other test.
    """
    if comparisons.get("adaptation") is DEFAULT_COMPARISON:  # the user has not touched it
        left = [name for name in DEFAULT_COMPARISON["methods"] if name in methods]
        fitted = {"methods": left} if left and DEFAULT_COMPARISON["baseline"] in methods else None
        comparisons = merge_settings(comparisons, {"adaptation": fitted})
    lists = [family.get("methods") for family in comparisons.values() if isinstance(family, dict)]
    compared = [name for names in lists if isinstance(names, list) for name in names]
    added = {
        name: {"methods": [name], "baseline": entry.get("starts_from", "jt")}
        for name, entry in methods.items()
        if isinstance(entry, dict) and _is_added(str(entry.get("kind"))) and name not in compared
    }
    if {"assimilate", "ridge"} <= methods.keys():
        added["control"] = {"methods": ["assimilate"], "baseline": "ridge"}
    return added | comparisons


def _is_added(kind: str) -> bool:
    """Whether a kind of method is a plug-in, or beyond the paper and no baseline."""
    if kind not in METHOD_KINDS:
        return is_import_path(kind)
    return METHOD_KINDS[kind].on_request and not METHOD_KINDS[kind].baseline


def _restore_nulls(value: Any) -> Any:
    # Snakemake hands nested values over as strings.
    if isinstance(value, Mapping):
        return {key: _restore_nulls(item) for key, item in value.items()}
    return None if value == "null" else value


def _resolve_path(path: str, folder: Path) -> Path:
    return folder / (Path(path).expanduser() if path.startswith("~/") else path)


def _read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large_error(path)
    try:
        content = _parse_yaml(read_text(path))
    except (RecursionError, OverflowError) as error:
        raise _too_large_error(path) from error
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}: " if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise UserError(
            f"{path}: {where}{problem}. A study is YAML, saved as UTF-8 and indented with spaces."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: a study holds `key: value` settings, such as `extends: atlas`.")
    return dict(content)  # a copy, since the parser's result is cached


@lru_cache(maxsize=16)
def _parse_yaml(text: str) -> Any:
    """Parse YAML. It is cached, since a job reads its study for its kind and then its settings."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _StudyConstructor
    return yaml.load(text)


class _StudyConstructor(SafeConstructor):
    """Builds a study's values. It limits their number first, and says where a faulty one is."""

    def construct_document(self, node: Node) -> Any:
        # Aliases and merge keys let a short file unfold without end.
        pending = [node]
        for _ in range(2 * MAX_VALUES):  # keys count too
            if not pending:
                return super().construct_document(node)
            if isinstance(part := pending.pop(), MappingNode):
                for key, value in part.value:
                    if not isinstance(key, ScalarNode):
                        problem = "a key must be a name. Check the braces and brackets"
                        raise ConstructorError(None, None, problem, key.start_mark)
                    pending += key, value
            elif isinstance(part, SequenceNode):
                pending += part.value
            if len(pending) > 2 * MAX_VALUES:
                break
        raise OverflowError

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError) as error:  # such as the day 2021-02-30
            problem = f"cannot read {node.value!r:.60}: {error}"
            raise ConstructorError(None, None, problem, node.start_mark) from error


def _too_large_error(origin: object) -> UserError:
    return UserError(
        f"{origin}: too large for a study. The limits are {MAX_FILE_BYTES:,} bytes, "
        f"{MAX_VALUES:,} values and {MAX_DEPTH} levels."
    )
