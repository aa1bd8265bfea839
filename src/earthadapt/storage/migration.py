"""Finding a study's last run in a folder of the first release, which left no note of it."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, key_of
from earthadapt.keys.revisions import first_code_digest
from earthadapt.storage.manifests import manifest_file
from earthadapt.storage.references import claims_of
from earthadapt.storage.reuse import manifest_or_provenance
from earthadapt.study.plan import Plan

# No record names these among its inputs, so the newest file in each folder is taken.
WITHOUT_RECIPE = (stages.SUMMARY, stages.EXAMPLES, stages.LEDGER, stages.POINTS, stages.LAYER)


def keys_found(plan: Plan) -> dict[str, str]:
    """By slot: the keys of the newest records that agree on their inputs, and of those inputs."""
    claimed = (path for path in claims_of(plan.grid.study.name) if path.is_file())
    by_folder = defaultdict(list)
    for path in sorted(claimed, key=lambda path: -path.stat().st_mtime_ns):
        if not manifest_file(path).exists():
            by_folder[path.parent].append(path)
    keys: dict[str, str] = {}
    candidates = [(r, path) for r in plan.records.values() for path in by_folder[r.folder]]
    for record, path in sorted(candidates, key=lambda pair: -pair[1].stat().st_mtime_ns):
        found = _keys_behind(record, path)
        if found and all(keys.get(slot, key) == key for slot, key in found.items()):
            keys |= found
    for artifact in plan.artifacts if keys else ():
        files = by_folder[artifact.folder]
        if files and artifact.stage in WITHOUT_RECIPE:
            keys[artifact.slot] = files[0].stem
    return keys


def settings_found(plan: Plan, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the study's present settings, with those of each method as its records have them."""
    methods = dict(plan.grid.settings["methods"])
    for run, record in {run.method: (run, each) for run, each in plan.records.items()}.values():
        path = record.folder / f"{keys.get(record.slot)}{record.suffix}"
        stored = manifest_or_provenance(path).recipe.get("settings", {}).get("method", {})
        if stored.get("kind") == methods[run.method]["kind"]:
            methods[run.method] = methods[run.method] | stored
    return plan.grid.settings | {"methods": methods}


def tasks_as_described(earlier: Plan) -> list[str]:
    """Return the tasks whose earlier splits and tiles fit what the study now says of them."""
    fitting = []
    for task, record in {run.task: each for run, each in earlier.records.items()}.items():
        tiles, splits = record.inputs["tiles"], record.inputs["splits"]
        assert isinstance(tiles, Artifact) and isinstance(splits, Artifact)
        source = earlier.grid.study.source_of(task)
        # If only a raster's values have changed, new tiles can still be cut as these were.
        cut_alike = has_first_key(tiles) or (tiles.path.exists() and source.fits_store(tiles.path))
        if has_first_key(splits) and cut_alike:
            fitting.append(task)
    return fitting


def has_first_key(artifact: Artifact) -> bool:
    """Whether the first release would have given its present settings and inputs this key."""
    function, _ = artifact.recipe["code"]
    code = [function, first_code_digest(artifact.code[0])]
    recipe = {part: artifact.recipe[part] for part in ("settings", "inputs")}
    return key_of(recipe | {"code": code}) == artifact.key


def _keys_behind(record: Artifact, path: Path) -> dict[str, str]:
    """Return the keys of a stored record and its inputs, if it has as many folds as `record`."""
    inputs = manifest_or_provenance(path).recipe.get("inputs", {})
    sources = {role: each for role, each in record.inputs.items() if isinstance(each, Artifact)}
    folds = {role for role in (*inputs, *sources) if role.startswith("fold ")}
    if not inputs or not folds <= inputs.keys() & sources.keys():
        return {}
    keys = {record.slot: path.stem}
    for role, source in sources.items():
        if isinstance(key := inputs.get(role), str) and not source.recipe_number:
            keys[source.slot] = key
            if role in folds:
                keys |= _keys_behind(source, path.with_stem(key))
    return keys
