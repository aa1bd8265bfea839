"""Keeping the large folders elsewhere. They are linked, so that no path or key changes."""

from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.study.machine import Machine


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
