"""Tiles at new places, from rasters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from time import perf_counter

import numpy as np

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.cutting import UNLABELLED, CutterRequest, unlabelled
from earthadapt.sources.rasters.description import Training
from earthadapt.sources.rasters.layers import Layer
from earthadapt.sources.rasters.placing import tiles_around
from earthadapt.sources.rasters.point_tiles import write_tiles
from earthadapt.sources.rasters.raster import joined_bounds
from earthadapt.sources.rasters.settings import RasterSettings
from earthadapt.sources.rasters.windows import read_cells
from earthadapt.tiles.memory import Cells, MemoryStore
from earthadapt.tiles.settings import WGS84, Bounds

MOST_OVERHANG = 10  # a layer with this many times the usual one's area does not widen a map


class RasterCutter:
    is_remote = False

    def __init__(self, source: RasterSettings, request: CutterRequest) -> None:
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
