"""What a failed request means: try again, give up on it, or stop the run."""

import re
from http import HTTPStatus

import ee
from google.auth.exceptions import GoogleAuthError, TransportError
from googleapiclient.errors import HttpError

from earthadapt.runtime.halting import Halt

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
        return Halt(f"Earth Engine: the credentials were refused, or have expired. {SIGN_IN}")
    if isinstance(error, ee.EEException) and "project" in str(error):
        return Halt(f"Earth Engine: no project is chosen. {CHOOSE_PROJECT}")
    return Unavailable(f"the reply was not readable ({type(error).__name__})")


def _from_status(error: HttpError, assets: dict[str, str]) -> Exception:
    status, said = error.resp.status, _clean(str(error.reason))
    message = f"HTTP {status}: {said}"
    if absent := NO_ASSET.search(str(error.reason)):
        for asset, setting in assets.items():
            # Some messages put the owning project before the id.
            if f"/{absent[1]}".endswith(f"/{asset}"):
                return Halt(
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
        return Halt(f"Earth Engine: the credentials were refused. {SIGN_IN}")
    if status == HTTPStatus.FORBIDDEN or re.match(r"Project .* (not found|deleted)", said):
        return Halt(f"Earth Engine refused the project ({said}) {REGISTER}")
    return RequestFailed(message)


def _clean(text: str) -> str:
    return _SECRET.sub("[hidden]", " ".join(text.split()))[:LONGEST_MESSAGE]
