"""What `predict` asks of a source: tiles at new places, cut as the training tiles were."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.memory import Cells, MemoryStore
from earthadapt.tiles.settings import Bounds, TileGrid
from earthadapt.tiles.store import TileStore

UNLABELLED = "tile_regression"
# For each layer to change, its files. Without any, it is left out.
Replacements = Mapping[str, Sequence[Path]]


class TilesFailed(UserError):
    """Some tiles could not be fetched this time."""


class ExtractionRequest(NamedTuple):
    job: Job
    trained: TileStore
    inputs: Mapping[str, Path]  # of the job that made that store
    replacements: Replacements
    require_files: Callable[[Sequence[Path]], None]  # refuses those that are missing or damaged
    opened: ExitStack
    places: TablePoints | None = None  # how their file is read; a map has none
    as_given: Collection[str] = ()  # the layers whose bands are taken in their order


class TileExtractor(Protocol):
    grid: TileGrid
    bands: int  # how many it reads for a pixel
    is_remote: bool
    needs_dates: bool

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        """Write a tile store, and return the positions of the places that are in it, if any."""

    def cut_cells(
        self, cells: Cells, path: Path
    ) -> tuple[TileStore | MemoryStore | None, np.ndarray]:
        """Return the tiles of a map's chunk, in memory or at `path`, and which cells have one."""

    def cut_classes(self, cells: Cells, codes: Mapping[str, Sequence[int]]) -> MemoryStore | None:
        """Return class maps with just these codes, or None if `cut_cells` gives them."""

    def extent(self, crs: str) -> Bounds:
        """Return the bounds of its layers."""

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        """The most that Earth Engine will be asked."""

    def seconds_a_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        """Time a trial at these places. It is 0 where a trial would cost requests."""

    def forget_remarks(self) -> None:
        """Leave what was cut so far, as a trial, out of the remarks."""

    def remarks(self) -> list[str]:
        """Return remarks on all that was cut."""


def unlabelled(lon: np.ndarray, lat: np.ndarray) -> Points:
    return Points(np.arange(len(lon)), lon, lat, np.full(len(lon), np.nan))
