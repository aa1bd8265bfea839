"""What a stage's function is given, besides its settings.

Faults that every other job would meet too, and how they end the whole run.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, takewhile
from pathlib import Path
from threading import Thread
from time import monotonic, sleep
from typing import Any, Self

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.logs import Logger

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

    @property
    def log(self) -> Logger:
        """The logger whose messages begin with this job's label."""
        return Logger(self.label)

    def finished(self, work: Work, tiles: int) -> None:
        """Mark the end of a batch. Only a rehearsal's job, which times them, does anything."""

    def progress(self, done: int, total: int, unit: str, detail: str = "") -> None:
        """Report in whole lines, which stay readable when parallel jobs share a terminal."""
        if done == total or monotonic() - self._last_report >= SECONDS_BETWEEN_REPORTS:
            self.log.info(f"{unit} {done}/{total} {detail}".rstrip())
            self._last_report = monotonic()


def numbered_inputs(inputs: Mapping[str, Path], name: str) -> list[Path]:
    """Return the input of that name, or those that are named `name 0`, `name 1` and so on."""
    roles = (f"{name} {number}" for number in count())
    found = [name] if name in inputs else takewhile(inputs.__contains__, roles)
    return [inputs[role] for role in found]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


# Names a file that holds the message, once there is one. The workflow sets it.
NOTE_VARIABLE = "EARTHADAPT_HALT"
NOTE = SCRATCH / "halted.txt"
POLL_SECONDS = 0.2


class FatalError(UserError):
    """A fault after which the run starts no further job, even with `--keep-going`."""


def announce(halt: FatalError) -> None:
    if (note := os.environ.get(NOTE_VARIABLE)) and not Path(note).exists():
        write_text(Path(note), str(halt))


def raise_if_announced() -> None:
    if (note := os.environ.get(NOTE_VARIABLE)) and Path(note).exists():
        raise FatalError(Path(note).read_text("utf-8"))


class Streak:
    """Failures in a row, over all the jobs of a run: a file with a byte for each."""

    SUFFIX = ".streak"

    def __init__(self) -> None:
        note = os.environ.get(NOTE_VARIABLE)
        self._file, self._own = note and Path(note).with_suffix(self.SUFFIX), 0

    def after(self, failed: bool) -> int:
        self._own = self._own + 1 if failed else 0
        if not self._file:
            return self._own
        with self._file.open("ab" if failed else "wb") as file:
            file.write(b"." if failed else b"")
            return file.tell()


def watch_for_a_halt(stop: Callable[[], None]) -> None:
    NOTE.unlink(missing_ok=True)
    NOTE.with_suffix(Streak.SUFFIX).unlink(missing_ok=True)
    os.environ[NOTE_VARIABLE] = str(NOTE.absolute())
    Thread(target=_wait_for_a_note, args=[stop], daemon=True).start()


def _wait_for_a_note(stop: Callable[[], None]) -> None:
    while not NOTE.exists():
        sleep(POLL_SECONDS)
    stop()
