"""Reading a study file, and the files that it extends, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.locations import SHIPPED_STUDIES
from earthadapt.runtime.plugins import is_import_path
from earthadapt.runtime.text import read_text
from earthadapt.sources.rasters.settings import ATLAS_PREFIX
from earthadapt.sources.registry import path_fields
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
