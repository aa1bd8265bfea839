"""Why a run that had finished will be made again, for `earthadapt status`.

Each artifact's present recipe is compared with the manifest of its file in the last finished run.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any

from earthadapt.keys.artifact import Artifact, key_of, missing_artifacts, with_keys
from earthadapt.keys.revisions import FIRST_REVISION, path_in_keys, stages_of
from earthadapt.runtime.locations import PACKAGE
from earthadapt.runtime.provenance import redacted
from earthadapt.storage.last_run import earlier_keys, earlier_plan
from earthadapt.storage.manifests import manifest_of
from earthadapt.storage.reuse import code_of
from earthadapt.study.plan import Plan

NEW = "it has not been made before"
GONE = "its file is not here. If it was pushed, `dvc pull` fetches it"
MAX_VALUE_LENGTH = 40


class Reasons:
    """Explains why the records of a plan are missing."""

    def __init__(self, plan: Plan) -> None:
        self._keys = earlier_keys(plan)
        self._with_earlier_keys = with_keys(self._keys)
        earlier = earlier_plan(plan) if missing_artifacts(plan.evaluations) else None
        artifacts = earlier.artifacts if earlier else []
        self._earlier = {artifact.slot: artifact for artifact in artifacts}
        self._changes = cache(self._all_changes)

    def of(self, record: Artifact) -> list[str]:
        """Return a phrase for each change that gave this record a new key."""
        if record.slot not in self._keys:
            return [NEW]
        return self._changes(record) or [GONE]

    def _all_changes(self, artifact: Artifact) -> list[str]:
        if self._keys.get(artifact.slot, artifact.key) == artifact.key:
            return []
        sources = (source for source in artifact.inputs.values() if isinstance(source, Artifact))
        inherited = (reason for source in sources for reason in self._changes(source))
        return list(dict.fromkeys([*inherited, *self._own_changes(artifact)]))

    def _own_changes(self, artifact: Artifact) -> Iterator[str]:
        earlier = self._earlier.get(artifact.slot) or self._with_earlier_keys(artifact)
        manifest, stage = manifest_of(earlier.path), artifact.stage.folder.name
        old_recipe, new_recipe = redacted([manifest.recipe or earlier.recipe, artifact.recipe])
        for name, old, new in _differences(old_recipe["settings"], new_recipe["settings"]):
            setting = name.removeprefix("settings.")
            values = f"is {_format_value(new)}, and was {_format_value(old)}"
            yield f"the setting {setting} of the {stage} {values}"
        for correction in artifact.corrections:
            if manifest.recipe and correction not in old_recipe.get("corrections", ()):
                yield f"a result of the {stage} has been corrected: {correction}"
        if not manifest.recipe:
            yield from _changes_without_a_recipe(earlier, stage)
            return
        for role in dict.fromkeys([*new_recipe["inputs"], *old_recipe["inputs"]]):
            source = artifact.inputs.get(role)
            explained = isinstance(source, Artifact) and self._changes(source)
            if source is None or role not in old_recipe["inputs"]:
                change = "added" if source else "removed"
                yield f"the input `{role}` of the {stage} has been {change}"
            elif old_recipe["inputs"][role] != new_recipe["inputs"][role] and not explained:
                yield f"the input {artifact.input_paths[role]} has changed"
        if old_recipe["code"] != new_recipe["code"]:
            yield from _code_changes(artifact, manifest.code)


def _changes_without_a_recipe(earlier: Artifact, stage: str) -> Iterator[str]:
    """Yield what may have changed, if today's inputs and code do not give the earlier key."""
    if key_of(earlier.recipe) == earlier.key:
        return
    yield from _code_changes(earlier, {})
    paths = (source for source in earlier.inputs.values() if isinstance(source, Path))
    files = [str(path) for path in paths if not path.is_relative_to(PACKAGE)]
    inputs = f"an input ({shorten(', '.join(files), 200)}) or " if files else ""
    yield f"{inputs}a setting of the {stage} has changed"


def _code_changes(artifact: Artifact, old_revisions: Mapping[str, int | str]) -> Iterator[str]:
    """Yield a phrase for each changed stage. Empty `old_revisions` stand for release 0.1.0."""
    present_paths = {path_in_keys(stage): stage for stage in stages_of(*artifact.code)}
    for name, revision in code_of(artifact).items():
        stage = present_paths.get(name, name)
        old_revision = old_revisions.get(name, revision if old_revisions else FIRST_REVISION)
        if isinstance(revision, int) and isinstance(old_revision, int) and revision != old_revision:
            yield f"the stage {stage} is at revision {revision}, and was at {old_revision}"
        elif revision != old_revision:
            yield f"the code of {stage} has changed"


def _differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*new, *old]):
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield name, old, new


def _format_value(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[:MAX_VALUE_LENGTH]}..."
