"""Requests to Earth Engine, each with a deadline and a bounded number of tries."""

import hashlib
import json
import logging
import random
from collections.abc import Callable, Sequence
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import ee
import numpy as np
import tenacity
from google.auth.exceptions import TransportError
from numpy.lib import format as npy
from numpy.lib.recfunctions import structured_to_unstructured

from earthadapt.runtime.files import write_text
from earthadapt.runtime.halting import Halt, raise_if_announced
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.faults import (
    LONGEST_PAUSE_SECONDS,
    SIGN_IN,
    RequestFailed,
    Throttled,
    TooHeavy,
    Unavailable,
    explain,
)
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.settings import FOLDER, Assets
from earthadapt.sources.earth_engine.throttle import Throttle
from earthadapt.sources.earth_engine.transport import Transport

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
                    raise Halt(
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
                except Halt:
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
            raise Halt(f"{key_file}: not a service account's JSON key. {SIGN_IN}") from None
        raise Halt(f"Earth Engine: no valid credentials were found. {SIGN_IN}") from None


def _kept(question: str, ask: Callable[[], Any]) -> Any:
    digest = hashlib.sha256(question.encode()).hexdigest()
    path = ANSWERS / digest[:2] / f"{digest[2:24]}.json"
    if not path.exists():
        write_text(path, json.dumps(ask()))
    return json.loads(path.read_bytes())
