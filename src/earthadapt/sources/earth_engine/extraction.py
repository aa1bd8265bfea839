"""Tiles at new locations for `earthadapt predict`, fetched and cached like a task's own."""

from collections import Counter
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.sources.earth_engine import assembly, fetching
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import tile_requests
from earthadapt.sources.extraction import (
    UNLABELLED_TASK_KIND,
    ExtractionRequest,
    TilesFailed,
    unlabelled_points,
)
from earthadapt.tiles.memory import Cells
from earthadapt.tiles.settings import UTM, Bounds, TileGrid
from earthadapt.tiles.store import TileStore


class EarthEngineExtractor:
    """The `TileExtractor` of the sources `earth_engine` and `release`."""

    is_remote = True
    needs_dates = False

    def __init__(
        self, source: EarthEngineSettings, connection: Connection, request: ExtractionRequest
    ) -> None:
        if request.replacements:
            raise UserError("--layer and --without apply to a source of rasters only.")
        self.grid = TileGrid(crs=UTM, resolution=PIXEL_METRES, tile_size=source.tile_size)
        modalities = request.trained.modalities.values()
        self.bands = sum(1 if m.categorical else m.channels for m in modalities)
        self._job = request.job
        self._source = source
        self._service = Service(connection, source.assets)
        self._gaps: Counter[str] = Counter()  # how many tiles lack a scene or a modality

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        points = unlabelled_points(lon, lat)
        requests = tile_requests(points, self._source)
        if failures := fetching.fetch_missing_tiles(self._job, self._service, requests, requests):
            failed = sum(not request.is_fetched for request in requests)
            error = next(iter(failures.values()))
            raise TilesFailed(f"{failed:,} tiles failed ({error}). Run again to try just those.")
        headers = [request.read(with_values=False)[0] for request in requests]
        self._gaps.update(header.dropped[0] for header in headers if header.dropped)
        self._gaps.update(f"no {name}" for header in headers for name in header.missing)
        kept = np.flatnonzero([not header.dropped for header in headers])
        if len(kept):
            asset = self._source.assets.ecoregions
            biomes = fetching.fetch_biomes(self._service, asset, cached=True)
            points, headers = points.only(kept), [headers[row] for row in kept]
            assembly.write_tiles(
                self._job, path, points, self._source, headers, biomes, UNLABELLED_TASK_KIND
            )
        return kept

    def cut_cells(self, cells: Cells, path: Path) -> tuple[TileStore | None, np.ndarray]:
        kept = self.cut(cells.placement.lon, cells.placement.lat, path)
        return TileStore(path) if len(kept) else None, kept

    def cut_classes(self, cells: Cells, codes: object) -> None:
        return None

    def extent(self, crs: str) -> Bounds:
        raise UserError("Earth Engine's layers cover the Earth. Give a boundary file to map.")

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        requests = tile_requests(unlabelled_points(lon, lat), self._source)
        return sum({request.path: request.requests_left for request in requests}.values())

    def seconds_per_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        return 0

    def clear_remarks(self) -> None:
        self._gaps.clear()

    def remarks(self) -> list[str]:
        return [f"{count:,} tiles have {gap}" for gap, count in self._gaps.items()]
