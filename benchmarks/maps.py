"""A `forest` map with all its bands, against a script's random forest, each as a whole command.

Run `python -m benchmarks.maps [--classes] [--large]`. The scenes are made up: six bands and 1,000
plots, on 160,000 pixels and on 4,000,000. `--large` maps ten times the latter too. It exits with 1
on a missed target.
"""

import argparse
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
import rasterio
from rasterio.transform import from_origin
from scipy.ndimage import zoom

from benchmarks import map_script

SIDE = 2000
BANDS = 6
PLOTS = 1000
CRS = "EPSG:32633"
TRANSFORM = from_origin(400_000, 5_000_000, 10, 10)
MAX_RATIO_TO_SCRIPT = {400: 2, SIDE: 1.5}  # by the side of the scene
REPEATS = 3
MAX_RATIO_AT_TEN_TIMES = 11
MAX_BYTES = 2e9
EARTHADAPT = sys.executable, "-m", "earthadapt"
STUDY = "--config", "study=plots.yaml"
PREDICT = *EARTHADAPT, "predict", *STUDY, "--method", "forest", "--out", "forest.tif"
SCRIPT = sys.executable, map_script.__file__, "plots.csv", "value", "image.tif", "script.tif"


def write_scene(path: str, copies: int, side: int = SIDE) -> np.ndarray:
    """Write `copies` of a random image below each other, and return one as (bands, y, x)."""
    generator = np.random.default_rng(0)
    image = zoom(generator.normal(2000, 400, (BANDS, side // 40, side // 40)), (1, 40, 40), order=1)
    image = (image + generator.normal(0, 100, image.shape)).clip(1).astype(np.uint16)
    layout = {"tiled": True, "compress": "deflate", "zlevel": 1}
    with rasterio.open(
        path, "w", "GTiff", side, copies * side, BANDS, CRS, TRANSFORM, "uint16", **layout
    ) as raster:
        for top in range(0, copies * side, side):
            raster.write(image, window=((top, top + side), (0, side)))
    return image


def write_plots(
    image: np.ndarray, has_classes: bool = False, count: int = PLOTS, seed: int = 1
) -> None:
    """Write plots.csv, whose labels are a noisy function of the image's first three bands."""
    generator = np.random.default_rng(seed)
    rows, columns = generator.integers(0, image.shape[1], (2, count))
    red, green, infrared = image[:3, rows, columns].astype(float)
    value = 100 * infrared / (infrared + red) + green / 100 + generator.normal(0, 4, count)
    x, y = TRANSFORM @ (columns + 0.5, rows + 0.5)
    labels = pd.qcut(value, 7, list("abcdefg")) if has_classes else value
    pd.DataFrame({"x": x, "y": y, "value": labels}).to_csv("plots.csv", index=False)


def measure(*command: str) -> tuple[float, int]:
    """Return a command's seconds and its peak memory in bytes."""
    started = perf_counter()
    # Without cached bytecode, a short command would mostly compile its libraries.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with (
        Path("log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env) as process,
    ):
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(Path("log").read_text())
    return perf_counter() - started, usage.ru_maxrss * 1024


def compare(side: int, has_classes: bool) -> tuple[float, float]:
    """Train on a new scene in this folder. Return the median seconds of `forest` and the script."""
    write_plots(write_scene("image.tif", 1, side), has_classes)
    reading = "--value", "value", "--crs", CRS, "--layer", "image=image.tif"
    measure(*EARTHADAPT, "init", "plots.csv", *reading)
    measure(*EARTHADAPT, "run", "records", *STUDY)
    pairs = [(measure(*PREDICT)[0], measure(*SCRIPT)[0]) for _ in range(REPEATS)]
    forest, script = map(median, zip(*pairs, strict=True))
    return forest, script


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", action="store_true", help="Map 7 classes, and not a number.")
    parser.add_argument("--large", action="store_true")
    options = parser.parse_args()
    is_met = True
    for side, limit in MAX_RATIO_TO_SCRIPT.items():
        with TemporaryDirectory() as folder, chdir(folder):
            forest, script = compare(side, options.classes)
            print(
                f"{side**2:,} pixels: forest {forest:.1f} s, script {script:.1f} s: "
                f"{forest / script:.2f} times (at most {limit})"
            )
            is_met &= forest <= limit * script
            if options.large and side == SIDE:
                write_scene("large.tif", 10)
                seconds, memory = measure(*PREDICT, "--layer", "image=large.tif")
                print(
                    f"ten times the pixels: {seconds / forest:.1f} times as long (at most "
                    f"{MAX_RATIO_AT_TEN_TIMES}), {memory / 1e9:.2f} GB (under {MAX_BYTES / 1e9:g})"
                )
                is_met &= seconds <= MAX_RATIO_AT_TEN_TIMES * forest and memory < MAX_BYTES
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
