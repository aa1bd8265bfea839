"""A made-up site with planted changes, which two optical sensors and a radar see."""

from collections.abc import Iterator
from datetime import date
from itertools import product

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from earthadapt.agents.archives.archive import ArchiveEntry, Labels, Raster

SIDE = 24
YEARS = range(2014, 2024)
CLEARED_IN = 2021
MONTHS = {"alpha": (6, 8), "beta": (7, 9)}
CLASSES = {1: "grass", 2: "field", 3: "forest", 4: "water", 5: "building", 6: "road"}
GRID = CRS.from_epsg(32633), Affine(30, 0, 500_000, 0, -30, 5_000_000)


def _cover() -> np.ndarray:
    """Thirds of grass, field and forest, with a pond, three buildings and a road."""
    cover = np.tile(1 + np.arange(SIDE) // 8, (SIDE, 1))
    cover[15:19, 10:14] = 4
    for top, left in ((2, 9), (2, 13), (6, 11)):
        cover[top : top + 2, left : left + 2] = 5
    cover[11] = 6
    return cover


def _ndvi(year: int) -> np.ndarray:
    """Return a year's NDVI: the grass greens year by year, and the forest is cleared."""
    grass, forest = 0.35 + 0.025 * (year - YEARS[0]), 0.8 if year < CLEARED_IN else 0.3
    return np.array([np.nan, grass, 0.55, forest, -0.3, 0.05, 0.1])[_cover()]


def labels() -> Labels:
    return Labels(Raster(_cover().astype(np.float32), *GRID), CLASSES)


def rasters() -> Iterator[tuple[ArchiveEntry, Raster]]:
    generator, cover = np.random.default_rng(0), _cover()
    brightness = np.select([cover == 4, cover == 5], [0.06, 0.6], 0.35)
    for year, sensor in product(YEARS, MONTHS):
        for month in MONTHS[sensor]:
            ndvi = _ndvi(year) + generator.normal(0, 0.004) + generator.normal(0, 0.02, cover.shape)
            red, nir = brightness * (1 - ndvi) / 2, brightness * (1 + ndvi) / 2
            green = np.where(cover == 4, 0.07, 0.8 * red + 0.12 * nir)
            bands = {"blue": 0.7 * red, "green": green, "red": red, "nir": nir}
            bands["swir1"] = np.select([cover == 4, cover >= 5], [0.01, 1.4 * nir], 0.6 * nir)
            for band, values in bands.items():
                yield ArchiveEntry(sensor, date(year, month, 15), band), Raster(values, *GRID)
    for year in YEARS:
        echo = np.select([cover == 4, cover == 5], [-22, -3], -14 + 8 * _ndvi(year))
        for band, offset in (("vv", 0), ("vh", -6)):
            values = echo + offset + generator.normal(0, 0.7, cover.shape)
            yield ArchiveEntry("radar", date(year, 7, 1), band), Raster(values, *GRID)
