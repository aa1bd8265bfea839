"""What a stage's function is given, besides its settings."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, takewhile
from pathlib import Path
from time import monotonic
from typing import Any, Self

from earthadapt.runtime.locations import SCRATCH

SECONDS_BETWEEN_REPORTS = 5.0


class Work(Enum):
    """The parts of a job whose time grows with the number of tiles."""

    FEATURES = auto()
    TRAINING = auto()
    VALIDATION = auto()
    END_OF_EPOCH = auto()  # counts as one tile
    CHOOSING_STEPS = auto()
    TESTING = auto()


@dataclass
class Job:
    """One attempt at making one artifact.

    `output` is a temporary name, which the runner moves into place after a clean finish.
    `scratch` outlives a killed attempt, and is deleted after a successful one.
    """

    label: str
    key: str
    inputs: Mapping[str, Path]
    output: Path
    scratch: Path
    curves: Path
    recipe: Mapping[str, Any] = field(default_factory=dict)
    workers: int = 0
    started: float = field(default_factory=monotonic)
    _last_report: float = field(default_factory=monotonic)

    @classmethod
    def of_command(cls, label: str, inputs: Mapping[str, Path], output: Path = SCRATCH) -> Self:
        """Return a job for a command that calls a stage's function outside the workflow."""
        return cls(label, "", inputs, output, scratch=output.parent, curves=output)

    def staged(self, destination: Path) -> Path:
        """The temporary name for an output that has a stable name, such as a figure."""
        path = self.output.parent / destination
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def say(self, message: str) -> None:
        print(f"[{self.label}] {message}", file=sys.stderr, flush=True)
        self._last_report = monotonic()

    def finished(self, work: Work, tiles: int) -> None:
        """Mark the end of a batch. Only a rehearsal's job, which times them, does anything."""

    def progress(self, done: int, total: int, unit: str, detail: str = "") -> None:
        """Report in whole lines, which stay readable when parallel jobs share a terminal."""
        if done == total or monotonic() - self._last_report >= SECONDS_BETWEEN_REPORTS:
            self.say(f"{unit} {done}/{total} {detail}".rstrip())


def numbered_inputs(inputs: Mapping[str, Path], name: str) -> list[Path]:
    """Return the input of that name, or those that are named `name 0`, `name 1` and so on."""
    roles = (f"{name} {number}" for number in count())
    found = [name] if name in inputs else takewhile(inputs.__contains__, roles)
    return [inputs[role] for role in found]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
