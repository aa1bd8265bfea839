"""The area of each class on a finished map and, given a probability sample, on the ground.

`draw_sample` draws such a sample, for the user to label. Its design and the estimators of
`write_areas` are those of Olofsson et al. (2014).
"""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import rasterio
from rasterio.windows import Window

from earthadapt.labels.columns import class_key
from earthadapt.labels.merging import POSITION_DECIMALS
from earthadapt.labels.point_set import Points
from earthadapt.prediction.map_files import areas_path, sample_path
from earthadapt.prediction.model import Model, log
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.text import escape_cell
from earthadapt.tiles import geography
from earthadapt.tiles.store import LABEL

Z_95 = 1.96
MIN_STRATUM_SIZE = 2  # which an interval needs
OVERSAMPLED = 1.5  # a class's share of the plots, over its share of the map
MAX_SHARE_OF_TRAINING_PLOTS = 0.1  # by chance, a sample of pixels meets a few training pixels


class ReferenceSample(NamedTuple):
    """Points whose true class is known."""

    points: Points
    truth: np.ndarray  # each point's index among the map's classes followed by `extra_classes`
    extra_classes: list[str]  # those that the map lacks


def match_sample(points: Points, file: Path, model: Model) -> ReferenceSample:
    """Match the classes of --sample to the model's, and refuse a sample of its training plots."""
    plots = model.context.data.train
    shared = len(_locations(points.lon, points.lat) & _locations(plots.lon, plots.lat))
    if shared > MAX_SHARE_OF_TRAINING_PLOTS * len(points):
        raise UserError(
            f"{file}: {shared:,} of its {len(points):,} points are training plots, which the map "
            "gets right too often. Give a sample that the model has not learnt from."
        )
    names = model.label.bands
    mapped_keys = {class_key(name) for name in names}
    extra = [name for name in points.classes if class_key(name) not in mapped_keys]
    if len(extra) == len(points.classes):
        raise UserError(f"{file}: {unknown_name_message('class', extra[0], names)}")
    index_of = {class_key(name): index for index, name in enumerate([*names, *extra])}
    indices = np.array([index_of[class_key(name)] for name in points.classes])
    return ReferenceSample(points, indices[points.labels.astype(int)], extra)


def _locations(lon: np.ndarray, lat: np.ndarray) -> set[tuple[float, float]]:
    return set(zip(lon.round(POSITION_DECIMALS), lat.round(POSITION_DECIMALS), strict=True))


def write_areas(geotiff: Path, model: Model, sample: ReferenceSample | None) -> None:
    """Write a CSV of each class's mapped area and, with a sample, its estimated true area."""
    names = list(model.label.bands)
    if sample and sample.extra_classes:
        extra = ", ".join(sample.extra_classes)
        log.info(f"the sample has classes that the map lacks, which get rows too: {extra}")
        names = [*names, *sample.extra_classes]
    with rasterio.open(geotiff) as raster:
        pixels, km2 = _measure_classes(raster, len(names))
        columns = {"class": map(escape_cell, names), "pixels": pixels, "mapped_km2": km2}
        table = pd.DataFrame(columns)
        if sample:
            counts = _confusion_matrix(raster, sample, len(names))
            on_map, total = counts.sum(), len(sample.truth)
            log.info(f"{on_map:,} of the sample's {total:,} points lie on the map")
            if undersampled := list(compress(names, (pixels > 0) & (counts.sum(axis=1) < 2))):
                log.warning(
                    f"fewer than 2 lie on what is mapped as {', '.join(undersampled[:10])}. An "
                    "estimate needs one in each mapped class, and an interval needs two."
                )
            estimates, accuracy = olofsson_estimates(counts, km2)
            table = table.assign(**estimates)
            if np.isfinite(accuracy).all():
                log.info(f"the map's overall accuracy is {accuracy[0]:.1%} ± {accuracy[1]:.1%}")
        else:
            table["note"] = _notes_on_balance(model, km2 / km2.sum())
    with atomic_write(areas_path(geotiff)) as partial:
        table.to_csv(partial, index=False, float_format="%.7g")


def _notes_on_balance(model: Model, mapped_shares: np.ndarray) -> list[str]:
    """Return a note for each class that is far commoner among the plots than on the map."""
    log.info(
        "the mapped areas are no estimates: a class that the plots hold too often, as a balanced "
        "sample does a rare one, is mapped too large. See --draw-sample and --sample."
    )
    plot_shares = model.context.data.statistics[LABEL].mean
    # Any model maps too little of a class that is rare among the plots too.
    is_balanced = plot_shares > np.maximum(OVERSAMPLED * mapped_shares, 0.5 / len(plot_shares))
    return [
        f"{in_plots:.0%} of the plots but {mapped:.1%} of the map: if it was sampled more densely "
        "than the other classes, this area is too large"
        if is_flagged
        else ""
        for in_plots, mapped, is_flagged in zip(
            plot_shares, mapped_shares, is_balanced, strict=True
        )
    ]


