"""`predict --zones`: each polygon's mean and total on a finished map, with their 90% intervals.

Errors at nearby pixels are alike, so they neither cancel in a mean nor add up in full. A Gaussian
process on the plots' features and positions (`methods.kriging`) gives the distribution of a zone's
true mean. The interval is the narrowest one around the map's mean that holds 90% of it.
"""

from collections.abc import Iterator
from math import log as ln
from math import nan
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import rasterio
import shapely
from rasterio.features import geometry_mask
from rasterio.windows import Window
from scipy.optimize import brentq
from scipy.special import ndtr

from earthadapt.evaluation.conformal import COVERAGE_PERCENT
from earthadapt.labels.table import cell_texts, match_columns
from earthadapt.methods.kriging import Posterior
from earthadapt.prediction.area import project_boundary
from earthadapt.prediction.class_areas import pixel_km2
from earthadapt.prediction.map_files import zones_path
from earthadapt.prediction.model import MEAN, Model, log
from earthadapt.prediction.sliding import SlidingWindow
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.text import escape_cell
from earthadapt.tiles.geography import is_geographic, unit_vectors, unwrap_longitude
from earthadapt.tiles.regions import read_polygons
from earthadapt.tiles.subset import Tiles

COLUMNS = ["zone", "area_km2", "mean", "mean_low", "mean_high", "total", "total_low", "total_high"]
NAME_COLUMNS = ("zone", "name", "id")
MAX_ZONES = 10_000
SAMPLED_PIXELS = 500  # of a zone, for its interval
BLOCK_SIDE = 512
HECTARES_PER_KM2 = 100

Zones = dict[str, shapely.Geometry]  # by name, in degrees


class Pixels(NamedTuple):
    """Some of a zone's mapped pixels."""

    indices: np.ndarray  # (pixels, 2): the map's rows and columns
    values: np.ndarray
    km2: np.ndarray  # of each, within the zone


def read_zones(file: Path, column: str | None, model: Model) -> Zones:
    """Return a file's polygons. Those with one value in `column` are one zone."""
    if not model.store.kind.is_regression:
        raise UserError(f"--zones: it gives means and totals, and {model.run.task} has classes.")
    if model.label.encodes and MEAN not in model.output_names:
        raise UserError(
            "--zones: on a log scale, a mean needs cross-validated errors, and this model has "
            "none. Set splits.folds, and run the study or export it again."
        )
    table, shapes = read_polygons(file, "--zones", MAX_ZONES)
    titles = [str(title) for title in table.columns]
    if column:
        if not (matches := match_columns(column, titles)):
            raise UserError(f"--zone-name: {unknown_name_message('column', column, titles)}")
        names = cell_texts(table.iloc[:, matches[0]], no_value=())
    else:
        usual = [index for name in NAME_COLUMNS for index in match_columns(name, titles)]
        candidates = [table.iloc[:, index] for index in usual]
        candidates += [cells for _, cells in table.select_dtypes(["object", "string"]).items()]
        texts = (cell_texts(cells, no_value=()) for cells in candidates)
        numbers = pd.Series(table.index + 1).astype(str)
        names = next((text for text in texts if text.is_unique and text.ne("").all()), numbers)
    groups = pd.Series(shapes).groupby(names.to_numpy(), sort=False)
    return {str(name): shapely.union_all(parts) for name, parts in groups}


def write_zones(geotiff: Path, zones: Zones, window: SlidingWindow) -> None:
    """Write the table of zones beside the map that `window` has predicted."""
    model, rows = window.model, []
    arrays = model.fit_plot_process()
    posterior = Posterior(arrays) if arrays else None
    if not posterior:
        log.note("the zones get no intervals, which need plots, each with its position.")
    with rasterio.open(geotiff) as raster:
        band = model.output_names.index(MEAN if model.label.encodes else "prediction") + 1
        for done, (name, shape) in enumerate(zones.items(), start=1):
            km2, mean, sample = _measure(raster, band, _project(shape, window))
            low, high = (
                _interval(posterior, window, mean, sample) if posterior and km2 else [nan] * 2
            )
            means = np.array([mean, low, high])
            rows.append([escape_cell(name), km2, *means, *(means * km2 * HECTARES_PER_KM2)])
            model.job.progress(done, len(zones), "zone")
    table = pd.DataFrame(rows, columns=COLUMNS)
    if empty := int(table["mean"].isna().sum()):
        log.warning(f"{empty:,} of the {len(zones):,} zones hold no mapped pixel.")
    with atomic_write(zones_path(geotiff)) as partial:
        table.to_csv(partial, index=False, float_format="%.7g")


def _project(shape: shapely.Geometry, window: SlidingWindow) -> shapely.Geometry:
    """Return a shape in degrees as columns and rows of the map."""
    area = window.area
    projected = project_boundary(shape, window.extractor.grid.model_copy(update={"crs": area.crs}))[
        1
    ]
    if not np.isfinite(projected.bounds).all():  # it lies beyond the CRS's reach
        return shapely.Polygon()
    x = projected.centroid.x
    shift = unwrap_longitude(x, area.outline.centroid.x) - x if is_geographic(area.crs) else 0

    def to_pixels(xy: np.ndarray) -> np.ndarray:
        return np.column_stack(~area.transform @ (xy[:, 0] + shift, xy[:, 1]))

    return shapely.make_valid(shapely.transform(projected, to_pixels), method="structure")


