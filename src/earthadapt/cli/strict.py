"""Commands that refuse an option which is given twice, where the parser would keep the last."""

from typing import Any

from typer.core import TyperCommand

from earthadapt.runtime.errors import UserError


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
