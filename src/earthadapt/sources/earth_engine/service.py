"""What a failed request means: try again, give up on it, or stop the run.

HTTP for the Earth Engine client, whose own time-out limits each wait and not the request.

How many requests are sent at once. The number follows what the service accepts.

Requests to Earth Engine, each with a deadline and a bounded number of tries.
"""

import hashlib
import json
import logging
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from io import BytesIO
from pathlib import Path
from threading import Condition, Lock
from time import monotonic
from typing import Any, TypeVar

import ee
import httplib2
import numpy as np
import requests
import tenacity
from google.auth.exceptions import GoogleAuthError, TransportError
from googleapiclient.errors import HttpError
from numpy.lib import format as npy
from numpy.lib.recfunctions import structured_to_unstructured
from requests.adapters import HTTPAdapter
from urllib3 import Timeout
from urllib3.exceptions import HTTPError

from earthadapt.runtime.files import write_text
from earthadapt.runtime.job import FatalError, duration, raise_if_announced
from earthadapt.runtime.logs import logger
from earthadapt.sources.earth_engine.connection import MOST_REQUESTS, Connection
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.settings import FOLDER, Assets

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
LONGEST_MESSAGE = 300
LONGEST_PAUSE_SECONDS = 120
_BUSY = re.compile("rate.?limit|quota|too many (concurrent|requests)", re.I)
_TOO_HEAVY = re.compile("computation timed out|memory (limit|capacity)", re.I)
NO_ASSET = re.compile(r"""asset ['"]([^'"]+)['"] (?:not found|does not exist)""", re.I)
_SECRET = re.compile(r"(Bearer\s+|ya29\.|1//|eyJ|(?:token|secret|key|assertion)=)[\w.~+/=-]+")


class RequestFailed(Exception):
    """This request has no answer. That says nothing about whether there is data."""


class Unavailable(RequestFailed):
    """The service or the network is at fault, and a later try may succeed."""

    def __init__(self, message: str, asked_pause: float = 0) -> None:
        super().__init__(message)
        self.asked_pause = asked_pause


class Throttled(Unavailable):
    """The service takes no more requests just now. That is no failure of this one."""

    was_alone = False  # no other request of ours was open, so sending fewer cannot help

    @property
    def is_restricted(self) -> bool:
        return "restricted mode" in str(self).lower()


class TooHeavy(RequestFailed):
    """The computation ran out of time or memory. Each try costs quota."""


def explain(error: Exception, assets: dict[str, str]) -> Exception:
    """Return the fault behind an error. `assets` gives the setting that names each asset."""
    http = error if isinstance(error, HttpError) else error.__context__
    if isinstance(http, HttpError):
        return _from_status(http, assets)
    if isinstance(error, ConnectionError | TimeoutError):
        return Unavailable(_clean(str(error)))
    if isinstance(error, TransportError) or getattr(error, "retryable", False):
        return Unavailable("the sign-in service did not answer")
    if isinstance(error, GoogleAuthError):
        return FatalError(f"Earth Engine: the credentials were refused, or have expired. {SIGN_IN}")
    if isinstance(error, ee.EEException) and "project" in str(error):
        return FatalError(f"Earth Engine: no project is chosen. {CHOOSE_PROJECT}")
    return Unavailable(f"the reply was not readable ({type(error).__name__})")


def _from_status(error: HttpError, assets: dict[str, str]) -> Exception:
    status, said = error.resp.status, _clean(str(error.reason))
    message = f"HTTP {status}: {said}"
    if absent := NO_ASSET.search(str(error.reason)):
        for asset, setting in assets.items():
            # Some messages put the owning project before the id.
            if f"/{absent[1]}".endswith(f"/{asset}"):
                return FatalError(
                    f"Earth Engine: the asset {asset} is gone, or not shared with you. Find where "
                    f"it has moved, and give that id as the source's assets.{setting}."
                )
        return RequestFailed(message)
    if _TOO_HEAVY.search(said):
        return TooHeavy(message)
    asked = str(error.resp.get("retry-after", ""))
    pause = min(int(asked), LONGEST_PAUSE_SECONDS) if asked.isdigit() else 0
    if "aggregations" in said:  # one request can be the cause, so its tries are counted
        return Unavailable(f"{message} Lowering machine.earth_engine.requests may help.", pause)
    if status == HTTPStatus.TOO_MANY_REQUESTS or _BUSY.search(said):
        return Throttled(message, pause)
    if status >= 500 or status == HTTPStatus.REQUEST_TIMEOUT:
        return Unavailable(message, pause)
    if status == HTTPStatus.UNAUTHORIZED:
        return FatalError(f"Earth Engine: the credentials were refused. {SIGN_IN}")
    if status == HTTPStatus.FORBIDDEN or re.match(r"Project .* (not found|deleted)", said):
        return FatalError(f"Earth Engine refused the project ({said}) {REGISTER}")
    return RequestFailed(message)


