"""Made-up plots on the tiny study's rasters."""

import json

import geopandas
import numpy as np
import pandas as pd
import shapely

from tests.support.tiny import BOUNDS, read_raster

WEST, SOUTH, EAST, NORTH = BOUNDS
SOURCE = {"grid": {"tile_size": 4}}


def write_plots(folder, count=120):
    """plots.csv, whose SOC follows the rasters' relief, and region.gpkg."""
    generator = np.random.default_rng(0)
    lon, lat = (
        generator.uniform([WEST + 2, SOUTH + 2], [EAST - 2, NORTH - 2], (count, 2)).round(4).T
    )
    rain = read_raster(folder / "rasters/rain.tif")[0]
    relief = (rain[(2 * (NORTH - lat)).astype(int), (2 * (lon - WEST)).astype(int)] - 50) / 10
    carbon = 10 ** (1.3 + 0.3 * relief + generator.normal(0, 0.05, count)) - 1
    table = {
        "lon": lon,
        "lat": lat,
        "SOC": carbon,
        "land use": np.where(relief > 0, "=hill farm", "low"),
    }
    pd.DataFrame(table).to_csv(folder / "plots.csv", index=False)
    triangle = shapely.Polygon([(0.2, 40.1), (12.3, 40.1), (0.2, 50.4)])
    geopandas.GeoSeries([triangle], crs=4326).to_crs(3035).to_file(folder / "region.gpkg")


def write_study(folder, points, **changes):
    study = {
        "extends": "tiny.yaml",
        "sources": {"local": SOURCE},
        "tasks": {
            "height": None,
            "plots": {"source": "local", "points": {"file": "plots.csv"} | points},
        },
        "splits": {"folds": 2},
    }
    (folder / "plots.yaml").write_text(json.dumps(study | changes))
