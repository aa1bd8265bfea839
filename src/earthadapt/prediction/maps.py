"""Predicting a whole area, chunk by chunk, into a Cloud Optimized GeoTIFF."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path
from time import perf_counter

import numpy as np
import rasterio
from joblib import cpu_count
from rasterio.windows import Window
from threadpoolctl import threadpool_limits

from earthadapt.keys.code_hash import logic_hash, sha256_of_text
from earthadapt.keys.input_files import InputWatch, checksum
from earthadapt.keys.revisions import code_digest
from earthadapt.prediction.map_files import preview_of, side_files_of, sidecar_of, writing_geotiff
from earthadapt.prediction.model import CLASS, UNFAMILIAR
from earthadapt.prediction.preview import draw_preview, write_colours
from earthadapt.prediction.runs import describe
from earthadapt.prediction.sliding import (
    Chunk,
    ChunkFolder,
    Cost,
    SlidingWindow,
    seconds_a_tile_of_a_map,
)
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import SIGNATURE, require_replaceable
from earthadapt.runtime.job import duration
from earthadapt.sources.extraction import TilesFailed

# These find a run and report on it. Editing them changes no value of a map.
UNRELATED_PACKAGES = ("cli", "report", "storage", "study", "workflow")
SAMPLED_CHUNKS, SAMPLED_TILES = 50, 200
GDAL_CACHE_BYTES = (
    256_000_000  # a row of chunks of a Sentinel-2 scene, so no block is decoded twice
)


class MapJob:
    """One map. Its finished chunks wait in scratch/, under a key of all that they depend on."""

    def __init__(
        self, slider: SlidingWindow, replaced_layers: Mapping[str, object], watch: InputWatch
    ) -> None:
        self._slider, self._model, self._watch = slider, slider.model, watch
        area, classes = slider.area, (type(slider), type(slider.cutter))
        recipe = (
            self._model.artifact.key,
            checksum(self._model.artifact.path),  # a model can be trained again under its key
            # An earlier run's key does not cover today's rasters and code.
            list(watch.checksums.values()),
            code_digest(*self._model.artifact.code),
            [logic_hash(f"{c.__module__}:{c.__name__}", UNRELATED_PACKAGES) for c in classes],
            (area.crs, area.transform[:6], area.span, slider.size, area.outline.wkb_hex),
            slider.water,
            slider.day,
            replaced_layers,
        )
        self.folder = ChunkFolder(sha256_of_text(json.dumps(recipe, sort_keys=True))[:16])
        self.chunks = {chunk: int(wanted.sum()) for chunk, wanted in slider.chunks()}
        if not self.chunks:
            raise UserError("no pixel's centre lies in the area. Give a finer --resolution.")
        self._threads = cpu_count() if slider.is_quick else 1  # a network uses all cores itself

    def some_places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the longitudes, latitudes and days of tiles from all over the map."""
        slider, cells = self._slider, []
        chunks = list(self.chunks)[:: ceil(len(self.chunks) / SAMPLED_CHUNKS)]
        for chunk in chunks:
            wanted = np.argwhere(slider.wanted(slider.area.inside(*chunk, slider.size))) + chunk
            cells.append(
                np.random.default_rng(0).permutation(wanted)[: SAMPLED_TILES // len(chunks)]
            )
        lon, lat = slider.area.centres(*np.concatenate(cells).T)
        return lon, lat, None if slider.day is None else np.full(len(lon), slider.day)

    def estimate(self) -> Cost:
        slider, waiting, requests = self._slider, self._waiting(list(self.chunks)), 0
        for chunk, wanted in slider.chunks() if slider.cutter.is_remote else ():
            if chunk in waiting:
                centres = slider.area.centres(*(np.argwhere(wanted) + chunk).T)
                requests += slider.cutter.requests(*centres)
        left, seconds = sum(waiting.values()), 0.0
        if left:
            fullest = [chunk for chunk, count in waiting.items() if count == max(waiting.values())]
            each = seconds_a_tile_of_a_map(slider, fullest[len(fullest) // 2])
            seconds = left * each / min(self._threads, len(waiting))
        return Cost(left, sum(self.chunks.values()) - left, seconds, requests)

    def run(self, out: Path, elsewhere: Callable[[], None] | None = None) -> None:
        """Write the map. `elsewhere` has other machines predict the chunks first."""
        with self.folder.writing(out):
            if elsewhere and self._waiting(list(self.chunks)):
                elsewhere()
            self.predict(list(self.chunks))
            self._watch.require_unchanged()
            # The user may have saved a file under one of these names since the map was begun.
            require_replaceable(side_files_of(out, CLASS in self._model.names))
            with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
                self._write(out)
                if CLASS in self._model.names:
                    write_colours(out, self._model.label.bands, self.folder.path)
            draw_preview(out, preview_of(out))

    def predict(self, chunks: Sequence[Chunk]) -> None:
        """Predict those of the chunks that are not finished."""
        waiting = self._waiting(chunks)
        started, done, total, failure = perf_counter(), 0, sum(waiting.values()), None
        with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            for count, error in zip(waiting.values(), self._attempts(list(waiting)), strict=True):
                done, failure = done + count, error or failure
                seconds = (perf_counter() - started) * (total - done) / done
                self._model.job.progress(done, total, "tile", f"{duration(seconds)} left")
        if failure:
            raise UserError(f"the map is not complete: in one chunk, {failure}")

    def _attempts(self, chunks: Sequence[Chunk]) -> Iterator[TilesFailed | None]:
        if self._threads == 1 or not chunks:
            yield from map(self._attempt, chunks)
            return
        self._model.prepare()
        with threadpool_limits(1), ThreadPoolExecutor(self._threads) as pool:
            try:
                yield from pool.map(self._attempt, chunks)
            finally:
                pool.shutdown(cancel_futures=True)

    def _waiting(self, chunks: Sequence[Chunk]) -> dict[Chunk, int]:
        return {chunk: self.chunks[chunk] for chunk in chunks if not self.folder.is_whole(chunk)}

    def _attempt(self, chunk: Chunk) -> TilesFailed | None:
        tiles, area = self.folder.file(chunk).with_suffix(".nc"), self._slider.area
        tiles.unlink(missing_ok=True)
        try:
            values = self._slider.predict(chunk, tiles)
        except TilesFailed as error:
            return error
        finally:
            self._watch.require_unchanged(with_new_parts=False)
        top, left = (area.span * each for each in chunk)
        rows = 0 if np.isnan(values[0]).all() else area.height - top
        self.folder.write(chunk, values[:, :rows, : area.width - left])
        tiles.unlink(missing_ok=True)
        return None

    def _write(self, out: Path) -> None:
        model, area, mapped, flagged = self._model, self._slider.area, 0, 0
        grid = area.crs, area.transform, (area.height, area.width)
        with writing_geotiff(
            out, self.folder.path, *grid, len(model.names), "float32", np.nan
        ) as raster:
            raster.descriptions, raster.units = model.names, model.units
            raster.update_tags(**self._tags())
            for chunk in self.chunks:
                values = self.folder.read(chunk)
                if values.size:
                    top, left = (area.span * each for each in chunk)
                    raster.write(values, window=Window(left, top, *values.shape[:0:-1]))
                    mapped += int(np.isfinite(values[0]).sum())
                    flagged += int((values[model.names.index(UNFAMILIAR)] == 1).sum())
            if not mapped:
                raise UserError(
                    "the whole area is water, or outside every layer or most of them. Check the "
                    "boundary, and give rasters that cover it with --layer."
                )
        sidecar_of(out).unlink(missing_ok=True)  # it would describe an earlier map
        model.job.log.info(
            f"{mapped:,} pixels, of which {flagged / mapped:.1%} are unfamiliar ground"
        )

    def _tags(self) -> dict[str, str]:
        model, day = self._model, self._slider.day
        tags = {
            "TIFFTAG_SOFTWARE": SIGNATURE,
            "task": model.run.task,
            "run": describe(model.run),
            "trust": model.on_trust(),
            "study": model.plan.grid.study.name,
            "record": model.artifact.key,
            "scale": model.label.encodes,
        }
        tags |= {"classes": json.dumps(model.label.bands)} if CLASS in model.names else {}
        return tags | ({} if day is None else {"date": str(np.datetime64(int(day), "D"))})
