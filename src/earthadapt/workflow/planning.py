"""From Snakemake's `--config` values to the plan of a study, or of an agent study.

Commands and the Snakefile call `plan_and_recover`, which also puts the folder in order. Jobs call
`plan_study`, which only plans.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.locations import PAPER, RESULTS
from earthadapt.storage.migration import migrate
from earthadapt.storage.recovery import guard_user_files
from earthadapt.storage.references import require_own_name
from earthadapt.storage.tracking import recover
from earthadapt.study.loading import is_agent_study, load_grid
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.study.schema import link_folders

AGENT_PLAN = "earthadapt.agents.study.plan:AgentPlan"


def plan_and_recover(config: Mapping[str, Any]) -> BasePlan:
    """Plan a study, restore what DVC has deleted from data/, and migrate an old folder."""
    # The study comes first, since it may say that data/ has been moved.
    try:
        plan = plan_study(config)
    except UserError:  # it may read the user's files under data/
        guard_user_files()
        plan = plan_study(config)
    require_own_name(plan.grid)
    _require_no_output_as_input(plan)
    guard_user_files()
    recover()
    migrate(plan)
    return plan


def plan_study(config: Mapping[str, Any]) -> BasePlan:
    """Plan a study. The agents' package is imported only for an agent study."""
    if is_agent_study(config):
        plan: BasePlan = load(AGENT_PLAN)(config)
        link_folders(plan.grid.study.machine)
        return plan
    grid = load_grid(config)
    link_folders(grid.study.machine)
    return Plan(grid)


def _require_no_output_as_input(plan: BasePlan) -> None:
    """Refuse a study that reads a file which its own report would replace."""
    folders = [(folder / plan.grid.study.name).resolve() for folder in (RESULTS, PAPER)]
    for path in plan.named_paths:
        if any(map(path.resolve().is_relative_to, folders)):
            outputs = [*plan.scores.exports, *plan.report.exports]
            if path.resolve() in map(Path.resolve, outputs):
                raise UserError(
                    f"{plan.grid.file}: it reads {path}, which it also writes. Copy that file to "
                    "another folder, and name the copy."
                )
