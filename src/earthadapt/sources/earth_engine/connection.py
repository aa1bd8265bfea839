"""Settings of the connection to Earth Engine."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from earthadapt.runtime.settings import OptionalFile, Settings

URL = "https://earthengine.googleapis.com"
MOST_REQUESTS = 40


def _own_or_googles(url: str) -> str:
    parts = urlsplit(url)
    host = parts.hostname or ""
    at_google = parts.scheme == "https" and host.endswith(".googleapis.com")
    local = parts.scheme == "http" and host in ("127.0.0.1", "localhost")
    if not (at_google or local) or parts.username or parts.query or "\\" in url:
        raise ValueError(f"requests carry your credentials. Give an address such as {URL}.")
    return url.rstrip("/")


class Connection(Settings):
    """How to reach Earth Engine. It is no part of any key."""

    project: Annotated[str, Field(pattern=r"^[\w.:-]+$")] | None = None
    key_file: OptionalFile = None
    url: Annotated[str, AfterValidator(_own_or_googles)] = URL
    requests: Annotated[int, Field(ge=1, le=MOST_REQUESTS)] = 20
    shards: Annotated[int, Field(ge=1, le=1000)] = 16
    deadline_seconds: Annotated[float, Field(gt=0, le=3600)] = 330
    retries: Annotated[int, Field(ge=0, le=20)] = 6
    pause_seconds: Annotated[float, Field(ge=0, le=60)] = 2
    patience_seconds: Annotated[float, Field(ge=0)] = 1800  # with every request refused
