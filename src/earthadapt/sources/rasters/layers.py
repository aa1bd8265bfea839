"""Reads a layer's values at tiles. Grids, points, labels and maps all read through this module.

A `Layer` is a modality: it handles classes, per-tile values and timelines. Its `Raster` finds the
pixels to read for each tile, and has `warping` resample them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import Affine

from earthadapt.labels.settings import MAX_CLASSES
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.rasters.description import LayerDescription, TrainedLayer
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.settings import MAX_CLASS_CODE, ModalityLayer
from earthadapt.sources.rasters.warping import Mosaic, PixelWindow, build_mosaics, resample
from earthadapt.tiles.geography import days_since_1970, is_geographic
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.writer import Placement

GDAL_CACHE_BYTES = 32_000_000  # GDAL's default grows to 5% of the machine's memory
BLOCK_HEIGHT, BLOCK_WIDTH = 128, 512  # a grid is warped in blocks of GDAL's own size
BLOCK_CACHE_BYTES = 128_000_000
NEIGHBOURHOOD_PIXELS = 128  # tiles that begin in one such square are read together
MAX_READ_OVERHEAD = 3  # unless that reads this many times their pixels
READ_COST_IN_PIXELS = 256  # reading a smaller tile takes just as long
PIXELS_PER_BATCH = 250_000


class Layer:
    """A raster as a modality. A per-tile one gives the tile's mean, or its commonest class.

    With `training`, it follows a fitted model's modality, and unknown class codes are missing.
    """

    def __init__(
        self,
        name: str,
        settings: ModalityLayer,
        paths: Sequence[Path],
        lattice: Lattice | None,
        exit_stack: ExitStack,
        training: TrainedLayer | None = None,
    ) -> None:
        description = LayerDescription(name, settings, paths, exit_stack, training)
        self.description = description
        categorical = description.categorical
        if description.band_count != description.expected_bands:
            remedy = "A class map has one." if categorical else "Name every band under `bands`."
            remedy = "The timeline needs a date for each." if settings.timeline else remedy
            raise UserError(
                f"{description.origin}: the raster has {description.band_count} bands, and the "
                f"study describes {description.expected_bands}. {remedy}"
            )
        codes = tuple(sorted(settings.classes))
        bands = tuple(settings.classes[code] for code in codes) or description.stored_bands
        self.modality = StoredModality(
            name, len(bands), settings.per_pixel, categorical, bands, codes, settings.units
        )
        self._timeline = settings.timeline
        self.unknown_codes: set[int] | None = None  # None makes an unknown code an error
        if training:
            self.modality, self.unknown_codes = training.modality, set()
        self._is_averaged = not (categorical or settings.per_pixel)
        blending = "average" if self._is_averaged else "bilinear"
        resampling = settings.resampling or ("nearest" if categorical else blending)
        lattice = lattice.one_pixel_per_tile() if lattice and self._is_averaged else lattice
        self.raster = Raster(description, resampling, lattice, exit_stack)

    def with_classes(self, codes: Sequence[int]) -> "Layer":
        """Return this class map with these codes as its only classes, seen in training or not."""
        layer = copy(self)
        layer.modality = _with_codes(self.modality, tuple(sorted(set(codes))))
        layer.unknown_codes = set()
        return layer

    def find_classes(self, batches: Iterable[Placement]) -> None:
        """Take the codes on these tiles as the classes, if the study lists none."""
        if not self.modality.categorical or self.modality.codes:
            return
        codes = np.empty(0)
        for tiles in batches:
            values = self.raster.read_at(tiles)
            codes = np.union1d(codes, values[~np.isnan(values)])
            bad = codes[(codes % 1 != 0) | (np.abs(codes) > MAX_CLASS_CODE)]
            if len(bad) or len(codes) > MAX_CLASSES:
                cause = f"the value {bad[0]:g}" if len(bad) else f"over {MAX_CLASSES:,} codes"
                raise UserError(
                    f"{self.raster.origin}: the raster holds {cause}, so it is no class map. "
                    "Do not call it categorical, or set its no-data value."
                )
        self.modality = _with_codes(self.modality, tuple(map(int, codes)) or (0,))

    def read(self, tiles: Placement) -> np.ndarray:
        """Return (tile, band, y, x). Class maps lack `band`, and per-tile layers `y` and `x`."""
        if self.modality.categorical:
            values = self._mask_unknown(self.raster.read_at(tiles)[:, 0])
            return values if self.modality.per_pixel else self._commonest(values)
        if self._is_averaged:  # read each tile as one large pixel
            scales = np.array([tiles.tile_size, 1, 1, 1, tiles.tile_size, 1])
            tiles = replace(tiles, tile_size=1, transforms=tiles.transforms * scales)
        values = self.raster.read_at(tiles)
        if self._timeline:
            assert tiles.date is not None  # a study without dates is refused
            values = _steps_from_dates(values, self._timeline, tiles.date, self.modality.channels)
        return values if self.modality.per_pixel else values[..., 0, 0]

    def read_window(self, window: PixelWindow, day: float | None) -> np.ndarray:
        """Return (band, y, x), pixel by pixel even if the layer is per tile."""
        values = self.raster.read(window.at_origin())
        if self._timeline:
            days = np.array([day])
            return _steps_from_dates(values[None], self._timeline, days, self.modality.channels)[0]
        return self._mask_unknown(values) if self.modality.categorical else values

    def _mask_unknown(self, values: np.ndarray) -> np.ndarray:
        """Refuse codes of no class; or, for a fitted model, note them and make them NaN."""
        unlisted = ~np.isin(values, self.modality.codes) & ~np.isnan(values)
        if self.unknown_codes is not None:
            self.unknown_codes.update(int(code) for code in np.unique(values[unlisted]))
            values[unlisted] = np.nan
        elif unlisted.any():
            raise UserError(
                f"{self.raster.origin}: the raster holds the code {values[unlisted][0]:.16g}. "
                "List it under `classes`, or under `missing` if it means no data."
            )
        return values

    def _commonest(self, values: np.ndarray) -> np.ndarray:
        codes = np.array(self.modality.codes)
        counts = np.stack([(values == code).sum(axis=(1, 2)) for code in codes], axis=1)
        return np.where(counts.any(axis=1), codes[counts.argmax(axis=1)], np.nan)


def open_layers(
    layers: Mapping[str, ModalityLayer],
    inputs: Mapping[str, Path],
    lattice: Lattice | None,
    exit_stack: ExitStack,
) -> dict[str, Layer]:
    """Open a source's layers, sorted by name, since the study's order is no part of the key."""
    return {
        name: Layer(name, layers[name], paths, lattice, exit_stack)
        for name in sorted(layers)
        if (paths := numbered_inputs(inputs, name))
    }


def source_bands_of(layers: Mapping[str, Layer]) -> dict[str, list[str]]:
    """Return the names of each layer's bands in its files, which the store keeps for `predict`."""
    return {name: layer.description.source_bands for name, layer in layers.items()}


