"""Tiles at new places, from rasters."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import numbered_inputs
from earthadapt.sources.cutting import UNLABELLED, CutterRequest, unlabelled
from earthadapt.sources.rasters.layers import Layer
from earthadapt.sources.rasters.placing import tiles_around
from earthadapt.sources.rasters.point_tiles import write_tiles
from earthadapt.sources.rasters.settings import RasterSettings


class RasterCutter:
    def __init__(self, source: RasterSettings, request: CutterRequest) -> None:
        if series := [name for name, layer in source.modalities.items() if layer.timeline]:
            raise UserError(f"{series[0]} has a timeline, and `predict` takes no dates.")
        replacements, inputs, opened = request.replacements, request.inputs, request.opened
        if unknown := sorted(set(replacements) - set(source.modalities)):
            name = unknown[0]
            raise UserError(f"--layer: {unknown_name('layer', name, source.modalities)}")
        self.grid, self._modalities = source.grid, request.trained.modalities
        files = {n: replacements.get(n, numbered_inputs(inputs, n)) for n in source.modalities}
        request.require_files([path for paths in files.values() for path in paths])
        self._layers = {
            name: Layer(name, source.modalities[name], paths, None, opened)
            for name, paths in files.items()
            if paths
        }
        for name, layer in self._layers.items():
            layer.modality, layer.unknown_codes = self._modalities[name], set()
        self._empty: Counter[str] = Counter()
        self._count = 0

    def cut(self, lon: np.ndarray, lat: np.ndarray, path: Path) -> np.ndarray:
        placement, modalities = tiles_around(self.grid, lon, lat), [*self._modalities.values()]
        points = unlabelled(lon, lat)
        self._empty += write_tiles(path, placement, self._layers, modalities, points, UNLABELLED)
        self._count += len(lon)
        return points.ids

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        return 0

    def seconds_a_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        with TemporaryDirectory() as folder:
            started = perf_counter()
            self.cut(lon, lat, Path(folder, "trial.nc"))
            seconds = perf_counter() - started
        self._empty, self._count = Counter(), 0  # the trial stays out of the remarks
        return seconds / len(lon)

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
        return [*absent, *unknown, *(r for layer in self._layers.values() for r in layer.remarks())]
