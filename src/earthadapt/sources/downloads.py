"""Jobs that fetch one file each."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.transfer import download, verify

PARTIAL_DOWNLOAD = "download.partial"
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
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    job.say(f"downloading {file} of {repository} at {revision}")
    instead = "give the encoder a local file under `weights`"
    try:
        found = hf_hub_download(repository, file, revision=revision, local_dir=job.scratch / "hub")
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
