"""Predicting one square chunk of a map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isqrt
from pathlib import Path

import numpy as np

from earthadapt.prediction.area import Area
from earthadapt.prediction.model import Model
from earthadapt.prediction.water import water_in
from earthadapt.sources.cutting import Cutter
from earthadapt.tiles.coverage import covered, has_values
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

# A method adapts at every fourth tile each way, and each tile blends the four models around it.
# One model a batch would draw the batches on the map.
ANCHOR_SPACING = 4
LARGEST_CHUNK, CHUNK_BYTES = 48, 256_000_000
Chunk = tuple[int, int]  # the row and column of its first tile


@dataclass
class Slider:
    model: Model
    cutter: Cutter
    area: Area
    water: Mapping[str, list[int]]

    @cached_property
    def size(self) -> int:
        """Tiles a side of a chunk. It changes no value."""
        maps = [each for each in self.model.store.modalities.values() if each.per_pixel]
        bands = 1 + sum(1 if each.categorical else each.channels for each in maps)
        fitting = isqrt(CHUNK_BYTES // (4 * bands * self.model.store.tile_size**2))
        return max(1, min(fitting, LARGEST_CHUNK) // ANCHOR_SPACING) * ANCHOR_SPACING

    @property
    def halo(self) -> int:
        return ANCHOR_SPACING if self.model.predictor.adapts_to else 0

    def chunks(self) -> Iterator[tuple[Chunk, np.ndarray, np.ndarray]]:
        """Yield the chunks that hold some of the area, with their tiles' rows and columns."""
        for top, left in product(*(range(0, count, self.size) for count in self.area.tiles_a_side)):
            rows, columns = np.nonzero(self._wanted(self.area.inside(top, left, self.size)))
            if len(rows):
                yield (top, left), rows + top, columns + left

    def predict(self, chunk: Chunk, store_file: Path) -> np.ndarray:
        """(names, y, x), with NaN outside the area, on water and where there is no data."""
        area, span, halo = self.area, self.area.span, self.halo
        corner, side = np.array(chunk) - halo, self.size + 2 * halo
        dry = area.inside(corner[0], corner[1], side)
        predictions = np.full((self.model.label.channels, side, span, side, span), np.nan, "f4")
        unfamiliar = np.zeros((side, span, side, span), dtype=bool)
        places = np.argwhere(self._wanted(dry))
        places = places[self.cutter.cut(*area.centres(*(places + corner).T), store_file)]
        dry = dry.reshape(unfamiliar.shape)
        if len(places):
            store = TileStore(store_file)
            tiles, grids = Tiles(store, np.arange(len(store))), [*zip(*store.grids(), strict=True)]

            def under(position: int) -> tuple[np.ndarray, np.ndarray]:
                row, column = places[position] + corner
                return area.under_tile(row, column, *grids[position], store.tile_size)

            for position, (row, column) in enumerate(places if self.water else ()):
                wet = water_in(tiles, position, self.water)[under(position)]
                dry[row, :, column] &= wet.mean(axis=(1, 3)) <= 0.5
            usable = np.flatnonzero(
                has_values(tiles) & np.asarray(dry.any(axis=(1, 3)))[tuple(places.T)]
            )
            within = ((places[usable] >= halo) & (places[usable] < side - halo)).all(axis=1)
            if within.any():
                own = usable[within]
                values = self._blended(tiles.part(usable), places[usable] + corner, within)
                flags = self.model.familiarity.unfamiliar(tiles.part(own))
                for position, value, flag in zip(own, values, flags, strict=True):
                    row, column = places[position]
                    if value.ndim > 1:
                        value = value[:, *under(position)].mean(axis=(2, 4))
                    predictions[:, row, :, column] = value.reshape(-1, span, span)
                    unfamiliar[row, :, column] = flag
                    dry[row, :, column] &= covered(tiles, position)[under(position)].any((1, 3))
        predictions[:, ~dry] = np.nan
        outputs = self.model.outputs(predictions, unfamiliar).reshape(-1, side * span, side * span)
        core = slice(halo * span, (side - halo) * span)
        return outputs[:, core, core].astype(np.float32)

    def _wanted(self, inside: np.ndarray) -> np.ndarray:
        side, span = len(inside) // self.area.span, self.area.span
        return np.asarray(inside.reshape(side, span, side, span).any(axis=(1, 3)))

    def _blended(self, tiles: Tiles, places: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Predictions for the tiles `within`. The others are only adapted to."""
        if not self.halo:
            return self.model.predict(tiles)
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
