"""What `earthadapt status` prints: each run's state, and the time and disk still needed.

A run is named by its folder. An agent's run is all its episodes on one view or benchmark.
"""

import shutil
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

from filelock import Timeout
from rich.console import Console
from rich.table import Column, Table

from earthadapt.keys.artifact import Artifact, missing_artifacts
from earthadapt.runtime.job import format_duration
from earthadapt.runtime.locations import DATA
from earthadapt.storage.estimates import format_bytes, space_to_finish, time_to_finish
from earthadapt.storage.reasons import GONE, NEW, Reasons
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.workflow.jobs import failure_message, lock_of, scratch_of

STATES = DONE, RUNNING, WAITING, FAILED = "done", "running", "waiting", "failed"
MAX_NAMED_RUNS = 3


def print_status(plan: BasePlan, every_run: bool) -> None:
    """Print the study's status, with a line for each run if `every_run` is set."""
    state_of = cache(_state)
    records = {record.name: record for record in plan.evaluations}
    states: dict[str, str] = {}
    logs: dict[str, Path] = {}
    failures: dict[Path, list[str]] = defaultdict(list)  # the runs that each failed job blocks
    for run, record in records.items():
        missing = missing_artifacts([record])
        failed = [job for job in missing if state_of(job) == FAILED]
        # A run that waits for a download, or for another run's checkpoint, is not running.
        running = [job for job in missing if job.name == run and state_of(job) == RUNNING]
        if failed:
            states[run], logs[run] = FAILED, failed[0].log
            failures[logs[run]].append(run)
        elif running:
            states[run], logs[run] = RUNNING, running[0].log
        else:
            states[run], logs[run] = WAITING if missing else DONE, record.log
    _print_counts(plan.grid.study.name, states)
    why = {}
    if isinstance(plan, Plan):
        reasons = Reasons(plan)
        why = {run: reasons.of(records[run]) for run in states if states[run] == WAITING}
    for run in states if every_run else ():
        log = f"  {logs[run]}" if logs[run].exists() else ""
        because = f"  ({'; '.join(why[run])})" if why.get(run, [NEW]) != [NEW] else ""
        print(f"{states[run]:8} {run}{log}{because}")
    for job in missing_artifacts([*plan.report_inputs, plan.report]):
        if state_of(job) == FAILED:
            failures.setdefault(job.log, [])
        elif state_of(job) == RUNNING:
            print(f"in progress: {job.log}")
    _print_reasons(why)
    _print_failures(failures)
    print()
    if isinstance(plan, Plan):
        print(f"Time still needed: {_describe_time(plan)}.")
    free = shutil.disk_usage(DATA if DATA.exists() else Path()).free
    print(f"Disk still needed: {_describe_disk(plan)}. Free for {DATA}/: {format_bytes(free)}.")


def _state(artifact: Artifact) -> str:
    """Return the state of a missing artifact. Its job has failed if it left unlocked scratch."""
    if not scratch_of(artifact).exists():
        return WAITING
    try:
        with lock_of(artifact).acquire(blocking=False):
            return FAILED
    except Timeout:
        return RUNNING
    except OSError:  # without the right to write, the lock can still be tried through a reader
        return RUNNING if _is_locked(Path(lock_of(artifact).lock_file)) else FAILED


def _is_locked(lock: Path) -> bool:
    import fcntl

    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _print_counts(study: str, states: dict[str, str]) -> None:
    totals = Counter(states.values())
    summary = ", ".join(f"{totals[state]:,} {state}" for state in STATES)
    print(f"{study}: {len(states):,} runs: {summary}\n")
    by_task: dict[str, Counter[str]] = defaultdict(Counter)
    for run, state in states.items():
        by_task[run.partition("/")[0]][state] += 1
    columns = (Column(state, justify="right") for state in STATES)
    table = Table("task", *columns, box=None, pad_edge=False)
    for task, counts in by_task.items():
        table.add_row(task, *(f"{counts[state]:,}" for state in STATES))
    Console(highlight=False).print(table)


def _print_reasons(why: dict[str, list[str]]) -> None:
    counts = Counter(reason for reasons in why.values() for reason in reasons)
    if counts.keys() - {NEW}:
        print("\nWhy runs are waiting:")
        for reason, count in counts.items():
            print(f"{count:>7,}  {reason}")
    if counts.keys() - {NEW, GONE}:
        print("A run whose code, settings and input values turn out the same is not trained again.")


def _print_failures(failures: dict[Path, list[str]]) -> None:
    for log, runs in failures.items():
        named = ", ".join(runs[:MAX_NAMED_RUNS]) or "a part of the report"
        more = f" and {len(runs) - MAX_NAMED_RUNS:,} more" if len(runs) > MAX_NAMED_RUNS else ""
        print(f"\nfailed: {named}{more}\n  log: {log}\n  {failure_message(log)}")


def _describe_time(plan: Plan) -> str:
    seconds, unknown = time_to_finish(plan)
    if not seconds:
        return "not known yet. `earthadapt rehearse` estimates it" if unknown else "none"
    rest = f", and {unknown:,} jobs that no finished one is like" if unknown else ""
    return f"about {format_duration(seconds)} with one job at a time{rest}"


def _describe_disk(plan: BasePlan) -> str:
    needs, unknown = space_to_finish(plan)
    sizes = ", ".join(f"{format_bytes(size)} {purpose}" for purpose, size in needs.items() if size)
    parts = [f"about {format_bytes(sum(needs.values()))} ({sizes})"] if sizes else []
    if unknown:
        parts.append(f"{unknown:,} files of unknown size")
    return ", and ".join(parts) or "none"
