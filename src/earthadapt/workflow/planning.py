"""From Snakemake's `--config` values to the plan of a study, of either kind."""

from collections.abc import Mapping
from typing import Any

from earthadapt.runtime.importing import load
from earthadapt.study.loading import is_about_agents, load_grid
from earthadapt.study.machine import link_folders
from earthadapt.study.plan import BasePlan, Plan

AGENT_PLAN = "earthadapt.agents.study.plan:AgentPlan"


def any_plan(config: Mapping[str, Any]) -> BasePlan:
    """Plan a study. The optional part is loaded by name, for its own studies only."""
    if is_about_agents(config):
        plan: BasePlan = load(AGENT_PLAN)(config)
        link_folders(plan.grid.study.machine)
        return plan
    grid = load_grid(config)
    link_folders(grid.study.machine)
    return Plan(grid)
