"""Artifacts: the files that the workflow makes, each named by a hash of its recipe.

A study's plan is a graph of artifacts. A recipe holds the settings, the keys of the inputs and the
revisions of the code, so a change to any of them gives a new path, and Snakemake makes that file.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from earthadapt.keys.code_hash import sha256_of_text
from earthadapt.keys.input_files import input_checksums
from earthadapt.keys.revisions import code_digest, path_in_keys
from earthadapt.keys.stages import Stage
from earthadapt.runtime.importing import Plugin

KEY_DIGITS = 12
Inputs = dict[str, "Artifact | Path"]  # by role


def key_of(recipe: Mapping[str, Any]) -> str:
    """Return the key of a recipe: the start of a hash of its JSON."""
    return sha256_of_text(json.dumps(recipe, sort_keys=True))[:KEY_DIGITS]


@dataclass(frozen=True, eq=False)
class Artifact:
    """A file that is made by calling `function(job, **settings)`, with `inputs` as `job.inputs`."""

    stage: Stage
    name: str  # its folder within the stage's, such as a task's name
    function: str
    settings: Mapping[str, Any]
    inputs: Mapping[str, "Artifact | Path"] = field(default_factory=dict)
    # Code that `function` loads by name, which its imports do not show.
    also_uses: tuple[str, ...] = ()
    plugins: tuple[Plugin, ...] = ()
    # A download is keyed by its request and by this, in place of its code.
    recipe_number: int | str | None = None
    # Corrections of results that apply to this recipe and not to its whole stage.
    corrections: tuple[str, ...] = ()
    # Files with fixed names that the job writes too. The artifact is then their sentinel.
    exports: tuple[Path, ...] = ()
    # The rest stays out of the key.
    unkeyed_inputs: Mapping[str, "Artifact"] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # more arguments of `function`
    extension: str = ""  # of a download, with the dot
    workers: int = 0
    logger: Any = None  # the study's `machine.logger`
    expected_bytes: int | None = None
    licence: str = ""  # shown before a download
    fold: int | None = None
    # It is too quick for a job of its own, so the first job that needs it makes it.
    is_inline: bool = False
    # The folders under data/, as a glob, where a job looks for finished work to reuse. It is
    # empty if the result depends on more than the digests of the inputs tell.
    reuse_from: str = ""
    earlier_key: str | None = None  # in the plan of a finished run, the key that it had then

    @cached_property
    def folder(self) -> Path:
        return self.stage.folder / self.name

    @property
    def suffix(self) -> str:
        return self.extension or self.stage.suffix

    @property
    def slot(self) -> str:
        """Its name within the study, which stays the same when its key changes."""
        return self.folder.as_posix() + ("" if self.fold is None else f" fold {self.fold}")

    @property
    def code(self) -> tuple[tuple[str, ...], tuple[Plugin, ...]]:
        """The import paths of the stages that it runs, and its plug-ins."""
        return (self.function, *self.also_uses), self.plugins

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """All that its key is a hash of. A stage that has moved appears under its former path."""
        recipe = {
            "settings": to_jsonable_python(dict(self.settings)),
            "inputs": {
                role: source.key if isinstance(source, Artifact) else input_checksums(source)
                for role, source in self.inputs.items()
            },
            "code": self.recipe_number or [self.function, code_digest(*self.code)],
        }
        if self.corrections:
            recipe["corrections"] = list(self.corrections)
        for stage in () if self.recipe_number else self.code[0]:
            if (former := path_in_keys(stage)) != stage:
                recipe = json.loads(json.dumps(recipe).replace(f'"{stage}"', f'"{former}"'))
        return recipe

    @cached_property
    def key(self) -> str:
        return self.earlier_key or key_of(self.recipe)

    @cached_property
    def path(self) -> Path:
        return self.folder / f"{self.key}{self.suffix}"

    @property
    def log(self) -> Path:
        return self.stage.log_of(self.path)

    @property
    def upstream(self) -> list["Artifact"]:
        """The artifacts that it is made from."""
        sources = (*self.inputs.values(), *self.unkeyed_inputs.values())
        return [source for source in sources if isinstance(source, Artifact)]

    @property
    def input_paths(self) -> dict[str, Path]:
        return {
            role: source.path if isinstance(source, Artifact) else source
            for role, source in {**self.inputs, **self.unkeyed_inputs}.items()
        }


def with_keys(keys: Mapping[str, str]) -> Callable[[Artifact], Artifact]:
    """Return a function that copies an artifact and its inputs with other keys, given by slot."""

    @cache
    def rekeyed(artifact: Artifact) -> Artifact:
        inputs = {
            role: rekeyed(source) if isinstance(source, Artifact) else source
            for role, source in artifact.inputs.items()
        }
        unkeyed = {role: rekeyed(source) for role, source in artifact.unkeyed_inputs.items()}
        key = keys.get(artifact.slot)
        return replace(artifact, inputs=inputs, unkeyed_inputs=unkeyed, earlier_key=key)

    return rekeyed if keys else lambda artifact: artifact


def missing_artifacts(targets: Iterable[Artifact]) -> list[Artifact]:
    """Return the missing targets, and the missing artifacts that they need."""
    return unique_by_path(with_upstream(targets, lambda artifact: not artifact.path.exists()))


def missing_inline(artifact: Artifact) -> list[Artifact]:
    """Return the inline artifacts that this one's job has to make first."""
    return with_upstream(
        artifact.upstream, lambda source: source.is_inline and not source.path.exists()
    )


def with_upstream(
    artifacts: Iterable[Artifact], follow: Callable[[Artifact], bool] = lambda _: True
) -> list[Artifact]:
    """Return these artifacts and all that they depend on, stopping where `follow` is false."""
    reached = dict.fromkeys(filter(follow, artifacts))
    waiting = list(reached)
    while waiting:
        sources = waiting.pop().upstream
        new = [source for source in sources if source not in reached and follow(source)]
        reached |= dict.fromkeys(new)
        waiting += new
    return list(reached)


def unique_by_path(artifacts: Iterable[Artifact]) -> list[Artifact]:
    return list({artifact.path: artifact for artifact in artifacts}.values())
