"""Checksums of files and folders. Slow ones are remembered, because every job plans again."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from earthadapt.keys.syntax import sha256_of_text
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_of, write_text
from earthadapt.runtime.locations import SCRATCH

REMEMBER_ABOVE_BYTES = 16_000_000
ANNOUNCE_ABOVE_BYTES = 2_000_000_000
# Every job plans again. It is told the run's checksums, and need not list 200,000 files.
TOLD = "EARTHADAPT_DATA_SET_CHECKSUMS"


def checksum(path: Path, algorithm: str = "sha256") -> str:
    try:
        if path.stat().st_size <= REMEMBER_ABOVE_BYTES:
            return hash_of(path, algorithm)
        return remembered(path, algorithm, partial(hash_of, path, algorithm))
    except OSError as error:
        raise UserError(f"{path}: cannot be read for its checksum: {error.strerror}.") from error


def remembered(
    path: Path, question: object, find_out: Callable[[], str], files: Iterable[Path] = ()
) -> str:
    """Answer a question about a file or a folder's `files`, and keep it until they change."""
    states = {str(file): file.stat() for file in files or [path.resolve()]}
    stamps = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states.items()]
    note = SCRATCH / "checksums" / sha256_of_text(ascii((str(path.resolve()), stamps, question)))
    if note.is_file():
        return note.read_text("utf-8")
    if sum(state.st_size for state in states.values()) > ANNOUNCE_ABOVE_BYTES:
        print(f"reading {path} for its checksum, which is then remembered", file=sys.stderr)
    answer = find_out()
    with suppress(OSError, UserError):
        write_text(note, answer)
    return answer


@dataclass(frozen=True)
class FolderCopy:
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
        """Return the checksum; in a job, the one that its run found."""
        told = json.loads(os.environ.get(TOLD, "{}"))
        return told.get(self.identity) or self.current_checksum()

    def current_checksum(self) -> str | None:
        """Return a checksum of names and contents, or None if the copy is not whole."""
        if self.missing:
            return None
        try:
            entries = (self.folder / name for name in (*self.needs, *self.may_hold))
            files = list(dict.fromkeys(file for entry in entries for file in _files_of(entry)))
            return remembered(self.folder, "checksum", partial(self._read, files), files)
        except OSError as error:
            raise UserError(
                f"{error.filename}: {error.strerror}. Make it readable, or remove it."
            ) from error

    def _read(self, files: list[Path]) -> str:
        return _digest([(f.relative_to(self.folder).as_posix(), hash_of(f)) for f in files])


def tell_jobs(checksums: Iterable[tuple[FolderCopy, str | None]]) -> None:
    told = {copy.identity: checksum for copy, checksum in checksums if checksum}
    os.environ[TOLD] = json.dumps(json.loads(os.environ.get(TOLD, "{}")) | told)


def _files_of(entry: Path) -> Iterator[Path]:
    """Yield its files in a fixed order, without the hidden ones that file browsers leave behind."""
    if entry.is_file():
        yield entry
    for folder, folders, files in os.walk(entry, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _digest(content: object) -> str:
    return sha256_of_text(json.dumps(content))
