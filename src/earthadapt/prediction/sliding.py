"""Where a tile lies on water.

The finished chunks of a map, which wait in scratch/ until the whole map is written.

Predicting one square chunk of a map.

What a prediction will cost, before it begins.
"""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isqrt
from pathlib import Path
from time import perf_counter, time
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from earthadapt.labels.point_set import Points
from earthadapt.prediction.area import Area
from earthadapt.prediction.model import Model
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.files import atomic_write, translate_disk_errors, write_text
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import duration
from earthadapt.runtime.locations import SCRATCH
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import has_values

WATER_NAMES = {"water", "ocean", "sea", "lake", "open_water", "water_bodies"}


def water_classes(
    modalities: Mapping[str, StoredModality], given: Iterable[str]
) -> dict[str, list[int]]:
    """By class map, the codes of classes that are named like water, or given as NAME=CODE."""
    maps = {name: each for name, each in modalities.items() if each.categorical and each.per_pixel}
    found = {
        name: [
            code
            for code, title in zip(each.codes, each.bands, strict=True)
            if title.lower() in WATER_NAMES
        ]
        for name, each in maps.items()
    }
    for entry in given:
        name, _, code = entry.partition("=")
        if name not in maps:
            raise UserError(f"--water: {unknown_name('class map', name, maps)}")
        codes = list(map(str, maps[name].codes))
        # Classes that only have their codes as names are just those that the plots' tiles reach.
        are_all = list(maps[name].bands) != codes
        if not re.fullmatch(r"-?\d+", code) or (are_all and code not in codes):
            raise UserError(f"--water: {name} has the codes {', '.join(codes)}, and not {code!r}.")
        found[name].append(int(code))
    return {name: codes for name, codes in found.items() if codes}


def _positions(tiles: Tiles, water: Mapping[str, list[int]]) -> dict[str, np.ndarray]:
    """Return the water's positions among the classes of those maps that the tiles have."""
    maps = (each for name, each in tiles.modalities.items() if name in water)
    return {layer.name: np.flatnonzero(np.isin(layer.codes, water[layer.name])) for layer in maps}


