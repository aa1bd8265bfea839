"""Finding the run that `eogym.detector` names."""

from pathlib import Path

from earthadapt.agents.study.gym_settings import DetectorSettings
from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.study.plan import Plan

MODEL_ROLES = ("checkpoint", "weights", "embeddings")


def detector_files(plan: Plan, settings: DetectorSettings) -> dict[str, Artifact | Path]:
    """Return a detector's files. By default, the budget is the largest, and the seed the first."""
    grid = plan.grid
    runs = [
        run
        for run in sorted(grid.runs, key=lambda run: -run.budget)
        if grid.starting_point(run) == run and grid.study.source_of(run.task).task_kind.is_class_map
    ]
    if not runs:
        raise FieldError("eogym.detector.study", f"{grid.file} trains no segmentation model.")
    for field in ("task", "method", "encoder", "budget", "seed"):
        wanted = getattr(settings, field)
        choices = list(dict.fromkeys(str(getattr(run, field)) for run in runs))
        if wanted is None and len(choices) > 1 and field in ("task", "encoder"):
            raise FieldError(f"eogym.detector.{field}", f"choose from: {', '.join(choices)}.")
        runs = [run for run in runs if wanted in (None, getattr(run, field))]
        if not runs:
            message = unknown_name(f"{field} of a trained segmentation model", wanted, choices)
            raise FieldError(f"eogym.detector.{field}", message)
    return {
        role: each for role, each in plan.records[runs[0]].inputs.items() if role in MODEL_ROLES
    }
