"""Requests a tile, the gain from 16 workers, and the cost of being throttled, on the stand-in.

Run `python -m benchmarks.earth_engine`. It exits with 1 if any of them misses its target.
A first pass has the stand-in evaluate every request. The timed passes get those replies again, so
that its work, which the real service does elsewhere, does not take this machine's cores.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"NO_GCE_CHECK": "true", "LOOPBACK_ONLY": "1", "no_proxy": "127.0.0.1"}

from earthadapt.workflow.run import KEEP_FREED_MEMORY
from tests.support.earth_engine import write_study
from tests.support.label_surveys import write_wosis
from tests.support.project import REPOSITORY
from tests.support.stand_in.service import standing_in
from tests.support.stand_in.world import World

LATENCY = 0.2  # seconds per request
WORKERS, DEFAULT_WORKERS = 16, 20
SLOTS = 5  # the requests that the throttling service allows at once
MAX_REQUESTS_PER_TILE = 4
MIN_SPEEDUP = 8
MAX_SLOWDOWN = 1.3
# The shard's whole job is timed, with its sign-in, in a process of its own as under Snakemake.
TIMED_SCRIPT = """
import time, tests.support.guard.sitecustomize, earthadapt.sources.earth_engine.fetching
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from tests.support.tiny import build, tiles_of
tiles = tiles_of(Plan(load_grid({"study": "live.yaml"})))
build(tiles.inputs["points"])
started = time.perf_counter()
build(tiles.unkeyed_inputs["shard 0"])
print(time.perf_counter() - started)
build(tiles)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=240)
    parser.add_argument("--only-throttled", action="store_true")
    options = parser.parse_args()
    count = options.tiles
    world = World()
    locations = [(0.3 + step / 10, 45.0) for step in range(count)]
    for location in locations:
        world.site(*location, reach=900).whole()
    with TemporaryDirectory() as name, standing_in(world.assets, Path(name)) as server:
        layers = [(number, *location, 0, 5, 6.5) for number, location in enumerate(locations)]
        archive = write_wosis(Path(name, "wosis.zip"), layers)

        def seconds(workers: int) -> float:
            with TemporaryDirectory() as folder:
                points = {"kind": "wosis", "property": "pH", "file": str(archive)}
                connection = {"requests": workers, "shards": 1, "pause_seconds": 2}
                write_study(Path(folder), server, points, {"tile_size": 128}, connection)
                environment = os.environ | KEEP_FREED_MEMORY | {"PYTHONPATH": str(REPOSITORY)}
                command = [sys.executable, "-c", TIMED_SCRIPT]
                return float(subprocess.check_output(command, cwd=folder, env=environment))

        server.replies = {}
        seconds(2)
        requests, server.latency = server.count() / count, LATENCY
        server.slots = SLOTS
        fitted, before = seconds(SLOTS), server.count()
        throttled = seconds(DEFAULT_WORKERS)  # a tile that failed would stop the store's job
        refused = sum(bool(fault) for _, _, fault in server.requests[before:])
        print(
            f"{count} tiles where {SLOTS} requests are allowed at once: {DEFAULT_WORKERS} workers "
            f"{throttled:.1f} s with {refused} refusals, {SLOTS} workers {fitted:.1f} s: "
            f"{throttled / fitted:.2f} times (target {MAX_SLOWDOWN})"
        )
        if options.only_throttled:
            return int(throttled / fitted > MAX_SLOWDOWN)
        server.slots = None
        alone, together = seconds(1), seconds(WORKERS)
    print(
        f"{count} soil tiles of 128 px: {requests:.2f} requests a tile; "
        f"at {LATENCY * 1000:.0f} ms, one worker {alone:.1f} s, "
        f"{WORKERS} workers {together:.1f} s: {alone / together:.1f} times"
    )
    is_slow = alone / together < MIN_SPEEDUP or throttled / fitted > MAX_SLOWDOWN
    return int(requests > MAX_REQUESTS_PER_TILE or is_slow)


if __name__ == "__main__":
    sys.exit(main())