def on_water(tiles: Tiles, water: Mapping[str, list[int]], pixels: int) -> np.ndarray:
    """Whether over half of a square around each tile's point is water, in any of the maps.

    The square is about `pixels` wide, and no wider than about half of the tile.
    """
    radius, classes = min(pixels // 2, tiles.tile_size // 4), _positions(tiles, water)
    wet = np.zeros(len(tiles), dtype=bool)
    for positions in tiles.batches(tiles.patches_at_once) if classes else ():
        maps = [(tiles.patches(name, positions, radius), each) for name, each in classes.items()]
        is_wet = np.any([np.isin(patches.values, places) for patches, places in maps], axis=0)
        wet[positions] = maps[0][0].holding(is_wet).sums(radius)[0] > (2 * radius + 1) ** 2 / 2
    return wet


def water_in(tiles: Tiles, position: int, water: Mapping[str, list[int]]) -> np.ndarray:
    """(y, x): where any of the class maps says so."""
    classes = _positions(tiles, water)
    maps = tiles.read(classes, np.array([position]))
    wet = [np.isin(maps[name][0], places) for name, places in classes.items()]
    return np.any([np.zeros((tiles.tile_size,) * 2, dtype=bool), *wet], axis=0)


PREDICTIONS = SCRATCH / "predictions"
FORMAT, FORMAT_VERSION = "map chunk", 1
DESTINATION = "out.txt"  # names the map that the chunks are for
ABANDONED_AFTER_DAYS = 30
Chunk = tuple[int, int]  # the row and column of its first tile


class ChunkFolder:
    """The chunks of one map. Each is a zip archive, whose checksum is tested when it is read."""

    def __init__(self, key: str) -> None:
        self.path = PREDICTIONS / key

    def file(self, chunk: Chunk) -> Path:
        return self.path / "{}_{}.npz".format(*chunk)

    def write(self, chunk: Chunk, values: np.ndarray) -> None:
        with atomic_write(self.file(chunk)) as partial:
            write_archive(partial, FORMAT, FORMAT_VERSION, {}, {"values": values})

    def read(self, chunk: Chunk) -> np.ndarray:
        return read_archive(self.file(chunk), FORMAT, FORMAT_VERSION)[1]["values"]

    def is_whole(self, chunk: Chunk) -> bool:
        with suppress(UserError):
            self.read(chunk)
            return True
        return False

    @contextmanager
    def writing(self, out: Path) -> Iterator[None]:
        """Hold the folder while the map `out` is made. Once it is, clear up."""
        with translate_disk_errors(PREDICTIONS), _lock_of(self.path):
            write_text(self.path / DESTINATION, ascii(out.resolve()))
            yield
        for folder in PREDICTIONS.glob("*/"):
            with suppress(Timeout, FileNotFoundError), _lock_of(folder).acquire(blocking=False):
                if _is_abandoned(folder, out):
                    shutil.rmtree(folder)
                    folder.with_suffix(".lock").unlink()


def _is_abandoned(folder: Path, finished: Path) -> bool:
    """Whether the map that these chunks are for has been written, or they have waited too long."""
    note = folder / DESTINATION
    if note.exists() and note.read_text() == ascii(finished.resolve()):
        return True
    return time() - folder.stat().st_mtime > ABANDONED_AFTER_DAYS * 24 * 3600


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


# A method adapts at every fourth tile each way, and each tile blends the four models around it.
# One model a batch would draw the batches on the map.
ANCHOR_SPACING = 4
LARGEST_CHUNK, LARGEST_QUICK_CHUNK = 48, 256  # tiles a side; an interruption loses a chunk's work
CHUNK_BYTES = 256_000_000
BYTES_A_VALUE, BYTES_OF_A_BANDS_FEATURES = 24, 120  # with the copies that are made on the way


@dataclass
class SlidingWindow:
    model: Model
    cutter: TileExtractor
    area: Area
    water: Mapping[str, list[int]]
    day: float | None = None  # since 1970

    @property
    def is_quick(self) -> bool:
        """Whether it runs a baseline on local rasters, of which threads can share the chunks."""
        return self.model.is_baseline and not self.cutter.is_remote

    @cached_property
    def size(self) -> int:
        """Tiles a side of a chunk. It changes no value."""
        pixels = min(self.area.stride, 2 * self.model.store.tile_size) ** 2
        bands = self.cutter.bands + self.model.label.channels
        fitting = isqrt(
            CHUNK_BYTES // (bands * (BYTES_A_VALUE * pixels + BYTES_OF_A_BANDS_FEATURES))
        )
        largest = LARGEST_QUICK_CHUNK // self.area.span if self.is_quick else LARGEST_CHUNK
        return max(1, min(fitting, largest) // ANCHOR_SPACING) * ANCHOR_SPACING

    @property
    def halo(self) -> int:
        return ANCHOR_SPACING if self.model.predictor.adapts_to else 0

    def chunks(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yield the chunks that hold some of the area, with which of their tiles do."""
        for top, left in product(*(range(0, count, self.size) for count in self.area.tiles_a_side)):
            if (wanted := self.wanted(self.area.inside(top, left, self.size))).any():
                yield (top, left), wanted

    def predict(self, chunk: Chunk, store_file: Path, size: int | None = None) -> np.ndarray:
        """(names, y, x), with NaN outside the area, on water and where most layers are missing."""
        model, span, halo = self.model, self.area.span, self.halo
        corner, side = np.array(chunk) - halo, (size or self.size) + 2 * halo
        mapped = self.area.inside(corner[0], corner[1], side)
        found = np.full((model.label.channels + 2, side, span, side, span), np.nan, np.float32)
        places = np.argwhere(self.wanted(mapped))
        cells = self.area.cells(corner, places, model.store.tile_size, self.day)
        store, kept = self.cutter.cut_cells(cells, store_file) if len(places) else (None, places)
        if store:
            tiles, places = Tiles(store, np.arange(len(store))), places[kept]
            with_water = self.cutter.cut_classes(cells, self.water)
            classes = Tiles(with_water, tiles.rows) if with_water else tiles
            if model.label.per_pixel:
                pixels = mapped.reshape(found.shape[1:])
                self._fill_pixels(found, pixels, tiles, classes, places, corner, store.grids())
            else:
                self._fill_points(found[:, :, 0, :, 0], tiles, classes, places, corner)
        core = slice(halo * span, (side - halo) * span)
        found = np.where(mapped, found.reshape(-1, *mapped.shape), np.nan)
        return model.outputs(found[:, core, core]).astype(np.float32)

    def _fill_points(
        self,
        found: np.ndarray,
        tiles: Tiles,
        classes: Tiles,
        places: np.ndarray,
        corner: np.ndarray,
    ) -> None:
        """Give each pixel what a point at its centre would get. `classes` show the water."""
        dry = ~on_water(classes, self.water, self.area.stride)
        usable = np.flatnonzero(self.model.coverage.at_points(tiles) & dry)
        within = self._within(places[usable], found.shape[1])
        if within.any():
            blended = None
            if self.halo:
                blended = self._blended(tiles.part(usable), places[usable] + corner, within)
            own = usable[within]
            found[:, *places[own].T] = self.model.assess(tiles.part(own), blended)

    def _fill_pixels(
        self,
        found: np.ndarray,
        mapped: np.ndarray,
        tiles: Tiles,
        classes: Tiles,
        places: np.ndarray,
        corner: np.ndarray,
        grids: tuple[np.ndarray, np.ndarray],
    ) -> None:
        """Give each tile's pixels the middle of its predicted map, and clear some of `mapped`."""

        def under(position: int) -> tuple[np.ndarray, np.ndarray]:
            (row, column), (crs, transforms) = places[position] + corner, grids
            size = tiles.tile_size
            return self.area.under_tile(row, column, crs[position], transforms[position], size)

        for position, (row, column) in enumerate(places if self.water else ()):
            wet = water_in(classes, position, self.water)[under(position)]
            mapped[row, :, column] &= wet.mean(axis=(1, 3)) <= 0.5
        usable = np.flatnonzero(has_values(tiles) & np.asarray(mapped.any(axis=(1, 3)))[*places.T])
        within = self._within(places[usable], found.shape[1])
        if not within.any():
            return
        own, familiarity = usable[within], self.model.familiarity
        if self.halo:
            values = self._blended(tiles.part(usable), places[usable] + corner, within)
        else:
            values = self.model.predict(tiles.part(own))
        unlike = familiarity.dissimilarity(familiarity.places_of(tiles.part(own)))
        for position, value, dissimilarity in zip(own, values, unlike, strict=True):
            (row, column), pixels = places[position], under(position)
            found[:-2, row, :, column] = value[:, *pixels].mean(axis=(2, 4))
            found[-2, row, :, column], found[-1, row, :, column] = 1, dissimilarity
            covered = self.model.coverage.of_pixels(tiles, position)
            mapped[row, :, column] &= covered[pixels].any(axis=(1, 3))

    def _within(self, places: np.ndarray, side: int) -> np.ndarray:
        """Which tiles are the chunk's own, and not of its halo."""
        return np.asarray(((places >= self.halo) & (places < side - self.halo)).all(axis=1))

    def wanted(self, inside: np.ndarray) -> np.ndarray:
        side, span = len(inside) // self.area.span, self.area.span
        return np.asarray(inside.reshape(side, span, side, span).any(axis=(1, 3)))

    def _blended(self, tiles: Tiles, places: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Predictions for the tiles `within`. The others are only adapted to."""
        label, size = self.model.label, self.model.store.tile_size
        total = np.zeros(
            (len(tiles), label.channels, *([size, size] if label.per_pixel else [])), "f4"
        )
        low, high = (
            end // ANCHOR_SPACING for end in (places[within].min(0), places[within].max(0))
        )
        for anchor in product(*map(range, low, high + 2)):
            offsets = places - ANCHOR_SPACING * np.array(anchor)
            weights = (1 - np.abs(offsets) / ANCHOR_SPACING).clip(min=0).prod(axis=1)
            near, served = np.flatnonzero(weights), np.flatnonzero(weights * within)
            if len(served):
                near = near[np.argsort((offsets[near] ** 2).sum(axis=1), kind="stable")]
                values = self.adapted(tiles, near, served)
                total[served] += weights[served].reshape(-1, *[1] * (values.ndim - 1)) * values
        return total[within]

    def adapted(self, tiles: Tiles, nearest_first: np.ndarray, served: np.ndarray) -> np.ndarray:
        predictor = self.model.predictor
        if predictor.predict_after:
            return predictor.predict_after(tiles, nearest_first[: predictor.adapts_to], served)
        # A plug-in predicts only what it adapts to, so it gets the whole neighbourhood.
        near = np.sort(nearest_first)
        return self.model.predict(tiles.part(near))[np.searchsorted(near, served)]


TRIAL_TILES = 48
ASSUMED_SECONDS_A_REQUEST = 3


class Cost(NamedTuple):
    tiles: int
    finished: int
    seconds: float  # without Earth Engine's
    requests: int

    def in_words(self, requests_at_once: int) -> str:
        earlier = f", besides {self.finished:,} that are finished" if self.finished else ""
        words = f"{self.tiles:,} tiles to predict{earlier}: about {duration(self.seconds)}"
        if not self.requests:
            return words
        seconds = self.requests * ASSUMED_SECONDS_A_REQUEST / requests_at_once
        return words + (
            f", and up to {self.requests:,} Earth Engine requests, which take {duration(seconds)} "
            f"more at an assumed {ASSUMED_SECONDS_A_REQUEST} s each"
        )


def cost_of_points(model: Model, cutter: TileExtractor, points: Points) -> Cost:
    each = _seconds_a_training_tile(model, None)
    each += cutter.seconds_a_tile(points.lon[:TRIAL_TILES], points.lat[:TRIAL_TILES])
    return Cost(len(points), 0, len(points) * each, cutter.requests(points.lon, points.lat))


def seconds_a_tile_of_a_map(slider: SlidingWindow, chunk: Chunk) -> float:
    """Time a baseline in the middle of this chunk, and any other method on training tiles."""
    if not slider.is_quick:
        return _seconds_a_training_tile(slider.model, slider)
    slider.model.prepare()
    side = max(1, slider.size // 4)
    wanted = np.argwhere(slider.wanted(slider.area.inside(*chunk, slider.size)))
    top, left = (np.median(wanted, axis=0).astype(int) - side // 2).clip(min=0) + chunk
    started = perf_counter()
    slider.predict((top, left), Path(), side)
    slider.cutter.forget_remarks()
    return (perf_counter() - started) / min(side**2, len(wanted))


def _seconds_a_training_tile(model: Model, slider: SlidingWindow | None) -> float:
    trial = np.arange(min(TRIAL_TILES, len(model.data.train)))
    tiles, adapts = model.data.train.part(trial), model.predictor.adapts_to
    for _ in range(2):  # the first pass is far slower
        started = perf_counter()
        if slider and adapts:
            slider.adapted(tiles, trial, trial)
            seconds = (perf_counter() - started) / ANCHOR_SPACING**2
        else:
            model.predict(tiles)
            seconds = (perf_counter() - started) / len(trial)
    return seconds
