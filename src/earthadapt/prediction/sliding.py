"""Predicting one square chunk of a map, by sliding the model's tile over it.

`MapJob` calls `SlidingWindow.predict` for each chunk. That cuts the tiles, masks water and missing
layers, and assesses the rest. A method that adapts at test time also reads a halo of tiles around
the chunk, so that no value depends on where the chunks' edges lie.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil, isqrt
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from earthadapt.prediction.area import Area
from earthadapt.prediction.model import Model, time_warm
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import has_values

# A method adapts at every fourth tile each way, and each tile blends the four models around it.
# With one model for each batch, the batches would show on the map.
ANCHOR_SPACING = 4
MAX_CHUNK_SIZE = 48  # in tiles; an interruption loses a chunk's work
MAX_THREADED_CHUNK_PIXELS = 256
CHUNK_BYTES = 256_000_000
# Both include the copies that are made on the way.
BYTES_PER_VALUE = 24
FEATURE_BYTES_PER_BAND = 120
WATER_NAMES = {"water", "ocean", "sea", "lake", "open_water", "water_bodies"}

Chunk = tuple[int, int]  # the row and column of its first tile
WaterCodes = Mapping[str, list[int]]  # by the name of a class map


class _ChunkTiles(NamedTuple):
    """The tiles that were cut for a chunk and its halo."""

    tiles: Tiles
    class_maps: Tiles  # the same tiles, with the classes that show water
    offsets: np.ndarray  # (tiles, 2): rows and columns from `corner`
    corner: np.ndarray  # the map's row and column of the halo's first tile
    is_core: np.ndarray  # (tiles,): false in the halo


@dataclass
class SlidingWindow:
    """Predicts the chunks of an area, with the tiles that `extractor` cuts for `day`."""

    model: Model
    extractor: TileExtractor
    area: Area
    water: WaterCodes
    day: float | None  # since 1970

    @property
    def is_threaded(self) -> bool:
        """Whether threads can share the chunks, as they can for a baseline on local rasters."""
        return self.model.is_baseline and not self.extractor.is_remote

    @cached_property
    def chunk_size(self) -> int:
        """The side of a chunk, in tiles. It limits memory, and changes no value."""
        pixels = min(self.area.stride, 2 * self.model.store.tile_size) ** 2
        bands = self.extractor.bands + self.model.label.channels
        tile_bytes = bands * (BYTES_PER_VALUE * pixels + FEATURE_BYTES_PER_BAND)
        limit = MAX_THREADED_CHUNK_PIXELS // self.area.span if self.is_threaded else MAX_CHUNK_SIZE
        size = min(isqrt(CHUNK_BYTES // tile_bytes), limit)
        return max(1, size // ANCHOR_SPACING) * ANCHOR_SPACING

    @property
    def halo(self) -> int:
        return ANCHOR_SPACING if self.model.predictor.adapts_to else 0

    def count_tiles(self) -> dict[Chunk, int]:
        """Return the number of tiles in the area, for each chunk that has any."""
        tops = range(0, ceil(self.area.height / self.area.span), self.chunk_size)
        lefts = range(0, ceil(self.area.width / self.area.span), self.chunk_size)
        counts = {chunk: len(self.tiles_in(chunk)) for chunk in product(tops, lefts)}
        return {chunk: count for chunk, count in counts.items() if count}

    def tiles_in(self, chunk: Chunk) -> np.ndarray:
        """Return the (tiles, 2) rows and columns of the chunk's tiles that reach into the area."""
        mask = self.area.inside(*chunk, self.chunk_size)
        mask = mask.reshape(self.chunk_size, self.area.span, self.chunk_size, self.area.span)
        return np.argwhere(mask.any(axis=(1, 3))) + chunk

    def predict(self, chunk: Chunk, store_file: Path, size: int | None = None) -> np.ndarray:
        """Return (outputs, y, x), with NaN outside the area, on water and where layers are missing.

        A remote source writes its tiles to `store_file`. A trial gives a smaller chunk `size`.
        """
        model, extractor = self.model, self.extractor
        span, halo = self.area.span, self.halo
        corner = np.array(chunk) - halo
        side = (size or self.chunk_size) + 2 * halo
        # The pixels' axes are (tile's row, row within it, tile's column, column within it).
        mask = self.area.inside(corner[0], corner[1], side).reshape(side, span, side, span)
        assessed = np.full((model.label.channels + 2, *mask.shape), np.nan, np.float32)
        offsets = np.argwhere(mask.any(axis=(1, 3)))
        cells = self.area.cells(corner, offsets, model.store.tile_size, self.day)
        store, cut = extractor.cut_cells(cells, store_file) if len(offsets) else (None, offsets)
        if store:
            tiles, offsets = Tiles(store, np.arange(len(store))), offsets[cut]
            water_store = extractor.cut_classes(cells, self.water)
            class_maps = Tiles(water_store, tiles.rows) if water_store else tiles
            is_core = (offsets.min(axis=1) >= halo) & (offsets.max(axis=1) < side - halo)
            batch = _ChunkTiles(tiles, class_maps, offsets, corner, is_core)
            if model.label.per_pixel:
                self._fill_per_pixel(assessed, mask, batch, store.grids())
            else:
                self._fill_per_tile(assessed[:, :, 0, :, 0], batch)
        assessed = np.where(mask, assessed, np.nan).reshape(-1, side * span, side * span)
        core = slice(halo * span, (side - halo) * span)
        return model.to_outputs(assessed[:, core, core]).astype(np.float32)

    def _fill_per_tile(self, assessed: np.ndarray, batch: _ChunkTiles) -> None:
        """Give each pixel of (channels + 2, y, x) what a point at its centre would get."""
        is_dry = ~_is_on_water(batch.class_maps, self.water, self.area.stride)
        usable = self.model.coverage.at_points(batch.tiles) & is_dry
        core = np.flatnonzero(usable & batch.is_core)
        if len(core):
            blended = self._blend(batch, usable) if self.halo else None
            assessed[:, *batch.offsets[core].T] = self.model.assess(batch.tiles.part(core), blended)

    def _fill_per_pixel(
        self, assessed: np.ndarray, mask: np.ndarray, batch: _ChunkTiles, grids: tuple[Any, Any]
    ) -> None:
        """Give each tile's map pixels the middle of its prediction, and mask water and gaps."""
        tiles = batch.tiles
        crs, transforms = grids

        def source_pixels(index: int) -> tuple[np.ndarray, np.ndarray]:
            tile = batch.corner + batch.offsets[index]
            return self.area.source_pixels(tile, crs[index], transforms[index], tiles.tile_size)

        if self.water:
            for index, (row, column) in enumerate(batch.offsets):
                is_water = _water_mask(batch.class_maps, index, self.water)[source_pixels(index)]
                mask[row, :, column] &= is_water.mean(axis=(1, 3)) <= 0.5
        usable = has_values(tiles) & np.asarray(mask.any(axis=(1, 3)))[*batch.offsets.T]
        core = np.flatnonzero(usable & batch.is_core)
        if not len(core):
            return
        values = self._blend(batch, usable) if self.halo else self.model.predict(tiles.part(core))
        dissimilarities = self.model.dissimilarity(self.model.features(tiles.part(core)))
        for index, value, dissimilarity in zip(core.tolist(), values, dissimilarities, strict=True):
            (row, column), pixels = batch.offsets[index], source_pixels(index)
            assessed[:-2, row, :, column] = value[:, *pixels].mean(axis=(2, 4))
            assessed[-2, row, :, column] = 1  # the spread
            assessed[-1, row, :, column] = dissimilarity
            covered = self.model.coverage.of_pixels(tiles, index)
            mask[row, :, column] &= covered[pixels].any(axis=(1, 3))

    def _blend(self, batch: _ChunkTiles, usable: np.ndarray) -> np.ndarray:
        """Predict the usable core tiles, each as a bilinear blend of the four anchors around it.

        An anchor's model is adapted to the usable tiles near it, which include those of the halo.
        """
        tiles, is_core = batch.tiles.part(np.flatnonzero(usable)), batch.is_core[usable]
        locations = batch.offsets[usable] + batch.corner
        label, size = self.model.label, self.model.store.tile_size
        pixels = (size, size) if label.per_pixel else ()
        total = np.zeros((len(tiles), label.channels, *pixels), np.float32)
        first = locations[is_core].min(axis=0) // ANCHOR_SPACING
        last = locations[is_core].max(axis=0) // ANCHOR_SPACING + 1
        for anchor in product(range(first[0], last[0] + 1), range(first[1], last[1] + 1)):
            offsets = locations - ANCHOR_SPACING * np.array(anchor)
            weights = (1 - np.abs(offsets) / ANCHOR_SPACING).clip(min=0).prod(axis=1)
            near, targets = np.flatnonzero(weights), np.flatnonzero(weights * is_core)
            if len(targets):
                near = near[np.argsort((offsets[near] ** 2).sum(axis=1), kind="stable")]
                values = self._adapt_and_predict(tiles, near, targets)
                total[targets] += weights[targets].reshape(-1, *[1] * (values.ndim - 1)) * values
        return total[is_core]

    def _adapt_and_predict(self, tiles: Tiles, near: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Adapt to the tiles at the indices `near`, nearest first, and predict the `targets`."""
        predictor = self.model.predictor
        if predictor.predict_after:
            return predictor.predict_after(tiles, near[: predictor.adapts_to], targets)
        # A plug-in predicts only what it adapts to, so it gets the whole neighbourhood.
        near = np.sort(near)
        return self.model.predict(tiles.part(near))[np.searchsorted(near, targets)]

    def seconds_per_tile(self, chunk: Chunk) -> float:
        """Time a baseline in the middle of this chunk, and any other method on made-up tiles."""
        if self.is_threaded:
            self.model.preload()
            tiles, side = self.tiles_in(chunk), max(1, self.chunk_size // 4)
            top, left = np.maximum(np.median(tiles, axis=0).astype(int) - side // 2, chunk)
            started = perf_counter()
            self.predict((top, left), Path(), side)
            self.extractor.clear_remarks()
            return (perf_counter() - started) / min(side**2, len(tiles))
        if not self.halo:
            return self.model.seconds_per_tile()
        trial = self.model.trial_tiles
        indices = np.arange(len(trial))
        seconds_per_anchor = time_warm(lambda: self._adapt_and_predict(trial, indices, indices))
        return seconds_per_anchor / ANCHOR_SPACING**2


def find_water_codes(modalities: Mapping[str, StoredModality], extra: Iterable[str]) -> WaterCodes:
    """Return the codes of the classes that are named like water, or given as NAME=CODE."""
    water = {}
    for name, layer in modalities.items():
        if layer.categorical and layer.per_pixel:
            classes = zip(layer.codes, layer.bands, strict=True)
            water[name] = [code for code, title in classes if title.lower() in WATER_NAMES]
    for entry in extra:
        name, _, text = entry.partition("=")
        if name not in water:
            raise UserError(f"--water: {unknown_name_message('class map', name, water)}")
        known = [str(code) for code in modalities[name].codes]
        # Unnamed classes are only those that the plots' tiles reach, so the layer may have more.
        are_named = list(modalities[name].bands) != known
        if not re.fullmatch(r"-?\d+", text) or (are_named and text not in known):
            raise UserError(f"--water: {name} has the codes {', '.join(known)}, and not {text!r}.")
        water[name].append(int(text))
    return {name: codes for name, codes in water.items() if codes}


def _water_indices(tiles: Tiles, water: WaterCodes) -> dict[str, np.ndarray]:
    """Return the indices of the water classes, for each class map that the tiles have."""
    layers = (layer for name, layer in tiles.modalities.items() if name in water)
    return {layer.name: np.flatnonzero(np.isin(layer.codes, water[layer.name])) for layer in layers}


def _is_on_water(tiles: Tiles, water: WaterCodes, width: int) -> np.ndarray:
    """Return, for each tile, whether over half of a square around its point is water.

    The square is about `width` pixels wide, and no wider than about half of the tile.
    """
    classes = _water_indices(tiles, water)
    radius = min(width // 2, tiles.tile_size // 4)
    on_water = np.zeros(len(tiles), dtype=bool)
    for indices in tiles.batches(tiles.patch_batch_size) if classes else ():
        patches = {name: tiles.patches(name, indices, radius) for name in classes}
        is_water = np.any([np.isin(patches[n].values, classes[n]) for n in classes], axis=0)
        counts = next(iter(patches.values())).replace_values(is_water).sums(radius)[0]
        on_water[indices] = counts > (2 * radius + 1) ** 2 / 2
    return on_water


def _water_mask(tiles: Tiles, index: int, water: WaterCodes) -> np.ndarray:
    """Return a (y, x) mask of one tile's pixels that any of the class maps calls water."""
    classes = _water_indices(tiles, water)
    is_water = np.zeros((tiles.tile_size, tiles.tile_size), dtype=bool)
    for name, values in tiles.read(classes, np.array([index])).items():
        is_water |= np.isin(values[0], classes[name])
    return is_water
