"""The area of each class on a map and, from a probability sample, on the ground."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rasterio
from rasterio.windows import Window

from earthadapt.labels.columns import class_key
from earthadapt.labels.merging import DECIMALS
from earthadapt.labels.point_set import Points
from earthadapt.prediction.map_files import areas_of
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.text import as_cell
from earthadapt.tiles.geography import EARTH, from_degrees, is_geographic, near, transformer
from earthadapt.tiles.subset import Tiles

Z_95 = 1.96
MOST_SHARED = 0.1  # by chance, a sample of pixels meets a few training pixels


def true_classes(sample: Points, file: Path, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return each sampled point's class as a position, and the classes that the map lacks.

    Those come after the map's own `names`.
    """
    positions = {class_key(name): position for position, name in enumerate(names)}
    further = [name for name in sample.classes if class_key(name) not in positions]
    if len(further) == len(sample.classes):
        raise UserError(f"{file}: {unknown_name('class', further[0], names)}")
    positions |= {class_key(name): place for place, name in enumerate(further, len(names))}
    own = np.array([positions[class_key(name)] for name in sample.classes])
    return own[sample.labels.astype(int)], further


def require_apart(sample: Points, file: Path, plots: Tiles) -> None:
    """Refuse a sample of the training plots, on which the map would seem nearly perfect."""
    sampled, trained = (
        [*zip(each.lon.round(DECIMALS), each.lat.round(DECIMALS), strict=True)]
        for each in (sample, plots)
    )
    shared = len(set(sampled) & set(trained))
    if shared > MOST_SHARED * len(sample):
        raise UserError(
            f"{file}: {shared:,} of its {len(sample):,} points are training plots, which the map "
            "gets right too often. Give a sample that the model has not learnt from."
        )


def write_areas(
    geotiff: Path,
    names: Sequence[str],
    sample: tuple[Points, np.ndarray, list[str]] | None,
    say: Callable[[str], None],
) -> None:
    if sample and sample[2]:
        say(
            f"the sample has classes that the map lacks, which get rows too: {', '.join(sample[2])}"
        )
        names = [*names, *sample[2]]
    with rasterio.open(geotiff) as raster:
        pixels, km2 = _count(raster, len(names))
        table = pd.DataFrame({"class": map(as_cell, names), "pixels": pixels, "mapped_km2": km2})
        if sample:
            points, truth, _ = sample
            mapped = _classes_at(raster, points)
            on_the_map = ~np.isnan(mapped)
            counts = np.zeros((len(names), len(names)))
            np.add.at(counts, (mapped[on_the_map].astype(int), truth[on_the_map]), 1)
            say(f"{on_the_map.sum():,} of the sample's {len(truth):,} points lie on the map")
            if thin := [*compress(names, (pixels > 0) & (counts.sum(axis=1) < 2))]:
                say(
                    f"warning: fewer than 2 lie on what is mapped as {', '.join(thin[:10])}. An "
                    "estimate needs one in each mapped class, and an interval needs two."
                )
            estimates, accuracy = olofsson_estimates(counts, km2)
            table = table.assign(**estimates)
            if np.isfinite(accuracy).all():
                say(f"the map's overall accuracy is {accuracy[0]:.1%} ± {accuracy[1]:.1%}")
    with atomic_write(areas_of(geotiff)) as partial:
        table.to_csv(partial, index=False, float_format="%.7g")


def olofsson_estimates(
    counts: np.ndarray, mapped_km2: np.ndarray
) -> tuple[dict[str, np.ndarray], tuple[float, float]]:
    """Return the table's columns, and overall accuracy with the half-width of its 95% interval.

    `counts` has a row for each mapped class and a column for each true one. The estimators are
    those of Olofsson et al. (2014), with the mapped classes as strata.
    """
    total, sizes = mapped_km2.sum(), counts.sum(axis=1, keepdims=True)
    weights = (mapped_km2 / total)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = counts / sizes
        cells = np.where(weights > 0, weights * shares, 0)
        variances = np.where(weights > 0, weights**2 * shares * (1 - shares) / (sizes - 1), 0)
        area, error = total * cells.sum(axis=0), total * Z_95 * np.sqrt(variances.sum(axis=0))
        columns = {
            "estimated_km2": area,
            "ci_low": (area - error).clip(min=0),
            "ci_high": (area + error).clip(max=total),
            "users_accuracy": np.diag(shares),
            "producers_accuracy": np.diag(cells) / cells.sum(axis=0),
        }
    return columns, (np.trace(cells), Z_95 * np.sqrt(np.trace(variances)))


def _count(raster: Any, classes: int) -> tuple[np.ndarray, np.ndarray]:
    pixels, km2 = np.zeros(classes, dtype=int), np.zeros(classes)
    for _, window in raster.block_windows(1):
        values = raster.read(1, window=window)
        rows, columns = np.nonzero(~np.isnan(values))
        if len(rows):
            found, middle = values[rows, columns].astype(int), window.col_off + columns.mean()
            areas = _pixel_km2(raster, window.row_off + np.arange(window.height), middle)
            pixels += np.bincount(found, minlength=classes)
            km2 += np.bincount(found, areas[rows], classes)
    return pixels, km2


def _pixel_km2(raster: Any, rows: np.ndarray, column: float) -> np.ndarray:
    """Return the ground area of a pixel in each row, from the lengths of its two midlines."""
    to_degrees, lengths = transformer(raster.crs.to_wkt()), []
    for ends in (((0, 0.5), (1, 0.5)), ((0.5, 0), (0.5, 1))):
        places = (raster.transform @ (np.full(len(rows), column + x), rows + y) for x, y in ends)
        start, end = (to_degrees.transform(x.tolist(), y.tolist()) for x, y in places)
        lengths.append(EARTH.inv(*start, *end))
    (east, back, width), (south, up, height) = np.array(lengths)
    turn = np.radians(east - south), np.radians(back - up)
    return np.nan_to_num(width * height * np.abs(np.sin(turn)).mean(axis=0)) / 1e6


def _classes_at(raster: Any, points: Points) -> np.ndarray:
    crs = raster.crs.to_wkt()
    x, y = np.array(from_degrees(crs).transform(points.lon.tolist(), points.lat.tolist()))
    x = near(x, np.mean(raster.bounds[::2])) if is_geographic(crs) else x
    found = np.full(len(x), np.nan)
    for point, (column, row) in enumerate(np.floor(~raster.transform @ (x, y)).T):
        if 0 <= row < raster.height and 0 <= column < raster.width:
            found[point] = raster.read(1, window=Window(int(column), int(row), 1, 1)).item()
    return found
