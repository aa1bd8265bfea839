"""What the commands that take a study have in common."""

from typing import Annotated

import typer

from earthadapt.runtime.errors import UserError
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.workflow import launcher
from earthadapt.workflow.planning import recovered_plan

Config = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="The study and changes to it, as for `run`: study=mine.yaml. Several entries "
        "may follow. Without `study`, the entries change atlas. With no entry, the study is "
        "atlas_quick.",
    ),
]


def any_plan_for(config: list[str] | None) -> BasePlan:
    return recovered_plan(launcher.parse_config(config or []))


def plan_for(config: list[str] | None) -> Plan:
    plan = any_plan_for(config)
    if not isinstance(plan, Plan):
        raise UserError(
            f"{plan.grid.file}: this command does not take a study of agents. `earthadapt "
            "status` shows what is left of it."
        )
    return plan


def confirmed(question: str) -> bool:
    try:
        return typer.confirm(question)
    except typer.Abort:
        return False
