"""How many requests are sent at once. The number follows what the service accepts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition
from time import monotonic

from earthadapt.runtime.halting import Halt
from earthadapt.runtime.job import duration
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.faults import Throttled

ROUNDS_BEFORE_ONE_MORE = 3
RESTRICTED = (
    "The project has used up its monthly quota, and is in restricted mode, which allows few "
    "requests at once. That ends with the month, or when you give the project a higher tier on its "
    "Earth Engine page in the Cloud console."
)


class Throttle:
    """After a refusal, it allows as many as the service was busy with. Answers raise that again."""

    def __init__(self, connection: Connection) -> None:
        self._most, self._patience = connection.requests, connection.patience_seconds
        self._limit, self._open, self._changed = float(self._most), 0, Condition()
        self._refused_since: float | None = None
        self._advice = ""

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._open + 1 <= self._limit)
            self._open += 1
        try:
            yield
        except Throttled as refusal:
            with self._changed:
                self._after(refusal)
            raise
        else:
            with self._changed:
                step = 1 / (ROUNDS_BEFORE_ONE_MORE * self._limit)
                self._limit, self._refused_since = min(self._most, self._limit + step), None
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify_all()

    def _after(self, refusal: Throttled) -> None:
        self._limit = max(1, self._open - 1)
        refusal.was_alone = self._open == 1
        if refusal.is_restricted and not self._advice:
            self._advice = RESTRICTED
            print(
                f"note: Earth Engine: {RESTRICTED} The run goes on, more slowly.", file=sys.stderr
            )
        self._refused_since = self._refused_since or monotonic()
        if refusal.was_alone and monotonic() - self._refused_since >= self._patience:
            advice = self._advice or "Check the project's quota, and whether other programs use it."
            raise Halt(
                f"Earth Engine has refused every request for {duration(self._patience)} "
                f"({refusal}). {advice} All that was fetched is kept; run again later."
            )
