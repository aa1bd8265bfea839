"""The finished chunks of a map, which wait in scratch/ until the whole map is written."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import time

import numpy as np
from filelock import FileLock, Timeout

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import naming_a_full_disk, replacing, write_text
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.locations import SCRATCH

PREDICTIONS = SCRATCH / "predictions"
FORMAT, FORMAT_VERSION = "map chunk", 1
DESTINATION = "out.txt"  # names the map that the chunks are for
ABANDONED_AFTER_DAYS = 30
Chunk = tuple[int, int]  # the row and column of its first tile


class ChunkFolder:
    """The chunks of one map. Each is a zip archive, whose checksum is tested when it is read."""

    def __init__(self, key: str) -> None:
        self.path = PREDICTIONS / key

    def file(self, chunk: Chunk) -> Path:
        return self.path / "{}_{}.npz".format(*chunk)

    def write(self, chunk: Chunk, values: np.ndarray) -> None:
        with replacing(self.file(chunk)) as partial:
            write_archive(partial, FORMAT, FORMAT_VERSION, {}, {"values": values})

    def read(self, chunk: Chunk) -> np.ndarray:
        return read_archive(self.file(chunk), FORMAT, FORMAT_VERSION)[1]["values"]

    def is_whole(self, chunk: Chunk) -> bool:
        with suppress(UserError):
            self.read(chunk)
            return True
        return False

    @contextmanager
    def writing(self, out: Path) -> Iterator[None]:
        """Hold the folder while the map `out` is made. Once it is, clear up."""
        with naming_a_full_disk(PREDICTIONS), _lock_of(self.path):
            write_text(self.path / DESTINATION, ascii(out.resolve()))
            yield
        for folder in PREDICTIONS.glob("*/"):
            with suppress(Timeout, FileNotFoundError), _lock_of(folder).acquire(blocking=False):
                if _is_abandoned(folder, out):
                    shutil.rmtree(folder)
                    folder.with_suffix(".lock").unlink()


def _is_abandoned(folder: Path, finished: Path) -> bool:
    """Whether the map that these chunks are for has been written, or they have waited too long."""
    note = folder / DESTINATION
    if note.exists() and note.read_text() == ascii(finished.resolve()):
        return True
    return time() - folder.stat().st_mtime > ABANDONED_AFTER_DAYS * 24 * 3600


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))
