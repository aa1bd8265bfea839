"""The settings under `machine.earth_engine`, which `service.Service` connects with."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from earthadapt.runtime.settings import OptionalFile, Settings

URL = "https://earthengine.googleapis.com"
MAX_REQUESTS = 40


def _require_google_or_loopback(url: str) -> str:
    parts = urlsplit(url)
    host = parts.hostname or ""
    at_google = parts.scheme == "https" and host.endswith(".googleapis.com")
    local = parts.scheme == "http" and host in ("127.0.0.1", "localhost")
    if not (at_google or local) or parts.username or parts.query or "\\" in url:
        raise ValueError(f"requests carry your credentials. Give an address such as {URL}.")
    return url.rstrip("/")


class Connection(Settings):
    """How to reach Earth Engine. None of these settings changes an artifact's key. Each job reads
    the credentials, and writes them nowhere."""

    project: Annotated[str, Field(pattern=r"^[\w.:-]+$")] | None = None
    """The Cloud project whose quota is used. By default it is that of `earthengine set_project`, or
    that of the key file."""
    key_file: OptionalFile = None
    """A service account's JSON key. Keep it out of git. Without one, your own login is used, and
    failing that the application default credentials."""
    url: Annotated[str, AfterValidator(_require_google_or_loopback)] = URL
    """The service's address. It may be another of Google's, such as
    `https://earthengine-highvolume.googleapis.com`. Apart from those, only loopback is accepted,
    because requests carry your credentials."""
    requests: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] = 20
    """The most requests at once, over all jobs in this folder. Earth Engine allows a project 40."""
    shards: Annotated[int, Field(ge=1, le=1000)] = 16
    """How many jobs share the fetching of one task's tiles. On Slurm they run on the login node."""
    deadline_seconds: Annotated[float, Field(gt=0, le=3600)] = 330
    """How long one whole request may take."""
    retries: Annotated[int, Field(ge=0, le=20)] = 6
    """How often a failed request is tried again."""
    pause_seconds: Annotated[float, Field(ge=0, le=60)] = 2
    """The upper bound of the random pause before the first retry. It doubles with each retry, up to
    2 minutes."""
    patience_seconds: Annotated[float, Field(ge=0)] = 1800
    """How long the service may refuse every request as one too many (status 429) before the run
    stops."""
