"""Tiles at new places, from Earth Engine."""

from collections import Counter
from pathlib import Path

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.sources.earth_engine import assembly, fetching
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import requests_for
from earthadapt.sources.extraction import UNLABELLED, ExtractionRequest, TilesFailed, unlabelled
from earthadapt.tiles.memory import Cells
from earthadapt.tiles.settings import UTM, Bounds, TileGrid
from earthadapt.tiles.store import TileStore


class EarthEngineExtractor:
    is_remote, needs_dates = True, False

    def __init__(
        self, source: EarthEngineSettings, connection: Connection, request: ExtractionRequest
    ) -> None:
        if request.replacements:
            raise UserError("--layer and --without apply to a source of rasters only.")
        self.grid = TileGrid(crs=UTM, resolution=PIXEL_METRES, tile_size=source.tile_size)
        self.bands = sum(
            1 if m.categorical else m.channels for m in request.trained.modalities.values()
        )
        self._job, self._source = request.job, source
        self._service = Service(connection, source.assets)
        self._lacks: Counter[str] = Counter()

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        points = unlabelled(lon, lat)
        requests = requests_for(points, self._source)
        if failures := fetching.fetch_missing(self._job, self._service, requests, among=requests):
            raise TilesFailed(
                f"{sum(not each.is_fetched for each in requests):,} tiles failed "
                f"({next(iter(failures.values()))}). Run again to "
                "try just those."
            )
        notes = [request.read(with_values=False)[0] for request in requests]
        self._lacks.update(note.dropped[0] for note in notes if note.dropped)
        self._lacks.update(f"no {name}" for note in notes for name in note.missing)
        kept = np.flatnonzero([not note.dropped for note in notes])
        if len(kept):
            asset = self._source.assets.ecoregions
            biomes = fetching.biome_by_ecoregion(self._service, asset, remembered=True)
            requests, notes = [requests[row] for row in kept], [notes[row] for row in kept]
            layers = [*self._source.modalities.items()]
            assembly.write_tiles(
                self._job, path, points.only(kept), requests, notes, biomes, UNLABELLED, layers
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
        wanted = requests_for(unlabelled(lon, lat), self._source)
        return sum({each.path: each.requests_left for each in wanted}.values())

    def seconds_a_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        return 0

    def forget_remarks(self) -> None:
        self._lacks.clear()

    def remarks(self) -> list[str]:
        return [f"{count:,} tiles have {lack}" for lack, count in self._lacks.items()]
