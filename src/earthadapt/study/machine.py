"""Settings of the machine, which change no result or key, and the links to moved folders."""

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DATA, DOWNLOADS, SCRATCH
from earthadapt.runtime.settings import Settings
from earthadapt.sources.earth_engine.connection import Connection

RUNS_ON_A_GPU = 2


class Machine(Settings):
    """The folders, processes and connections of the machine. None of these changes an artifact's
    key."""

    data_folder: Path | None = None
    """Another place for `data/`, which becomes a link to it. The link stays for other studies. If
    `data/` holds files already, it is refused: move them first. `dvc cache dir --local PATH` moves
    DVC's copy."""
    downloads_folder: Path | None = None
    """Another place for `downloads/`, under the same rules as `data_folder`."""
    scratch_folder: Path | None = None
    """Another place for `scratch/`, under the same rules as `data_folder`."""
    parallel_runs: PositiveInt | None = None
    """The most runs at once on this machine. By default it is 2 where there is a GPU, since all use
    the first one, and otherwise one for each core. They share out the cores. The study `paper` sets
    1."""
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """How many further processes read each run's training batches. With 0, the run reads them
    itself. The study `paper` sets 4."""
    checkpoints: Literal["keep", "keep_joint", "drop"] = "keep"
    """`drop` deletes the checkpoints of `ft` and `jt` once the run has scored them. `keep_joint`
    keeps those of `jt`, so that a new adaptation method needs no training. Another study's
    checkpoints are spared. `earthadapt prune` deletes those that were scored earlier."""
    earth_engine: Connection = Connection()
    """The connection to Earth Engine."""

    @cached_property
    def runs_at_once(self) -> int | None:
        """The most runs at once, or None for one on each core."""
        return self.parallel_runs or (RUNS_ON_A_GPU if _has_a_gpu() else None)

    @property
    def moved_folders(self) -> dict[Path, Path]:
        targets = (self.data_folder, self.downloads_folder, self.scratch_folder)
        pairs = zip((DATA, DOWNLOADS, SCRATCH), targets, strict=True)
        return {usual: target for usual, target in pairs if target}


def _has_a_gpu() -> bool:
    """Whether jobs can see a GPU, judged by the driver's tool, since planning imports no torch."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if is_hidden or not shutil.which("nvidia-smi"):
        return False
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, check=False)
    return listed.stdout.startswith(b"GPU ")


def link_folders(machine: Machine) -> None:
    for usual, target in machine.moved_folders.items():
        try:
            _link(usual, target.resolve())
        except OSError as error:
            raise UserError(f"machine.{usual}_folder: cannot use {target}: {error}.") from error


def _link(usual: Path, target: Path) -> None:
    if usual.resolve() == target:
        target.mkdir(parents=True, exist_ok=True)
        return
    if usual.is_symlink() or (usual.exists() and any(usual.iterdir())):
        raise UserError(
            f"machine.{usual}_folder: {usual}/ is in use already, at {usual.resolve()}. Move what "
            f"it holds to {target}, remove {usual}, and run again."
        )
    if target.is_relative_to(usual.resolve()):
        raise UserError(f"machine.{usual}_folder: {target} lies inside {usual}/. Choose another.")
    target.mkdir(parents=True, exist_ok=True)
    if usual.exists():
        usual.rmdir()
    usual.symlink_to(target, target_is_directory=True)
