"""The one reader of a layer's rasters, for grids, points, labels and maps.

A source's rasters as modalities.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.rasters.description import Description, LayerFile, Training
from earthadapt.sources.rasters.lattice import Lattice
from earthadapt.sources.rasters.settings import LARGEST_CODE, ModalityLayer, RasterSettings
from earthadapt.sources.rasters.warping import Mosaic, Pixels, mosaics_of, nothing, resampled
from earthadapt.tiles.geography import days_since_1970, is_geographic
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.writer import Placement

GDAL_CACHE_BYTES = 32_000_000  # its own default grows to 5% of the machine's memory
BLOCK_HEIGHT, BLOCK_WIDTH = 128, 512  # GDAL's own, in which a grid is warped
BYTES_OF_KEPT_BLOCKS = 128_000_000
NEIGHBOURHOOD = 128  # pixels; tiles that begin in one such square are read together
MOST_WASTE = 3  # unless that reads this many times their pixels
PIXELS_WORTH_A_READ = 256  # a smaller tile takes as long


class Raster:
    """Values are in source units, with NaN for none. Give a `lattice` if the tiles will fill it."""

    def __init__(
        self, described: Description, resampling: str, lattice: Lattice | None, opened: ExitStack
    ) -> None:
        opened.enter_context(rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES))
        self._files = [file for part in described.parts for file in part]
        self.origin, self._resampling, self._lattice = described.origin, resampling, lattice
        self.band_count = sum(part[0].band_count for part in described.parts)
        self._parts = [Patchwork(mosaics_of(files)) for files in described.parts]
        block_bytes = 8 * self.band_count * BLOCK_HEIGHT * BLOCK_WIDTH
        self._block = lru_cache(max(4, BYTES_OF_KEPT_BLOCKS // block_bytes))(self._read_block)

    @property
    def first_file(self) -> LayerFile:
        return self._files[0]

    @cached_property
    def averages_one_lattice(self) -> bool:
        first = self.first_file
        on_the_first = Mosaic(first)
        return self._resampling == "average" and all(map(on_the_first.add, self._files[1:]))

    def bounds_in(self, crs: str) -> np.ndarray:
        return joined_bounds(np.array([file.bounds_in(crs) for file in self._files]), crs)

    def read(self, window: Pixels) -> np.ndarray:
        """Return (band, y, x)."""
        on_a_grid = self._lattice is not None
        return np.concatenate(
            [part.read(window, self._resampling, on_a_grid) for part in self._parts]
        )

    def read_at(self, tiles: Placement) -> np.ndarray:
        """Return (tile, band, y, x)."""
        size = tiles.tile_size
        values = np.empty((len(tiles.lon), self.band_count, size, size))
        if self._lattice:
            corners = np.round(~self._lattice.transform @ tiles.transforms[:, [2, 5]].T).astype(int)
            for tile, (left, top) in zip(values, corners.T.tolist(), strict=True):
                self._fill_from_blocks(tile, top, left)
            return values
        least = 0 if self._resampling == "average" else PIXELS_WORTH_A_READ
        for window, members in _windows_of_neighbours(tiles, max(size**2, least)):
            found = self.read(window)
            for member, (top, left) in members.items():
                values[member] = found[:, top : top + size, left : left + size]
        return values

    def _fill_from_blocks(self, tile: np.ndarray, top: int, left: int) -> None:
        size = tile.shape[-1]
        rows = range(top - top % BLOCK_HEIGHT, top + size, BLOCK_HEIGHT)
        columns = range(left - left % BLOCK_WIDTH, left + size, BLOCK_WIDTH)
        for row, column in product(rows, columns):
            down, across = top - row, left - column
            part = self._block(row, column)[
                :, max(0, down) : down + size, max(0, across) : across + size
            ]
            y, x = max(0, -down), max(0, -across)
            tile[:, y : y + part.shape[1], x : x + part.shape[2]] = part

    def _read_block(self, top: int, left: int) -> np.ndarray:
        lattice = self._lattice
        assert lattice
        height = min(BLOCK_HEIGHT, lattice.rows * lattice.tile_size - top)
        width = min(BLOCK_WIDTH, lattice.columns * lattice.tile_size - left)
        return self.read(
            Pixels(lattice.crs.to_string(), lattice.transform, top, left, height, width)
        )


def joined_bounds(bounds: np.ndarray, crs: str) -> np.ndarray:
    """Return the bounds around (n, 4) bounds. In degrees, they pass 180 if that is narrower."""
    if is_geographic(crs):
        turned = bounds + np.where(bounds[:, :1] < 0, [360, 0, 360, 0], 0)
        if np.ptp(turned[:, ::2]) < np.ptp(bounds[:, ::2]) - 1:
            bounds = turned
    return np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])


class Patchwork:
    """Mosaics with the same bands, on any lattices. The first value that is found wins."""

    def __init__(self, mosaics: list[Mosaic]) -> None:
        self._mosaics, self._bounds = mosaics, np.array([each.bounds for each in mosaics])
        self._members = defaultdict(list)
        for place, mosaic in enumerate(mosaics):
            self._members[mosaic.crs].append(place)

    def read(self, window: Pixels, resampling: str, on_a_grid: bool) -> np.ndarray:
        values = None
        for place in self._near(window) if len(self._mosaics) > 1 else [0]:
            if values is None:
                values = resampled(self._mosaics[place], window, resampling, on_a_grid)
            elif not (gaps := np.isnan(values)).any():
                break
            elif (
                more := resampled(self._mosaics[place], window, resampling, on_a_grid)
            ) is not None:
                np.copyto(values, more, where=gaps)
        return nothing(self._mosaics[0].first.band_count, window) if values is None else values

    def _near(self, window: Pixels) -> list[int]:
        near = []
        for crs, members in self._members.items():
            places, bounds = window.samples_in(crs).reshape(2, -1), self._bounds[members]
            low, high = places.min(axis=1), places.max(axis=1)
            apart = (bounds[:, :2] > 2 * high - low) | (bounds[:, 2:] < 2 * low - high)
            # In degrees, any longitude may reach a file by some turn.
            apart[:, 0] &= not self._mosaics[members[0]].first.crs.is_geographic
            near += np.array(members)[~apart.any(axis=1)].tolist()
        return sorted(near)


def _windows_of_neighbours(
    tiles: Placement, pixels_a_tile: int
) -> list[tuple[Pixels, dict[int, tuple[int, int]]]]:
    """Return windows, each with the top and left of its tiles in it, by their numbers."""
    groups, size = defaultdict(list), tiles.tile_size
    corners = tiles.transforms[:, [5, 2]] / tiles.transforms[:, [4, 0]]
    squares = np.floor(corners / NEIGHBOURHOOD).tolist()
    phases = (np.round(corners * 1e6) % 1e6).tolist()  # alike for tiles on one lattice
    for number, (crs, square, phase) in enumerate(zip(tiles.crs, squares, phases, strict=True)):
        groups[crs, *square, *phase].append(number)
    windows = []
    for (crs, *_), group in groups.items():
        is_close = (
            np.prod(np.ptp(corners[group], axis=0) + size)
            <= MOST_WASTE * len(group) * pixels_a_tile
        )
        for numbers in [group] if is_close else np.reshape(group, (-1, 1)).tolist():
            offsets = np.round(corners[numbers] - corners[numbers[0]]).astype(int)
            (top, left), (height, width) = offsets.min(axis=0), np.ptp(offsets, axis=0) + size
            window = Pixels(crs, Affine(*tiles.transforms[numbers[0]]), top, left, height, width)
            windows.append((window, dict(zip(numbers, offsets - [top, left], strict=True))))
    return windows


PIXELS_PER_BLOCK = 250_000
MOST_FOUND_CLASSES = 1000


def in_blocks(rows: np.ndarray, tile_size: int) -> list[np.ndarray]:
    size = max(1, PIXELS_PER_BLOCK // tile_size**2)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def open_layers(
    source: RasterSettings, inputs: Mapping[str, Path], lattice: Lattice | None, opened: ExitStack
) -> dict[str, "Layer"]:
    """Open the layers in the order of their names: the study's own order is no part of the key."""
    return {
        name: Layer(name, source.modalities[name], paths, lattice, opened)
        for name in sorted(source.modalities)
        if (paths := numbered_inputs(inputs, name))
    }


