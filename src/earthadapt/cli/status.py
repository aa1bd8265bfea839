"""How far a study has come."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from filelock import Timeout
from rich.console import Console
from rich.table import Table

from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.runtime.job import duration
from earthadapt.runtime.locations import DATA
from earthadapt.storage.estimates import gigabytes, space_to_finish, time_to_finish
from earthadapt.storage.reasons import GONE, NEW, Reasons
from earthadapt.study.plan import BasePlan, Plan
from earthadapt.workflow.jobs import last_words, lock_of, scratch_of

STATES = DONE, RUNNING, WAITING, FAILED = "done", "running", "waiting", "failed"
MOST_NAMED = 3


def show(plan: BasePlan, every_run: bool) -> None:
    """A run is named by its folder. An agent's is all its episodes on one view or benchmark."""
    state_of = cache(_state)
    records = {each.name: each for each in plan.evaluations}
    states: dict[str, str] = {}
    logs: dict[str, Path] = {}
    stopped: dict[Path, list[str]] = defaultdict(list)
    for run, record in records.items():
        missing = to_make([record])
        failed = [each for each in missing if state_of(each) == FAILED]
        # A run that waits for a download, or for another run's checkpoint, is not running.
        own = [each for each in missing if each.name == run and state_of(each) == RUNNING]
        found = {FAILED: failed, RUNNING: own, WAITING: missing}
        states[run] = next((state for state in found if found[state]), DONE)
        logs[run] = (*failed, *own, record)[0].log
        if failed:
            stopped[logs[run]].append(run)
    running = []
    for artifact in to_make([*plan.report_inputs, plan.report]):
        if state_of(artifact) == FAILED:
            stopped.setdefault(artifact.log, [])
        elif state_of(artifact) == RUNNING:
            running.append(artifact.log)
    totals = Counter(states.values())
    counts = ", ".join(f"{totals[state]:,} {state}" for state in STATES)
    print(f"{plan.grid.study.name}: {len(states):,} runs: {counts}\n")
    Console(highlight=False).print(_by_task(states))
    why, time = {}, []
    if isinstance(plan, Plan):
        reasons, time = Reasons(plan), [_time(plan)]
        why = {run: reasons.of(records[run]) for run in states if states[run] == WAITING}
    for run in states if every_run else ():
        its_log = f"  {logs[run]}" if logs[run].exists() else ""
        because = f"  ({'; '.join(why[run])})" if why.get(run, [NEW]) != [NEW] else ""
        print(f"{states[run]:8} {run}{its_log}{because}")
    for log in running:
        print(f"in progress: {log}")
    for line in (*_reasons_to_wait(why), *_failures(stopped), "", *time, _disk(plan)):
        print(line)


def _state(artifact: Artifact) -> str:
    """Return the state of an artifact that is missing."""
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


def _reasons_to_wait(why: dict[str, list[str]]) -> Iterator[str]:
    counts = Counter(reason for reasons in why.values() for reason in reasons)
    if counts.keys() - {NEW}:
        yield from ("", "Why runs are waiting:")
        yield from (f"{count:>7,}  {reason}" for reason, count in counts.items())
    if counts.keys() - {NEW, GONE}:
        yield "A run whose code, settings and input values turn out the same is not trained again."


def _by_task(states: dict[str, str]) -> Table:
    tasks = [run.partition("/")[0] for run in states]
    counts = Counter(zip(tasks, states.values(), strict=True))
    table = Table("task", box=None, pad_edge=False)
    for state in STATES:
        table.add_column(state, justify="right")
    for task in dict.fromkeys(tasks):
        table.add_row(task, *(f"{counts[task, state]:,}" for state in STATES))
    return table


def _failures(stopped: dict[Path, list[str]]) -> Iterator[str]:
    for log, runs in stopped.items():
        named = ", ".join(runs[:MOST_NAMED]) or "a part of the report"
        more = f" and {len(runs) - MOST_NAMED:,} more" if len(runs) > MOST_NAMED else ""
        yield from ("", f"failed: {named}{more}", f"  log: {log}", f"  {last_words(log)}")


def _time(plan: Plan) -> str:
    seconds, unknown = time_to_finish(plan)
    if not seconds and not unknown:
        return "Time still needed: none."
    if not seconds:
        return "Time still needed: not known yet. `earthadapt rehearse` estimates it."
    rest = f", and {unknown:,} jobs that no finished one is like" if unknown else ""
    return f"Time still needed: about {duration(seconds)} with one job at a time{rest}."


def _disk(plan: BasePlan) -> str:
    needs, unknown = space_to_finish(plan)
    parts = [f"{gigabytes(size)} {purpose}" for purpose, size in needs.items() if size]
    total = f"about {gigabytes(sum(needs.values()))} ({', '.join(parts)})" if parts else "none"
    if unknown:
        total = (f"{total}, and " if parts else "") + f"{unknown:,} files of unknown size"
    free = shutil.disk_usage(DATA if DATA.exists() else Path()).free
    return f"Disk still needed: {total}. Free for {DATA}/: {gigabytes(free)}."
