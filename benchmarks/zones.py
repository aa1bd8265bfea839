"""How often the interval of `predict --zones` holds a zone's true mean, on simulated fields.

Run `python -m benchmarks.zones [--log]`. Each of 200 draws makes a field on 48 x 48 pixels, from
two covariates, a spatially correlated part that they do not show, and noise. `forest` learns from
120 plots, and three zones are compared with the truth. With `--log`, the field is lognormal. It
exits with 1 if a zone is covered in under 85% of the draws, or in over 95%.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr
from functools import partial
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas
import numpy as np
import pandas as pd
import rasterio
import shapely
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

from earthadapt.cli.request import Request
from earthadapt.keys.artifact import missing_artifacts
from earthadapt.workflow import jobs

DRAWS, SIDE, PLOTS = 200, 48, 120
CRS, TRANSFORM = "EPSG:32633", from_origin(400_000, 5_000_000, 50, 50)
ZONES = {"whole": (0, 48), "quarter": (0, 24), "field": (30, 38)}  # squares, by first and last row
LIMITS = 0.85, 0.95
STUDY = """
sources:
  local:
    grid: {{crs: '{crs}', resolution: 50, tile_size: 1, bounds: {bounds}}}
    modalities: {{image: {{raster: image.tif, bands: [a, b]}}}}
tasks:
  value: {{source: local, points: {{file: plots.csv, value: value, crs: '{crs}', log: {is_log}}}}}
splits: {{folds: 5}}
methods: [forest]
budgets: [100]
seeds: [0]
"""


def random_field(generator: np.random.Generator, *widths: float) -> np.ndarray:
    """Return a standardised sum of white noises, each smoothed over one of these widths."""
    noises = generator.normal(size=(len(widths), 3 * SIDE, 3 * SIDE))
    parts = [gaussian_filter(noise, width) for noise, width in zip(noises, widths, strict=True)]
    total = sum(part / part.std() for part in parts) / np.sqrt(len(widths))
    return np.asarray(total)[SIDE:-SIDE, SIDE:-SIDE]


def write_draw(seed: int, is_log: bool) -> np.ndarray:
    """Write a study with its files in this folder, and return the true field."""
    generator = np.random.default_rng(seed)
    a, b, hidden = (random_field(generator, *widths) for widths in ((1, 5), (2,), (1, 3, 7)))
    truth = a + np.maximum(b, 0) + 0.8 * hidden + generator.normal(0, 0.4, a.shape)
    truth = 10 ** (2 + 0.2 * truth) if is_log else 20 + truth
    with rasterio.open(
        "image.tif", "w", "GTiff", SIDE, SIDE, 2, CRS, TRANSFORM, np.float32
    ) as raster:
        raster.write(np.array([a, b]))
        bounds = list(raster.bounds)
    rows, columns = np.divmod(generator.choice(SIDE**2, PLOTS, replace=False), SIDE)
    x, y = TRANSFORM @ (columns + 0.5, rows + 0.5)
    pd.DataFrame({"x": x, "y": y, "value": truth[rows, columns]}).to_csv("plots.csv", index=False)
    boxes = [shapely.box(*TRANSFORM @ (i, i), *TRANSFORM @ (j, j)) for i, j in ZONES.values()]
    geopandas.GeoDataFrame({"zone": list(ZONES)}, geometry=boxes, crs=CRS).to_file("zones.gpkg")
    Path("study.yaml").write_text(STUDY.format(crs=CRS, bounds=bounds, is_log=is_log))
    return truth


def coverage_of_draw(seed: int, is_log: bool) -> list[bool]:
    with TemporaryDirectory() as folder, chdir(folder), redirect_stderr(StringIO()):
        truth = write_draw(seed, is_log)
        wanted = {"task": None, "method": "forest", "encoder": None, "seed": None}
        request = Request(["study=study.yaml"], wanted, zones="zones.gpkg")
        record = next(r for run, r in request.plan.records.items() if run.method == "forest")
        while missing := missing_artifacts([record]):
            jobs.make(next(a for a in missing if all(s.path.exists() for s in a.upstream)))
        request.write_map(Path("map.tif"))
        table = pd.read_csv("map_zones.csv")
    means = pd.Series([truth[first:last, first:last].mean() for first, last in ZONES.values()])
    return list(means.between(table["mean_low"], table["mean_high"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", action="store_true")
    draw = partial(coverage_of_draw, is_log=parser.parse_args().log)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        shares = np.mean(list(pool.map(draw, range(DRAWS))), axis=0)
    for (name, (first, last)), share in zip(ZONES.items(), shares, strict=True):
        print(f"{name}, {(last - first) ** 2:,} pixels: covered in {share:.1%} of {DRAWS} draws")
    return int(shares.min() < LIMITS[0] or shares.max() > LIMITS[1])


if __name__ == "__main__":
    sys.exit(main())
