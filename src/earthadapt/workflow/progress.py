"""One progress display for a run on a terminal, in place of the lines of every job."""

import atexit
import os
import re
import sys
from pathlib import Path
from threading import Event, Thread
from time import monotonic
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.job import duration
from earthadapt.runtime.locations import LOGS
from earthadapt.storage.estimates import EtaEstimator
from earthadapt.study.plan import BasePlan
from earthadapt.workflow.jobs import label_of, last_words

RUN_LOG = LOGS / "run.log"
STANDARD_ERROR = 2
SECONDS_BETWEEN_LOOKS = 0.5
MOST_JOBS_SHOWN = 8
JOB_LINE = re.compile(r"(?:\[(?P<label>.*?)\] )?(?P<message>.*)")
WORTH_KEEPING = ("note: ", "warning: ")


def is_wanted(workflow: Any) -> bool:
    """Whether someone watches a run on this machine, and has not asked for Snakemake's details."""
    output = workflow.output_settings
    is_terminal = sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal
    return is_terminal and workflow.local_exec and not (output.verbose or output.printshellcmds)


class ProgressDisplay:
    """Shows how far a run is. What Snakemake and the jobs say goes to `RUN_LOG` from now on.

    Their notes, warnings and failures are also printed, above the display.
    """

    def __init__(self, plan: BasePlan, workflow: Any) -> None:
        self._name, self._workflow = plan.grid.study.name, workflow
        self._waiting: dict[Any, Artifact] = {
            job: plan.find(Path(job.output.artifact))
            for job in workflow.dag.needrun_jobs()
            if job.output
        }
        self._total, self._pace = len(self._waiting), EtaEstimator(plan)
        self._began, self._busy_seconds = monotonic(), 0.0
        self._running_since: dict[Any, float] = {}
        self._latest_words: dict[str, str] = {}  # by a job's label
        self._printed: set[str] = set()
        self._failures = 0
        self._console = Console(file=_divert_standard_error(), highlight=False, markup=False)
        self._log = RUN_LOG.open("rb")
        self._unfinished_line = b""
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._live.start()
        self._stopping = Event()
        self._watcher = Thread(target=self._watch, daemon=True)
        self._watcher.start()
        atexit.register(self.stop, succeeded=False)

    def stop(self, succeeded: bool) -> None:
        """Replace the display with one line."""
        atexit.unregister(self.stop)
        self._stopping.set()
        self._watcher.join()
        self._look()
        self._live.stop()
        done = self._total - len(self._waiting) - self._failures
        outcome = "finished" if succeeded else "stopped after"
        self._print(
            f"{self._name}: {outcome} {done:,} of {self._total:,} jobs in "
            f"{duration(monotonic() - self._began)}. The details are in {RUN_LOG}."
        )

    def _watch(self) -> None:
        while not self._stopping.wait(SECONDS_BETWEEN_LOOKS):
            self._look()
            self._live.update(self._picture(), refresh=True)

    def _look(self) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + self._log.read()).split(b"\n")
        for line in lines:
            self._read(line.decode(errors="replace"))
        scheduler, now = self._workflow.scheduler, monotonic()
        for job, artifact in list(self._waiting.items()):
            if job in scheduler.failed:
                self._failures += 1
                self._print(f"failed: {artifact.log}\n  {last_words(artifact.log)}")
            elif self._workflow.dag.finished(job):
                seconds = now - self._running_since.get(job, now)
                self._pace.note(artifact, seconds)
                self._busy_seconds += seconds
            else:
                if job in scheduler.running:
                    self._running_since.setdefault(job, now)
                continue
            del self._waiting[job]
            self._running_since.pop(job, None)

    def _read(self, line: str) -> None:
        parts = JOB_LINE.match(line)
        assert parts is not None
        label, message = parts["label"], parts["message"]
        if label:
            self._latest_words[label] = message
        if message.startswith(WORTH_KEEPING) and line not in self._printed:
            self._printed.add(line)
            self._print(line)

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def _picture(self) -> Group:
        done = self._total - len(self._waiting)
        elapsed, left = duration(monotonic() - self._began), self._seconds_left()
        outlook = "time left not known yet" if left is None else f"about {duration(left)} left"
        heading = Table.grid(padding=(0, 1))
        heading.add_row(
            Text(self._name, style="bold"),
            ProgressBar(self._total, done, width=20),
            f"{done:,}/{self._total:,} jobs, {elapsed}, {outlook}",
        )
        labels = [label_of(self._waiting[job]) for job in self._running_since][:MOST_JOBS_SHOWN]
        lines = (f"  {label}  {self._latest_words.get(label, '')}" for label in labels)
        return Group(heading, *(Text(x, "dim", no_wrap=True, overflow="ellipsis") for x in lines))

    def _seconds_left(self) -> float | None:
        """Estimate from the finished jobs, once most of the others are like one of them."""
        expected = {job: self._pace.rough_seconds_of(each) for job, each in self._waiting.items()}
        if list(expected.values()).count(None) * 2 >= len(expected):
            return None
        now = monotonic()
        spent = {job: now - since for job, since in self._running_since.items()}
        work = sum(max((each or 0) - spent.get(job, 0), 0) for job, each in expected.items())
        jobs_at_once = (self._busy_seconds + sum(spent.values())) / (now - self._began)
        return work / max(jobs_at_once, 1)


def _divert_standard_error() -> TextIO:
    """Send what Snakemake and its children write to the log, and return the terminal."""
    sys.stderr.flush()
    terminal = os.fdopen(os.dup(STANDARD_ERROR), "w", buffering=1, errors="backslashreplace")
    LOGS.mkdir(exist_ok=True)
    with RUN_LOG.open("wb") as log:
        os.dup2(log.fileno(), STANDARD_ERROR)
    sys.stderr = terminal  # Snakemake's logger keeps the stream that it had
    return terminal
