"""The files that an archive of the user's holds."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from earthadapt.runtime.errors import UserError

ARCHIVES = (".zip", ".gz")
LARGEST_UNPACKED_BYTES = 4_000_000_000
FAULTS = (BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, NotImplementedError, RuntimeError)


def members_of(path: Path) -> list[str]:
    """Return the names of its files, without those that a Mac adds."""
    if path.suffix.lower() == ".gz":
        return [path.stem]
    with _naming_damage(path), ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    return [name for name in names if not PurePosixPath(name).name.startswith(".")]


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that holds its files."""
    with TemporaryDirectory() as folder:
        with _naming_damage(path):
            (_gunzip if path.suffix.lower() == ".gz" else _unzip)(path, Path(folder))
        yield Path(folder)


def _unzip(path: Path, folder: Path) -> None:
    with ZipFile(path) as archive:
        _require_small_enough(path, sum(member.file_size for member in archive.infolist()))
        archive.extractall(folder, members_of(path))


def _gunzip(path: Path, folder: Path) -> None:
    with gzip.open(path) as packed, (folder / path.stem).open("wb") as file:
        while block := packed.read(1 << 20):
            file.write(block)
            _require_small_enough(path, file.tell())


def _require_small_enough(path: Path, size: int) -> None:
    if size > LARGEST_UNPACKED_BYTES:
        raise UserError(
            f"{path}: the limit is {LARGEST_UNPACKED_BYTES:,} bytes, unpacked. Unpack it yourself."
        )


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise UserError(f"{path}: not a readable archive ({error}). Pack it again.") from error
