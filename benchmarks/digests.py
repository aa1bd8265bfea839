"""The share of the default study's time that goes to digests, manifests and checks for damage.

Run `python -m benchmarks.digests`. It makes the whole study in a temporary folder, in one process,
and exits with 1 if they add 5% or more. Starting jobs is not counted, which overstates the share.
"""

import shutil
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, chdir
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from earthadapt.runtime.locations import DOWNLOADS
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from tests.support.tiny import build

MAX_SHARE = 0.05
TIMED = {
    "checking inputs": ["workflow.jobs.verify_checksum"],
    "looking for finished work": ["storage.reuse.reuse_artifact"],
    "digests": ["workflow.jobs.digest_of_file", "models.model.Checkpoint.digest.func"],
    "manifests": [
        "workflow.jobs.hash_file",
        "storage.reuse.manifest_for",
        "storage.manifests.Manifest.write",
    ],
    "writing and verifying the checksums of stores": [
        "tiles.store.tile_checksums",
        "tiles.store.normalise_nan",
        "tiles.store.write_checksums",
        "tiles.store.write_trailer",
        "tiles.store._read_checksums",
        "tiles.store._verify_trailer",
    ],
}


def timed(function: Callable[..., Any], purpose: str, seconds: dict[str, float]) -> Any:
    def call(*arguments: Any) -> Any:
        started = perf_counter()
        try:
            return function(*arguments)
        finally:
            seconds[purpose] += perf_counter() - started

    return call


def main() -> int:
    torch.set_num_threads(1)
    seconds: Any = Counter()
    downloads = DOWNLOADS.resolve()
    with TemporaryDirectory() as folder, chdir(folder), ExitStack() as patches:
        if downloads.is_dir():
            shutil.copytree(downloads, Path(DOWNLOADS))
        plan = Plan(load_grid({}))
        for download in plan.downloads:
            build(download)
        for purpose, names in TIMED.items():
            for name in (f"earthadapt.{name}" for name in names):
                patches.enter_context(patch(name, timed(resolve_name(name), purpose, seconds)))
        started = perf_counter()
        build(plan.report)
        total = perf_counter() - started
    for purpose, spent in seconds.most_common():
        print(f"{purpose}: {spent:.1f} s")
    share = seconds.total() / (total - seconds.total())
    print(f"in all: {seconds.total():.1f} s of {total:.0f} s, which adds {share:.1%}")
    return int(share >= MAX_SHARE)


if __name__ == "__main__":
    sys.exit(main())
