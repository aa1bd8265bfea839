"""Starting Snakemake on the installed workflow."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from earthadapt.runtime.errors import UserError
from earthadapt.study.locations import WORKFLOW


def launch(arguments: Sequence[str]) -> NoReturn:
    snakefile = str(WORKFLOW / "Snakefile")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "snakemake", "-s", snakefile, *arguments])


def with_each_entry_flagged(arguments: Sequence[str]) -> list[str]:
    """Snakemake takes several entries after one `--config`, and so should every command."""
    flagged: list[str] = []
    for argument in arguments:
        if flagged[-2:-1] == ["--config"] and not argument.startswith("-"):
            flagged.append("--config")
        flagged.append(argument)
    return flagged


def parse_config(entries: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE entries, read exactly as Snakemake's `--config` reads them."""
    if not entries:
        return {}
    from snakemake.cli import parse_config as parse

    try:
        return parse(list(entries))
    except ValueError as error:
        raise UserError(f"--config: {error}") from error
