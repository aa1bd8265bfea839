"""The job that makes an archive from the user's rasters and tables."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from affine import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from earthadapt.agents.archives import example
from earthadapt.agents.archives.archive import ArchiveEntry, Labels, Raster, write_archive
from earthadapt.agents.study.archives import ArchiveSettings, Series
from earthadapt.labels.dates import read_days
from earthadapt.labels.files import read_table
from earthadapt.labels.filters import first_unmet
from earthadapt.labels.numbers import Numbers
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.rasters.stack import open_files

MOST_VALUES_IN_A_FILE = 250_000_000
MOST_RASTERS = 100_000
NOWHERE = CRS.from_epsg(4326), Affine(1e-4, 0, 0, 0, -1e-4, 0)
EPOCH = date(1970, 1, 1)
LAYOUT = """\
index.csv lists every file with its sensor, date and band. Each is a single-band GeoTIFF of float32
on its sensor's own grid, in physical units, with NaN for no data.
"""
ONE_PIXEL = "Rasters of one pixel come from a table, and their position means nothing.\n"
Rasters = Iterator[tuple[ArchiveEntry, Raster]]


def make_archive(job: Job, settings: ArchiveSettings) -> None:
    labels = example.labels() if settings.made_up else None
    if settings.labels:
        (raster,) = _layers(job.inputs["labels"], "labels", 1)
        labels = Labels(raster, settings.labels.classes)
    notes = LAYOUT + ONE_PIXEL * any(series.table for series in settings.series)
    rasters = example.rasters() if settings.made_up else _each_once(settings, job.inputs)
    entries = write_archive(job.output, f"{settings.readme}\n\n{notes}".lstrip(), rasters, labels)
    scenes = pd.Series([sensor for sensor, _ in {entry[:2] for entry in entries}]).value_counts()
    job.say(", ".join(f"{count:,} scenes of {sensor}" for sensor, count in sorted(scenes.items())))


def _each_once(settings: ArchiveSettings, inputs: Mapping[str, Path]) -> Rasters:
    seen = set()
    for number, series in enumerate(settings.series):
        for entry, raster in _of_series(series, str(number), inputs):
            if entry in seen:
                raise UserError(f"series.{number}: an earlier series holds {entry.file} too.")
            seen.add(entry)
            if len(seen) > MOST_RASTERS:
                raise UserError(
                    f"series: an archive has at most {MOST_RASTERS:,} rasters. Split it."
                )
            yield entry, raster._replace(values=raster.values * series.scale + series.offset)


def _of_series(series: Series, number: str, inputs: Mapping[str, Path]) -> Rasters:
    if series.table:
        yield from _of_table(series, inputs[number])
    elif series.timeline:
        layers = _layers(inputs[number], "timeline", len(series.timeline))
        for day, raster in zip(series.timeline, layers, strict=True):
            yield ArchiveEntry(series.sensor, day, series.bands[0]), raster
    for day in sorted(series.files or ()):
        layers = _layers(inputs[f"{number} {day}"], "bands", len(series.bands))
        for band, raster in zip(series.bands, layers, strict=True):
            yield ArchiveEntry(series.sensor, day, band), raster


def _layers(path: Path, setting: str, count: int) -> list[Raster]:
    with ExitStack() as opened:
        (file,) = open_files([path], setting, setting, opened)
        if file.band_count != count:
            raise UserError(
                f"{path}: {setting}: the raster has {file.band_count} layers, not {count}."
            )
        if count * file.width * file.height > MOST_VALUES_IN_A_FILE:
            raise UserError(
                f"{path}: it has over {MOST_VALUES_IN_A_FILE:,} values, which is the limit. Clip "
                "it to the site."
            )
        values = file.stored(Window(0, 0, file.width, file.height)) * file.scale + file.offset
    return [Raster(layer, file.crs, file.transform) for layer in values]


def _of_table(series: Series, path: Path) -> Rasters:
    """Read a table in which a row observes one pixel. Rows of one day are averaged."""
    # The reader finds a header by the names of two position columns, so any two columns serve.
    names = {"lon": series.date_column, "lat": series.bands[0], "value": series.bands[0]}
    table = read_table(TablePoints.model_validate({"file": path, **names}))
    numbers = Numbers(table, None, ())
    table = table.only(first_unmet(table, series.where, numbers) == "")
    if series.ordinal_dates:
        days = numbers.of(table.column(series.date_column, "date_column")) - EPOCH.toordinal()
        if (np.abs(days) > 100_000).any():
            raise UserError(
                f"{path}: ordinal_dates: 2021-06-30 would be 737971, and these are not."
            )
    else:
        days = read_days(table, series.date_column)
    bands = {band: numbers.of(table.column(band, "bands")) for band in series.bands}
    means = pd.DataFrame(bands).groupby(np.floor(days)).mean().dropna(how="all")
    if means.empty:
        raise UserError(f"{path}: no row of {series.sensor} has a date and a value. Check `where`.")
    for day, row in zip(means.index, means.to_numpy(), strict=True):
        for band, value in zip(series.bands, row, strict=True):
            entry = ArchiveEntry(series.sensor, EPOCH + timedelta(day), band)
            yield entry, Raster(np.full((1, 1), value), *NOWHERE)
