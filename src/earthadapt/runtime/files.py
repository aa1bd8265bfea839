"""Atomic writes, and the lock that allows one run at a time in a folder.

A file is written under a temporary name and then renamed, so no reader ever sees half of it.
"""

import errno
import glob
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import AcquireReturnProxy, FileLock, Timeout

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import SCRATCH

NEARLY_FULL_BYTES = 1 << 20


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


@contextmanager
def translate_disk_errors(folder: Path) -> Iterator[None]:
    """Turn any error into a `UserError` if the disk is full, which HDF5 and torch do not say."""
    try:
        yield
    except Exception as error:
        reported = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        reported |= os.strerror(errno.ENOSPC) in str(error)
        if not reported and not _is_nearly_full(folder):
            raise
        raise UserError(
            f"the disk is full: could not write in {folder}. Finished files are whole. Free some "
            "space (`earthadapt prune` can help) and run the same command again."
        ) from error


def _is_nearly_full(folder: Path) -> bool:
    usage = shutil.disk_usage(folder) if folder.exists() else None
    return bool(usage and usage.total and usage.free < NEARLY_FULL_BYTES)  # /proc has no size


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no error."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with translate_disk_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            _flush(partial)
            partial.replace(path)
    finally:
        with suppress(NotADirectoryError):
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def add_lines(file: Path, lines: Sequence[str]) -> None:
    """Append those lines that a file such as .gitignore lacks."""
    content = file.read_bytes() if file.exists() else b""
    if new := [line for line in map(str.encode, lines) if line not in content.splitlines()]:
        with atomic_write(file.resolve()) as partial:
            partial.write_bytes(b"\n".join([*filter(None, [content.rstrip(b"\n")]), *new, b""]))


def remove_partials(folder: Path, name: str = "") -> None:
    """Delete what killed processes were writing in a folder, or only to the file of this name."""
    for partial in folder.glob(f".{glob.escape(name) or '*'}.*.partial"):
        writer = partial.suffixes[-2][1:]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            partial.unlink(missing_ok=True)


def move_into_place(finished: Path, destination: Path) -> None:
    """Move a finished file atomically, also from one disk to another."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    _flush(finished)
    try:
        finished.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomic_write(destination) as partial:
            shutil.copyfile(finished, partial)
        finished.unlink()


def _flush(path: Path) -> None:
    # Without this, a power cut can leave an empty file under the final name.
    with path.open("rb") as file:
        os.fsync(file.fileno())


def lock_folder() -> AcquireReturnProxy:
    """Lock the current folder for a `with` block, or raise a `UserError` if a run holds it.

    The system frees the lock when its holder dies, so a killed run needs no `--unlock`.
    """
    lock = FileLock(SCRATCH / "run.lock", thread_local=False)
    try:
        with translate_disk_errors(SCRATCH):
            SCRATCH.mkdir(exist_ok=True)
            return lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(
            "a run is in progress in this folder. Wait for it to end, or stop it."
        ) from error
