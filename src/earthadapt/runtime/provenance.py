"""Provenance of stored results, and redaction of whatever gets shared.

Checkpoints and records store their recipe, commit, library versions, device and time. Results,
manifests and logs never hold a credential, or the name of a folder outside the current one: such
a file becomes `<outside>/NAME`, and a URL loses its user, password and query.
"""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Any, TextIO, cast

from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import WORKFLOW

OUTSIDE, HIDDEN = "<outside>", "<hidden>"
USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
# HTTP libraries also quote an address from its path on.
QUERY = re.compile(r"(/[^\s?/]*\?)[^\s]*[^\s'\"):,.]")
DISTRIBUTIONS = {
    "lightning": "lightning",
    "netCDF4": "netCDF4",
    "numpy": "numpy",
    "rasterio": "rasterio",
    "sklearn": "scikit-learn",
    "timm": "timm",
    "torch": "torch",
}


def provenance(job: Job, device: str) -> dict[str, Any]:
    """Return how a job made its result, for storing with it."""
    used = [name for module, name in DISTRIBUTIONS.items() if module in sys.modules]
    return {
        "key": job.key,
        "recipe": job.recipe,
        "commit": _commit(),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in used},
        "device": device,
        "seconds": round(monotonic() - job.started, 2),
    }


def _commit() -> str | None:
    checkout = Path(__file__).resolve().parents[3]
    if (checkout / ".git").exists():
        commit = _git(checkout, "rev-parse", "HEAD")
        edited = _git(checkout, "status", "--porcelain", "src", "config")
        return f"{commit}-dirty" if commit and edited else commit
    try:
        origin = metadata.distribution("earthadapt").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def _git(checkout: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def is_outside(path: Path) -> bool:
    return Path(os.path.relpath(path)).parts[:1] == ("..",)


def public_path(path: Path) -> str:
    """Return a path relative to the current folder, or `<outside>/NAME`."""
    return f"{OUTSIDE}/{path.name}" if is_outside(path) else Path(os.path.relpath(path)).as_posix()


def without_credentials(text: str) -> str:
    return QUERY.sub(rf"\1{HIDDEN}", USER_AND_PASSWORD.sub("", text))


def redacted(value: Any) -> Any:
    """Return a copy of JSON values without credentials and outside folders."""
    if isinstance(value, Mapping):
        return {name: redacted(item) for name, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        return without_credentials(value)
    # Units such as /ha look like a path, but name no folder.
    names_a_folder = re.match(r"(/|~/|(\./)?\.\./)[^/]+/|(\./)?\.\./", value)
    return f"./{public_path(Path(value).expanduser())}" if names_a_folder else value


def unredacted(shared: Any, original: Any) -> Any:
    """Undo `redacted`: restore each value of `original` whose redacted form is in `shared`."""
    if isinstance(shared, Mapping) and isinstance(original, Mapping):
        return {name: unredacted(item, original.get(name)) for name, item in shared.items()}
    return original if redacted(original) == shared else shared


class RedactingStream:
    """A text stream that hides credentials and the names of some folders."""

    def __init__(self, stream: TextIO, folders: re.Pattern[str]) -> None:
        self._stream, self._folders = stream, folders

    def write(self, text: str) -> int:
        shared = self._folders.sub(_placeholder, without_credentials(text))
        self._stream.write(shared)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _placeholder(folder: re.Match[str]) -> str:
    return OUTSIDE if is_outside(Path(folder[0])) else "."


def redacting(stream: TextIO, paths: Iterable[Path]) -> TextIO:
    """Wrap a stream that goes to a log. `paths` are the files and folders that it may name."""
    folders = {Path(sys.prefix), Path(sys.base_prefix), WORKFLOW, Path.home(), Path.cwd()}
    for folder in {path if path.is_dir() else path.parent for path in paths}:
        folders |= set(filter(is_outside, [folder, folder.absolute(), folder.resolve()]))
    named = (str(folder) for folder in folders if folder.name not in ("", ".."))
    # The longest first, so that no part of a name is left.
    names = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
    return cast(TextIO, RedactingStream(stream, re.compile(rf"(?<![\w.>-])({names})(?![\w-])")))


def redact_output(paths: Collection[Path]) -> None:
    """Redact all that this process prints from now on."""
    sys.stdout, sys.stderr = redacting(sys.stdout, paths), redacting(sys.stderr, paths)
