"""Layers of the catalogue that a study adds. Each has a request and a file of its own a tile."""

import ee
import numpy as np

from earthadapt.sources.earth_engine import layers, survey
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import CatalogueLayer


def image_of(layer: CatalogueLayer, year: int, area: ee.Geometry) -> ee.Image:
    bands = list(layer.bands)
    if not layer.reducer:
        return ee.Image(layer.asset).select(bands)
    window = layer.window(year)
    scenes = survey.scenes_of(layer.asset, window) if window else ee.ImageCollection(layer.asset)
    composite = getattr(scenes.filterBounds(area).select(bands), layer.reducer)()
    # A composite of no scene has no bands. These masked ones then take their names.
    zero = ee.Image.constant(0)
    masked = ee.Image.cat([zero.updateMask(zero)] * len(bands)).rename(bands)
    return composite.addBands(masked).select(bands)


def fetch(service: Service, layer: CatalogueLayer, year: int, grid: PixelGrid) -> np.ndarray:
    """Return (band, y, x), with NaN where masked."""
    side = grid.size * grid.transform[0]
    corners = [grid.left, grid.top - side, grid.left + side, grid.top]
    image = image_of(layer, year, ee.Geometry.Rectangle(corners, grid.crs, False))
    pixels = service.pixels(image.toFloat().unmask(layers.NO_DATA, False), layer.bands, grid)
    return np.where((pixels == layers.NO_DATA) | np.isinf(pixels), np.nan, pixels)


def probe(layer: CatalogueLayer) -> ee.ComputedObject:
    """Return a question that fails unless the asset is of this kind, and has these bands."""
    image = ee.ImageCollection(layer.asset).first() if layer.reducer else layer.asset
    return ee.Image(image).select(list(layer.bands)).bandNames()
