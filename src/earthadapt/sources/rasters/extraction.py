"""Reading all tiles of a map's chunk at once, as one window of each layer.

Tiles at new places, from rasters.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from time import perf_counter

import numpy as np

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.extraction import UNLABELLED, ExtractionRequest, unlabelled
from earthadapt.sources.rasters.description import Training
from earthadapt.sources.rasters.lattice import tiles_around
from earthadapt.sources.rasters.layers import MOST_WASTE, Layer, in_blocks, joined_bounds
from earthadapt.sources.rasters.point_tiles import write_tiles
from earthadapt.sources.rasters.settings import RasterSettings
from earthadapt.sources.rasters.warping import VALUES_PER_READ, Pixels
from earthadapt.tiles.geography import is_same
from earthadapt.tiles.memory import Cells, MemoryStore
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION, WGS84, Bounds
from earthadapt.tiles.store import as_read


def read_cells(
    cells: Cells, layers: Mapping[str, Layer], modalities: dict[str, StoredModality]
) -> tuple[MemoryStore, Counter[str]]:
    """Return the tiles, and at how many of their points each modality is missing."""
    # The tiles of a coarse map lie far apart, and are read one by one.
    is_dense = prod(cells.window_shape) <= MOST_WASTE * len(cells.places) * cells.tile_size**2
    window = Pixels(cells.crs, cells.transform, cells.offset, cells.offset, *cells.window_shape)
    windows, by_cell, empty = {}, {}, Counter[str]()
    own = cells.own_pixel
    for name, modality in modalities.items():
        if name == LOCATION:
            continue
        layer = layers.get(name)
        if is_dense and modality.per_pixel:
            shape = 1 if modality.categorical else modality.channels, *cells.window_shape
            values = layer.read_window(window, cells.day) if layer else np.full(shape, np.nan)
            windows[name] = as_read(modality, values)
            rows, columns = cells.places.T * cells.stride + own
            at_points = windows[name][:, rows, columns].T
        else:
            at_once = _over_each_tile(layer, window, cells) if layer and is_dense else None
            values = _tile_by_tile(layer, modality, cells) if at_once is None else at_once
            by_cell[name] = as_read(modality, values)
            at_points = by_cell[name][..., own, own] if modality.per_pixel else by_cell[name]
        absent = at_points == MISSING_CLASS if modality.categorical else np.isnan(at_points)
        empty[name] = int(absent.reshape(len(absent), -1).all(axis=1).sum())
    return MemoryStore(cells, modalities, windows, by_cell), +empty


def _tile_by_tile(layer: Layer | None, modality: StoredModality, cells: Cells) -> np.ndarray:
    if layer is None:
        bands = () if modality.categorical else (modality.channels,)
        pixels = (cells.tile_size,) * 2 if modality.per_pixel else ()
        return np.full((len(cells.places), *bands, *pixels), np.nan, np.float32)
    blocks = in_blocks(np.arange(len(cells.places)), cells.tile_size)
    return np.concatenate([layer.read(cells.placement.of(rows)) for rows in blocks])


def _over_each_tile(layer: Layer, window: Pixels, cells: Cells) -> np.ndarray | None:
    """Return a per-tile layer for all cells at once, unless it has to be warped tile by tile."""
    if layer.modality.categorical:
        return _commonest(layer.read_window(window, None)[0], cells)
    file = layer.raster.first_file
    is_parallel = is_same(cells.crs, file.crs.to_wkt()) and not (
        file.transform.b or file.transform.d
    )
    if not (is_parallel and layer.raster.averages_one_lattice):
        return None
    to_file = ~file.transform @ cells.transform
    begins = [cells.offset + cells.stride * np.arange(count) for count in cells.shape]
    # In the file's own pixels: where the tiles of each row and of each column begin and end.
    spans = [
        np.sort(start + scale * np.stack([first, first + cells.tile_size], axis=1)).round(6)
        for first, scale, start in zip(begins, to_file[4::-4], to_file[5:1:-3], strict=True)
    ]
    edges = [np.arange(np.floor(each.min()), np.ceil(each.max()) + 1) for each in spans]
    (top, height), (left, width) = ((int(each[0]), len(each) - 1) for each in edges)
    if layer.raster.band_count * height * width > VALUES_PER_READ:
        return None
    own_pixels = Pixels(file.crs.to_wkt(), file.transform, top, left, height, width)
    values = layer.read_window(own_pixels, cells.day)
    down, across = (
        np.diff(lines.clip(span[:, :1], span[:, 1:]))
        for lines, span in zip(edges, spans, strict=True)
    )
    total, area = (down @ each @ across.T for each in (np.nan_to_num(values), ~np.isnan(values)))
    return (total / np.where(area > 0, area, np.nan))[:, *cells.places.T].T


def _commonest(codes: np.ndarray, cells: Cells) -> np.ndarray:
    (top, left), size = cells.places.T * cells.stride, cells.tile_size
    commonest, most = np.full(len(top), np.nan), np.zeros(len(top), dtype=int)
    for code in np.unique(codes[~np.isnan(codes)]):
        sums = np.pad((codes == code).cumsum(axis=0).cumsum(axis=1), (1, 0))
        counts = sums[top + size, left + size] - sums[top + size, left]
        counts -= sums[top, left + size] - sums[top, left]
        commonest[counts > most], most = code, np.maximum(counts, most)
    return commonest


MOST_OVERHANG = 10  # a layer with this many times the usual one's area does not widen a map


class RasterExtractor:
    is_remote = False

    def __init__(self, source: RasterSettings, request: ExtractionRequest) -> None:
        replacements, inputs, opened = request.replacements, request.inputs, request.opened
        if unknown := sorted(set(replacements) - set(source.modalities)):
            name = unknown[0]
            raise UserError(f"--layer: {unknown_name('layer', name, source.modalities)}")
        self.grid, self._modalities = source.grid, request.trained.modalities
        files = {n: replacements.get(n, numbered_inputs(inputs, n)) for n in source.modalities}
        request.require_files([path for paths in files.values() for path in paths])
        source_bands = request.trained.source_bands

        def training_of(name: str) -> Training:
            # An earlier release took the bands of the study's own files in their order.
            by_name = name in replacements or source_bands is not None
            own = None if source_bands is None else source_bands.get(name, [])
            return Training(self._modalities[name], own, by_name and name not in request.as_given)

        self._layers = {
            name: Layer(name, source.modalities[name], paths, None, opened, training_of(name))
            for name, paths in files.items()
            if paths
        }
        if not self._layers:
            raise UserError("--without: no layer is left to predict from.")
        self.bands = sum(layer.raster.band_count for layer in self._layers.values())
        self.needs_dates = any(source.modalities[name].timeline for name in self._layers)
        self._reading = Lock()  # GDAL's files serve one thread at a time
        self.forget_remarks()

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        placement = replace(tiles_around(self.grid, lon, lat), date=days)
        points, modalities = unlabelled(lon, lat), [*self._modalities.values()]
        self._empty += write_tiles(path, placement, self._layers, modalities, points, UNLABELLED)
        self._count += len(lon)
        return points.ids

    def cut_cells(self, cells: Cells, path: Path) -> tuple[MemoryStore, np.ndarray]:
        with self._reading:
            store, empty = read_cells(cells, self._layers, self._modalities)
            self._empty += empty
            self._count += len(store)
        return store, np.arange(len(store))

    def cut_classes(self, cells: Cells, codes: Mapping[str, Sequence[int]]) -> MemoryStore | None:
        layers = {
            n: self._layers[n].with_only(own) for n, own in codes.items() if n in self._layers
        }
        if all(set(codes[name]) <= set(self._modalities[name].codes) for name in layers):
            return None
        with self._reading:
            return read_cells(
                cells, layers, {name: each.modality for name, each in layers.items()}
            )[0]

    def extent(self, crs: str) -> Bounds:
        layers = [layer.raster for layer in self._layers.values()]
        corners = np.reshape([each.bounds_in(WGS84) for each in layers], (-1, 2, 2))
        areas = np.ptp(corners, axis=1).prod(axis=1)
        largest = MOST_OVERHANG * np.quantile(areas, 0.5, method="lower")
        local = np.array(
            [
                each.bounds_in(crs)
                for each, area in zip(layers, areas, strict=True)
                if area <= largest
            ]
        )
        west, south, east, north = joined_bounds(local, crs)
        return west, south, east, north

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        return 0

    def seconds_a_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        with TemporaryDirectory() as folder:
            started = perf_counter()
            self.cut(lon, lat, Path(folder, "trial.nc"), np.zeros(len(lon)))
            seconds = perf_counter() - started
        self.forget_remarks()
        return seconds / len(lon)

    def forget_remarks(self) -> None:
        self._empty: Counter[str] = Counter()
        self._count = 0

    def remarks(self) -> list[str]:
        absent = (
            f"{name} is missing on {n / self._count:.1%} of the tiles"
            for name, n in self._empty.items()
        )
        unknown = (
            f"{name} has codes that training did not see, taken as missing: {sorted(codes)[:20]}"
            for name, layer in self._layers.items()
            if (codes := layer.unknown_codes)
        )
        return [*absent, *unknown]
