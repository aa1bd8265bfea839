"""Settings of the machine, which change no result or key, and the links to moved folders."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DATA, DOWNLOADS, SCRATCH
from earthadapt.runtime.settings import Settings
from earthadapt.sources.earth_engine.connection import Connection


class Machine(Settings):
    data_folder: Path | None = None
    downloads_folder: Path | None = None
    scratch_folder: Path | None = None
    parallel_runs: PositiveInt | None = None
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    checkpoints: Literal["keep", "keep_joint", "drop"] = "keep"
    earth_engine: Connection = Connection()

    @property
    def moved_folders(self) -> dict[Path, Path]:
        targets = (self.data_folder, self.downloads_folder, self.scratch_folder)
        pairs = zip((DATA, DOWNLOADS, SCRATCH), targets, strict=True)
        return {usual: target for usual, target in pairs if target}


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
