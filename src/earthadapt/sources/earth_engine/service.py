"""Requests to Earth Engine: sign-in, deadlines, retries, throttling and parallel workers.

All requests go through a `Service`. It turns the client's errors into `RequestFailed`, which costs
one tile or query, or `FatalError`, which stops the run. `run_in_parallel` limits the number of
requests at once over all jobs in the project's folder.
"""

import hashlib
import json
import logging
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from io import BytesIO
from pathlib import Path
from queue import SimpleQueue
from threading import Condition, Event, Lock, Thread
from time import monotonic
from typing import Any, TypeVar

import ee
import filelock
import httplib2
import numpy as np
import requests
from google.auth.exceptions import GoogleAuthError, TransportError
from googleapiclient.errors import HttpError
from numpy.lib import format as npy
from numpy.lib.recfunctions import structured_to_unstructured
from requests.adapters import HTTPAdapter
from urllib3 import Timeout
from urllib3.exceptions import HTTPError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.job import (
    FailureStreak,
    FatalError,
    Job,
    format_duration,
    raise_fatal_error,
)
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.logs import logger
from earthadapt.sources.earth_engine.connection import MAX_REQUESTS, Connection
from earthadapt.sources.earth_engine.settings import FOLDER, Assets
from earthadapt.sources.earth_engine.tile_files import PixelGrid

Item = TypeVar("Item")
Result = TypeVar("Result")

ANSWERS = FOLDER / "answers"
SLOTS = SCRATCH / "earth_engine_slots"  # numbered locks, which the system frees after a kill
WORKLOAD_TAG = "earthadapt"

MAX_REPLY_BYTES = 48 << 20
MAX_REPLY_BANDS = 1024
BYTES_PER_VALUE = 5  # a float32, and its mask
MAX_HEADER_BYTES = 1 << 17
BLOCK_BYTES = 1 << 20
ASSETS_PER_PAGE = 1000

CONNECT_SECONDS = 30
POLL_SECONDS = 0.2
MAX_PAUSE_SECONDS = 120
MAX_HEAVY_TRIES = 3
MAX_CONSECUTIVE_FAILURES = 100
ROUNDS_PER_INCREASE = 3  # rounds of answered requests before the throttle allows one more
MAX_MESSAGE_LENGTH = 300

SIGN_IN = (
    "Run `earthengine authenticate`, or give a service account's JSON key as "
    "machine.earth_engine.key_file."
)
CHOOSE_PROJECT = (
    "Give a Cloud project as machine.earth_engine.project, or run `earthengine set_project NAME`."
)
REGISTER = (
    "Register the project at https://code.earthengine.google.com/register and enable its Earth "
    "Engine API. The account needs the roles Earth Engine Resource Viewer and Service Usage "
    "Consumer."
)
RESTRICTED = (
    "The project has used up its monthly quota, and is in restricted mode, which allows few "
    "requests at once. That ends with the month, or when you give the project a higher tier on its "
    "Earth Engine page in the Cloud console."
)
_BUSY = re.compile("rate.?limit|quota|too many (concurrent|requests)", re.I)
_TOO_HEAVY = re.compile("computation timed out|memory (limit|capacity)", re.I)
NO_ASSET = re.compile(r"""asset ['"]([^'"]+)['"] (?:not found|does not exist)""", re.I)
_SECRET = re.compile(r"(Bearer\s+|ya29\.|1//|eyJ|(?:token|secret|key|assertion)=)[\w.~+/=-]+")


class RequestFailed(Exception):
    """A request got no answer. That does not mean that there is no data."""


class TooHeavy(RequestFailed):
    """The computation ran out of time or memory. Each try costs quota."""


