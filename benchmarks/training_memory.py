"""Peak memory of training ConvNeXtV2A jointly at batch 16, with its loader workers.

Run `python -m benchmarks.training_memory`. It exits with 1 at 4 GB, or if ten times the tiles take
20% more.
"""

import json
import os
import shutil
import sys
import time
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.stretching import write_long_release
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.workflow.run import KEEP_FREED_MEMORY
from tests.support.tiny import build, checkpoint_of

TILES = 300
MAX_BYTES = 4e9
MAX_GROWTH = 1.2
CONFIG = {
    "study": "paper",
    "sources": {"release": {"folder": "release"}},
    "tasks": "soil_pH",
    "encoders": "ConvNeXtV2A",
    "methods": "jt",
    "training": {"epochs": 2, "warmup_epochs": 0, "batch_size": 16},
    "machine": {"workers": 4},
}


def peak_bytes(tiles: int) -> int:
    with TemporaryDirectory() as folder, chdir(folder):
        write_long_release(Path("release"), "soil_pH", tiles)
        checkpoint = checkpoint_of(Plan(load_grid(CONFIG)), "jt")
        for upstream in checkpoint.upstream:
            build(upstream)
        command = ["-m", "earthadapt.workflow.jobs", json.dumps(CONFIG), str(checkpoint.path)]
        shared_before, peak = shutil.disk_usage("/dev/shm").used, 0
        job = psutil.Popen([sys.executable, *command], env=os.environ | KEEP_FREED_MEMORY)
        while job.poll() is None:
            with suppress(psutil.Error):  # workers come and go
                # Pages that processes share count once. Batches in transit may count twice.
                own = sum(process.memory_full_info().pss for process in (job, *job.children(True)))
                peak = max(peak, own + shutil.disk_usage("/dev/shm").used - shared_before)
            time.sleep(0.1)
        if not checkpoint.path.exists():
            raise RuntimeError("training failed")
    return peak


def main() -> int:
    few, many = peak_bytes(TILES), peak_bytes(10 * TILES)
    print(
        f"training: peak {few / 1e9:.2f} GB on {TILES:,} tiles, {many / 1e9:.2f} GB on "
        f"{10 * TILES:,}: {many / few:.2f} times"
    )
    return int(max(few, many) >= MAX_BYTES or many / few >= MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
