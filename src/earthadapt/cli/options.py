"""What the commands share: how their options are parsed, and the plan that `--config` names."""

import re
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from earthadapt.labels.settings import LABEL_SUFFIXES
from earthadapt.runtime.errors import UserError
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.workflow import launcher
from earthadapt.workflow.planning import plan_and_recover

Config = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="The study and changes to it, as for `run`: study=mine.yaml. Several entries "
        "may follow. Without `study`, the entries change atlas. With no entry, the study is "
        "atlas_quick.",
    ),
]


class StrictCommand(TyperCommand):
    """A command that refuses a repeated single-value option, where Typer would keep the last.

    It also reads `--config a=1 b=2` as `--config a=1 --config b=2`, and `--layer` and
    `--categorical` likewise, since a Typer option cannot take any number of values.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            if len(expanded) > 1 and _is_further_value(expanded[-2], argument):
                expanded.append(expanded[-2])
            expanded.append(argument)
        _, _, options = self.make_parser(ctx).parse_args(list(expanded))
        for option in dict.fromkeys(options):
            may_repeat = option.multiple or getattr(option, "is_flag", False)
            if options.count(option) > 1 and not may_repeat:
                flag = option.opts[0]
                raise UserError(f"{flag} is given twice, and takes one value. Give it once.")
        return super().parse_args(ctx, expanded)


def _is_further_value(flag: str, argument: str) -> bool:
    """Whether an argument after `flag VALUE` is one more value, and not the command's own file."""
    if flag == "--config":
        return launcher.is_config_entry(argument)
    if flag == "--layer" and not argument.startswith("-"):
        is_raster = "." in argument and not argument.lower().endswith(tuple(LABEL_SUFFIXES))
        return "=" in argument or is_raster
    return flag == "--categorical" and bool(re.fullmatch(r"\w[\w,-]*", argument))


def load_any_plan(config: list[str] | None) -> BasePlan:
    """Return the plan of the study that `--config` names, which may be a study of agents."""
    return plan_and_recover(launcher.parse_config(config or []))


def load_plan(config: list[str] | None) -> Plan:
    plan = load_any_plan(config)
    if not isinstance(plan, Plan):
        raise UserError(
            f"{plan.grid.file}: this command does not take a study of agents. `earthadapt "
            "status` shows what is left of it."
        )
    return plan


def confirm(question: str) -> bool:
    """Ask for a yes or no. A closed or interrupted input counts as no."""
    try:
        return typer.confirm(question)
    except typer.Abort:
        return False
