"""A data set's files on this machine, and the checksum that stands for them in a key."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import sha256_of, write_text
from earthadapt.study.checksums import ANNOUNCE_ABOVE_BYTES
from earthadapt.study.locations import SCRATCH

# Every job plans again. It is told the run's checksums, and need not list 200,000 files.
TOLD = "EARTHADAPT_DATA_SET_CHECKSUMS"


@dataclass(frozen=True)
class Copy:
    """The entries of a folder that a reader uses."""

    folder: Path
    needs: tuple[str, ...]
    may_hold: tuple[str, ...] = ()

    @property
    def missing(self) -> list[Path]:
        return [self.folder / name for name in self.needs if not (self.folder / name).exists()]

    @property
    def identity(self) -> str:
        return _digest([self.folder.resolve().as_posix(), *self.needs])[:16]

    def checksum(self) -> str | None:
        """As the run found it, if this is one of its jobs."""
        told = json.loads(os.environ.get(TOLD, "{}"))
        return told.get(self.identity) or self.current_checksum()

    def current_checksum(self) -> str | None:
        """Of names and contents, and remembered until a file changes. None if it is not whole."""
        if self.missing:
            return None
        try:
            entries = (self.folder / name for name in (*self.needs, *self.may_hold))
            files = {file: file.stat() for entry in entries for file in _files_of(entry)}
            state = [(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in files.items()]
            note = SCRATCH / "checksums" / _digest([self.identity, state])
            if note.is_file():
                return note.read_text()
            if sum(status.st_size for status in files.values()) > ANNOUNCE_ABOVE_BYTES:
                message = f"reading {self.folder} for its checksum, which is then remembered"
                print(message, file=sys.stderr)
            checksum = _digest(
                [(f.relative_to(self.folder).as_posix(), sha256_of(f)) for f in files]
            )
        except OSError as error:
            raise UserError(
                f"{error.filename}: {error.strerror}. Make it readable, or remove it."
            ) from error
        with suppress(OSError, UserError):
            write_text(note, checksum)
        return checksum


def tell_jobs(checksums: Iterable[tuple[Copy, str | None]]) -> None:
    told = {copy.identity: checksum for copy, checksum in checksums if checksum}
    os.environ[TOLD] = json.dumps(json.loads(os.environ.get(TOLD, "{}")) | told)


def _files_of(entry: Path) -> Iterator[Path]:
    """In a fixed order, and without hidden files, which file browsers leave behind."""
    if entry.is_file():
        yield entry
    for folder, folders, files in os.walk(entry, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
