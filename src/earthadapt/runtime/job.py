"""The `Job` that every stage's function receives, and the way in which one job stops a whole run.

Jobs are separate processes. One that meets a `FatalError` writes its message to a file, which
Snakemake's process and the other jobs watch.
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
# The workflow sets this variable to the file that is to hold the message of a fatal error.
FATAL_FILE_VARIABLE = "EARTHADAPT_HALT"
FATAL_FILE = SCRATCH / "halted.txt"
POLL_SECONDS = 0.2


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

    `inputs` holds the input files by role. The function writes to `output`, a temporary name that
    the runner moves into place afterwards. `scratch` survives a killed attempt, so that the next
    can resume, and is deleted after a successful one. `curves` is where training logs its losses.
    """

    label: str
    key: str
    inputs: Mapping[str, Path]
    output: Path
    scratch: Path
    curves: Path
    recipe: Mapping[str, Any] = field(default_factory=dict)
    workers: int = 0
    logger: Any = None  # the settings of TensorBoard or Weights & Biases
    started: float = field(default_factory=monotonic)
    _last_report: float = field(default_factory=monotonic)

    @classmethod
    def of_command(cls, label: str, inputs: Mapping[str, Path], output: Path = SCRATCH) -> Self:
        """Return a job for a command that calls a stage's function outside the workflow."""
        return cls(label, "", inputs, output, scratch=output.parent, curves=output)

    def staged(self, destination: Path) -> Path:
        """Return the temporary path for an output that has a fixed name, such as a figure."""
        path = self.output.parent / destination
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    @property
    def log(self) -> Logger:
        """The logger whose messages begin with this job's label."""
        return Logger(self.label)

    def finished(self, work: Work, tiles: int) -> None:
        """Mark the end of a batch. `earthadapt rehearse` overrides this, to time the batches."""

    def progress(self, done: int, total: int, unit: str, detail: str = "") -> None:
        """Log the progress every few seconds, and at the end."""
        if done == total or monotonic() - self._last_report >= SECONDS_BETWEEN_REPORTS:
            self.log.info(f"{unit} {done}/{total} {detail}".rstrip())
            self._last_report = monotonic()


def numbered_inputs(inputs: Mapping[str, Path], name: str) -> list[Path]:
    """Return the input of that name, or those that are named `name 0`, `name 1` and so on."""
    roles = (f"{name} {number}" for number in count())
    found = [name] if name in inputs else takewhile(inputs.__contains__, roles)
    return [inputs[role] for role in found]


def format_duration(seconds: float) -> str:
    """Return a time as text, in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


class FatalError(UserError):
    """An error that every job would meet. The run starts no more, even with `--keep-going`."""


def announce_fatal_error(error: FatalError) -> None:
    """Tell the rest of the run about a fatal error, unless another job already has."""
    if (file_name := os.environ.get(FATAL_FILE_VARIABLE)) and not Path(file_name).exists():
        write_text(Path(file_name), str(error))


def raise_fatal_error() -> None:
    """Raise the fatal error that any job of this run has met."""
    if (file_name := os.environ.get(FATAL_FILE_VARIABLE)) and Path(file_name).exists():
        raise FatalError(Path(file_name).read_text("utf-8"))


class FailureStreak:
    """Counts consecutive failures over all the jobs of a run, in a file with a byte for each."""

    SUFFIX = ".streak"

    def __init__(self) -> None:
        file_name = os.environ.get(FATAL_FILE_VARIABLE)
        self._file = Path(file_name).with_suffix(self.SUFFIX) if file_name else None
        self._own_count = 0  # outside a workflow run, there is no file

    def after(self, failed: bool) -> int:
        """Record one outcome, and return the number of consecutive failures."""
        self._own_count = self._own_count + 1 if failed else 0
        if not self._file:
            return self._own_count
        with self._file.open("ab" if failed else "wb") as file:
            file.write(b"." if failed else b"")
            return file.tell()


def watch_for_fatal_error(stop: Callable[[], None]) -> None:
    """Start a thread that calls `stop` once a job announces a fatal error."""
    FATAL_FILE.unlink(missing_ok=True)
    FATAL_FILE.with_suffix(FailureStreak.SUFFIX).unlink(missing_ok=True)
    os.environ[FATAL_FILE_VARIABLE] = str(FATAL_FILE.absolute())
    Thread(target=_wait_for_fatal_error, args=[stop], daemon=True).start()


def _wait_for_fatal_error(stop: Callable[[], None]) -> None:
    while not FATAL_FILE.exists():
        sleep(POLL_SECONDS)
    stop()
