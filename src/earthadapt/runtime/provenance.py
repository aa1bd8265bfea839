"""Where a stored result came from. Nothing here names a path or a host."""

import json
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Any

from earthadapt.runtime.job import Job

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
