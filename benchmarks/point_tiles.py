"""Time and peak memory of `earthadapt tiles` on ten times the points, and how fast limits refuse.

Run `python -m benchmarks.point_tiles`. It exits with 1 above 12 times the time, at 1.5 times the
memory, or if a refusal takes longer than cutting the 1,000 tiles.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from earthadapt.labels.settings import MAX_POINTS
from tests.support.plots import write_plots, write_study
from tests.support.tiny import write_raster, write_tiny_study

FEW, MANY = 1000, 10_000
MAX_TIME_RATIO = 12
MAX_MEMORY_RATIO = 1.5
BOUNDS = 10, 45, 11, 46
PIXELS = 6000
# The imports come first, so that start-up is left out.
MEASURED = """
import re, sys, time
import earthadapt.labels.reader, earthadapt.sources.rasters.point_tiles
if sys.argv[1] == "predict":
    import earthadapt.prediction.maps
from earthadapt.cli.app import main
started = time.perf_counter()
try:
    main()
except SystemExit as ending:
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(ending.code, time.perf_counter() - started, peak)
"""
LAYERS = (
    "--layer image=image.tif cover=cover.tif --categorical cover --resolution 20 --out tiles.nc"
)
REFUSALS = {
    "rows": "labels long.csv --value v",
    "tile size": f"tiles {FEW}.csv --value v --size 5000 {LAYERS}",
    "area": "predict Asia --resolution 100m --out a.tif --config study=plots.yaml",
    "study size": "status --config study=large.yaml",
    "nesting": "status --config study=deep.yaml",
}


def measure(folder: Path, command: str, status: int) -> tuple[float, float]:
    """Run a command that must exit with `status`, and return its seconds and peak bytes."""
    result = subprocess.run(
        [sys.executable, "-c", MEASURED, *command.split()],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    code, seconds, kibibytes = result.stdout.split()[-3:]
    assert int(code) == status, result.stderr
    assert not status or "limit" in result.stderr or "1024" in result.stderr, result.stderr
    return float(seconds), 1024 * int(kibibytes)


def prepare(folder: Path) -> None:
    generator = np.random.default_rng(0)
    image = generator.integers(0, 3000, (4, PIXELS, PIXELS), dtype=np.uint16)
    for name, values in (("image", image), ("cover", (image[0] // 300).astype(np.uint8))):
        write_raster(
            folder / f"{name}.tif", values, BOUNDS, tiled=True, compress="deflate", zlevel=1
        )
    for count in (FEW, MANY):
        rows = generator.uniform([*BOUNDS[:2], 0], [*BOUNDS[2:], 9], (count, 3))
        np.savetxt(folder / f"{count}.csv", rows, delimiter=",", header="lon,lat,v", comments="")
    (folder / "long.csv").write_text("lon,lat,v\n" + "10.5,45.5,1\n" * 2 * MAX_POINTS)
    (folder / "large.yaml").write_text("description: " + "x" * 50_000_000)
    (folder / "deep.yaml").write_text("description: " + "[" * 100_000)
    write_tiny_study(folder)
    write_plots(folder)
    fine = {"local": {"grid": {"resolution": 0.001, "tile_size": 4}}}
    write_study(folder, {"value": "SOC"}, sources=fine, methods=["trees"])
    command = [sys.executable, "-m", "earthadapt", "run", "records", "--config", "study=plots.yaml"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def main() -> int:
    with TemporaryDirectory() as name:
        prepare(folder := Path(name))
        few, many = (
            measure(folder, f"tiles {n}.csv --value v --size 32 {LAYERS}", 0) for n in (FEW, MANY)
        )
        refusals = {limit: measure(folder, command, 2)[0] for limit, command in REFUSALS.items()}
    time, memory = np.divide(many, few)
    print(
        f"{FEW:,} tiles: {few[0]:.1f} s, {few[1] / 1e6:.0f} MB; {MANY:,}: {many[0]:.1f} s, "
        f"{many[1] / 1e6:.0f} MB: {time:.1f} times the time, {memory:.2f} times the memory"
    )
    print(
        "refused in", ", ".join(f"{seconds:.1f} s ({limit})" for limit, seconds in refusals.items())
    )
    return int(
        time > MAX_TIME_RATIO or memory >= MAX_MEMORY_RATIO or max(refusals.values()) > few[0]
    )


if __name__ == "__main__":
    sys.exit(main())
