"""Which sandbox this machine has, and how each is laid out."""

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
SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
PYTHON_PARTS = ("bin", "lib", "lib64", "share", "pyvenv.cfg")
DOCKERFILE = """\
FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends gdal-bin git jq libexpat1
RUN pip install --no-cache-dir dask geopandas h5netcdf matplotlib netCDF4 numpy pandas pillow \\
    pyyaml rasterio rioxarray scikit-image scikit-learn scipy statsmodels tqdm xarray
RUN mkdir --mode=1777 /work
"""
PROBE_SECONDS = 20


def choose_sandbox(wanted: str) -> str:
    faults = []
    for name in ("docker", "bubblewrap") if wanted == "auto" else (wanted,):
        with TemporaryDirectory() as folder:
            empty = Path(folder)
            inside = [*bubblewrap_command(empty, empty, [], Limits()), "python3", "-c", ""]
            fault = _fault_of(["docker", "info"] if name == "docker" else inside)
        if not fault:
            return name
        faults.append(f"{name}: {fault}")
    raise UserError(
        f"earthrecord.sandbox: agents write code, which is never run without a sandbox "
        f"({'; '.join(faults)}). Start Docker, or install bubblewrap. settings: [closed_book] "
        "needs neither."
    )


def _fault_of(command: list[str]) -> str:
    if not shutil.which(command[0]):
        return "it is not installed"
    try:
        ended = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return "it does not answer"
    return (ended.stderr.strip().partition("\n")[0][:120] or "it fails") if ended.returncode else ""


def bubblewrap_command(view: Path, home: Path, hidden: Iterable[Path], limits: Limits) -> list[str]:
    """All that comes before the command to run. Only what is listed here exists inside."""
    python = {
        Path(prefix) / part for prefix in (sys.base_prefix, sys.prefix) for part in PYTHON_PARTS
    }
    shown = [path for path in (*map(Path, SYSTEM), *python) if path.exists()]
    mounts = [(path, ["--ro-bind", str(path)]) for path in shown]
    # A project may lie under /usr, and an installed earthadapt holds the example's answers.
    for secret in (path.resolve() for path in (*hidden, PACKAGE)):
        cover = ["--tmpfs"] if secret.is_dir() else ["--ro-bind", "/dev/null"]
        for path in (each for each in shown if each.resolve() in secret.parents):
            mounts.append((path / secret.relative_to(path.resolve()), cover))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(limits.cpus))
    environment = {
        "PATH": f"{Path(sys.prefix, 'bin')}:/usr/bin:/bin",
        "HOME": "/work",
        "LANG": "C.UTF-8",
    }
    for folder in ("work", "tmp"):
        (home / folder).mkdir(exist_ok=True)
    return [
        shutil.which("bwrap") or "bwrap",
            "--unshare-all",
            "--unshare-user",
            "--die-with-parent",
            "--new-session",
        "--uid", USER, "--gid", USER, "--cap-drop", "ALL", "--clearenv", "--hostname", "sandbox",
        *(word for pair in (environment | threads).items() for word in ("--setenv", *pair)),
        "--proc", "/proc", "--dev", "/dev", "--bind", str(home / "tmp"), "/tmp",
        "--ro-bind", str(view), "/data", "--bind", str(home / "work"), "/work",
        # Last, since Python may lie under /work or /tmp.
        *(word for path, how in sorted(mounts) for word in (*how, str(path))),
        "--remount-ro", "/", "--chdir", "/work",
        "sh", "-c", f'ulimit -d {limits.memory_gb << 20}; exec "$@"', "sh",
    ]  # fmt: skip


def dockers_cpus() -> int:
    """Docker refuses to give a container more, and may itself run in a smaller virtual machine."""
    command = ["docker", "info", "--format", "{{.NCPU}}"]
    return int(subprocess.check_output(command, timeout=PROBE_SECONDS))


def compose_file(view: Path, limits: Limits, image: str | None, cpus: int) -> dict[str, Any]:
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
