"""Write the tutorial's files into the current folder: a made-up valley, and soil plots in it."""

import geopandas
import numpy as np
import pandas as pd
import rasterio
import shapely
from pyproj import Transformer
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

SHAPE, PLOTS, CRS = (240, 300), 200, "EPSG:32633"
TRANSFORM = from_origin(500_000, 5_200_000, 30, 30)
FIELDS, FOREST, WATER = 1, 2, 3
generator = np.random.default_rng(0)


def hills(width: float) -> np.ndarray:
    values = gaussian_filter(generator.normal(size=SHAPE), width)
    return values / values.std()


def write_raster(file: str, bands: np.ndarray) -> None:
    size = SHAPE[1], SHAPE[0], len(bands)
    with rasterio.open(file, "w", "GTiff", *size, CRS, TRANSFORM, bands.dtype) as raster:
        raster.write(bands)


rows, columns = np.indices(SHAPE)
from_the_river = np.abs(rows - 130 - 35 * np.sin(columns / 40))
elevation = 300 + 1.2 * from_the_river + 18 * hills(14)
cover = np.where(
    from_the_river < 2, WATER, np.where(elevation + 25 * hills(5) > 410, FOREST, FIELDS)
)
wetness = np.exp(-from_the_river / 25) + 0.15 * hills(6)
greenness = 0.4 + 0.25 * (cover == FOREST) + 0.2 * wetness + 0.03 * hills(1)
carbon = 12 * np.exp(1.1 * wetness + 0.6 * (cover == FOREST) + 0.15 * hills(10))
write_raster("greenness.tif", greenness[None].astype("f4"))
write_raster("elevation.tif", elevation[None].astype("f4"))
write_raster("cover.tif", cover[None].astype("u1"))

row, column = generator.permutation(np.argwhere(cover != WATER))[: PLOTS + 10].T
places = TRANSFORM @ (column + 0.5, row + 0.5)
lon, lat = Transformer.from_crs(CRS, "EPSG:4326", always_xy=True).transform(*places)
measured = carbon[row, column] * generator.lognormal(0, 0.15, len(row))
plots = pd.DataFrame({"lon": lon.round(6), "lat": lat.round(6), "SOC": measured.round(1)})
plots[:PLOTS].to_csv("plots.csv", index=False)
plots[PLOTS:].drop(columns="SOC").to_csv("new_plots.csv", index=False)
region = shapely.Point(TRANSFORM @ (150, 120)).buffer(3000)
geopandas.GeoSeries([region], crs=CRS).to_file("region.gpkg")
