"""HTTP for the Earth Engine client, whose own time-out limits each wait and not the request."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

import httplib2
import requests
from requests.adapters import HTTPAdapter
from urllib3 import Timeout
from urllib3.exceptions import HTTPError

from earthadapt.sources.earth_engine.connection import MOST_REQUESTS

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
