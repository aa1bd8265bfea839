"""Removing artifacts that a newer recipe has replaced."""

from collections.abc import Sequence
from pathlib import Path

from earthadapt.storage.claims import claims_of, claims_of_others, set_claims
from earthadapt.storage.tracking import untrack
from earthadapt.study.plan import BasePlan, to_make


def superseded(plan: BasePlan) -> list[Path]:
    """Files that this study once asked for, now has another key for, and no other study claims.

    Runs outside the plan, such as a seed that was tried once, have no successor and are kept.
    Scored checkpoints count too, if the study drops them.
    """
    needed = {path for each in to_make(plan.report_inputs) for path in each.input_paths.values()}
    scored = {each.path for each in plan.passing_checkpoints} - needed
    unwanted = (_replaced_claims(plan) | scored) - claims_of_others(plan.grid.study.name)
    return sorted(path for path in unwanted if path.is_file())


def prune(plan: BasePlan, files: Sequence[Path]) -> None:
    for file in files:
        file.unlink()
    untrack(files)
    study = plan.grid.study.name
    # Shared ones are let go too, or two studies would spare them for each other for ever.
    if released := {*files, *_replaced_claims(plan) & claims_of_others(study)}:
        set_claims(plan.grid, claims_of(study) - released)


def _replaced_claims(plan: BasePlan) -> set[Path]:
    current = plan.data_files
    folders = {path.parent for path in current}
    return {path for path in claims_of(plan.grid.study.name) - current if path.parent in folders}
