"""Tiles at new places, cut as the training tiles were."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import numpy as np

from earthadapt.prediction.model import Model, require_made
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.sources.earth_engine.tile_files import REQUESTS_PER_TILE, read_tile, requests_for
from earthadapt.sources.lattice import Lattice
from earthadapt.sources.layers import Layer, files_of
from earthadapt.sources.placing import round_points
from earthadapt.sources.point_tiles import write_tiles
from earthadapt.sources.points.point_set import Points
from earthadapt.study.data_settings import UTM, RasterSource, Task, TileGrid
from earthadapt.study.datasets import DatasetSource
from earthadapt.study.earth_engine import PIXEL_METRES, EarthEngineSource

UNLABELLED = "tile_regression"
# For each layer to change, its files. Without any, it is left out.
Replacements = Mapping[str, Sequence[Path]]


class TilesFailed(UserError):
    """Some could not be fetched this time."""


class Cutter(Protocol):
    grid: TileGrid

    def cut(self, lon: np.ndarray, lat: np.ndarray, path: Path) -> np.ndarray:
        """Write a tile store, and return the positions of the places that are in it, if any."""

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        """The most that Earth Engine will be asked."""

    def remarks(self) -> list[str]:
        """On all that was cut."""


def cutter_for(model: Model, replacements: Replacements, opened: ExitStack) -> Cutter:
    source = model.plan.grid.study.source_of(model.run.task)
    if isinstance(source, DatasetSource):
        raise UserError(
            f"{model.run.task} comes from a published data set, which has no other tiles."
        )
    if isinstance(source, RasterSource):
        if series := [name for name, layer in source.modalities.items() if layer.timeline]:
            raise UserError(f"{series[0]} has a timeline, and `predict` takes no dates.")
        return RasterCutter(model, source, replacements, opened)
    if replacements:
        raise UserError("--layer and --without apply to a source of rasters only.")
    if isinstance(source, EarthEngineSource):
        return EarthEngineCutter(model, source)
    # The release was made from Earth Engine, by the same recipe and for the same year.
    size = model.store.tile_size
    return EarthEngineCutter(model, EarthEngineSource(kind="earth_engine", tile_size=size))


def _unlabelled(lon: np.ndarray, lat: np.ndarray) -> Points:
    return Points(np.arange(len(lon)), lon, lat, np.full(len(lon), np.nan))


class RasterCutter:
    def __init__(
        self, model: Model, source: RasterSource, replacements: Replacements, opened: ExitStack
    ) -> None:
        for name in set(replacements) - set(source.modalities):
            raise UserError(f"--layer: {unknown_name('layer', name, source.modalities)}")
        self.grid, self._modalities = source.grid, model.store.modalities
        inputs = model.tiles.input_paths
        files = {n: replacements.get(n, files_of(n, inputs)) for n in source.modalities}
        require_made(model.plan, [path for paths in files.values() for path in paths])
        on_lattice = isinstance(model.plan.grid.study.tasks[model.run.task], Task)
        lattice = Lattice.of(source.grid) if on_lattice else None
        self._layers = {
            name: Layer(name, source.modalities[name], paths, lattice, opened)
            for name, paths in files.items()
            if paths
        }
        for name, layer in self._layers.items():
            layer.modality, layer.unknown_codes = self._modalities[name], set()
        self.forget()

    def forget(self) -> None:
        """What has been cut so far is left out of the remarks."""
        self._empty: Counter[str] = Counter()
        self._count = 0

    def cut(self, lon: np.ndarray, lat: np.ndarray, path: Path) -> np.ndarray:
        placement, modalities = round_points(self.grid, lon, lat), [*self._modalities.values()]
        points = _unlabelled(lon, lat)
        self._empty += write_tiles(path, placement, self._layers, modalities, points, UNLABELLED)
        self._count += len(lon)
        return points.ids

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        return 0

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


class EarthEngineCutter:
    """It imports the client, which other predictions do without."""

    def __init__(self, model: Model, source: EarthEngineSource) -> None:
        from earthadapt.sources.earth_engine.service import Service

        self.grid = TileGrid(crs=UTM, resolution=PIXEL_METRES, tile_size=source.tile_size)
        self._job, self._source = model.job, source
        self._service = Service(model.plan.grid.study.machine.earth_engine, source.assets)
        self._lacks: Counter[str] = Counter()

    def cut(self, lon: np.ndarray, lat: np.ndarray, path: Path) -> np.ndarray:
        from earthadapt.sources.earth_engine import assembly, ecoregions, shards

        points = _unlabelled(lon, lat)
        requests = requests_for(points, self._source)
        if failures := shards.fetch_missing(self._job, self._service, requests, among=requests):
            raise TilesFailed(
                f"{len(failures):,} tiles failed ({next(iter(failures.values()))}). Run again to "
                "try just those."
            )
        notes = [read_tile(request.path, with_values=False)[0] for request in requests]
        self._lacks.update(note.dropped[0] for note in notes if note.dropped)
        self._lacks.update(f"no {name}" for note in notes for name in note.missing)
        kept = np.flatnonzero([not note.dropped for note in notes])
        if len(kept):
            asset = self._source.assets.ecoregions
            biomes = ecoregions.biome_by_ecoregion(self._service, asset, remembered=True)
            files, notes = [requests[row].path for row in kept], [notes[row] for row in kept]
            layers = [*self._source.modalities.items()]
            assembly.write_tiles(
                self._job, path, points.only(kept), files, notes, biomes, UNLABELLED, layers
            )
        return kept

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        wanted = requests_for(_unlabelled(lon, lat), self._source)
        return REQUESTS_PER_TILE * len({each.path for each in wanted if not each.path.exists()})

    def remarks(self) -> list[str]:
        return [f"{count:,} tiles have {lack}" for lack, count in self._lacks.items()]
