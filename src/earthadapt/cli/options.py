"""Commands that refuse an option which is given twice, where the parser would keep the last.

What the commands that take a study have in common.
"""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from earthadapt.runtime.errors import UserError
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.workflow import launcher
from earthadapt.workflow.planning import recovered_plan


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, order = self.make_parser(ctx).parse_args(list(args))
        for option in dict.fromkeys(order):
            if order.count(option) > 1 and not (
                option.multiple or getattr(option, "is_flag", False)
            ):
                raise UserError(
                    f"{option.opts[0]} is given twice, and takes one value. Give it once."
                )
        return super().parse_args(ctx, args)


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
