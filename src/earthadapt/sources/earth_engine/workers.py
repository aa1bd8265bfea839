"""Many requests at once, under one limit for all jobs in this folder."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from threading import Event, Thread
from time import monotonic
from typing import TypeVar

from filelock import FileLock, Timeout

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import FatalError, Job, Streak, duration, raise_if_announced
from earthadapt.runtime.locations import SCRATCH
from earthadapt.sources.earth_engine.service import RequestFailed, Service

Item = TypeVar("Item")
Result = TypeVar("Result")
# A worker holds the lock of its number. The system frees those of a killed job.
SLOTS = SCRATCH / "earth_engine_slots"
POLL_SECONDS = 0.2
MOST_FAILURES_IN_A_ROW = 100


def in_parallel(
    service: Service,
    work: Callable[[Item], Result],
    items: Sequence[Item],
    allowed_failures: int = 0,
) -> Iterator[tuple[int, Result | RequestFailed]]:
    """Each item's position and result as it comes. `work` makes one request at a time."""
    waiting, stop = deque(enumerate(items)), Event()
    finished: SimpleQueue[tuple[int, Result | BaseException]] = SimpleQueue()

    def work_while_there_is_any() -> None:
        service.connect()
        while not stop.is_set():
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                finished.put((position, work(item)))
            except RequestFailed as error:
                finished.put((position, error))

    def worker(slot: int) -> None:
        lock = FileLock(SLOTS / f"{slot}.lock")
        try:
            while waiting and not stop.is_set():
                raise_if_announced()
                try:
                    lock.acquire(timeout=POLL_SECONDS, poll_interval=POLL_SECONDS)
                except Timeout:
                    continue
                try:
                    work_while_there_is_any()
                finally:
                    lock.release()
        except BaseException as error:
            stop.set()
            finished.put((-1, error))

    SLOTS.mkdir(parents=True, exist_ok=True)
    for slot in range(service.connection.requests):
        # As daemons, so that Ctrl-C waits for no reply.
        Thread(target=worker, args=[slot], daemon=True).start()
    streak, most_failures = Streak(), MOST_FAILURES_IN_A_ROW + allowed_failures
    try:
        for _ in items:
            position, result = finished.get()
            if isinstance(result, BaseException) and not isinstance(result, RequestFailed):
                raise result
            if streak.after(failed=isinstance(result, RequestFailed)) >= most_failures:
                raise FatalError(
                    f"Earth Engine: {most_failures:,} requests in a row failed ({result}). All "
                    "that was fetched is kept. Check the network and your quota, run `earthadapt "
                    "check-earth-engine`, and run again."
                )
            yield position, result
    finally:
        stop.set()


def all_of(
    job: Job, service: Service, work: Callable[[Item], Result], items: Sequence[Item], unit: str
) -> list[Result]:
    """Every result in order, for work that keeps its answers. A failure is raised at the end."""
    results, failures, pace = {}, [], Pace()
    for done, (position, result) in enumerate(in_parallel(service, work, items), start=1):
        if isinstance(result, RequestFailed):
            failures.append(result)
        else:
            results[position] = result
        job.progress(done, len(items), unit, pace.after_one_more(len(items) - done))
    if failures:
        raise UserError(
            f"{job.label}: {len(failures):,} of {len(items):,} queries failed ({unit}; "
            f"{failures[0]}). Run again to try just those."
        )
    return [results[position] for position in range(len(items))]


class Pace:
    """The rate of work, timed from the first result, since a job may wait long for its turn."""

    def __init__(self) -> None:
        self._first, self._done = 0.0, 0

    def after_one_more(self, left: int) -> str:
        self._first, self._done = self._first or monotonic(), self._done + 1
        seconds = monotonic() - self._first
        if self._done == 1 or not seconds:
            return ""
        per_minute = 60 * (self._done - 1) / seconds
        return f"{per_minute:,.1f} a minute, {duration(60 * left / per_minute)} left"
