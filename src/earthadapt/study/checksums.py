"""Checksums of files. Those of large files are remembered, because every job plans again."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.study.locations import SCRATCH

REMEMBER_ABOVE_BYTES = 16_000_000
ANNOUNCE_ABOVE_BYTES = 2_000_000_000


def checksum(path: Path, algorithm: str = "sha256") -> str:
    try:
        if path.stat().st_size <= REMEMBER_ABOVE_BYTES:
            return read_checksum(path, algorithm)
        return remembered(path, algorithm, partial(read_checksum, path, algorithm))
    except OSError as error:
        raise UserError(f"{path}: cannot be read for its checksum: {error.strerror}.") from error


def remembered(path: Path, question: object, find_out: Callable[[], str]) -> str:
    """Answer a question about a file, and keep the answer in scratch/ until the file changes."""
    status = path.stat()
    identity = str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, question
    note = SCRATCH / "checksums" / hashlib.sha256(ascii(identity).encode()).hexdigest()
    if note.is_file():
        return note.read_text("utf-8")
    answer = find_out()
    with suppress(OSError, UserError):
        write_text(note, answer)
    return answer


def read_checksum(path: Path, algorithm: str) -> str:
    if path.stat().st_size > ANNOUNCE_ABOVE_BYTES:
        print(f"reading {path} for its checksum, which is then remembered", file=sys.stderr)
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