def _clean(text: str) -> str:
    return _SECRET.sub("[hidden]", " ".join(text.split()))[:LONGEST_MESSAGE]


BLOCK_BYTES = 1 << 20
CONNECT_SECONDS = 30


class Transport:
    """Stands in for `httplib2.Http`. Threads can share it."""

    def __init__(self, deadline_seconds: float) -> None:
        self._seconds = deadline_seconds
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=MOST_REQUESTS))

    def request(
        self,
        uri: str,
        method: str = "GET",
        body: str | bytes | None = None,
        headers: Mapping[str, str] | None = None,
        **_: Any,
    ) -> tuple[httplib2.Response, bytes]:
        deadline, blocks = monotonic() + self._seconds, []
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
            # Only the kind of fault is told, since its text can quote a header.
            if monotonic() >= deadline:
                raise TimeoutError(f"no whole reply within {self._seconds:g} s") from None
            raise ConnectionError(f"the connection failed ({type(error).__name__})") from None
        return httplib2.Response({**reply.headers, "status": reply.status_code}), b"".join(blocks)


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
            logger.note(f"Earth Engine: {RESTRICTED} The run goes on, more slowly.")
        self._refused_since = self._refused_since or monotonic()
        if refusal.was_alone and monotonic() - self._refused_since >= self._patience:
            advice = self._advice or "Check the project's quota, and whether other programs use it."
            raise FatalError(
                f"Earth Engine has refused every request for {duration(self._patience)} "
                f"({refusal}). {advice} All that was fetched is kept; run again later."
            )


Answer = TypeVar("Answer")
Item = TypeVar("Item")
ANSWERS = FOLDER / "answers"
MOST_BYTES, MOST_BANDS = 48 << 20, 1024
BYTES_PER_VALUE = 5  # a float32, and its mask
LARGEST_HEADER_BYTES = 1 << 17
MOST_HEAVY_TRIES = 3
ASSETS_PER_PAGE = 1000
WORKLOAD_TAG = "earthadapt"


