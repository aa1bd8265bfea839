"""Time and cache of a snapshot of 4,000 new files, against one of 400.

Run `python -m benchmarks.snapshot`. It exits with 1 if either is over 12 times as much.
"""

import os
import sys
from contextlib import chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from earthadapt.runtime.files import hash_file
from earthadapt.storage.manifests import Manifest
from earthadapt.storage.tracking import snapshot

FEW, MANY, MAX_RATIO, ROUNDS = 400, 4000, 12, 3
FILE_BYTES = 2000


def measure(count: int) -> tuple[float, int]:
    """Return the seconds and the bytes of cache. Half of the files are the others' manifests."""
    with TemporaryDirectory() as folder, chdir(folder):
        Path(".dvc").mkdir()
        Path(".dvc/config").write_text("[core]\nno_scm = true\nanalytics = false\n")
        first = Path("data/ledgers/first/000000000000.csv")
        first.parent.mkdir(parents=True)
        first.write_text("so that the files are added to a listing")
        snapshot()
        for number in range(count // 2):
            record = Path(f"data/records/seed{number}/{number:012x}.npz")
            record.parent.mkdir(parents=True)
            record.write_bytes(os.urandom(FILE_BYTES))
            Manifest({}, md5=hash_file(record, "md5")).write(record)
        started = perf_counter()
        snapshot()
        seconds = perf_counter() - started
        cached = (path for path in Path(".dvc/cache").rglob("*") if path.is_file())
        return seconds, sum(path.stat().st_size for path in cached)


def main() -> int:
    rounds = [(*measure(FEW), *measure(MANY)) for _ in range(ROUNDS)]
    few_seconds, few_bytes, many_seconds, many_bytes = map(median, zip(*rounds, strict=True))
    times, sizes = many_seconds / few_seconds, many_bytes / few_bytes
    print(
        f"time: {FEW} files {few_seconds:.2f} s, {MANY:,} {many_seconds:.2f} s: {times:.1f} times"
    )
    print(f"cache: {few_bytes / 1e6:.2f} MB, {many_bytes / 1e6:.2f} MB: {sizes:.1f} times")
    return int(max(times, sizes) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
