"""Starting Snakemake on the installed workflow.

Having a map's chunks predicted by Snakemake jobs, under a profile such as Slurm's.
"""

import errno
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any, NoReturn

from earthadapt.labels.settings import LABEL_SUFFIXES
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import WORKFLOW

# What counts as one more entry, and not as the command's own file.
MORE_ENTRIES = {
    "--config": re.compile(r"\w[^=]*="),
    "--layer": re.compile(
        rf"(?i)(?!-)(.*=|(?!.*({'|'.join(map(re.escape, LABEL_SUFFIXES))})$).*\.)"
    ),
    "--categorical": re.compile(r"\w[\w,-]*$"),
}


def launch(arguments: Sequence[str]) -> NoReturn:
    if sum(each.partition("=")[0] in ("--config", "-C") for each in arguments) > 1:
        raise UserError(
            "--config is given twice, and only the last counts. Put all its entries after one."
        )
    after_config = dropwhile(lambda each: each not in ("--config", "-C"), arguments)
    _require_distinct_keys([*takewhile(MORE_ENTRIES["--config"].match, list(after_config)[1:])])
    # Snakemake would end in a traceback, before it reads the Snakefile.
    if not any(each.startswith(("-d", "--dir")) for each in arguments):
        state = Path(".snakemake")
        state.mkdir(exist_ok=True)
        if not os.access(state, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(state))
    snakefile = str(WORKFLOW / "Snakefile")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "snakemake", "-s", snakefile, *arguments])


def with_each_entry_flagged(arguments: Sequence[str]) -> list[str]:
    """Repeat the flag before each further entry. Snakemake takes several after one `--config`."""
    flagged: list[str] = []
    for argument in arguments:
        flag = flagged[-2] if len(flagged) > 1 else ""
        if flag in MORE_ENTRIES and MORE_ENTRIES[flag].match(argument):
            flagged.append(flag)
        flagged.append(argument)
    return flagged


def parse_config(entries: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE entries, read exactly as Snakemake's `--config` reads them."""
    if not entries:
        return {}
    _require_distinct_keys(entries)
    from snakemake.cli import parse_config as parse

    try:
        return parse(list(entries))
    except ValueError as error:
        raise UserError(f"--config: {error}") from error


def _require_distinct_keys(entries: Sequence[str]) -> None:
    keys = [entry.partition("=")[0] for entry in dict.fromkeys(entries)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UserError(
            f"--config: {twice[0]} is given twice. Give it once, with all its settings."
        )


def profile_folder(name: str) -> Path:
    for folder in (Path(name), Path("profiles", name), WORKFLOW / "profiles" / name):
        if folder.is_dir():
            return folder.absolute()
    raise UserError(f"--workflow-profile: there is no folder {name}. Give one, or slurm.")


def run_parts(request: Path, parts: int, profile: Path, uses_gpu: bool) -> None:
    """Run `earthadapt map-part` for each part, and wait for them all."""
    config = {
        "request": request,
        "parts": parts,
        "python": shlex.quote(sys.executable),
        "gpus": int(uses_gpu),
    }
    snakemake = [sys.executable, "-P", "-m", "snakemake", "-s", WORKFLOW / "workflow" / "map.smk"]
    entries = [f"{name}={value}" for name, value in config.items()]
    command = [*snakemake, "--workflow-profile", profile, "--config", *entries]
    if subprocess.run(list(map(str, command)), stdout=sys.stderr.buffer, check=False).returncode:
        raise UserError(
            "some jobs of the map failed, and logs/maps/ says why. The same command goes on with "
            "the chunks that are missing."
        )