class Unavailable(RequestFailed):
    """The service or the network failed, and a later try may succeed."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # in seconds


class Throttled(Unavailable):
    """The service refused one request too many. This does not count as a failed try."""

    was_alone = False  # no other request was open, so sending fewer cannot help


class Service:
    """A session with Earth Engine. The client's state is global, so use one at a time."""

    def __init__(self, connection: Connection, assets: Assets) -> None:
        self.connection = connection
        self._setting_by_asset = {asset: name for name, asset in assets.model_dump().items()}
        self._connect_lock = Lock()
        self._connected = False
        self._throttle = _Throttle(connection)

    def connect(self) -> None:
        """Sign in, once. Expressions can be built only after this."""
        with self._connect_lock:
            if self._connected:
                return
            try:
                self._send_with_retries(self._initialise)
            except RequestFailed as error:
                raise FatalError(
                    f"could not reach Earth Engine at {self.connection.url}: {error}. Check the "
                    "network and run again."
                ) from None
            self._connected = True

    def compute(self, expression: ee.ComputedObject) -> Any:
        """Return the value of an expression."""
        return self._send_with_retries(lambda: ee.data.computeValue(expression))

    def compute_cached(self, expression: ee.ComputedObject) -> Any:
        """Return the value of an expression, and cache it on disk."""
        return _cached(expression.serialize(), lambda: self.compute(expression))

    def compute_batch(
        self, query: Callable[[Sequence[Item]], ee.List], items: Sequence[Item]
    ) -> list:
        """Return the list `query(items)`, cached on disk. A batch that is too heavy is halved."""
        expression = query(items)

        def compute_unless_too_heavy() -> list | None:
            try:
                return self.compute(expression)
            except TooHeavy:
                if len(items) == 1:
                    raise
                return None

        if (answer := _cached(expression.serialize(), compute_unless_too_heavy)) is not None:
            return answer
        half = len(items) // 2
        return self.compute_batch(query, items[:half]) + self.compute_batch(query, items[half:])

    def compute_pixels(self, image: ee.Image, bands: Sequence[str], grid: PixelGrid) -> np.ndarray:
        """Return an image's float32 bands, of shape (band, y, x), in as few requests as fit."""
        step = min(MAX_REPLY_BANDS, MAX_REPLY_BYTES // (BYTES_PER_VALUE * grid.size**2))
        pixels = np.empty((len(bands), grid.size, grid.size), np.float32)
        for start in range(0, len(bands), step):
            batch = slice(start, start + step)
            pixels[batch] = self._request_pixels(image, list(bands[batch]), grid)
        return pixels

    def list_assets(self, folder: str, year: int) -> list[str]:
        """Return the names of a folder's assets. The folder grows, so they are cached by `year`."""

        def list_all_pages() -> list[str]:
            names, token = self.list_page(folder)
            while token:
                page, token = self.list_page(folder, token)
                names += page
            return names

        return _cached(json.dumps([folder, year]), list_all_pages)

    def list_page(self, folder: str, token: str | None = None) -> tuple[list[str], str | None]:
        """Return one page of the names of a folder's assets, and the next page's token."""
        query = {"parent": folder, "pageSize": ASSETS_PER_PAGE, "pageToken": token, "view": "BASIC"}
        page: Any = self._send_with_retries(lambda: ee.data.listAssets(dict(query)))
        names = [asset["name"].rpartition("/")[2] for asset in page["assets"]]
        return names, page.get("nextPageToken")

    def _request_pixels(self, image: ee.Image, bands: list[str], grid: PixelGrid) -> np.ndarray:
        def request() -> np.ndarray:
            query = {"expression": image, "bandIds": bands, "grid": grid.as_request()}
            reply = ee.data.computePixels(query | {"fileFormat": "NPY"})
            values = structured_to_unstructured(_decode_npy(reply)[bands], dtype=np.float32)
            return values.reshape(grid.size, grid.size, len(bands)).transpose(2, 0, 1)

        return self._send_with_retries(request)

    def _initialise(self) -> None:
        for name in ("googleapiclient", "google.auth"):  # so that each error is reported once
            logging.getLogger(name).setLevel(logging.ERROR)
        # Otherwise the client fetches this list from another host, with no time-out.
        ee.deprecation._DEPRECATED_ASSETS_URL = "data:,{}"
        ee.Reset()
        ee.data.setMaxRetries(0)
        ee.Initialize(
            _load_credentials(self.connection.key_file),
            url=self.connection.url,
            project=self.connection.project,
            http_transport=_Transport(self.connection.deadline_seconds),
        )
        ee.data.setDefaultWorkloadTag(WORKLOAD_TAG)

    def _send_with_retries(self, request: Callable[[], Result]) -> Result:
        """Retry `request`, with random exponential back-off, while a later try may succeed."""
        failures = heavy_tries = 0
        max_pause = self.connection.pause_seconds
        while True:
            try:
                return self._send(request)
            except (Unavailable, TooHeavy) as error:
                failures += not isinstance(error, Throttled)
                heavy_tries += isinstance(error, TooHeavy)
                if failures > self.connection.retries or heavy_tries >= MAX_HEAVY_TRIES:
                    raise
                pause = error.retry_after if isinstance(error, Unavailable) else 0
                # A request that was one too many waits at the throttle instead.
                if not isinstance(error, Throttled) or error.was_alone:
                    pause = max(pause, random.uniform(0, max_pause))
                    max_pause = min(2 * max_pause, MAX_PAUSE_SECONDS)
            time.sleep(pause)

    def _send(self, request: Callable[[], Result]) -> Result:
        with self._throttle.slot():
            raise_fatal_error()
            try:
                return request()
            except FatalError:
                raise
            except Exception as error:  # the client wraps only some of its errors
                translated = _translate_error(error, self._setting_by_asset)
            raise translated  # outside `except`, because the original error may quote credentials


def run_in_parallel(
    service: Service,
    work: Callable[[Item], Result],
    items: Sequence[Item],
    allowed_failures: int = 0,
) -> Iterator[tuple[int, Result | RequestFailed]]:
    """Yield each item's index and result, or its RequestFailed, in the order of completion.

    `work` must make one request at a time. A worker thread runs only while it holds its numbered
    file lock, so all jobs together stay within `connection.requests`.
    """
    waiting = deque(enumerate(items))
    finished: SimpleQueue[tuple[int, Result | BaseException]] = SimpleQueue()
    stop = Event()

    def process_waiting_items() -> None:
        service.connect()
        while not stop.is_set():
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                finished.put((index, work(item)))
            except RequestFailed as error:
                finished.put((index, error))

    def worker(slot: int) -> None:
        lock = filelock.FileLock(SLOTS / f"{slot}.lock", timeout=POLL_SECONDS)
        try:
            while waiting and not stop.is_set():
                raise_fatal_error()
                with suppress(filelock.Timeout), lock.acquire(poll_interval=POLL_SECONDS):
                    process_waiting_items()
        except BaseException as error:
            stop.set()
            finished.put((-1, error))

    SLOTS.mkdir(parents=True, exist_ok=True)
    for slot in range(service.connection.requests):
        # As daemons, so that Ctrl-C waits for no reply.
        Thread(target=worker, args=[slot], daemon=True).start()
    streak = FailureStreak()
    max_failures = MAX_CONSECUTIVE_FAILURES + allowed_failures
    try:
        for _ in items:
            index, result = finished.get()
            if isinstance(result, BaseException) and not isinstance(result, RequestFailed):
                raise result
            if streak.after(failed=isinstance(result, RequestFailed)) >= max_failures:
                raise FatalError(
                    f"Earth Engine: {max_failures:,} requests in a row failed ({result}). All "
                    "that was fetched is kept. Check the network and your quota, run `earthadapt "
                    "check-earth-engine`, and run again."
                )
            yield index, result
    finally:
        stop.set()


def map_in_parallel(
    job: Job, service: Service, work: Callable[[Item], Result], items: Sequence[Item], unit: str
) -> list[Result]:
    """Return `work(item)` for every item, in order, and report progress in `unit`s.

    Failures are raised only at the end, so `work` can cache all other answers for the next run.
    """
    results, failures = {}, []
    rate = RateMeter()
    for done, (index, result) in enumerate(run_in_parallel(service, work, items), start=1):
        if isinstance(result, RequestFailed):
            failures.append(result)
        else:
            results[index] = result
        job.progress(done, len(items), unit, rate.update(remaining=len(items) - done))
    if failures:
        raise UserError(
            f"{job.label}: {len(failures):,} of {len(items):,} queries failed ({unit}; "
            f"{failures[0]}). Run again to try just those."
        )
    return [results[index] for index in range(len(items))]


class RateMeter:
    """Results per minute, timed from the first result, since a job may wait long for a slot."""

    def __init__(self) -> None:
        self._start = 0.0
        self._count = 0

    def update(self, remaining: int) -> str:
        """Count one result, and return the rate and the time left as text."""
        self._start = self._start or monotonic()
        self._count += 1
        seconds = monotonic() - self._start
        if self._count == 1 or not seconds:
            return ""
        per_minute = 60 * (self._count - 1) / seconds
        return f"{per_minute:,.1f} a minute, {format_duration(60 * remaining / per_minute)} left"


class _Throttle:
    """Limits one process's open requests. A refusal lowers the limit, and answers raise it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._limit = float(connection.requests)
        self._open = 0
        self._changed = Condition()
        self._refused_since: float | None = None
        self._advice = "Check the project's quota, and whether other programs use it."

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Wait until one more request may be open, and adjust the limit by its outcome."""
        with self._changed:
            self._changed.wait_for(lambda: self._open + 1 <= self._limit)
            self._open += 1
        try:
            yield
        except Throttled as refusal:
            with self._changed:
                self._lower_limit(refusal)
            raise
        else:
            with self._changed:
                step = 1 / (ROUNDS_PER_INCREASE * self._limit)
                self._limit = min(self._connection.requests, self._limit + step)
                self._refused_since = None
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify_all()

    def _lower_limit(self, refusal: Throttled) -> None:
        self._limit = max(1, self._open - 1)
        refusal.was_alone = self._open == 1
        if "restricted mode" in str(refusal).lower() and self._advice != RESTRICTED:
            self._advice = RESTRICTED
            logger.note(f"Earth Engine: {RESTRICTED} The run goes on, more slowly.")
        self._refused_since = self._refused_since or monotonic()
        patience = self._connection.patience_seconds
        if refusal.was_alone and monotonic() - self._refused_since >= patience:
            raise FatalError(
                f"Earth Engine has refused every request for {format_duration(patience)} "
                f"({refusal}). {self._advice} All that was fetched is kept; run again later."
            )


class _Transport:
    """A thread-safe `httplib2.Http` whose time-out limits the whole request, not each read."""

    def __init__(self, deadline_seconds: float) -> None:
        self._seconds = deadline_seconds
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=MAX_REQUESTS))

    def request(
        self,
        uri: str,
        method: str = "GET",
        body: str | bytes | None = None,
        headers: Mapping[str, str] | None = None,
        **_: Any,
    ) -> tuple[httplib2.Response, bytes]:
        deadline = monotonic() + self._seconds
        blocks = []
        limits: Any = Timeout(total=self._seconds, connect=CONNECT_SECONDS)
        try:
            with self._session.request(
                method, uri, data=body, headers=headers, timeout=limits, stream=True
            ) as reply:
                while block := reply.raw.read1(BLOCK_BYTES, decode_content=True):
                    blocks.append(block)
                    if (left := deadline - monotonic()) <= 0:
                        raise requests.Timeout
                    if socket := getattr(reply.raw.connection, "sock", None):
                        socket.settimeout(left)
        except (requests.RequestException, HTTPError) as error:
            # Report only the error's type, since its text can quote a header.
            if monotonic() >= deadline:
                raise TimeoutError(f"no whole reply within {self._seconds:g} s") from None
            raise ConnectionError(f"the connection failed ({type(error).__name__})") from None
        return httplib2.Response({**reply.headers, "status": reply.status_code}), b"".join(blocks)


