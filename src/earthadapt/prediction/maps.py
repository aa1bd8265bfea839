"""Predicting a whole area, chunk by chunk, into a Cloud Optimized GeoTIFF."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter

import numpy as np
import rasterio
import rasterio.shutil
from filelock import FileLock
from rasterio.windows import Window

from earthadapt.keys.code import code_digest
from earthadapt.prediction.choice import describe
from earthadapt.prediction.estimate import Cost, seconds_a_tile
from earthadapt.prediction.model import CLASS, UNFAMILIAR
from earthadapt.prediction.preview import draw_preview
from earthadapt.prediction.sliding import Chunk, Slider
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import naming_a_full_disk, replacing
from earthadapt.runtime.locations import SCRATCH
from earthadapt.sources.cutting import TilesFailed
from earthadapt.sources.earth_engine.workers import duration
from earthadapt.sources.rasters.raster import GDAL_CACHE_BYTES

PREDICTIONS = SCRATCH / "predictions"


class MapJob:
    """One map. Its finished chunks wait in scratch/, under a key of all that they depend on."""

    def __init__(self, slider: Slider, layer_checksums: Mapping[str, object]) -> None:
        self._slider, self._model, area = slider, slider.model, slider.area
        grid = area.crs, area.transform[:6], area.span, slider.size, area.outline.wkb_hex
        recipe = (
            self._model.artifact.key,
            # An earlier run's key does not cover today's rasters and code.
            self._model.tiles.recipe,
            code_digest(*self._model.artifact.code),
            grid,
            slider.water,
            layer_checksums,
            code_digest((__name__,)),
        )
        key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
        self._folder = PREDICTIONS / key
        self._chunks: dict[Chunk, int] = {}

    def estimate(self) -> Cost:
        slider, requests, sample = self._slider, 0, None
        for chunk, rows, columns in slider.chunks():
            self._chunks[chunk] = len(rows)
            if not self._file(chunk).exists():
                centres = slider.area.centres(rows, columns)
                requests += slider.cutter.requests(*centres)
                sample = centres if sample is None or len(rows) > len(sample[0]) else sample
        if not self._chunks:
            raise UserError("no pixel's centre lies in the area. Give a finer --resolution.")
        left = sum(count for chunk, count in self._chunks.items() if not self._file(chunk).exists())
        each = seconds_a_tile(self._model, slider.cutter, *sample, slider) if sample else 0
        return Cost(left, sum(self._chunks.values()) - left, left * each, requests)

    def run(self, out: Path) -> None:
        say = self._model.job.say
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder.with_suffix(".lock")), naming_a_full_disk(PREDICTIONS):
            waiting = {c: count for c, count in self._chunks.items() if not self._file(c).exists()}
            started, done, total, failure = perf_counter(), 0, sum(waiting.values()), None
            for chunk, count in waiting.items():
                try:
                    self._predict(chunk)
                except TilesFailed as error:
                    failure = error
                done += count
                minutes = (perf_counter() - started) / 60 * (total - done) / done
                self._model.job.progress(done, total, "tile", f"{duration(minutes)} left")
            if failure:
                raise UserError(f"the map is not complete: in one chunk, {failure}")
            self._write(out, say)
            draw_preview(out, out.with_suffix(".png"))
            shutil.rmtree(self._folder)

    def _file(self, chunk: Chunk) -> Path:
        return self._folder / "{}_{}.npz".format(*chunk)

    def _predict(self, chunk: Chunk) -> None:
        tiles = self._file(chunk).with_suffix(".nc")
        tiles.unlink(missing_ok=True)
        values = self._slider.predict(chunk, tiles)
        with replacing(self._file(chunk)) as partial, partial.open("wb") as file:
            np.savez_compressed(file, values=values)
        tiles.unlink(missing_ok=True)

    def _write(self, out: Path, say: Callable[[str], None]) -> None:
        model, area, plain = self._model, self._slider.area, self._folder / "plain.tif"
        layout = {
            "crs": area.crs,
            "transform": area.transform,
            "width": area.width,
            "height": area.height,
        }
        packing = {"compress": "deflate", "bigtiff": "if_safer"}
        mapped = flagged = 0
        with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES, GDAL_PAM_ENABLED="NO"):
            with rasterio.open(
                plain,
                "w",
                "GTiff",
                count=len(model.names),
                dtype="float32",
                nodata=np.nan,
                tiled=True,
                **layout,
                **packing,
            ) as raster:
                raster.descriptions = model.names
                raster.units = ["" if n == UNFAMILIAR else model.label.units for n in model.names]
                raster.update_tags(
                    task=model.run.task, run=describe(model.run), trust=model.on_trust()
                )
                raster.update_tags(
                    study=model.plan.grid.study.name,
                    record=model.artifact.key,
                    scale=model.label.encodes,
                )
                if CLASS in model.names:
                    raster.update_tags(classes=json.dumps(model.label.bands))
                for chunk in self._chunks:
                    top, left = (area.span * each for each in chunk)
                    with np.load(self._file(chunk), allow_pickle=False) as archive:
                        values = archive["values"][:, : area.height - top, : area.width - left]
                    raster.write(values, window=Window(left, top, *values.shape[:0:-1]))
                    mapped, flagged = (
                        mapped + np.isfinite(values[-1]).sum(),
                        flagged + np.nansum(values[-1], dtype=float),
                    )
            if not mapped:
                raise UserError(
                    "the whole area is water, or outside every layer. Check the boundary, and give "
                    "rasters that cover it with --layer."
                )
            with replacing(out) as partial:
                rasterio.shutil.copy(
                    plain, partial, "COG", overview_resampling="nearest", **packing
                )
                # GDAL only logs a failure to flush to a full disk.
                with rasterio.open(partial) as raster:
                    windows = (window for _, window in raster.block_windows())
                    if (
                        sum(np.isfinite(raster.read(raster.count, window=w)).sum() for w in windows)
                        != mapped
                    ):
                        raise OSError(f"{out} was not written whole")
        say(f"{mapped:,} pixels, of which {flagged / mapped:.1%} are unfamiliar ground")
