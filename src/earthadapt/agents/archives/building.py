"""The jobs that write archives.

`make_archive` indexes the user's rasters and tables, or makes up the example's valley. `make_view`
copies an archive with one change, as an altered or a placebo view.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import date, timedelta
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from affine import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from earthadapt.agents.archives.archive import Archive, ArchiveEntry, Labels, Raster, write_archive
from earthadapt.agents.study.archives import ArchiveSettings, Series, ViewSettings
from earthadapt.labels.columns import first_failed_condition, read_days
from earthadapt.labels.files import read_table
from earthadapt.labels.settings import TablePoints
from earthadapt.labels.table import NumberParser
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.job import Job
from earthadapt.sources.rasters.files import open_files

MAX_VALUES_PER_FILE = 250_000_000
MAX_RASTERS = 100_000
MIN_CLEAR_SHARE = 0.5  # of a scene's pixels
NOWHERE = CRS.from_epsg(4326), Affine(1e-4, 0, 0, 0, -1e-4, 0)  # for values from a table
EPOCH = date(1970, 1, 1)
LAYOUT = """\
index.csv lists every file with its sensor, date and band. Each is a single-band GeoTIFF of float32
on its sensor's own grid, in physical units, with NaN for no data.
"""
ONE_PIXEL = "Rasters of one pixel come from a table, and their position means nothing.\n"
Rasters = Iterator[tuple[ArchiveEntry, Raster]]

# The example's valley.
SIDE = 24
YEARS = range(2014, 2024)
CLEARED_IN = 2021
MONTHS = {"alpha": (6, 8), "beta": (7, 9)}  # in which each optical sensor passes
CLASSES = {1: "grass", 2: "field", 3: "forest", 4: "water", 5: "building", 6: "road"}
GRID = CRS.from_epsg(32633), Affine(30, 0, 500_000, 0, -30, 5_000_000)


def make_archive(job: Job, settings: ArchiveSettings) -> None:
    """Write the archive that `settings` describes."""
    labels = example_labels() if settings.made_up else None
    if settings.labels:
        (raster,) = _read_layers(job.inputs["labels"], "labels", 1)
        labels = Labels(raster, settings.labels.classes)
    notes = LAYOUT + ONE_PIXEL if any(series.table for series in settings.series) else LAYOUT
    rasters = example_rasters() if settings.made_up else _read_all_series(settings, job.inputs)
    entries = write_archive(job.output, f"{settings.readme}\n\n{notes}".lstrip(), rasters, labels)
    counts = sorted(Counter(sensor for sensor, _ in {entry.scene for entry in entries}).items())
    job.log.info(", ".join(f"{count:,} scenes of {sensor}" for sensor, count in counts))


def _read_all_series(settings: ArchiveSettings, inputs: Mapping[str, Path]) -> Rasters:
    """Yield the scaled rasters of every series, and refuse an entry that two of them hold."""
    entries = set()
    for number, series in enumerate(settings.series):
        for entry, raster in _read_series(series, str(number), inputs):
            if entry in entries:
                raise UserError(f"series.{number}: an earlier series holds {entry.file} too.")
            entries.add(entry)
            if len(entries) > MAX_RASTERS:
                message = f"an archive has at most {MAX_RASTERS:,} rasters. Split it."
                raise UserError(f"series: {message}")
            yield entry, raster._replace(values=raster.values * series.scale + series.offset)


def _read_series(series: Series, number: str, inputs: Mapping[str, Path]) -> Rasters:
    if series.table:
        yield from _read_pixel_table(series, inputs[number])
    elif series.timeline:
        layers = _read_layers(inputs[number], "timeline", len(series.timeline))
        for day, raster in zip(series.timeline, layers, strict=True):
            yield ArchiveEntry(series.sensor, day, series.bands[0]), raster
    for day in sorted(series.files or ()):
        layers = _read_layers(inputs[f"{number} {day}"], "bands", len(series.bands))
        for band, raster in zip(series.bands, layers, strict=True):
            yield ArchiveEntry(series.sensor, day, band), raster


def _read_layers(path: Path, setting: str, count: int) -> list[Raster]:
    with ExitStack() as stack:
        (file,) = open_files([path], setting, setting, stack)
        if file.band_count != count:
            message = f"the raster has {file.band_count} layers, not {count}."
            raise UserError(f"{path}: {setting}: {message}")
        if count * file.width * file.height > MAX_VALUES_PER_FILE:
            raise UserError(
                f"{path}: it has over {MAX_VALUES_PER_FILE:,} values, which is the limit. Clip it "
                "to the site."
            )
        values = file.stored(Window(0, 0, file.width, file.height)) * file.scale + file.offset
    return [Raster(layer, file.crs, file.transform) for layer in values]


def _read_pixel_table(series: Series, path: Path) -> Rasters:
    """Read a table in which a row observes one pixel. Rows of one day are averaged."""
    # The reader finds a header by the names of two position columns, so any two columns serve.
    names = {"lon": series.date_column, "lat": series.bands[0], "value": series.bands[0]}
    table = read_table(TablePoints.model_validate({"file": path, **names}))
    numbers = NumberParser(table, None, ())
    table = table.only(first_failed_condition(table, series.where, numbers) == "")
    if series.ordinal_dates:
        days = numbers.of(table.column(series.date_column, "date_column")) - EPOCH.toordinal()
        if (np.abs(days) > 100_000).any():
            message = "2021-06-30 would be 737971, and these are not."
            raise UserError(f"{path}: ordinal_dates: {message}")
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


def make_view(job: Job, view: ViewSettings) -> None:
    """Copy an archive, with some of its scenes rescaled or left out."""
    archive = Archive.unpack(job.inputs["of"], job.scratch / "archive", with_labels=True)
    selected = _select_entries(archive, view, f"views.{job.label.rpartition('/')[2]}")

    def rasters() -> Rasters:
        for entry in archive.entries:
            if view.rescale or entry not in selected:
                raster = archive.read(entry)
                factor = view.rescale.get(entry.band, 1) if entry in selected else 1
                yield entry, raster._replace(values=raster.values * factor)

    write_archive(job.output, archive.readme, rasters(), archive.labels())
    count = len({entry.scene for entry in selected})
    job.log.info(f"{count:,} scenes are {'rescaled' if view.rescale else 'left out'}")


def _select_entries(archive: Archive, view: ViewSettings, field: str) -> set[ArchiveEntry]:
    """Return the entries of the scenes that a view changes. `field` names the view in errors."""
    sensors = sorted({entry.sensor for entry in archive.entries})
    if view.sensor and view.sensor not in sensors:
        raise UserError(f"{field}.sensor: {unknown_name_message('sensor', view.sensor, sensors)}")
    entries = [entry for entry in archive.entries if view.sensor in (None, entry.sensor)]
    bands = sorted({entry.band for entry in entries})
    if unknown := sorted(view.rescale.keys() - set(bands)):
        raise UserError(f"{field}.rescale: {unknown_name_message('band', unknown[0], bands)}")
    if view.dates:
        entries = [entry for entry in entries if view.dates[0] <= entry.date <= view.dates[1]]
    if view.placebo:
        shares = {entry: np.isfinite(archive.read(entry).values).mean() for entry in entries}
        clear = sorted({entry.scene for entry in entries if shares[entry] >= MIN_CLEAR_SHARE})
        order = np.random.default_rng(view.seed).permutation(len(clear))
        dropped = {clear[index] for index in order[: max(1, round(view.placebo * len(clear)))]}
        entries = [entry for entry in entries if entry.scene in dropped]
    if not entries or (len(entries) == len(archive.entries) and not view.rescale):
        how_many = "every" if entries else "no"
        raise UserError(f"{field}: it touches {how_many} scene. Change `dates`.")
    return set(entries)


def _example_cover() -> np.ndarray:
    """Return the class codes: thirds of grass, field and forest, a pond, buildings and a road."""
    cover = np.tile(1 + np.arange(SIDE) // 8, (SIDE, 1))
    cover[15:19, 10:14] = 4
    for top, left in ((2, 9), (2, 13), (6, 11)):
        cover[top : top + 2, left : left + 2] = 5
    cover[11] = 6
    return cover


def _example_ndvi(year: int) -> np.ndarray:
    """Return a year's NDVI: the grass greens year by year, and the forest is cleared."""
    grass = 0.35 + 0.025 * (year - YEARS[0])
    forest = 0.8 if year < CLEARED_IN else 0.3
    return np.array([np.nan, grass, 0.55, forest, -0.3, 0.05, 0.1])[_example_cover()]


