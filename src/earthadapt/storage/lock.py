"""One run at a time in a folder.

The operating system frees this lock when its holder dies, so a killed run needs no `--unlock`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import BaseFileLock, FileLock, Timeout

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import naming_a_full_disk
from earthadapt.runtime.locations import SCRATCH


def claim_folder() -> BaseFileLock:
    """Lock the folder. The caller releases the lock, or exits."""
    lock = FileLock(SCRATCH / "run.lock", thread_local=False)
    try:
        with naming_a_full_disk(SCRATCH):
            SCRATCH.mkdir(exist_ok=True)
            lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(
            "a run is in progress in this folder. Wait for it to end, or stop it."
        ) from error
    return lock


@contextmanager
def folder_claimed() -> Iterator[None]:
    lock = claim_folder()
    try:
        yield
    finally:
        lock.release()
