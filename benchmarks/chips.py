"""How the time and memory of importing chips grow with their number.

Run `python -m benchmarks.chips`. It imports made-up GeoTIFFs of EuroSAT's shape, from listing their
folder to the finished tile store, with nothing cached. It exits with 1 on a missed target.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from affine import Affine

from benchmarks.maps import measure

CHIPS, BANDS, SIZE, CLASSES = 500, 13, 64, 10
MAX_TIME_RATIO = 11  # for ten times the chips
MAX_MEMORY_RATIO = 1.25
MAX_BYTES = 1e9
# The workflow's own jobs. Their processor time leaves out the imports, which would flatter a ratio.
MEASURED_SCRIPT = """
import time
import earthadapt.sources.chips.importing
from earthadapt.study.loading import load_grid
from earthadapt.workflow.jobs import make
source = load_grid({"study": "study.yaml"}).study.source_of("cover")
started = time.process_time()
tiles = source.tiles()
for artifact in (*tiles.upstream, tiles):
    make(artifact)
print(time.process_time() - started, file=open("seconds", "w"))
"""


def write_study(count: int) -> None:
    generator = np.random.default_rng(0)
    for number in range(count):
        path = Path(f"chips/class {number % CLASSES}/{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        transform = Affine(10, 0, 3e5 + 1000 * (number % 300), 0, -10, 5e6 + 1000 * (number // 300))
        layout = SIZE, SIZE, BANDS, "EPSG:32633", transform, "uint16"
        with rasterio.open(path, "w", "GTiff", *layout) as file:
            file.write(generator.integers(4000, size=(BANDS, SIZE, SIZE), dtype=np.uint16))
    source = {"kind": "chips", "tile_size": SIZE, "bands": [f"band{n}" for n in range(BANDS)]}
    task = {"source": "chips", "points": {"file": "chips", "value": "class", "classes": True}}
    study = {"sources": {"chips": source}, "tasks": {"cover": task}, "methods": ["mean"]}
    Path("study.yaml").write_text(json.dumps(study))


def import_chips(count: int) -> tuple[float, int]:
    """Return the processor's seconds and the peak memory in bytes."""
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        write_study(count)
        _, peak = measure(sys.executable, "-c", MEASURED_SCRIPT)
        seconds = float(Path("seconds").read_text())
    print(f"{count:,} chips: {seconds:.1f} s, peak {peak / 1e6:,.0f} MB")
    return seconds, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, default=CHIPS, help="the smaller number of chips")
    count = parser.parse_args().chips
    (seconds, peak), (more_seconds, more_peak) = import_chips(count), import_chips(10 * count)
    print(
        f"ten times the chips: {more_seconds / seconds:.1f} times as long (at most "
        f"{MAX_TIME_RATIO}), {more_peak / peak:.2f} times the memory (at most {MAX_MEMORY_RATIO})"
    )
    is_flat = more_peak <= min(MAX_MEMORY_RATIO * peak, MAX_BYTES)
    return int(more_seconds > MAX_TIME_RATIO * seconds or not is_flat)


if __name__ == "__main__":
    sys.exit(main())
