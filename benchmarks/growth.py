"""How the time of `init` grows with a table's columns, and that of `predict` with its plots.

Run `python -m benchmarks.growth`. Each figure is a whole command on made-up data. It exits with 1
on a missed target.
"""

import os
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.maps import CRS, EARTHADAPT, STUDY, measure, write_plots, write_scene

ROWS = 500
ROUNDS = 3
# More columns, fewer columns, and how many times as long the more may take.
COLUMNS = ((1000, 100, 5), (10_000, 1000, 5), (2000, 20, 3))
PLOTS = 1000
POINTS = 5000
MAX_RATIO = 11  # for ten times the plots and points


def init_seconds(columns: int) -> float:
    values = np.random.default_rng(0).uniform(1, 9, (ROWS, columns)).round(4)
    names = ["lon", "lat", "value", *(f"nm{350 + band}" for band in range(columns - 3))]
    pd.DataFrame(values, columns=names).to_csv("plots.csv", index=False)
    times = []
    for _ in range(ROUNDS):
        Path("plots.yaml").unlink(missing_ok=True)
        times.append(measure(*EARTHADAPT, "init", "plots.csv", "--value=value", "--columns=*")[0])
    return median(times)


def predict_seconds(times: int) -> float:
    """Time the first prediction after a run, which also computes the area of applicability."""
    Path(f"{times} times").mkdir()
    os.chdir(f"{times} times")
    image = write_scene("image.tif", 1)
    write_plots(image, count=times * POINTS, seed=2)
    Path("plots.csv").rename("points.csv")
    write_plots(image, count=times * PLOTS)
    reading = "--value=value", f"--crs={CRS}", "--layer=image=image.tif", "--size=16"
    measure(*EARTHADAPT, "init", "plots.csv", *reading, "--no-network")
    measure(*EARTHADAPT, "run", "records", *STUDY)
    predict = "predict", "points.csv", *STUDY, "--method=forest", "--out=predicted.csv"
    seconds = measure(*EARTHADAPT, *predict)[0]
    os.chdir("..")
    return seconds


def check_ratio(title: str, more: float, fewer: float, limit: float) -> bool:
    print(
        f"{title}: {more:.1f} s against {fewer:.1f} s, {more / fewer:.1f} times (at most {limit})"
    )
    return more <= limit * fewer


def main() -> int:
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        seconds = {count: init_seconds(count) for count in {n for row in COLUMNS for n in row[:2]}}
        are_met = []
        for more, fewer, limit in COLUMNS:
            title = f"init, {more:,} columns against {fewer:,}"
            are_met.append(check_ratio(title, seconds[more], seconds[fewer], limit))
        title = f"predict, ten times {PLOTS:,} plots and {POINTS:,} points"
        are_met.append(check_ratio(title, predict_seconds(10), predict_seconds(1), MAX_RATIO))
    return int(not all(are_met))


if __name__ == "__main__":
    sys.exit(main())
