"""Reading all tiles of a map's chunk at once, as one window of each layer."""

from collections import Counter
from collections.abc import Mapping
from math import prod

import numpy as np

from earthadapt.sources.rasters.layers import Layer, in_blocks
from earthadapt.sources.rasters.raster import MOST_WASTE
from earthadapt.sources.rasters.warping import VALUES_PER_READ, Pixels
from earthadapt.tiles.geography import is_same
from earthadapt.tiles.memory import Cells, MemoryStore
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION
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
