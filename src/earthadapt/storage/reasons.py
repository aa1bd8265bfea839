"""Why a run that had finished will be made again."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any

from earthadapt.keys.artifact import Artifact, key_of, to_make, with_keys
from earthadapt.keys.revisions import FIRST, path_in_keys, stages_of
from earthadapt.runtime.locations import PACKAGE
from earthadapt.runtime.provenance import redacted
from earthadapt.storage.last_run import earlier_keys, earlier_plan
from earthadapt.storage.migration import has_first_key
from earthadapt.storage.reuse import code_of, manifest_or_provenance
from earthadapt.study.plan import Plan

NEW = "it has not been made before"
GONE = "its file is not here. If it was pushed, `dvc pull` fetches it"
LONGEST_VALUE = 40


class Reasons:
    def __init__(self, plan: Plan) -> None:
        self._keys = earlier_keys(plan)
        self._with_earlier_keys = with_keys(self._keys)
        earlier = earlier_plan(plan) if to_make(plan.evaluations) else None
        self._earlier = {each.slot: each for each in earlier.artifacts} if earlier else {}
        self._changes = cache(self._changes_behind)

    def of(self, record: Artifact) -> list[str]:
        if record.slot not in self._keys:
            return [NEW]
        return self._changes(record) or [GONE]

    def _changes_behind(self, artifact: Artifact) -> list[str]:
        if self._keys.get(artifact.slot, artifact.key) == artifact.key:
            return []
        sources = (each for each in artifact.inputs.values() if isinstance(each, Artifact))
        inherited = (reason for source in sources for reason in self._changes(source))
        return list(dict.fromkeys([*inherited, *self._own_changes(artifact)]))

    def _own_changes(self, artifact: Artifact) -> Iterator[str]:
        earlier = self._earlier.get(artifact.slot) or self._with_earlier_keys(artifact)
        manifest, what = manifest_or_provenance(earlier.path), artifact.stage.folder.name
        then, now = redacted([manifest.recipe or earlier.recipe, artifact.recipe])
        for name, old, new in _differences(then["settings"], now["settings"]):
            setting = name.removeprefix("settings.")
            yield f"the setting {setting} of the {what} is {_shown(new)}, and was {_shown(old)}"
        for correction in artifact.corrections:
            if manifest.recipe and correction not in then.get("corrections", ()):
                yield f"a result of the {what} has been corrected: {correction}"
        if not manifest.recipe:
            yield from _changes_without_a_manifest(earlier, what)
            return
        for role in dict.fromkeys([*now["inputs"], *then["inputs"]]):
            source = artifact.inputs.get(role)
            explained = isinstance(source, Artifact) and self._changes(source)
            if source is None or role not in then["inputs"]:
                change = "added" if source else "removed"
                yield f"the input `{role}` of the {what} has been {change}"
            elif then["inputs"][role] != now["inputs"][role] and not explained:
                yield f"the input {artifact.input_paths[role]} has changed"
        if then["code"] != now["code"]:
            yield from _code_changes(artifact, manifest.code)


def _changes_without_a_manifest(earlier: Artifact, what: str) -> Iterator[str]:
    """Try whether today's files and code give the key of then."""
    if key_of(earlier.recipe) == earlier.key:
        return
    yield from _code_changes(earlier, {})
    if not has_first_key(earlier):
        paths = (each for each in earlier.inputs.values() if isinstance(each, Path))
        files = [str(each) for each in paths if not each.is_relative_to(PACKAGE)]
        inputs = f"an input ({shorten(', '.join(files), 200)}) or " if files else ""
        yield f"{inputs}a setting of the {what} has changed"


def _code_changes(artifact: Artifact, then: Mapping[str, int | str]) -> Iterator[str]:
    """Yield the changed stages. An empty `then` means that each was at its first revision."""
    present_paths = {path_in_keys(stage): stage for stage in stages_of(*artifact.code)}
    for name, now in code_of(artifact).items():
        stage, was = present_paths.get(name, name), then.get(name, now if then else FIRST)
        if isinstance(now, int) and isinstance(was, int) and now != was:
            yield f"the stage {stage} is at revision {now}, and was at {was}"
        elif now != was:
            yield f"the code of {stage} has changed"


def _differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*new, *old]):
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield name, old, new


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."
