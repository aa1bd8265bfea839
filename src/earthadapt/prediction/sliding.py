"""Predicting one square chunk of a map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isqrt
from pathlib import Path

import numpy as np

from earthadapt.prediction.area import Area
from earthadapt.prediction.chunks import Chunk
from earthadapt.prediction.model import Model
from earthadapt.prediction.water import on_water, water_in
from earthadapt.sources.cutting import Cutter
from earthadapt.tiles.coverage import has_values
from earthadapt.tiles.subset import Tiles

# A method adapts at every fourth tile each way, and each tile blends the four models around it.
# One model a batch would draw the batches on the map.
ANCHOR_SPACING = 4
LARGEST_CHUNK, LARGEST_QUICK_CHUNK = 48, 256  # tiles a side; an interruption loses a chunk's work
CHUNK_BYTES = 256_000_000
BYTES_A_VALUE, BYTES_OF_A_BANDS_FEATURES = 24, 120  # with the copies that are made on the way


@dataclass
class Slider:
    model: Model
    cutter: Cutter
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
