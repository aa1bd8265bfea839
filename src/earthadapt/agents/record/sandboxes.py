"""EarthRecord's two sandboxes, Docker and bubblewrap: which of them works here, and their layouts.

In both, the agent reads the view at /data, writes in /work, is not root and has no network.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from earthadapt.agents.study.record_settings import Limits
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import PACKAGE

USER = "1000"
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
SYSTEM_PATHS = (*SYSTEM_FOLDERS, "/etc/alternatives", "/etc/ld.so.cache")
PYTHON_PARTS = ("bin", "lib", "lib64", "share", "pyvenv.cfg")
DOCKERFILE = """\
FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends gdal-bin git jq libexpat1
RUN pip install --no-cache-dir dask geopandas h5netcdf matplotlib netCDF4 numpy pandas pillow \\
    pyyaml rasterio rioxarray scikit-image scikit-learn scipy statsmodels tqdm xarray
RUN mkdir --mode=1777 /work
"""
PROBE_SECONDS = 20


def choose_sandbox(setting: str) -> str:
    """Return `docker` or `bubblewrap`, whichever the setting allows and this machine can run."""
    errors = []
    for name in ("docker", "bubblewrap") if setting == "auto" else (setting,):
        with TemporaryDirectory() as folder:
            empty = Path(folder)
            bubblewrap = [*bubblewrap_command(empty, empty, [], Limits()), "python3", "-c", ""]
            error = _probe(["docker", "info"] if name == "docker" else bubblewrap)
        if not error:
            return name
        errors.append(f"{name}: {error}")
    raise UserError(
        f"earthrecord.sandbox: agents write code, which is never run without a sandbox "
        f"({'; '.join(errors)}). Start Docker, or install bubblewrap. settings: [closed_book] "
        "needs neither."
    )


def _probe(command: list[str]) -> str:
    """Run a command, and return why it fails, or an empty text if it works."""
    if not shutil.which(command[0]):
        return "it is not installed"
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return "it does not answer"
    first_line = result.stderr.strip().partition("\n")[0][:120]
    return (first_line or "it fails") if result.returncode else ""


def bubblewrap_command(view: Path, home: Path, hidden: Iterable[Path], limits: Limits) -> list[str]:
    """Return the prefix of a command line that runs the rest of it in the sandbox.

    Only what is mounted here exists inside. `home` holds the writable /work and /tmp. The `hidden`
    paths are covered if they lie within a mounted folder.
    """
    python = {Path(root, part) for root in (sys.base_prefix, sys.prefix) for part in PYTHON_PARTS}
    visible = [path for path in (*map(Path, SYSTEM_PATHS), *python) if path.exists()]
    mounts = [(path, ["--ro-bind", str(path)]) for path in visible]
    # A project may lie under /usr, and an installed earthadapt holds the example's answers.
    for secret in (path.resolve() for path in (*hidden, PACKAGE)):
        cover = ["--tmpfs"] if secret.is_dir() else ["--ro-bind", "/dev/null"]
        for parent in (path for path in visible if path.resolve() in secret.parents):
            mounts.append((parent / secret.relative_to(parent.resolve()), cover))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(limits.cpus))
    environment = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": "/work", "LANG": "C.UTF-8"}
    for folder in ("work", "tmp"):
        (home / folder).mkdir(exist_ok=True)
    return [
        shutil.which("bwrap") or "bwrap",
        "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session",
        "--uid", USER, "--gid", USER, "--cap-drop", "ALL", "--clearenv", "--hostname", "sandbox",
        *(word for pair in (environment | threads).items() for word in ("--setenv", *pair)),
        "--proc", "/proc", "--dev", "/dev", "--bind", str(home / "tmp"), "/tmp",
        "--ro-bind", str(view), "/data", "--bind", str(home / "work"), "/work",
        # Last, since Python may lie under /work or /tmp.
        *(word for path, how in sorted(mounts) for word in (*how, str(path))),
        "--remount-ro", "/", "--chdir", "/work",
        "sh", "-c", f'ulimit -d {limits.memory_gb << 20}; exec "$@"', "sh",
    ]  # fmt: skip


def docker_cpu_count() -> int:
    """Return how many CPUs Docker has. It may run in a small virtual machine, and refuses more."""
    command = ["docker", "info", "--format", "{{.NCPU}}"]
    return int(subprocess.check_output(command, timeout=PROBE_SECONDS))


def compose_file(view: Path, limits: Limits, image: str | None, cpus: int) -> dict[str, Any]:
    """Return the Docker Compose file of the sandbox. Without `image`, it builds `DOCKERFILE`."""
    source = str(view).replace("$", "$$")  # Compose would expand it
    service: dict[str, Any] = {
        **({"image": image} if image else {"build": "."}),
        "command": ["sleep", "infinity"],
        "init": True,
        "network_mode": "none",
        "user": f"{USER}:{USER}",
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "cpus": min(limits.cpus, cpus),
        "mem_limit": f"{limits.memory_gb}g",
        "working_dir": "/work",
        "environment": {"HOME": "/work"},
        "volumes": [{"type": "bind", "source": source, "target": "/data", "read_only": True}],
    }
    if image:  # a volume takes the rights of the image's /work, which may shut our user out
        service["tmpfs"] = ["/work:exec,mode=1777"]
    else:  # on the disk, so that files do not count against the memory
        service["volumes"].append({"type": "volume", "target": "/work"})
    return {"services": {"default": service}}
