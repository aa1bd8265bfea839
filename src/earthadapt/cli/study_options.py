"""What the commands that take a study have in common."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from earthadapt.cli import launcher
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.storage.claims import require_own_name
from earthadapt.storage.folders import link_folders
from earthadapt.study.loading import is_about_agents, load_grid
from earthadapt.study.plan import BasePlan, Plan

Config = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="As for `run`, such as study=mine.yaml."),
]


def any_plan(config: Mapping[str, Any]) -> BasePlan:
    """The optional part is named, and loaded for its own studies only."""
    if is_about_agents(config):
        plan: BasePlan = load("earthadapt.agents.study.plan:AgentPlan")(config)
        link_folders(plan.grid.study.machine)
        return plan
    grid = load_grid(config)
    link_folders(grid.study.machine)
    return Plan(grid)


def any_plan_for(config: list[str] | None) -> BasePlan:
    plan = any_plan(launcher.parse_config(config or []))
    require_own_name(plan.grid)
    return plan


def plan_for(config: list[str] | None) -> Plan:
    plan = any_plan_for(config)
    if not isinstance(plan, Plan):
        raise UserError(
            f"{plan.grid.file}: this command does not take a study of agents. `earthadapt run "
            "--dry-run` shows what is left of it."
        )
    return plan


def confirmed(question: str) -> bool:
    try:
        return typer.confirm(question)
    except typer.Abort:
        return False
