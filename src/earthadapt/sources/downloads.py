"""The jobs that download one file each: from a URL, a Python package index or Hugging Face.

`interface.download_recipe` gives their recipes. HTTP downloads resume where they stopped, and the
job that fetches a published data set uses `download` and `verify_download` too.
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from filelock import FileLock
from urllib3.exceptions import HTTPError

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import add_lines, hash_file
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import RESULTS, SCRATCH

RETRIES = 5  # in a row, without receiving any new bytes
FIRST_PAUSE_SECONDS = 2.0
TIMEOUT_SECONDS = 60
BLOCK_BYTES = 1 << 20
RETRIED_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# Ranges count uncompressed bytes. Source Cooperative refuses the User-Agent of `requests`.
HEADERS = {"Accept-Encoding": "identity", "User-Agent": "earthadapt"}
PARTIAL_DOWNLOAD = "download.partial"
WEIGHT_COMMITS = RESULTS / "weight_commits.txt"
CHANGE_THE_PIN = "change the pin, if the file was meant to change"


def fetch_url(job: Job, url: str, sha256: str | None = None, remedy: str = CHANGE_THE_PIN) -> None:
    """Download `url`. If its checksum is not `sha256`, the error suggests `remedy`."""
    job.log.info(f"downloading {url}")
    partial = job.scratch / PARTIAL_DOWNLOAD
    download(job, url, partial)
    partial.replace(job.output)
    if sha256:
        verify_download(job.output, url, sha256, remedy)


def fetch_wheel(job: Job, requirement: str, sha256: str) -> None:
    """Download a wheel through pip, so that the user's own index, proxy and certificates apply."""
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
        verify_download(wheel, requirement, sha256, CHANGE_THE_PIN)
        wheel.replace(job.output)


def fetch_weights(job: Job, repository: str, file: str, revision: str) -> None:
    """Download one file of a Hugging Face repository, at the commit pinned for `revision`."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import GatedRepoError

    remedy = "give the encoder a local file under `weights`"
    try:
        url = hf_hub_url(repository, file, revision=revision)
        commit = pinned_commit(repository, revision, lambda: get_hf_file_metadata(url).commit_hash)
        job.log.info(f"downloading {file} of {repository} at {commit}")
        path = hf_hub_download(repository, file, revision=commit, local_dir=job.scratch / "hub")
    except GatedRepoError as error:
        raise UserError(
            f"{repository} is gated. Accept its terms on Hugging Face and run `hf auth login`, "
            f"or {remedy}."
        ) from error
    except Exception as error:  # its errors derive from several HTTP libraries' classes
        raise UserError(
            f"could not download {file} of {repository} at revision {revision}: "
            f"{' '.join(str(error).split())} Check the network and the revision, or {remedy}."
        ) from error
    Path(path).replace(job.output)


def pinned_commit(repository: str, revision: str, resolve: Callable[[], str | None]) -> str:
    """Return the commit of a branch or tag. `resolve` is asked once, and its answer is recorded.

    A key holds the revision as the study gives it, so that must always mean the same weights.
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


def verify_download(file: Path, origin: str, expected: str, remedy: str) -> None:
    """Delete `file` and raise a UserError, unless its MD5 or SHA-256 is `expected`."""
    algorithm = "md5" if len(expected) == 32 else "sha256"
    if (actual := hash_file(file, algorithm)) != expected:
        file.unlink()
        raise UserError(
            f"{origin}: {algorithm} is {actual}, not the pinned {expected}. The file was "
            f"discarded. Run again; or {remedy}."
        )


def remote_size(url: str) -> int | None:
    """Return the size in bytes that the server reports for `url`, if any."""
    try:
        with requests.get(url, headers=HEADERS, stream=True, timeout=10) as response:
            return _content_range(response)[1] if response.ok else None
    except requests.RequestException:  # the download will say what is wrong
        return None


def download(job: Job, url: str, partial: Path) -> None:
    """Download `url` to `partial`, which is kept after a failure so that a later call resumes."""
    failures = 0
    largest_size = _size(partial)
    while True:
        try:
            return _download_rest(job, url, partial)
        except (requests.RequestException, HTTPError) as error:
            if _size(partial) > largest_size:  # an attempt that made progress resets the count
                failures = 0
                largest_size = _size(partial)
                job.log.info("the download broke off; going on")
            elif failures < RETRIES:
                pause = FIRST_PAUSE_SECONDS * 2**failures
                failures += 1
                job.log.info(f"the download broke off; trying again in {pause:g} s")
                time.sleep(pause)
            else:
                raise UserError(
                    f"could not download {url}: {error}. Check the network and run again; the "
                    f"{_size(partial) / 1e6:,.0f} MB so far are kept."
                ) from error


def _download_rest(job: Job, url: str, partial: Path) -> None:
    """Request the bytes that `partial` lacks, once. It is deleted if the remote file changed."""
    version_file = partial.with_suffix(".version")
    saved_version = version_file.read_text() if version_file.exists() else None
    offset = _size(partial) if saved_version is not None else 0
    headers = HEADERS | ({"Range": f"bytes={offset}-"} if offset else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        status = response.status_code
        resumed = status == HTTPStatus.PARTIAL_CONTENT
        past_the_end = status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        start, total = _content_range(response)
        if past_the_end and offset == total:
            return
        version = f"{total} {response.headers.get('ETag')} {response.headers.get('Last-Modified')}"
        if offset and (past_the_end or (resumed and (start, version) != (offset, saved_version))):
            partial.unlink()
            raise requests.RequestException("the file has changed on the server")
        if 400 <= status < 500 and status not in RETRIED_STATUSES:
            raise UserError(f"could not download {url}: {status} {response.reason}. Check the URL.")
        response.raise_for_status()
        if resumed:
            job.log.info(f"resuming at {offset / 1e6:,.0f} MB")
        with partial.open("ab" if resumed else "wb") as file:
            version_file.write_text(version)
            # `read1` keeps whatever has arrived, where `iter_content` would drop a broken block.
            while block := response.raw.read1(BLOCK_BYTES, decode_content=True):
                file.write(block)
                if total and file.tell() < total:
                    job.progress(file.tell() // 10**6, total // 10**6 + 1, "MB")
    if total and (size := _size(partial)) < total:
        raise requests.RequestException(f"the server stopped at {size:,} of {total:,} bytes")


def _content_range(response: requests.Response) -> tuple[int, int | None]:
    """Return the offset of the response's body in the file, and the size of the whole file."""
    content_range = response.headers.get("Content-Range", "")
    if match := re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", content_range):
        return int(match[1] or 0), int(match[2])
    length = response.headers.get("Content-Length", "")
    return 0, int(length) if length.isdigit() else None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