def draw_sample(geotiff: Path, model: Model, count: int) -> None:
    """Write a stratified random sample of the map's pixels, with an empty column for their classes.

    The mapped classes are the strata. Half of the points are shared equally, and half by area. The
    rows are shuffled and do not show the mapped class, which would sway whoever labels them.
    """
    generator, classes = np.random.default_rng(0), model.label.channels
    with rasterio.open(geotiff) as raster:
        pixels, km2 = _measure_classes(raster, classes)
        shares = (km2 / km2.sum() + (pixels > 0) / np.count_nonzero(pixels)) / 2
        sizes = np.diff(np.round(count * shares.cumsum()), prepend=0).astype(int)
        sizes = np.maximum(sizes, MIN_STRATUM_SIZE)
        drawn = pd.DataFrame()
        for block in _class_blocks(raster):
            # The least of these keys are a sample in which a pixel's chance follows its area.
            keyed = block.assign(key=generator.exponential(1 / block["km2"]))
            drawn = pd.concat([drawn, keyed], ignore_index=True)
            drawn = drawn[drawn.groupby("class")["key"].rank("first") <= sizes[drawn["class"]]]
        drawn = drawn.sample(frac=1, random_state=generator)
        x, y = raster.transform @ (drawn[["column", "row"]].to_numpy().T + 0.5)
        lon, lat = geography.transformer(raster.crs.to_wkt()).transform(x, y)
    plots = model.source.points_file
    table = pd.DataFrame({"lon": geography.wrap_longitude(lon), "lat": lat})
    table[escape_cell(plots.value if plots else "class")] = ""
    with atomic_write(file := sample_path(geotiff)) as partial:
        table.to_csv(partial, index=False, float_format="%.8f")
    log.info(f"{file} has {len(table):,} points. Fill in their classes, and give it to --sample")


def olofsson_estimates(
    counts: np.ndarray, mapped_km2: np.ndarray
) -> tuple[dict[str, np.ndarray], tuple[float, float]]:
    """Return the table's columns, and overall accuracy with the half-width of its 95% interval.

    `counts` is the confusion matrix, of shape (mapped, true). The mapped classes are the strata.
    """
    total = mapped_km2.sum()
    sizes = counts.sum(axis=1, keepdims=True)
    weights = (mapped_km2 / total)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = counts / sizes
        cells = np.where(weights > 0, weights * shares, 0)
        variances = np.where(weights > 0, weights**2 * shares * (1 - shares) / (sizes - 1), 0)
        area = total * cells.sum(axis=0)
        margin = total * Z_95 * np.sqrt(variances.sum(axis=0))
        columns = {
            "estimated_km2": area,
            "ci_low": (area - margin).clip(min=0),
            "ci_high": (area + margin).clip(max=total),
            "users_accuracy": np.diag(shares),
            "producers_accuracy": np.diag(cells) / cells.sum(axis=0),
        }
    return columns, (np.trace(cells), Z_95 * np.sqrt(np.trace(variances)))


def _measure_classes(raster: Any, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's number of pixels, and its ground area in km²."""
    pixels, km2 = np.zeros(class_count, dtype=int), np.zeros(class_count)
    for block in _class_blocks(raster):
        pixels += np.bincount(block["class"], minlength=class_count)
        km2 += np.bincount(block["class"], block["km2"], class_count)
    return pixels, km2


def _class_blocks(raster: Any) -> Iterator[pd.DataFrame]:
    """Yield the `row`, `column`, `class` and `km2` of the mapped pixels, block by block."""
    for _, window in raster.block_windows(1):
        values = raster.read(1, window=window)
        rows, columns = np.nonzero(~np.isnan(values))
        if len(rows):
            middle = window.col_off + columns.mean()
            areas = pixel_km2(raster, window.row_off + np.arange(window.height), middle)
            place = {"row": window.row_off + rows, "column": window.col_off + columns}
            classes = values[rows, columns].astype(int)
            yield pd.DataFrame(place | {"class": classes, "km2": areas[rows]})


def pixel_km2(raster: Any, rows: np.ndarray, column: float) -> np.ndarray:
    """Return the ground area of a pixel in each row, from its two midlines and their angle."""
    to_degrees = geography.transformer(raster.crs.to_wkt())

    def lon_lat(right: float, down: float) -> Any:
        x, y = raster.transform @ (np.full(len(rows), column + right), rows + down)
        return to_degrees.transform(x.tolist(), y.tolist())

    # A geodesic gives its forward azimuth, its back azimuth and its length.
    east, west, width = np.array(geography.EARTH.inv(*lon_lat(0, 0.5), *lon_lat(1, 0.5)))
    south, north, height = np.array(geography.EARTH.inv(*lon_lat(0.5, 0), *lon_lat(0.5, 1)))
    angles = np.radians([east - south, west - north])
    return np.nan_to_num(width * height * np.abs(np.sin(angles)).mean(axis=0)) / 1e6


def _confusion_matrix(raster: Any, sample: ReferenceSample, class_count: int) -> np.ndarray:
    """Return the (mapped, true) counts of the sampled points that lie on a mapped pixel."""
    crs, points = raster.crs.to_wkt(), sample.points
    from_degrees = geography.transformer_from_wgs84(crs)
    x, y = np.array(from_degrees.transform(points.lon.tolist(), points.lat.tolist()))
    if geography.is_geographic(crs):
        x = geography.unwrap_longitude(x, np.mean(raster.bounds[::2]))
    counts = np.zeros((class_count, class_count), dtype=int)
    for truth, column, row in zip(sample.truth, *np.floor(~raster.transform @ (x, y)), strict=True):
        if 0 <= row < raster.height and 0 <= column < raster.width:
            mapped = raster.read(1, window=Window(int(column), int(row), 1, 1)).item()
            if not np.isnan(mapped):
                counts[int(mapped), truth] += 1
    return counts