class Service:
    """A link to Earth Engine. The client's state belongs to the process, so use one at a time."""

    def __init__(self, connection: Connection, assets: Assets) -> None:
        self.connection = connection
        self._settings_of_assets = {asset: name for name, asset in assets.model_dump().items()}
        self._connecting, self._connected = Lock(), False
        self._throttle = Throttle(connection)

    def connect(self) -> None:
        """Log in. Expressions can be built only after this."""
        with self._connecting:
            if not self._connected:
                try:
                    self._persist(self._initialise)
                except RequestFailed as error:
                    raise FatalError(
                        f"could not reach Earth Engine at {self.connection.url}: {error}. Check "
                        "the network and run again."
                    ) from None
                self._connected = True

    def value(self, expression: ee.ComputedObject) -> Any:
        return self._persist(lambda: ee.data.computeValue(expression))

    def remembered(self, expression: ee.ComputedObject) -> Any:
        return _kept(expression.serialize(), lambda: self.value(expression))

    def pixels(self, image: ee.Image, bands: Sequence[str], grid: PixelGrid) -> np.ndarray:
        """(band, y, x), of an image whose bands are float32."""
        step = min(MOST_BANDS, MOST_BYTES // (BYTES_PER_VALUE * grid.size**2))
        parts = (list(bands[start : start + step]) for start in range(0, len(bands), step))
        values = np.empty((len(bands), grid.size, grid.size), np.float32)
        return np.concatenate([self._some_pixels(image, part, grid) for part in parts], out=values)

    def in_parts(
        self, question: Callable[[Sequence[Item]], ee.List], items: Sequence[Item]
    ) -> list:
        """Ask, and remember the answer. If it is too heavy, ask about each half and join them."""
        expression = question(items)

        def ask() -> list | None:
            try:
                return self.value(expression)
            except TooHeavy:
                if len(items) == 1:
                    raise
                return None

        if (answer := _kept(expression.serialize(), ask)) is not None:
            return answer
        half = len(items) // 2
        return self.in_parts(question, items[:half]) + self.in_parts(question, items[half:])

    def children(self, folder: str, year: int) -> list[str]:
        """The last part of each asset's id. It is remembered by `year`, since the folder grows."""

        def ask() -> list[str]:
            names, token = self.page_of(folder)
            while token:
                found, token = self.page_of(folder, token)
                names += found
            return names

        return _kept(json.dumps([folder, year]), ask)

    def page_of(self, folder: str, token: str | None = None) -> tuple[list[str], str | None]:
        request = {
            "parent": folder,
            "pageSize": ASSETS_PER_PAGE,
            "pageToken": token,
            "view": "BASIC",
        }
        page: Any = self._persist(lambda: ee.data.listAssets(dict(request)))
        names = [asset["name"].rpartition("/")[2] for asset in page["assets"]]
        return names, page.get("nextPageToken")

    def _some_pixels(self, image: ee.Image, bands: list[str], grid: PixelGrid) -> np.ndarray:
        def fetch() -> np.ndarray:
            request = {"expression": image, "bandIds": bands, "grid": grid.as_request()}
            reply = ee.data.computePixels(request | {"fileFormat": "NPY"})
            values = structured_to_unstructured(_decoded(reply)[bands], dtype=np.float32)
            return values.reshape(grid.size, grid.size, len(bands)).transpose(2, 0, 1)

        return self._persist(fetch)

    def _initialise(self) -> None:
        for name in ("googleapiclient", "google.auth"):  # each fault is reported once, by us
            logging.getLogger(name).setLevel(logging.ERROR)
        # Otherwise it fetches this list from another host, with no time-out.
        ee.deprecation._DEPRECATED_ASSETS_URL = "data:,{}"
        ee.Reset()
        ee.data.setMaxRetries(0)
        ee.Initialize(
            _credentials(self.connection.key_file),
            url=self.connection.url,
            project=self.connection.project,
            http_transport=Transport(self.connection.deadline_seconds),
        )
        ee.data.setDefaultWorkloadTag(WORKLOAD_TAG)

    def _persist(self, request: Callable[[], Answer]) -> Answer:
        failures, heavy_tries, bound = 0, 0, self.connection.pause_seconds

        def attempt() -> Answer:
            nonlocal failures, heavy_tries
            with self._throttle.turn():
                raise_if_announced()
                try:
                    return request()
                except FatalError:
                    raise
                except Exception as error:  # the client wraps only some of its faults
                    fault = explain(error, self._settings_of_assets)
                failures += not isinstance(fault, Throttled)
                heavy_tries += isinstance(fault, TooHeavy)
                raise fault

        def pause(state: tenacity.RetryCallState) -> float:
            nonlocal bound
            fault = state.outcome and state.outcome.exception()
            asked = getattr(fault, "asked_pause", 0)
            if isinstance(fault, Throttled) and not fault.was_alone:
                return asked  # it waits for its turn instead
            seconds, bound = random.uniform(0, bound), min(2 * bound, LONGEST_PAUSE_SECONDS)
            return max(seconds, asked)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Unavailable, TooHeavy)),
            stop=lambda _: failures > self.connection.retries or heavy_tries >= MOST_HEAVY_TRIES,
            wait=pause,
            reraise=True,
        )(attempt)


def _decoded(reply: bytes) -> np.ndarray:
    """Decode a reply. The client's own decoder is slow, and refuses a few hundred bands."""
    stream = BytesIO(reply)
    major, _ = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, by_columns, fields = read_header(stream, max_header_size=LARGEST_HEADER_BYTES)
    table = np.frombuffer(reply, fields, offset=stream.tell())
    return table.reshape(shape, order="F" if by_columns else "C")


def _credentials(key_file: Path | None) -> Any:
    try:
        if key_file:
            return ee.ServiceAccountCredentials(key_file=str(key_file))
        return ee.data.get_persistent_credentials()
    except TransportError:
        raise
    except Exception:  # whatever a library says of a key may quote it
        if key_file:
            raise FatalError(f"{key_file}: not a service account's JSON key. {SIGN_IN}") from None
        raise FatalError(f"Earth Engine: no valid credentials were found. {SIGN_IN}") from None


def _kept(question: str, ask: Callable[[], Any]) -> Any:
    digest = hashlib.sha256(question.encode()).hexdigest()
    path = ANSWERS / digest[:2] / f"{digest[2:24]}.json"
    if not path.exists():
        write_text(path, json.dumps(ask()))
    return json.loads(path.read_bytes())