def make_batches(indices: np.ndarray, tile_size: int) -> list[np.ndarray]:
    """Split the tiles' indices into batches of about PIXELS_PER_BATCH pixels."""
    size = max(1, PIXELS_PER_BATCH // tile_size**2)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _with_codes(modality: StoredModality, codes: tuple[int, ...]) -> StoredModality:
    return replace(modality, channels=len(codes), bands=tuple(map(str, codes)), codes=codes)


def _steps_from_dates(
    values: np.ndarray, timeline: Sequence[date], days: np.ndarray, steps: int
) -> np.ndarray:
    """Take `steps` bands from each tile's day on: (tile, timeline, ...) to (tile, steps, ...).

    Steps outside the timeline are NaN.
    """
    times = days_since_1970(timeline)
    # A day before the timeline begins with empty steps, at the timeline's median interval.
    early = np.floor((times[0] - days).clip(min=0) / np.median(np.diff(times))).astype(int)
    bands = (np.searchsorted(times, days) - early)[:, None] + np.arange(steps)
    series = values[np.arange(len(values))[:, None], bands.clip(0, len(times) - 1)]
    series[(bands < 0) | (bands >= len(times))] = np.nan
    return series


class Raster:
    """A layer's files as one raster that can be read at any tiles, with NaN for no data.

    If the tiles will fill a `lattice`, it is warped in large blocks, which are cached.
    """

    def __init__(
        self,
        description: LayerDescription,
        resampling: str,
        lattice: Lattice | None,
        exit_stack: ExitStack,
    ) -> None:
        exit_stack.enter_context(rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES))
        self._files = [file for part in description.parts for file in part]
        self.first_file = self._files[0]
        self.origin = description.origin
        self._resampling, self._lattice = resampling, lattice
        self.band_count = sum(part[0].band_count for part in description.parts)
        self._parts = [_Patchwork(build_mosaics(part)) for part in description.parts]
        block_bytes = 8 * self.band_count * BLOCK_HEIGHT * BLOCK_WIDTH
        self._block = lru_cache(max(4, BLOCK_CACHE_BYTES // block_bytes))(self._read_block)

    @cached_property
    def averages_aligned_files(self) -> bool:
        """Whether it resamples by averaging, and all its files have aligned pixels."""
        mosaic = Mosaic(self.first_file)
        return self._resampling == "average" and all(map(mosaic.add, self._files[1:]))

    def bounds_in(self, crs: str) -> np.ndarray:
        return union_bounds(np.array([file.bounds_in(crs) for file in self._files]), crs)

    def read(self, window: PixelWindow) -> np.ndarray:
        """Return the values in a window, as (band, y, x)."""
        on_grid = self._lattice is not None
        return np.concatenate([p.read(window, self._resampling, on_grid) for p in self._parts])

    def read_at(self, tiles: Placement) -> np.ndarray:
        """Return the values on these tiles, as (tile, band, y, x)."""
        size = tiles.tile_size
        values = np.empty((len(tiles.lon), self.band_count, size, size))
        if self._lattice:
            corners = np.round(~self._lattice.transform @ tiles.transforms[:, [2, 5]].T).astype(int)
            for tile, (left, top) in zip(values, corners.T.tolist(), strict=True):
                self._fill_from_blocks(tile, top, left)
            return values
        read_cost = 0 if self._resampling == "average" else READ_COST_IN_PIXELS
        for window, offsets in _shared_windows(tiles, max(size**2, read_cost)):
            block = self.read(window)
            for index, (top, left) in offsets.items():
                values[index] = block[:, top : top + size, left : left + size]
        return values

    def _fill_from_blocks(self, tile: np.ndarray, top: int, left: int) -> None:
        """Copy into the tile, which begins at this pixel of the lattice, each block it meets."""
        size = tile.shape[-1]
        rows = range(top - top % BLOCK_HEIGHT, top + size, BLOCK_HEIGHT)
        columns = range(left - left % BLOCK_WIDTH, left + size, BLOCK_WIDTH)
        for row, column in product(rows, columns):
            dy, dx = top - row, left - column
            part = self._block(row, column)[:, max(0, dy) : dy + size, max(0, dx) : dx + size]
            y, x = max(0, -dy), max(0, -dx)
            tile[:, y : y + part.shape[1], x : x + part.shape[2]] = part

    def _read_block(self, top: int, left: int) -> np.ndarray:
        lattice = self._lattice
        assert lattice
        height = min(BLOCK_HEIGHT, lattice.rows * lattice.tile_size - top)
        width = min(BLOCK_WIDTH, lattice.columns * lattice.tile_size - left)
        window = PixelWindow(lattice.crs.to_string(), lattice.transform, top, left, height, width)
        return self.read(window)


class _Patchwork:
    """Mosaics with the same bands but unaligned pixels. The first valid value wins."""

    def __init__(self, mosaics: list[Mosaic]) -> None:
        self._mosaics = mosaics
        self._bounds = np.array([mosaic.bounds for mosaic in mosaics])
        self._by_crs = defaultdict(list)
        for index, mosaic in enumerate(mosaics):
            self._by_crs[mosaic.crs].append(index)

    def read(self, window: PixelWindow, resampling: str, on_grid: bool) -> np.ndarray:
        if len(self._mosaics) == 1:
            return resample(self._mosaics[0], window, resampling, on_grid)
        values = np.full((self._mosaics[0].first.band_count, window.height, window.width), np.nan)
        for index in self._indices_near(window):
            if not (gaps := np.isnan(values)).any():
                break
            patch = resample(self._mosaics[index], window, resampling, on_grid)
            np.copyto(values, patch, where=gaps)
        return values

    def _indices_near(self, window: PixelWindow) -> list[int]:
        """Return the mosaics that lie within the window's own size of it."""
        near = []
        for crs, indices in self._by_crs.items():
            mesh, bounds = window.samples_in(crs).reshape(2, -1), self._bounds[indices]
            low, high = mesh.min(axis=1), mesh.max(axis=1)
            apart = (bounds[:, :2] > 2 * high - low) | (bounds[:, 2:] < 2 * low - high)
            # Longitudes wrap around, so they rule nothing out.
            apart[:, 0] &= not self._mosaics[indices[0]].first.crs.is_geographic
            near += np.array(indices)[~apart.any(axis=1)].tolist()
        return sorted(near)


def _shared_windows(tiles: Placement, tile_cost: int) -> Iterator[tuple[PixelWindow, dict]]:
    """Yield windows that cover the tiles, each with its tiles' (top, left) by their indices.

    Nearby tiles share a window, unless that costs far more pixels than `tile_cost` for each.
    """
    groups, size = defaultdict(list), tiles.tile_size
    corners = tiles.transforms[:, [5, 2]] / tiles.transforms[:, [4, 0]]
    squares = np.floor(corners / NEIGHBOURHOOD_PIXELS).tolist()
    phases = (np.round(corners * 1e6) % 1e6).tolist()  # equal for tiles with aligned pixels
    for index, (crs, square, phase) in enumerate(zip(tiles.crs, squares, phases, strict=True)):
        groups[crs, *square, *phase].append(index)
    for (crs, *_), group in groups.items():
        area = np.prod(np.ptp(corners[group], axis=0) + size)
        is_dense = area <= MAX_READ_OVERHEAD * len(group) * tile_cost
        for indices in [group] if is_dense else [[index] for index in group]:
            offsets = np.round(corners[indices] - corners[indices[0]]).astype(int)
            top, left = offsets.min(axis=0)
            height, width = np.ptp(offsets, axis=0) + size
            transform = Affine(*tiles.transforms[indices[0]])
            window = PixelWindow(crs, transform, top, left, height, width)
            yield window, dict(zip(indices, offsets - [top, left], strict=True))


def union_bounds(bounds: np.ndarray, crs: str) -> np.ndarray:
    """Return the bounds around (n, 4) bounds. In degrees, they pass 180 if that is narrower."""
    if is_geographic(crs):
        shifted = bounds + np.where(bounds[:, :1] < 0, [360, 0, 360, 0], 0)
        if np.ptp(shifted[:, ::2]) < np.ptp(bounds[:, ::2]) - 1:
            bounds = shifted
    return np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])
