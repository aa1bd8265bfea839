"""Predicting a whole area, chunk by chunk, into a Cloud Optimized GeoTIFF.

`MapJob.run` has the `SlidingWindow` predict each chunk, and saves it in a `ChunkCache`, so that an
interrupted map resumes. It then joins the chunks, and writes the files that go with the map.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import ceil
from pathlib import Path
from time import perf_counter, time
from typing import NamedTuple

import numpy as np
import rasterio
from filelock import FileLock, Timeout
from joblib import cpu_count
from rasterio.windows import Window
from threadpoolctl import threadpool_limits

from earthadapt.keys.code_hash import logic_hash, sha256_of_text
from earthadapt.labels.point_set import Points
from earthadapt.prediction.class_areas import ReferenceSample, draw_sample, write_areas
from earthadapt.prediction.map_files import (
    open_cog,
    preview_path,
    sample_path,
    side_files,
    sidecar_path,
    zones_path,
)
from earthadapt.prediction.model import UNFAMILIAR, Cost, log
from earthadapt.prediction.preview import draw_preview, write_class_colours
from earthadapt.prediction.runs import StudyModel, describe_run
from earthadapt.prediction.sliding import Chunk, SlidingWindow
from earthadapt.prediction.zones import Zones, write_zones
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write, translate_disk_errors, write_text
from earthadapt.runtime.formats import (
    SIGNATURE,
    is_output,
    read_archive,
    require_replaceable,
    write_archive,
)
from earthadapt.runtime.job import format_duration
from earthadapt.runtime.locations import SCRATCH, preview_file
from earthadapt.sources.extraction import TilesFailed, unlabelled_points

# These find a run and report on it. Editing them changes no value of a map.
UNRELATED_PACKAGES = ("cli", "report", "storage", "study", "workflow")
SAMPLED_CHUNKS, SAMPLED_TILES = 50, 200
# A row of chunks of a Sentinel-2 scene, so that no block is decoded twice.
GDAL_CACHE_BYTES = 256_000_000
CHUNK_CACHES = SCRATCH / "predictions"
FORMAT, FORMAT_VERSION = "map chunk", 1
DESTINATION = "out.txt"  # names the map that a cache's chunks are for
ABANDONED_AFTER_DAYS = 30


class Extras(NamedTuple):
    """What the user has asked for beside the map."""

    zones: Zones | None = None
    sample: ReferenceSample | None = None
    points_to_draw: int | None = None


def require_new_sample(out: Path) -> None:
    if (file := sample_path(out)).exists():
        raise UserError(f"{file} exists, and may hold your labels. Move it, or give another --out.")


class MapJob:
    """One map. `chunks` gives the number of tiles in each chunk that overlaps the area."""

    def __init__(self, window: SlidingWindow) -> None:
        self._window = window
        self.model, self._area = window.model, window.area
        self.cache = ChunkCache(CHUNK_CACHES / self._cache_key())
        self.chunks = window.count_tiles()
        if not self.chunks:
            raise UserError("no pixel's centre lies in the area. Give a finer --resolution.")
        self._threads = cpu_count() if window.is_threaded else 1  # a network uses all cores itself

    def _cache_key(self) -> str:
        """Return a hash of all that the chunks' values depend on."""
        window, model, area = self._window, self.model, self._area
        classes = [f"{c.__module__}:{c.__name__}" for c in (type(window), type(window.extractor))]
        checksums = model.watch.checksums
        recipe = (
            model.identity,
            model.correction and model.correction.correct.leave_one_out.tolist(),
            list(checksums.values()),
            [logic_hash(name, UNRELATED_PACKAGES) for name in classes],
            (area.crs, area.transform[:6], area.span, window.chunk_size, area.outline.wkb_hex),
            window.water,
            window.day,
            sorted(model.as_given),
            {name: [checksums[f] for f in files] for name, files in model.replacements.items()},
        )
        return sha256_of_text(json.dumps(recipe, sort_keys=True))[:16]

    def sample_points(self) -> Points:
        """Return the centres of some tiles from all over the map, at which to check new layers."""
        chunks = list(self.chunks)[:: ceil(len(self.chunks) / SAMPLED_CHUNKS)]
        tiles = []
        for chunk in chunks:
            shuffled = np.random.default_rng(0).permutation(self._window.tiles_in(chunk))
            tiles.append(shuffled[: SAMPLED_TILES // len(chunks)])
        points = unlabelled_points(*self._area.centres(np.concatenate(tiles)))
        day = self._window.day
        return points if day is None else replace(points, days=np.full(len(points), day))

    def estimate_cost(self) -> Cost:
        """Return the cost of the chunks that are not cached, from a timed trial."""
        window, pending = self._window, self._pending(self.chunks)
        tiles = sum(pending.values())
        seconds, requests = 0.0, 0
        if window.extractor.is_remote:
            for chunk in pending:
                requests += window.extractor.requests(*self._area.centres(window.tiles_in(chunk)))
        if pending:
            max_count = max(pending.values())
            fullest = [chunk for chunk, count in pending.items() if count == max_count]
            seconds = tiles * window.seconds_per_tile(fullest[len(fullest) // 2])
            seconds /= min(self._threads, len(pending))
        return Cost(tiles, sum(self.chunks.values()) - tiles, seconds, requests)

    def run(self, out: Path, extras: Extras, run_jobs: Callable[[], None] | None) -> None:
        """Write the map and its side files. `run_jobs` has other processes fill the cache first."""
        model, label = self.model, self.model.label
        with self.cache.locked_for(out):
            if run_jobs and self._pending(self.chunks):
                run_jobs()
            self.predict_chunks(self.chunks)
            model.watch.require_unchanged()
            # The user may have saved a file under one of these names since the map was begun.
            require_replaceable(side_files(out, label.categorical, bool(extras.zones)))
            with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
                self._write_geotiff(out)
                if label.categorical:
                    write_class_colours(out, label.bands, self.cache.folder)
            self._write_preview(out)
            for remark in self._window.extractor.remarks():
                log.info(remark)
            if extras.zones:
                write_zones(out, extras.zones, self._window)
        if label.categorical:
            write_areas(out, model, extras.sample)
        if extras.points_to_draw:
            require_new_sample(out)
            draw_sample(out, model, extras.points_to_draw)

    def _write_preview(self, out: Path) -> None:
        """Draw the preview, and leave a copy for the study's next report."""
        model = self.model
        plots = model.context.data.train if model.source.points_file else None
        draw_preview(out, (plots.lon, plots.lat) if plots else None)
        if isinstance(model, StudyModel) and not model.source.is_a_benchmark:
            with atomic_write(preview_file(model.artifact.key)) as partial:
                shutil.copyfile(preview_path(out), partial)

    def predict_chunks(self, chunks: Iterable[Chunk]) -> None:
        """Predict and cache those that are missing. A failed download stops no other chunk."""
        pending = self._pending(chunks)
        done, total = 0, sum(pending.values())
        failure = None
        started = perf_counter()
        with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            for count, error in zip(pending.values(), self._dispatch(list(pending)), strict=True):
                done += count
                failure = error or failure
                seconds_left = (perf_counter() - started) * (total - done) / done
                outlook = f"{format_duration(seconds_left)} left"
                self.model.job.progress(done, total, "tile", outlook)
        if failure:
            raise UserError(f"the map is not complete: in one chunk, {failure}")

    def _pending(self, chunks: Iterable[Chunk]) -> dict[Chunk, int]:
        return {chunk: self.chunks[chunk] for chunk in chunks if chunk not in self.cache}

    def _dispatch(self, chunks: Sequence[Chunk]) -> Iterator[TilesFailed | None]:
        """Yield the result of `_predict_chunk` for each, from threads if there are several."""
        if self._threads == 1 or not chunks:
            yield from map(self._predict_chunk, chunks)
            return
        self.model.preload()
        with threadpool_limits(1), ThreadPoolExecutor(self._threads) as pool:
            try:
                yield from pool.map(self._predict_chunk, chunks)
            finally:
                pool.shutdown(cancel_futures=True)

    def _predict_chunk(self, chunk: Chunk) -> TilesFailed | None:
        """Predict one chunk into the cache. Return the error if its tiles could not be fetched."""
        store_file = self.cache.file(chunk).with_suffix(".nc")
        store_file.unlink(missing_ok=True)
        try:
            values = self._window.predict(chunk, store_file)
        except TilesFailed as error:
            return error
        finally:
            self.model.watch.require_unchanged(with_new_parts=False)
        # The chunk is cropped to the map, and one without any value is saved with no rows.
        top, left = np.multiply(chunk, self._area.span)
        rows = 0 if np.isnan(values[0]).all() else self._area.height - top
        self.cache.write(chunk, values[:, :rows, : self._area.width - left])
        store_file.unlink(missing_ok=True)
        return None

    def _write_geotiff(self, out: Path) -> None:
        area, names = self._area, self.model.output_names
        profile = {"crs": area.crs, "transform": area.transform, "count": len(names)}
        profile |= {"height": area.height, "width": area.width, "dtype": "float32"}
        mapped = unfamiliar = 0
        with open_cog(out, self.cache.folder, nodata=np.nan, **profile) as raster:
            raster.descriptions, raster.units = names, self.model.output_units
            raster.update_tags(**self._tags())
            for chunk in self.chunks:
                values = self.cache.read(chunk)
                if values.size:
                    top, left = np.multiply(chunk, area.span).tolist()
                    raster.write(values, window=Window(left, top, values.shape[2], values.shape[1]))
                    mapped += int(np.isfinite(values[0]).sum())
                    unfamiliar += int((values[names.index(UNFAMILIAR)] == 1).sum())
            if not mapped:
                raise UserError(
                    "the whole area is water, or outside every layer or most of them. Check the "
                    "boundary, and give rasters that cover it with --layer."
                )
        sidecar_path(out).unlink(missing_ok=True)  # it would describe an earlier map
        if is_output(zones_path(out)):  # and so would this
            zones_path(out).unlink()
        log.info(f"{mapped:,} pixels, of which {unfamiliar / mapped:.1%} are unfamiliar ground")

    def _tags(self) -> dict[str, str]:
        model, day = self.model, self._window.day
        tags = {
            "TIFFTAG_SOFTWARE": SIGNATURE,
            "task": model.run.task,
            "run": describe_run(model.run),
            "trust": model.describe_calibration(),
            "study": model.study,
            "record": model.context.notes["key"],
            "scale": model.label.encodes,
        }
        if model.label.categorical:
            tags["classes"] = json.dumps(model.label.bands)
        if model.correction:
            tags["local_labels"] = str(model.correction.label_count)
        if day is not None:
            tags["date"] = str(np.datetime64(int(day), "D"))
        return tags


class ChunkCache:
    """The finished chunks of one map. Each is a zip archive, so reading it tests its checksum."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def file(self, chunk: Chunk) -> Path:
        return self.folder / f"{chunk[0]}_{chunk[1]}.npz"

    def write(self, chunk: Chunk, values: np.ndarray) -> None:
        with atomic_write(self.file(chunk)) as partial:
            # Predictions hardly compress, and trying takes a twentieth of a map's time.
            write_archive(partial, FORMAT, FORMAT_VERSION, {}, {"values": values}, compress=False)

    def read(self, chunk: Chunk) -> np.ndarray:
        return read_archive(self.file(chunk), FORMAT, FORMAT_VERSION)[1]["values"]

    def __contains__(self, chunk: Chunk) -> bool:
        with suppress(UserError):  # it is missing or damaged
            self.read(chunk)
            return True
        return False

    @contextmanager
    def locked_for(self, out: Path) -> Iterator[None]:
        """Lock the cache while `out` is made. Then delete every cache for `out`, and old ones."""
        destination = ascii(out.resolve())
        with translate_disk_errors(CHUNK_CACHES), FileLock(self.folder.with_suffix(".lock")):
            write_text(self.folder / DESTINATION, destination)
            yield
        for folder in CHUNK_CACHES.glob("*/"):
            lock, note = folder.with_suffix(".lock"), folder / DESTINATION
            with suppress(Timeout, FileNotFoundError), FileLock(lock).acquire(blocking=False):
                is_old = time() - folder.stat().st_mtime > ABANDONED_AFTER_DAYS * 24 * 3600
                if is_old or (note.exists() and note.read_text() == destination):
                    shutil.rmtree(folder)
                    lock.unlink()
