"""Cuts tiles at new locations from a study's rasters, for `predict`.

Tiles around points are cut as in training. The tiles of a map's chunk overlap, so a layer is read
once, as one window over the whole chunk, and kept in memory.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from time import perf_counter

import numpy as np

from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.extraction import UNLABELLED_TASK_KIND, ExtractionRequest, unlabelled_points
from earthadapt.sources.rasters.description import TrainedLayer
from earthadapt.sources.rasters.lattice import tiles_around
from earthadapt.sources.rasters.layers import MAX_READ_OVERHEAD, Layer, make_batches, union_bounds
from earthadapt.sources.rasters.point_tiles import write_tiles
from earthadapt.sources.rasters.settings import ModalityLayer, RasterSettings
from earthadapt.sources.rasters.warping import VALUES_PER_READ, PixelWindow, area_mean
from earthadapt.tiles.geography import is_same_crs
from earthadapt.tiles.memory import Cells, MemoryStore
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION, WGS84, Bounds, TileGrid
from earthadapt.tiles.store import decode_values

MAX_AREA_RATIO = 10  # a layer with more than this times the median area does not widen a map


class RasterExtractor:
    """The `TileExtractor` of the source `rasters`. That protocol describes the methods."""

    is_remote = False

    def __init__(
        self,
        grid: TileGrid,
        layers: Mapping[str, Layer],
        modalities: dict[str, StoredModality],
        needs_dates: bool,
    ) -> None:
        self.grid, self.needs_dates = grid, needs_dates
        self._layers, self._modalities = layers, modalities
        self.bands = sum(layer.raster.band_count for layer in layers.values())
        self._lock = Lock()  # GDAL's files serve one thread at a time
        self.clear_remarks()

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        placement = replace(tiles_around(self.grid, lon, lat), date=days)
        points = unlabelled_points(lon, lat)
        modalities = list(self._modalities.values())
        self._empty += write_tiles(
            path, placement, self._layers, modalities, points, UNLABELLED_TASK_KIND
        )
        self._count += len(lon)
        return points.ids

    def cut_cells(self, cells: Cells, path: Path) -> tuple[MemoryStore, np.ndarray]:
        with self._lock:
            store, is_absent = _read_cells(cells, self._layers, self._modalities)
            # Ground that most layers lack is not mapped, and does not count.
            is_mapped = np.mean([is_absent[name] for name in self._layers], axis=0) <= 0.5
            self._empty += Counter({n: int(mask[is_mapped].sum()) for n, mask in is_absent.items()})
            self._count += int(is_mapped.sum())
        return store, np.arange(len(store))

    def cut_classes(self, cells: Cells, codes: Mapping[str, Sequence[int]]) -> MemoryStore | None:
        names = [name for name in codes if name in self._layers]
        if all(set(codes[name]) <= set(self._modalities[name].codes) for name in names):
            return None
        layers = {name: self._layers[name].with_classes(codes[name]) for name in names}
        with self._lock:
            return _read_cells(cells, layers, {name: layers[name].modality for name in names})[0]

    def extent(self, crs: str) -> Bounds:
        rasters = [layer.raster for layer in self._layers.values()]
        corners = np.reshape([raster.bounds_in(WGS84) for raster in rasters], (-1, 2, 2))
        areas = np.ptp(corners, axis=1).prod(axis=1)
        is_local = areas <= MAX_AREA_RATIO * np.quantile(areas, 0.5, method="lower")
        bounds = np.array([raster.bounds_in(crs) for raster in compress(rasters, is_local)])
        west, south, east, north = union_bounds(bounds, crs)
        return west, south, east, north

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        return 0

    def seconds_per_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        with TemporaryDirectory() as folder:
            started = perf_counter()
            self.cut(lon, lat, Path(folder, "trial.nc"), np.zeros(len(lon)))
            seconds = perf_counter() - started
        self.clear_remarks()
        return seconds / len(lon)

    def clear_remarks(self) -> None:
        self._empty: Counter[str] = Counter()
        self._count = 0

    def remarks(self) -> list[str]:
        absent = (
            f"{name} is missing on {n / self._count:.1%} of the tiles"
            for name, n in self._empty.items()
        )
        return [*absent, *unknown_code_remarks(self._layers)]


def open_extractor(source: RasterSettings, request: ExtractionRequest) -> RasterExtractor:
    if unknown := sorted(set(request.replacements) - set(source.modalities)):
        raise UserError(f"--layer: {unknown_name_message('layer', unknown[0], source.modalities)}")
    if not (layers := open_trained_layers(source.modalities, request)):
        raise UserError("--without: no layer is left to predict from.")
    needs_dates = any(source.modalities[name].timeline for name in layers)
    return RasterExtractor(source.grid, layers, request.trained.modalities, needs_dates)


def unknown_code_remarks(layers: Mapping[str, Layer]) -> list[str]:
    return [
        f"{name} has codes that training did not see, taken as missing: {sorted(codes)[:20]}"
        for name, layer in layers.items()
        if (codes := layer.unknown_codes)
    ]


def open_trained_layers(
    layers: Mapping[str, ModalityLayer], request: ExtractionRequest
) -> dict[str, Layer]:
    """Open a model's layers, or the files that replace them, to be read as in training."""
    replacements, source_bands = request.replacements, request.trained.source_bands
    files = {name: replacements.get(name, numbered_inputs(request.inputs, name)) for name in layers}
    request.require_files([path for paths in files.values() for path in paths])

    def training_of(name: str) -> TrainedLayer:
        # A store without `source_bands` took the bands of the study's own files in their order.
        by_name = name in replacements or source_bands is not None
        by_name &= name not in request.as_given
        bands = None if source_bands is None else source_bands.get(name, [])
        return TrainedLayer(request.trained.modalities[name], bands, by_name)

    return {
        name: Layer(name, layers[name], paths, None, request.exit_stack, training_of(name))
        for name, paths in files.items()
        if paths
    }


