"""A made-up scene in UTM with plots on it, and studies of them that `init` writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from pyproj import Transformer
from scipy.ndimage import gaussian_filter

from tests.support.commands import earthadapt
from tests.support.tiny import build, plan_of, write_raster

CRS, WEST, NORTH, PIXEL = "EPSG:32633", 500_000, 5_000_000, 10
HEIGHT, WIDTH = 70, 90
BOUNDS = WEST, NORTH - PIXEL * HEIGHT, WEST + PIXEL * WIDTH, NORTH
LAYERS = "--layer", "image=image.tif", "soil=soil.tif", "--categorical", "soil"
STUDY = "--config", "study=plots.yaml"


def in_degrees(rows, columns):
    x, y = WEST + PIXEL * np.asarray(columns), NORTH - PIXEL * np.asarray(rows)
    return Transformer.from_crs(CRS, 4326, always_xy=True).transform(x, y)


def write_scene(count=150):
    """`count` follows the pixel's first band and its soil. The image lacks its top left corner."""
    generator = np.random.default_rng(0)
    smooth = gaussian_filter(generator.normal(size=(HEIGHT, WIDTH)), 4)
    image = np.stack([*generator.random((2, HEIGHT, WIDTH)), smooth]).astype(np.float32)
    soil = np.where(smooth > 0, 7, 3).astype(np.uint8)
    rows, columns = generator.uniform(0, [HEIGHT, WIDTH], (count, 2)).T
    pixel = image[0, rows.astype(int), columns.astype(int)]
    mean = 30 * pixel**2 + 5 * (soil[rows.astype(int), columns.astype(int)] == 7)
    image[:, :15, :20] = np.nan
    write_raster(Path("image.tif"), image, BOUNDS, CRS, nodata=np.nan)
    write_raster(Path("soil.tif"), soil, BOUNDS, CRS)
    lon, lat = in_degrees(rows, columns)
    table = {
        "lon": lon,
        "lat": lat,
        "count": generator.poisson(mean),
        "cover": np.where(pixel > 0.6, "=forest", np.where(pixel > 0.2, "grass", "water")),
        "farm": [f"farm {number}" for number in np.choose((columns // 30).astype(int), [10, 2, 1])],
    }
    (plots := pd.DataFrame(table)).to_csv("plots.csv", index=False)
    return plots.assign(on_no_data=(rows < 15) & (columns < 20))


def finished(*options, file="plots.csv", folds=2, **changes):
    """Write a study with `init`, make it quicker, and make its records."""
    _, stderr = earthadapt("init", file, *options, "--out", "first.yaml")
    quicker = {"methods": {"forest": {"trees": 20}}} | (
        {"splits": {"folds": folds}} if folds else {}
    )
    Path("plots.yaml").write_text(
        pd.Series({"extends": "first.yaml"} | quicker | changes).to_json()
    )
    plan = plan_of(study="plots.yaml")
    for record in plan.records.values():
        build(record)
    return plan, stderr


def mapped(*options):
    earthadapt("predict", *STUDY, "--out", "map.tif", *options)
    with rasterio.open("map.tif") as raster:
        return dict(zip(raster.descriptions, raster.read(), strict=True)), raster.transform


def write_bands(path, bands, bounds=BOUNDS):
    """A raster whose bands have these names."""
    values = np.stack([*bands.values()]).astype(np.float32)
    with rasterio.open(write_raster(Path(path), values, bounds, CRS), "r+") as raster:
        raster.descriptions = tuple(bands)
