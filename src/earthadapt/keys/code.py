"""What a recipe's code puts into its key: the revisions of its stages, and its plug-ins' text."""

from functools import cache
from pathlib import Path

from earthadapt.keys.logic import file_of, forget_sources, read_source
from earthadapt.keys.plugin_code import plugin_code
from earthadapt.keys.revisions import FIRST, key_parts, revision_of
from earthadapt.keys.syntax import sha256_of_text, source_digest
from earthadapt.runtime.plugins import Plugin


@cache
def code_digest(import_paths: tuple[str, ...], plugins: tuple[Plugin, ...] = ()) -> str:
    parts = plugin_digests(plugins)
    for stage in stages_of(import_paths, plugins):
        parts |= key_parts(stage, revision_of(stage))
    return _digest_of(parts)


def first_code_digest(import_paths: tuple[str, ...]) -> str:
    """Return what the first release put into a key for these stages."""
    parts = (part for stage in import_paths for part in key_parts(stage, FIRST).items())
    return _digest_of(dict(parts))


@cache
def stages_of(import_paths: tuple[str, ...], plugins: tuple[Plugin, ...]) -> tuple[str, ...]:
    """Return those that are named, and the modules of this package that a plug-in imports."""
    borrowed = (name for plugin in plugins for name in plugin_code(plugin).borrowed)
    return (*import_paths, *sorted(name for name in borrowed if file_of(name).is_file()))


def plugin_files(plugins: tuple[Plugin, ...]) -> dict[str, Path]:
    return {name: file for plugin in plugins for name, file in plugin_code(plugin).files.items()}


def plugin_digests(plugins: tuple[Plugin, ...]) -> dict[str, str]:
    return {name: source_digest(read_source(file)) for name, file in plugin_files(plugins).items()}


def read_code_again() -> None:
    code_digest.cache_clear()
    stages_of.cache_clear()
    forget_sources()


def _digest_of(parts: dict[str, str]) -> str:
    return sha256_of_text(" ".join(f"{name}={part}" for name, part in sorted(parts.items())))
