"""Faults that every other job would meet too, and how they end the whole run."""

import os
from collections.abc import Callable
from pathlib import Path
from threading import Thread
from time import sleep

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.locations import SCRATCH

# Names a file that holds the message, once there is one. The workflow sets it.
NOTE_VARIABLE = "EARTHADAPT_HALT"
NOTE = SCRATCH / "halted.txt"
POLL_SECONDS = 0.2


class Halt(UserError):
    """A fault after which the run starts no further job, even with `--keep-going`."""


def announce(halt: Halt) -> None:
    if (note := os.environ.get(NOTE_VARIABLE)) and not Path(note).exists():
        write_text(Path(note), str(halt))


def raise_if_announced() -> None:
    if (note := os.environ.get(NOTE_VARIABLE)) and Path(note).exists():
        raise Halt(Path(note).read_text("utf-8"))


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