def _translate_error(error: Exception, assets: dict[str, str]) -> Exception:
    """Return a RequestFailed or FatalError for the client's error. `assets` maps id to setting."""
    cause = error if isinstance(error, HttpError) else error.__context__
    if isinstance(cause, HttpError):
        return _translate_http_error(cause, assets)
    if isinstance(error, ConnectionError | TimeoutError):
        return Unavailable(_redact(str(error)))
    if isinstance(error, TransportError) or getattr(error, "retryable", False):
        return Unavailable("the sign-in service did not answer")
    if isinstance(error, GoogleAuthError):
        return FatalError(f"Earth Engine: the credentials were refused, or have expired. {SIGN_IN}")
    if isinstance(error, ee.EEException) and "project" in str(error):
        return FatalError(f"Earth Engine: no project is chosen. {CHOOSE_PROJECT}")
    return Unavailable(f"the reply was not readable ({type(error).__name__})")


def _translate_http_error(error: HttpError, assets: dict[str, str]) -> Exception:
    status, reason = error.resp.status, _redact(str(error.reason))
    message = f"HTTP {status}: {reason}"
    if absent := NO_ASSET.search(str(error.reason)):
        for asset, setting in assets.items():
            # Some messages put the owning project before the id.
            if f"/{absent[1]}".endswith(f"/{asset}"):
                return FatalError(
                    f"Earth Engine: the asset {asset} is gone, or not shared with you. Find where "
                    f"it has moved, and give that id as the source's assets.{setting}."
                )
        return RequestFailed(message)
    if _TOO_HEAVY.search(reason):
        return TooHeavy(message)
    retry_after = str(error.resp.get("retry-after", ""))
    pause = min(int(retry_after), MAX_PAUSE_SECONDS) if retry_after.isdigit() else 0
    if "aggregations" in reason:  # one request can be the cause, so its tries are counted
        return Unavailable(f"{message} Lowering machine.earth_engine.requests may help.", pause)
    if status == HTTPStatus.TOO_MANY_REQUESTS or _BUSY.search(reason):
        return Throttled(message, pause)
    if status >= 500 or status == HTTPStatus.REQUEST_TIMEOUT:
        return Unavailable(message, pause)
    if status == HTTPStatus.UNAUTHORIZED:
        return FatalError(f"Earth Engine: the credentials were refused. {SIGN_IN}")
    if status == HTTPStatus.FORBIDDEN or re.match(r"Project .* (not found|deleted)", reason):
        return FatalError(f"Earth Engine refused the project ({reason}) {REGISTER}")
    return RequestFailed(message)