def source_bands_of(layers: Mapping[str, "Layer"]) -> dict[str, list[str]]:
    return {name: layer.described.source_bands for name, layer in layers.items()}


class Layer:
    """A raster as a modality. A per-tile one is the tile's mean, or its commonest class."""

    def __init__(
        self,
        name: str,
        settings: ModalityLayer,
        paths: Sequence[Path],
        lattice: Lattice | None,
        opened: ExitStack,
        training: Training | None = None,
    ) -> None:
        self.described = described = Description(name, settings, paths, opened, training)
        codes, categorical = tuple(sorted(settings.classes)), described.categorical
        if described.band_count != described.expected:
            remedy = "A class map has one." if categorical else "Name every band under `bands`."
            remedy = "The timeline needs a date for each." if settings.timeline else remedy
            raise UserError(
                f"{described.origin}: the raster has {described.band_count} bands, and the "
                f"study describes {described.expected}. {remedy}"
            )
        bands = tuple(settings.classes[code] for code in codes) or described.stored_bands
        self.modality = StoredModality(
            name, len(bands), settings.per_pixel, categorical, bands, codes, settings.units
        )
        self._timeline = settings.timeline
        self.unknown_codes: set[int] | None = None  # if a set, they gather here and are no error
        if training:
            self.modality, self.unknown_codes = training.modality, set()
        averaged = not (categorical or settings.per_pixel)
        blending = "average" if averaged else "bilinear"
        resampling = settings.resampling or ("nearest" if categorical else blending)
        self._averaged = averaged
        lattice = lattice.one_pixel_a_tile() if lattice and averaged else lattice
        self.raster = Raster(described, resampling, lattice, opened)

    def with_only(self, codes: Sequence[int]) -> "Layer":
        """Return this class map with these codes as its only classes, seen in training or not."""
        layer, names = copy(self), tuple(map(str, ordered := tuple(sorted(set(codes)))))
        layer.modality = replace(self.modality, channels=len(ordered), bands=names, codes=ordered)
        layer.unknown_codes = set()
        return layer

    def find_classes(self, blocks: Iterable[Placement]) -> None:
        """Take the codes on these tiles as the classes, if the study lists none."""
        if not self.modality.categorical or self.modality.codes:
            return
        found = np.empty(0)
        for tiles in blocks:
            values = self._codes(tiles)
            found = np.union1d(found, values[~np.isnan(values)])
            strange = found[(found % 1 != 0) | (np.abs(found) > LARGEST_CODE)]
            if len(strange) or len(found) > MOST_FOUND_CLASSES:
                cause = (
                    f"the value {strange[0]:g}"
                    if len(strange)
                    else f"over {MOST_FOUND_CLASSES:,} codes"
                )
                raise UserError(
                    f"{self.raster.origin}: the raster holds {cause}, so it is no class map. "
                    "Do not call it categorical, or set its no-data value."
                )
        codes = tuple(int(code) for code in found) or (0,)
        names = tuple(map(str, codes))
        self.modality = replace(self.modality, channels=len(codes), bands=names, codes=codes)

    def read(self, tiles: Placement) -> np.ndarray:
        if not self.modality.categorical:
            values = self.raster.read_at(_one_pixel_a_tile(tiles) if self._averaged else tiles)
            if self._timeline:
                assert tiles.date is not None  # the study is refused without
                values = from_each_date(values, self._timeline, tiles.date, self.modality.channels)
            return values if self.modality.per_pixel else values[..., 0, 0]
        values = self._of_listed_classes(self._codes(tiles))
        return values if self.modality.per_pixel else self._commonest(values)

    def read_window(self, window: Pixels, day: float | None) -> np.ndarray:
        """Return (band, y, x), pixel by pixel even if the layer is per tile."""
        values = self.raster.read(window.from_its_corner())
        if self._timeline:
            days = np.array([day])
            return from_each_date(values[None], self._timeline, days, self.modality.channels)[0]
        return self._of_listed_classes(values) if self.modality.categorical else values

    def _of_listed_classes(self, values: np.ndarray) -> np.ndarray:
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

    def _codes(self, tiles: Placement) -> np.ndarray:
        return self.raster.read_at(tiles)[:, 0]

    def _commonest(self, values: np.ndarray) -> np.ndarray:
        codes = np.array(self.modality.codes)
        counts = np.stack([(values == code).sum(axis=(1, 2)) for code in codes], axis=1)
        return np.where(counts.any(axis=1), codes[counts.argmax(axis=1)], np.nan)


def _one_pixel_a_tile(tiles: Placement) -> Placement:
    scales = np.array([tiles.tile_size, 1, 1, 1, tiles.tile_size, 1])
    return replace(tiles, tile_size=1, transforms=tiles.transforms * scales)


def from_each_date(
    values: np.ndarray, timeline: Sequence[date], days: np.ndarray, steps: int
) -> np.ndarray:
    """Cut (tiles, timeline, ...) to (tiles, steps, ...). Steps outside the timeline are NaN."""
    times = days_since_1970(timeline)
    # The series would have had earlier steps, at about its usual interval.
    early = np.floor((times[0] - days).clip(min=0) / np.median(np.diff(times))).astype(int)
    bands = (np.searchsorted(times, days) - early)[:, None] + np.arange(steps)
    chosen = values[np.arange(len(values))[:, None], bands.clip(0, len(times) - 1)]
    chosen[(bands < 0) | (bands >= len(times))] = np.nan
    return chosen
