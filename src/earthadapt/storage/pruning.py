"""`earthadapt prune`: finding and deleting the artifacts that a newer recipe has replaced."""

from collections.abc import Sequence
from pathlib import Path

from earthadapt.keys.artifact import missing_artifacts
from earthadapt.runtime.locations import FITTED_MODELS
from earthadapt.storage import references
from earthadapt.storage.last_run import earlier_keys
from earthadapt.storage.manifests import manifest_file
from earthadapt.storage.tracking import untrack
from earthadapt.study.plan import BasePlan, Plan


def superseded(plan: BasePlan) -> list[Path]:
    """Return the files that this study has a newer key for, and no other study references.

    Runs outside the plan, such as a seed that was tried once, have no successor and are kept.
    Scored checkpoints are included if the study drops them. The files of the last finished run are
    kept until the study has finished again, since it may yet reuse them.
    """
    needed = {
        path
        for artifact in missing_artifacts(plan.report_inputs)
        for path in artifact.input_paths.values()
    }
    scored = {artifact.path for artifact in plan.temporary_checkpoints} - needed
    spared = references.references_of_others(plan.grid.study.name)
    unwanted = (_replaced_references(plan) | scored) - spared
    if isinstance(plan, Plan) and missing_artifacts(plan.evaluations):
        last_keys = set(earlier_keys(plan).values())
        unwanted = {path for path in unwanted if path in scored or path.stem not in last_keys}
    return sorted(path for path in unwanted if path.is_file())


def spared_for_other_projects(plan: BasePlan) -> dict[Path, int]:
    """Count the superseded files that other projects reference, by the file that says so."""
    replaced = set(filter(Path.is_file, _replaced_references(plan)))
    counts = {
        source: len(replaced & paths)
        for source, paths in references.references_of_other_projects().items()
    }
    return {source: count for source, count in counts.items() if count}


def prune(plan: BasePlan, files: Sequence[Path]) -> None:
    """Delete these files, their manifests and their fitted models, and stop tracking them."""
    # The manifest of a dropped checkpoint stays, so that its records can be reused.
    current = plan.data_files
    deleted = [*files, *(manifest_file(file) for file in files if file not in current)]
    for file in deleted:
        file.unlink(missing_ok=True)
    untrack(deleted)
    keys = {file.stem for file in files}
    for fitted in FITTED_MODELS.glob("*.npz"):
        if keys.intersection(fitted.stem.split("-")):
            fitted.unlink()
    study = plan.grid.study.name
    # Release the shared ones too, or two studies would keep them for each other for ever.
    shared = _replaced_references(plan) & references.references_in(Path(), but=study)
    if released := {*files, *shared}:
        references.write_references(plan.grid, references.references_of(study) - released)


def _replaced_references(plan: BasePlan) -> set[Path]:
    current = plan.data_files
    folders = {path.parent for path in current}
    others = references.references_of(plan.grid.study.name) - current
    return {path for path in others if path.parent in folders}