def _redact(text: str) -> str:
    return _SECRET.sub("[hidden]", " ".join(text.split()))[:MAX_MESSAGE_LENGTH]


def _decode_npy(reply: bytes) -> np.ndarray:
    """Decode a structured array. The client's decoder is slow, and refuses hundreds of bands."""
    stream = BytesIO(reply)
    major, _ = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran_order, fields = read_header(stream, max_header_size=MAX_HEADER_BYTES)
    table = np.frombuffer(reply, fields, offset=stream.tell())
    return table.reshape(shape, order="F" if fortran_order else "C")


def _load_credentials(key_file: Path | None) -> Any:
    try:
        if key_file:
            return ee.ServiceAccountCredentials(key_file=str(key_file))
        return ee.data.get_persistent_credentials()
    except TransportError:
        raise
    except Exception:  # a library's message may quote the key
        if key_file:
            raise FatalError(f"{key_file}: not a service account's JSON key. {SIGN_IN}") from None
        raise FatalError(f"Earth Engine: no valid credentials were found. {SIGN_IN}") from None


def _cached(query: str, compute: Callable[[], Any]) -> Any:
    digest = hashlib.sha256(query.encode()).hexdigest()
    path = ANSWERS / digest[:2] / f"{digest[2:24]}.json"
    if not path.exists():
        write_text(path, json.dumps(compute()))
    return json.loads(path.read_bytes())
