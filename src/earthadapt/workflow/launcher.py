"""Starting Snakemake on the installed workflow, for `earthadapt run` and for the parts of a map.

This is the only module that imports Snakemake, whose parser of `--config` all commands share.
"""

import errno
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import WORKFLOW

SNAKEMAKE = (sys.executable, "-P", "-m", "snakemake")
CONFIG_FLAGS = ("--config", "-C")


def launch(arguments: Sequence[str]) -> NoReturn:
    """Replace this process by Snakemake, after refusing what it would ignore or crash on."""
    if sum(argument.partition("=")[0] in CONFIG_FLAGS for argument in arguments) > 1:
        raise UserError(
            "--config is given twice, and only the last counts. Put all its entries after one."
        )
    for index, argument in enumerate(arguments):
        if argument in CONFIG_FLAGS:
            _require_distinct_keys(list(takewhile(is_config_entry, arguments[index + 1 :])))
    # In a read-only folder, Snakemake would end in a traceback before it reads the Snakefile.
    if not any(argument.startswith(("-d", "--dir")) for argument in arguments):
        state = Path(".snakemake")
        state.mkdir(exist_ok=True)
        if not os.access(state, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(state))
    os.execv(sys.executable, [*SNAKEMAKE, "-s", str(WORKFLOW / "Snakefile"), *arguments])


def is_config_entry(argument: str) -> bool:
    """Whether it has the form KEY=VALUE, and so is neither an option nor a target."""
    return bool(re.match(r"\w[^=]*=", argument))


def parse_config(entries: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE entries exactly as Snakemake's `--config` does."""
    if not entries:
        return {}
    _require_distinct_keys(entries)
    # The usual entry can only be text, and Snakemake takes long to import.
    if len(entries) == 1 and (match := re.fullmatch(r"study=([\w./-]+\.yaml)", entries[0])):
        return {"study": match[1]}
    from snakemake.cli import parse_config as parse

    try:
        return parse(list(entries))
    except ValueError as error:
        raise UserError(f"--config: {error}") from error


def _require_distinct_keys(entries: Sequence[str]) -> None:
    keys = [entry.partition("=")[0] for entry in dict.fromkeys(entries)]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(
            f"--config: {repeated[0]} is given twice. Give it once, with all its settings."
        )


def find_profile(name: str) -> Path:
    for folder in (Path(name), Path("profiles", name), WORKFLOW / "profiles" / name):
        if folder.is_dir():
            return folder.absolute()
    raise UserError(f"--workflow-profile: there is no folder {name}. Give one, or slurm.")


def run_map_parts(request: Path, parts: int, profile: Path, uses_gpu: bool) -> None:
    """Run `earthadapt map-part` for each part as a Snakemake job, and wait for them all."""
    command = [*SNAKEMAKE, "-s", str(WORKFLOW / "workflow" / "map.smk")]
    command += ["--workflow-profile", str(profile)]
    command += ["--config", f"request={request}", f"parts={parts}"]
    command += [f"python={shlex.quote(sys.executable)}", f"gpus={int(uses_gpu)}"]
    if subprocess.run(command, stdout=sys.stderr.buffer, check=False).returncode:
        raise UserError(
            "some jobs of the map failed, and logs/maps/ says why. The same command goes on with "
            "the chunks that are missing."
        )
