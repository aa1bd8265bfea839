"""HTTP downloads that go on from where they stopped.

Jobs that fetch one file each.
"""

import re
import subprocess
import sys
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from filelock import FileLock
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
)
from urllib3.exceptions import HTTPError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import add_lines, hash_of
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import RESULTS, SCRATCH

RETRIES = 5  # in a row, without getting any further
FIRST_PAUSE_SECONDS = 2.0
TIMEOUT_SECONDS = 60
BLOCK_BYTES = 1 << 20
FAULTS = (requests.RequestException, HTTPError)
WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# Ranges count the bytes of the file itself. Source Cooperative refuses some libraries' own names.
HEADERS = {"Accept-Encoding": "identity", "User-Agent": "earthadapt"}


def remote_size(url: str) -> int | None:
    try:
        with requests.get(url, headers=HEADERS, stream=True, timeout=10) as response:
            return _extent(response)[1] if response.ok else None
    except requests.RequestException:  # the download will say what is wrong
        return None


def download(job: Job, url: str, partial: Path) -> None:
    """Download to `partial`. That stays after a failure, and the next attempt adds to it."""

    def announce(state: RetryCallState) -> None:
        job.log.info(f"the download broke off; trying again in {state.upcoming_sleep:g} s")

    # An attempt that got further counts as no failure, and the count of failures starts again.
    retrying = Retrying(
        retry=retry_if_exception_type(FAULTS),
        stop=stop_after_attempt(1 + RETRIES),
        wait=wait_exponential(FIRST_PAUSE_SECONDS),
        before_sleep=announce,
        reraise=True,
    )
    furthest = _size(partial)

    def is_whole() -> bool:
        try:
            _go_on(job, url, partial)
        except FAULTS:
            if _size(partial) <= furthest:
                raise
            return False
        return True

    try:
        while not retrying(is_whole):
            furthest = _size(partial)
            job.log.info("the download broke off; going on")
    except FAULTS as error:
        raise UserError(
            f"could not download {url}: {error}. Check the network and run again; the "
            f"{_size(partial) / 1e6:,.0f} MB so far are kept."
        ) from error


def _go_on(job: Job, url: str, partial: Path) -> None:
    version_file = partial.with_suffix(".version")
    version = version_file.read_text() if version_file.exists() else None
    have = _size(partial) if version is not None else 0
    headers = HEADERS | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        status = response.status_code
        resumed = status == HTTPStatus.PARTIAL_CONTENT
        start, total = _extent(response)
        if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and have == total:
            return
        found = f"{total} {response.headers.get('ETag')} {response.headers.get('Last-Modified')}"
        unfit = resumed and (start, found) != (have, version)
        if have and (unfit or status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
            partial.unlink()
            raise requests.RequestException("the file has changed on the server")
        if 400 <= status < 500 and status not in WORTH_RETRYING:
            raise UserError(f"could not download {url}: {status} {response.reason}. Check the URL.")
        response.raise_for_status()
        if resumed:
            job.log.info(f"resuming at {have / 1e6:,.0f} MB")
        with partial.open("ab" if resumed else "wb") as file:
            version_file.write_text(found)
            # Whatever has arrived is kept, where `iter_content` would drop a broken block.
            while block := response.raw.read1(BLOCK_BYTES, decode_content=True):
                file.write(block)
                if total and file.tell() < total:
                    job.progress(file.tell() // 10**6, total // 10**6 + 1, "MB")
    if total and _size(partial) < total:
        raise requests.RequestException(
            f"the server stopped at {_size(partial):,} of {total:,} bytes"
        )


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where the body starts in the file, and the size of the whole file."""
    if match := re.fullmatch(
        r"bytes (?:(\d+)-\d+|\*)/(\d+)", response.headers.get("Content-Range", "")
    ):
        return int(match[1] or 0), int(match[2])
    length = response.headers.get("Content-Length", "")
    return 0, int(length) if length.isdigit() else None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def verify(file: Path, origin: str, expected: str, remedy: str) -> None:
    """Discard a download unless it has this MD5 or SHA-256."""
    algorithm = "md5" if len(expected) == 32 else "sha256"
    if (found := hash_of(file, algorithm)) != expected:
        file.unlink()
        raise UserError(
            f"{origin}: {algorithm} is {found}, not the pinned {expected}. The file was discarded. "
            f"Run again; or {remedy}."
        )


PARTIAL_DOWNLOAD = "download.partial"
WEIGHT_COMMITS = RESULTS / "weight_commits.txt"
CHANGE_THE_PIN = "change the pin, if the file was meant to change"


def fetch_wheel(job: Job, requirement: str, sha256: str) -> None:
    """Fetch a wheel through pip, so that the user's own index, proxy and certificates apply."""
    job.log.info(f"downloading {requirement}")
    with TemporaryDirectory(dir=job.scratch) as folder:
        # Binary only: preparing a source distribution would run its code.
        options = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", folder]
        command = [sys.executable, "-m", "pip", "download", "--quiet", *options, requirement]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise UserError(
                f"could not download {requirement}: {cause}. Check that pip reaches its index, "
                "then run again."
            )
        (wheel,) = Path(folder).glob("*.whl")
        verify(wheel, requirement, sha256, CHANGE_THE_PIN)
        wheel.replace(job.output)


def fetch_url(job: Job, url: str, sha256: str | None = None, remedy: str = CHANGE_THE_PIN) -> None:
    job.log.info(f"downloading {url}")
    partial = job.scratch / PARTIAL_DOWNLOAD
    download(job, url, partial)
    partial.replace(job.output)
    if sha256:
        verify(job.output, url, sha256, remedy)


def fetch_weights(job: Job, repository: str, file: str, revision: str) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import GatedRepoError

    instead = "give the encoder a local file under `weights`"
    try:
        url = hf_hub_url(repository, file, revision=revision)
        commit = pinned_commit(repository, revision, lambda: get_hf_file_metadata(url).commit_hash)
        job.log.info(f"downloading {file} of {repository} at {commit}")
        found = hf_hub_download(repository, file, revision=commit, local_dir=job.scratch / "hub")
    except GatedRepoError as error:
        raise UserError(
            f"{repository} is gated. Accept its terms on Hugging Face and run `hf auth login`, "
            f"or {instead}."
        ) from error
    except Exception as error:  # its errors derive from several HTTP libraries' classes
        raise UserError(
            f"could not download {file} of {repository} at revision {revision}: "
            f"{' '.join(str(error).split())} Check the network and the revision, or {instead}."
        ) from error
    Path(found).replace(job.output)


def pinned_commit(repository: str, revision: str, resolve: Callable[[], str | None]) -> str:
    """Return the commit that a branch or tag stood for when this project first asked `resolve`.

    A key names the revision as the study gives it, so it has to mean the same weights for good.
    """
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    with FileLock(SCRATCH / "weights.lock"):
        lines = WEIGHT_COMMITS.read_text("utf-8").splitlines() if WEIGHT_COMMITS.exists() else []
        for line in lines:
            if line.split()[:-1] == [repository, revision]:
                return line.split()[-1]
        if not (commit := resolve()):
            raise ValueError("the server named no commit.")
        add_lines(WEIGHT_COMMITS, [f"{repository} {revision} {commit}"])
    return commit
