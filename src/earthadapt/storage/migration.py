"""The migration of a folder from release 0.1.0, which wrote no manifests and no last_run.json.

Every command calls `migrate` once it has planned the study, and it does nothing if all is in place.
The artifacts themselves are never changed. All other code relies on the files that it writes.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, key_of
from earthadapt.keys.input_files import checksum
from earthadapt.keys.revisions import first_code_digest
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import lock_folder
from earthadapt.runtime.locations import RESULTS
from earthadapt.runtime.provenance import redacted
from earthadapt.storage import manifests
from earthadapt.storage.last_run import LastRun, read_last_run, write_last_run
from earthadapt.storage.listing import listed_files
from earthadapt.storage.manifests import Manifest, manifest_file, manifest_of
from earthadapt.storage.references import references_in, references_of
from earthadapt.storage.tracking import snapshot
from earthadapt.study.grid import Grid
from earthadapt.study.plan import BasePlan, Plan

# No record names these among its inputs, so the newest file in each folder is taken.
UNREFERENCED_STAGES = (stages.SUMMARY, stages.EXAMPLES, stages.LEDGER, stages.POINTS, stages.LAYER)


def migrate(plan: BasePlan) -> None:
    """Write the missing manifests of all studies in this folder, and this study's last run.

    That run is inferred from the study's present settings. So it is inferred again by each command,
    until the study has finished and saved a run of its own.
    """
    _write_manifests()
    if isinstance(plan, Plan):
        last_run = read_last_run(plan.grid)
        if not last_run or (last_run.migrated and os.access(RESULTS, os.W_OK)):
            _write_last_run(plan)


def _write_manifests() -> None:
    """Give a manifest to each artifact without one. A damaged one is refused when it is read."""
    referenced = references_in(Path())
    bare = [
        path
        for path in referenced
        if path.is_file() and not manifest_file(path).exists()
        if manifest_file(path) not in listed_files()  # else it has only not been pulled
        if not manifests.is_damaged(path, checksum(path, "md5"), None)
    ]
    if not bare:
        return
    # A run in progress has done this, and a snapshot's errors are reported when a run ends.
    with suppress(UserError), lock_folder():
        by_key = {path.stem: path for path in referenced}
        for path in bare:
            _write_manifest(path, by_key)
        snapshot()  # `dvc pull` refuses to run while data/ holds files that it has not cached


def _write_manifest(path: Path, referenced_by_key: Mapping[str, Path]) -> None:
    """Write an artifact's manifest from its provenance, and that of its dropped checkpoint."""
    md5 = checksum(path, "md5")
    with suppress(UserError):  # the file cannot be parsed
        provenance = manifests.provenance_in(path)
        weights = provenance.get("checkpoint", {})
        input_digests = {"checkpoint": weights["digest"]} if weights else {}
        recipe = redacted(provenance.get("recipe", {}))
        Manifest(recipe, manifests.digest_of_file(path), md5, input_digests).write(path)
        checkpoint = referenced_by_key.get(weights.get("key"))
        if checkpoint and not checkpoint.exists() and not manifest_file(checkpoint).exists():
            listed_md5 = listed_files().get(checkpoint, "")
            Manifest(redacted(weights["recipe"]), weights["digest"], listed_md5).write(checkpoint)


def _write_last_run(plan: Plan) -> None:
    """Write last_run.json, with the tasks whose tiles and splits fit the study's settings."""
    keys = _find_last_keys(plan)
    if not keys:
        return
    settings, selected = _stored_settings(plan, keys), plan.grid.selected
    tasks = []
    with suppress(ValueError):  # the stored settings of a method no longer suit the study
        earlier = Plan(Grid(settings, selected, plan.grid.file), keys=keys)
        for artifact in earlier.artifacts:
            _restore_recipe(artifact)
        records = {run.task: record for run, record in earlier.records.items()}
        tasks = [task for task, record in records.items() if _fits(earlier.grid, task, record)]
    write_last_run(plan.grid, LastRun(settings, selected | {"tasks": tasks}, keys, migrated=True))


def _find_last_keys(plan: Plan) -> dict[str, str]:
    """Return, by slot, the keys of the newest records that share their inputs, and the inputs'."""
    referenced = (path for path in references_of(plan.grid.study.name) if path.is_file())
    by_folder = defaultdict(list)
    for path in sorted(referenced, key=lambda path: -path.stat().st_mtime_ns):
        if not manifest_of(path).code:
            by_folder[path.parent].append(path)
    keys: dict[str, str] = {}
    stored = [(record, path) for record in plan.evaluations for path in by_folder[record.folder]]
    for record, path in sorted(stored, key=lambda pair: -pair[1].stat().st_mtime_ns):
        record_keys = _keys_of_record(record, path)
        if all(keys.get(slot, key) == key for slot, key in record_keys.items()):
            keys |= record_keys
    for artifact in plan.artifacts if keys else ():
        files = by_folder[artifact.folder]
        if files and artifact.stage in UNREFERENCED_STAGES:
            keys[artifact.slot] = files[0].stem
    return keys


def _keys_of_record(record: Artifact, path: Path) -> dict[str, str]:
    """Return the keys of a stored record and its inputs, if it has as many folds as `record`."""
    inputs = manifest_of(path).recipe.get("inputs", {})
    sources = {
        role: source for role, source in record.inputs.items() if isinstance(source, Artifact)
    }
    folds = {role for role in (*inputs, *sources) if role.startswith("fold ")}
    if not inputs or not folds <= inputs.keys() & sources.keys():
        return {}
    keys = {record.slot: path.stem}
    for role, source in sources.items():
        if isinstance(key := inputs.get(role), str) and not source.recipe_number:
            keys[source.slot] = key
            if role in folds:
                keys |= _keys_of_record(source, path.with_stem(key))
    return keys


def _stored_settings(plan: Plan, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the study's present settings, with those of each method as its records have them."""
    methods = dict(plan.grid.settings["methods"])
    for run, record in plan.records.items():
        path = record.folder / f"{keys.get(record.slot)}{record.suffix}"
        stored = manifest_of(path).recipe.get("settings", {}).get("method", {})
        if stored.get("kind") == methods[run.method]["kind"]:
            methods[run.method] = methods[run.method] | stored
    return plan.grid.settings | {"methods": methods}


def _restore_recipe(artifact: Artifact) -> None:
    """Add the recipe to the manifest of tiles or splits, if it hashes to their key."""
    manifest = manifest_of(artifact.path)
    if manifest.digest and not manifest.recipe and (recipe := _first_recipe(artifact)):
        replace(manifest, recipe=redacted(recipe)).write(artifact.path)


def _first_recipe(artifact: Artifact) -> dict[str, Any] | None:
    """Return the recipe that release 0.1.0 gave these settings and inputs, if it has this key."""
    if artifact.recipe_number:
        return None
    function, _ = artifact.recipe["code"]
    recipe = {part: artifact.recipe[part] for part in ("settings", "inputs")}
    recipe["code"] = [function, first_code_digest(artifact.code[0])]
    return recipe if key_of(recipe) == artifact.key else None


def _fits(grid: Grid, task: str, record: Artifact) -> bool:
    """Whether a stored record's tiles and splits were made with the study's present settings."""
    tiles, splits = record.inputs["tiles"], record.inputs["splits"]
    assert isinstance(tiles, Artifact) and isinstance(splits, Artifact)
    if not _first_recipe(splits):
        return False
    # If only a raster's values have changed, new tiles can still be cut as these were.
    source = grid.study.source_of(task)
    return bool(_first_recipe(tiles)) or (tiles.path.exists() and source.fits_store(tiles.path))
