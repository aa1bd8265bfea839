"""The progress display of a run on a terminal.

It follows the jobs through the events that Snakemake logs. What Snakemake and the jobs write goes
to logs/run.log, and only notes, warnings and failures are also printed above the display.
"""

import atexit
import logging
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from threading import Event, Thread
from time import monotonic
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from earthadapt.keys.artifact import Artifact, missing_inline
from earthadapt.runtime.job import format_duration
from earthadapt.runtime.locations import LOGS
from earthadapt.storage.estimates import EtaEstimator
from earthadapt.study.plan import BasePlan
from earthadapt.workflow.jobs import failure_message, label_of

RUN_LOG = LOGS / "run.log"
STANDARD_ERROR = 2
SECONDS_BETWEEN_REFRESHES = 0.5
MAX_JOBS_SHOWN = 8
LABELLED_LINE = re.compile(r"\[(?P<label>.*?)\] (?P<message>.*)")
PRINTED_PREFIXES = ("note: ", "warning: ")


def is_wanted(workflow: Any) -> bool:
    """Whether someone watches a run on this machine, and has not asked for Snakemake's details."""
    output = workflow.output_settings
    is_terminal = sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal
    return is_terminal and workflow.local_exec and not (output.verbose or output.printshellcmds)


class ProgressDisplay(logging.Handler):
    """A handler of Snakemake's log that shows the run's progress and its running jobs."""

    def __init__(self, plan: BasePlan, workflow: Any) -> None:
        super().__init__()
        self._name = plan.grid.study.name
        self._unfinished: dict[int, Artifact] = {
            job.jobid: plan.find(Path(job.output.artifact))
            for job in workflow.dag.needrun_jobs()
            if job.output
        }
        self._parts = {job: _parts_of(artifact) for job, artifact in self._unfinished.items()}
        self._total = len(self._unfinished)
        self._succeeded = 0
        self._estimator = EtaEstimator(plan)
        self._start_time = monotonic()
        self._busy_seconds = 0.0  # of the finished jobs
        self._running_since: dict[int, float] = {}
        self._last_messages: dict[str, str] = {}  # by a job's label
        self._printed: set[str] = set()
        self._console = Console(file=_divert_standard_error(), highlight=False, markup=False)
        self._log = RUN_LOG.open("rb")
        self._partial_line = b""
        self._stopping = Event()
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._live.start()
        self._refresher = Thread(target=self._refresh, daemon=True)
        self._refresher.start()
        logging.getLogger("snakemake.logging").addHandler(self)
        atexit.register(self.stop, succeeded=False)

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        job = getattr(record, "jobid", getattr(record, "job_id", -1))
        if job not in self._unfinished:
            return
        if event == "job_info":
            self._running_since[job] = monotonic()
        elif event in ("job_finished", "job_error"):
            artifact = self._unfinished.pop(job)
            seconds = monotonic() - self._running_since.pop(job, monotonic())
            if event == "job_error":
                self._print(f"failed: {artifact.log}\n  {failure_message(artifact.log)}")
                return
            self._succeeded += 1
            self._busy_seconds += seconds
            for part in self._parts[job]:
                self._estimator.note(part, seconds / len(self._parts[job]))

    def stop(self, succeeded: bool) -> None:
        """Replace the display with one line."""
        atexit.unregister(self.stop)
        self._stopping.set()
        self._refresher.join()
        self._read_log()
        self._live.stop()
        outcome = "finished" if succeeded else "stopped after"
        self._print(
            f"{self._name}: {outcome} {self._succeeded:,} of {self._total:,} jobs in "
            f"{format_duration(monotonic() - self._start_time)}. The details are in {RUN_LOG}."
        )

    def _refresh(self) -> None:
        while not self._stopping.wait(SECONDS_BETWEEN_REFRESHES):
            with self.lock or nullcontext():  # `emit` runs under it
                self._read_log()
                self._live.update(self._render(), refresh=True)

    def _read_log(self) -> None:
        """Keep each job's last message, and print the new notes and warnings."""
        *lines, self._partial_line = (self._partial_line + self._log.read()).split(b"\n")
        for raw_line in lines:
            line = message = raw_line.decode(errors="replace")
            if labelled := LABELLED_LINE.match(line):
                message = self._last_messages[labelled["label"]] = labelled["message"]
            if message.startswith(PRINTED_PREFIXES) and line not in self._printed:
                self._printed.add(line)
                self._print(line)

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def _render(self) -> Group:
        done = self._total - len(self._unfinished)
        elapsed = format_duration(monotonic() - self._start_time)
        outlook = "time left not known yet"
        if (left := self._seconds_left()) is not None:
            outlook = f"about {format_duration(left)} left"
        heading = Table.grid(padding=(0, 1))
        heading.add_row(
            Text(self._name, style="bold"),
            ProgressBar(self._total, done, width=20),
            f"{done:,}/{self._total:,} jobs, {elapsed}, {outlook}",
        )
        labels = [label_of(self._unfinished[job]) for job in self._running_since][:MAX_JOBS_SHOWN]
        lines = (f"  {label}  {self._last_messages.get(label, '')}" for label in labels)
        rows = (Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines)
        return Group(heading, *rows)

    def _seconds_left(self) -> float | None:
        """Return the time left, or None until more than half of the jobs have an estimate."""
        expected = {job: self._seconds_of(self._parts[job]) for job in self._unfinished}
        if list(expected.values()).count(None) * 2 >= len(expected):
            return None
        now = monotonic()
        spent = {job: now - since for job, since in self._running_since.items()}
        work = sum(max((seconds or 0) - spent.get(job, 0), 0) for job, seconds in expected.items())
        jobs_at_once = (self._busy_seconds + sum(spent.values())) / (now - self._start_time)
        return work / max(jobs_at_once, 1)

    def _seconds_of(self, parts: list[Artifact]) -> float | None:
        estimates = list(map(self._estimator.rough_seconds_of, parts))
        return None if None in estimates else sum(filter(None, estimates))


def _parts_of(artifact: Artifact) -> list[Artifact]:
    """Return the artifact, and those of its folds that its job makes too."""
    return [artifact, *(a for a in missing_inline(artifact) if a.stage is artifact.stage)]


def _divert_standard_error() -> TextIO:
    """Send what Snakemake and its children write to the log, and return the terminal."""
    sys.stderr.flush()
    terminal = os.fdopen(os.dup(STANDARD_ERROR), "w", buffering=1, errors="backslashreplace")
    LOGS.mkdir(exist_ok=True)
    with RUN_LOG.open("wb") as log:
        os.dup2(log.fileno(), STANDARD_ERROR)
    sys.stderr = terminal  # Snakemake's logger keeps the stream that it had
    return terminal