def _read_cells(
    cells: Cells, layers: Mapping[str, Layer], modalities: dict[str, StoredModality]
) -> tuple[MemoryStore, dict[str, np.ndarray]]:
    """Return a map chunk's tiles, and for each modality a mask of the cells that lack it."""
    # The tiles of a coarse map lie far apart, and are read one by one.
    tile_pixels = len(cells.indices) * cells.tile_size**2
    is_dense = prod(cells.window_shape) <= MAX_READ_OVERHEAD * tile_pixels
    offset, centre = cells.offset, cells.centre_pixel
    window = PixelWindow(cells.crs, cells.transform, offset, offset, *cells.window_shape)
    windows, by_cell, is_absent = {}, {}, {}
    for name, modality in modalities.items():
        if name == LOCATION:
            continue
        layer = layers.get(name)
        if is_dense and modality.per_pixel:
            shape = 1 if modality.categorical else modality.channels, *cells.window_shape
            values = layer.read_window(window, cells.day) if layer else np.full(shape, np.nan)
            windows[name] = decode_values(modality, values)
            rows, columns = cells.indices.T * cells.stride + centre
            at_cells = windows[name][:, rows, columns].T
        else:
            at_once = _summarise_tiles(layer, window, cells) if layer and is_dense else None
            values = _read_tile_by_tile(layer, modality, cells) if at_once is None else at_once
            by_cell[name] = decode_values(modality, values)
            at_cells = by_cell[name][..., centre, centre] if modality.per_pixel else by_cell[name]
        absent = at_cells == MISSING_CLASS if modality.categorical else np.isnan(at_cells)
        is_absent[name] = absent.reshape(len(absent), -1).all(axis=1)
    return MemoryStore(cells, modalities, windows, by_cell), is_absent


def _read_tile_by_tile(layer: Layer | None, modality: StoredModality, cells: Cells) -> np.ndarray:
    if layer is None:
        bands = () if modality.categorical else (modality.channels,)
        pixels = (cells.tile_size,) * 2 if modality.per_pixel else ()
        return np.full((len(cells.indices), *bands, *pixels), np.nan, np.float32)
    batches = make_batches(np.arange(len(cells.indices)), cells.tile_size)
    return np.concatenate([layer.read(cells.placement.of(batch)) for batch in batches])


def _summarise_tiles(layer: Layer, window: PixelWindow, cells: Cells) -> np.ndarray | None:
    """Return a per-tile layer for all cells at once, or None if each tile has to be warped."""
    if layer.modality.categorical:
        return _commonest_codes(layer.read_window(window, None)[0], cells)
    file = layer.raster.first_file
    crs = file.crs.to_wkt()
    is_rotated = file.transform.b or file.transform.d
    if is_rotated or not (is_same_crs(cells.crs, crs) and layer.raster.averages_aligned_files):
        return None
    to_file = ~file.transform @ cells.transform
    starts = [cells.offset + cells.stride * np.arange(count) for count in cells.shape]
    scales, shifts = (to_file.e, to_file.a), (to_file.f, to_file.c)
    # In the file's own pixels: where the tiles of each row and of each column begin and end.
    spans = [
        np.sort(shift + scale * np.stack([start, start + cells.tile_size], axis=1)).round(6)
        for start, scale, shift in zip(starts, scales, shifts, strict=True)
    ]
    edges = [np.arange(np.floor(span.min()), np.ceil(span.max()) + 1) for span in spans]
    (top, height), (left, width) = ((int(axis[0]), len(axis) - 1) for axis in edges)
    if layer.raster.band_count * height * width > VALUES_PER_READ:
        return None
    in_file = PixelWindow(crs, file.transform, top, left, height, width)
    row_weights, col_weights = (
        np.diff(axis.clip(span[:, :1], span[:, 1:]))
        for axis, span in zip(edges, spans, strict=True)
    )
    means = area_mean(layer.read_window(in_file, cells.day), row_weights, col_weights)
    return means[:, *cells.indices.T].T


def _commonest_codes(codes: np.ndarray, cells: Cells) -> np.ndarray:
    """Return the commonest code in each cell's tile, counted with summed-area tables."""
    (top, left), size = cells.indices.T * cells.stride, cells.tile_size
    commonest, best_counts = np.full(len(top), np.nan), np.zeros(len(top), dtype=int)
    for code in np.unique(codes[~np.isnan(codes)]):
        sums = np.pad((codes == code).cumsum(axis=0).cumsum(axis=1), (1, 0))
        counts = sums[top + size, left + size] - sums[top + size, left]
        counts -= sums[top, left + size] - sums[top, left]
        commonest[counts > best_counts] = code
        best_counts = np.maximum(counts, best_counts)
    return commonest