def example_labels() -> Labels:
    return Labels(Raster(_example_cover().astype(np.float32), *GRID), CLASSES)


def example_rasters() -> Rasters:
    """Yield the valley as two optical sensors and a radar see it, with noise."""
    rng = np.random.default_rng(0)
    cover = _example_cover()
    brightness = np.select([cover == 4, cover == 5], [0.06, 0.6], 0.35)
    for year, sensor in product(YEARS, MONTHS):
        for month in MONTHS[sensor]:
            ndvi = _example_ndvi(year) + rng.normal(0, 0.004) + rng.normal(0, 0.02, cover.shape)
            red, nir = brightness * (1 - ndvi) / 2, brightness * (1 + ndvi) / 2
            green = np.where(cover == 4, 0.07, 0.8 * red + 0.12 * nir)
            bands = {"blue": 0.7 * red, "green": green, "red": red, "nir": nir}
            bands["swir1"] = np.select([cover == 4, cover >= 5], [0.01, 1.4 * nir], 0.6 * nir)
            for band, values in bands.items():
                yield ArchiveEntry(sensor, date(year, month, 15), band), Raster(values, *GRID)
    for year in YEARS:
        backscatter = np.select([cover == 4, cover == 5], [-22, -3], -14 + 8 * _example_ndvi(year))
        for band, offset in (("vv", 0), ("vh", -6)):
            values = backscatter + offset + rng.normal(0, 0.7, cover.shape)
            yield ArchiveEntry("radar", date(year, 7, 1), band), Raster(values, *GRID)