def _measure(raster: Any, band: int, shape: shapely.Geometry) -> tuple[float, float, Pixels]:
    """Return a zone's mapped area, its mean, and a random sample of its pixels."""
    generator = np.random.default_rng(0)
    sample, keys = Pixels(np.empty((0, 2), int), np.empty(0), np.empty(0)), np.empty(0)
    km2 = total = 0.0
    for block in _blocks(raster, band, shape):
        km2, total = km2 + block.km2.sum(), total + block.km2 @ block.values
        keys = np.append(keys, generator.random(len(block.km2)))
        kept = np.argsort(keys)[:SAMPLED_PIXELS]
        sample = Pixels(*(np.concatenate(pair)[kept] for pair in zip(sample, block, strict=True)))
        keys = keys[kept]
    # The sample's areas add up to its share of the zone.
    return km2, total / km2 if km2 else nan, sample._replace(km2=sample.km2 / (km2 or 1))


def _blocks(raster: Any, band: int, shape: shapely.Geometry) -> Iterator[Pixels]:
    """Yield a zone's mapped pixels, block by block. One on its edge counts with the part inside."""
    shape = shape.intersection(shapely.box(0, 0, raster.width, raster.height))
    if not shape.area:
        return
    left, top = np.floor(shape.bounds[:2]).astype(int).tolist()
    right, bottom = np.ceil(shape.bounds[2:]).astype(int).tolist()
    for row in range(top, bottom, BLOCK_SIDE):
        for column in range(left, right, BLOCK_SIDE):
            size = min(BLOCK_SIDE, bottom - row), min(BLOCK_SIDE, right - column)
            part = shape.intersection(shapely.box(column, row, column + size[1], row + size[0]))
            if not part.area:
                continue
            part = shapely.make_valid(part, method="structure", keep_collapsed=False).buffer(0)
            corner = rasterio.Affine.translation(column, row)
            shares = geometry_mask([part], size, corner, invert=True).astype(float)
            y, x = np.nonzero(geometry_mask([part.boundary], size, corner, True, invert=True))
            boxes = shapely.box(column + x, row + y, column + x + 1, row + y + 1)
            shares[y, x] = shapely.area(shapely.intersection(boxes, part))
            values = raster.read(band, window=Window(column, row, size[1], size[0]))
            y, x = np.nonzero((shares > 1e-6) & np.isfinite(values))
            areas = pixel_km2(raster, row + np.arange(size[0]), column + size[1] // 2)
            indices = np.column_stack([row + y, column + x])
            yield Pixels(indices, values[y, x].astype(float), shares[y, x] * areas[y])


def _interval(
    posterior: Posterior, window: SlidingWindow, mean: float, sample: Pixels
) -> tuple[float, float]:
    """Return the ends of the interval around a zone's `mean`."""
    model, corner = window.model, sample.indices.min(axis=0)
    cells = window.area.cells(corner, sample.indices - corner, model.store.tile_size, window.day)
    with TemporaryDirectory() as folder:
        store, cut = window.extractor.cut_cells(cells, Path(folder, "tiles.nc"))
        assert store is not None  # the map has these pixels
        tiles = Tiles(store, np.arange(len(store)))
        means, covariance = posterior(model.features(tiles), unit_vectors(tiles.lon, tiles.lat))
    is_log = bool(model.label.encodes)
    width = half_width(means, covariance, sample.values[cut], sample.km2[cut], is_log)
    centre = np.log10(1 + mean) if is_log else mean
    low, high = model.interval.calibration.bounds if model.interval else (-np.inf, np.inf)
    ends = np.clip([centre - width, centre + width], min(low, centre), max(high, centre))
    return tuple(10**ends - 1 if is_log else ends)


def half_width(
    means: np.ndarray, covariance: np.ndarray, mapped: np.ndarray, shares: np.ndarray, is_log: bool
) -> float:
    """Return how far a zone's true mean may lie from the map's, on the modelled scale.

    The arguments describe a random sample of its pixels: the posterior of their labels, their
    `mapped` values in the label's units, and their `shares` of the zone's area.
    """
    variances, sampled, weights = covariance.diagonal(), shares.sum(), shares / shares.sum()
    if is_log:  # to first order, a pixel's relative error counts by its share of the total
        expected = weights * 10 ** (means + ln(10) * variances / 2)
        bias = np.log10(expected.sum() / (weights @ (1 + mapped)))
        weights = expected / expected.sum()
    else:
        bias = weights @ (means - mapped)
    # A pixel is paired with itself more often in the sample than in the zone.
    own, alone = weights**2 @ variances, weights @ weights
    pairs = (weights @ covariance @ weights - own) / (1 - alone) if alone < 1 - 1e-9 else 0
    variance = sampled * own + (1 - sampled * alone) * max(pairs, 0)
    std = np.sqrt(max(variance, 1e-12 * own))
    offset = abs(bias - is_log * ln(10) * std**2 / 2) / std

    def shortfall(z: float) -> float:
        return ndtr(z - offset) - ndtr(-z - offset) - COVERAGE_PERCENT / 100

    return float(std * brentq(shortfall, 0, offset + 10))
