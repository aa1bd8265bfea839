"""Jobs that fetch one file each."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import add_lines
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import RESULTS, SCRATCH
from earthadapt.sources.transfer import download, verify

PARTIAL_DOWNLOAD = "download.partial"
WEIGHT_COMMITS = RESULTS / "weight_commits.txt"
CHANGE_THE_PIN = "change the pin, if the file was meant to change"


def fetch_wheel(job: Job, requirement: str, sha256: str) -> None:
    """Fetch a wheel through pip, so that the user's own index, proxy and certificates apply."""
    job.say(f"downloading {requirement}")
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
    job.say(f"downloading {url}")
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
        job.say(f"downloading {file} of {repository} at {commit}")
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
