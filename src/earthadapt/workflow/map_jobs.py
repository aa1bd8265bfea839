"""Having a map's chunks predicted by Snakemake jobs, under a profile such as Slurm's."""

import shlex
import subprocess
import sys
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import WORKFLOW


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
