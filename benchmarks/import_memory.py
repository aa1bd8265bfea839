"""Peak memory of `earthadapt import`, on a sparse file with the species task's size and chunks.

Run `python -m benchmarks.import_memory`. It exits with 1 at 1 GB, or if torch is imported.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.stretching import write_long_release

TILES = 36_410
TILES_PER_CHUNK = 1138
BYTES_PER_TILE = 29 * 128 * 128 * 4
MAX_BYTES = 1e9
# VmHWM starts afresh with the program, where ru_maxrss would inherit this process's peak.
MEASURED_SCRIPT = """
import re, sys
from earthadapt.cli.app import app
app(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], "torch" in sys.modules)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=TILES, help=f"at least {TILES_PER_CHUNK}")
    tiles = parser.parse_args().tiles
    with TemporaryDirectory() as name:
        folder = write_long_release(Path(name), "species", tiles, TILES_PER_CHUNK)
        arguments = ["import", name, "--task", "species", "--out", str(folder / "species.nc")]
        started = perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", MEASURED_SCRIPT, *arguments], text=True
        )
    kibibytes, has_torch = output.split()[-2:]
    peak, total = 1024 * int(kibibytes), tiles * BYTES_PER_TILE
    print(
        f"import of {tiles:,} tiles: peak {peak / 1e6:,.0f} MB, 1/{total / peak:.0f} of the "
        f"{total / 1e9:.0f} GB of arrays; torch imported: {has_torch}; "
        f"{perf_counter() - started:.0f} s"
    )
    return int(peak >= MAX_BYTES or has_torch == "True")


if __name__ == "__main__":
    sys.exit(main())
