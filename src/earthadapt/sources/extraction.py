"""The interface through which `earthadapt predict` gets tiles at new locations.

A source turns an `ExtractionRequest` into a `TileExtractor`, which cuts tiles as the training
tiles were cut.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.memory import ArrayStore, Cells, MemoryStore
from earthadapt.tiles.settings import Bounds, TileGrid
from earthadapt.tiles.store import TileStore

UNLABELLED_TASK_KIND = "tile_regression"  # the task kind recorded in a store that has no labels
# The files that replace each named layer. A layer with no files is left out.
Replacements = Mapping[str, Sequence[Path]]


class TilesFailed(UserError):
    """Some tiles could not be fetched. Running again retries them."""


class ExtractionRequest(NamedTuple):
    """What a source needs to build a `TileExtractor` for one trained model."""

    job: Job
    trained: TileStore | ArrayStore  # it describes the model's modalities
    # By modality, (values, bands): those of FILL_VALUES that were real in training, or else NaN.
    real_fill_values: Callable[[str], np.ndarray]
    inputs: Mapping[str, Path]  # of the job that made that store
    replacements: Replacements
    require_files: Callable[[Sequence[Path]], None]  # raises if any is missing or damaged
    exit_stack: ExitStack  # closes the extractor's files when prediction ends
    points_settings: TablePoints | None = None  # how to read the file of new points; None for a map
    as_given: Collection[str] = ()  # layers whose bands are matched by order, not by name


class TileExtractor(Protocol):
    """Cuts tiles around new points, or for the cells of a map. `lon` and `lat` have shape (n,)."""

    grid: TileGrid
    bands: int  # the number of values read per pixel
    is_remote: bool
    needs_dates: bool

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        """Write a tile store at `path`, and return the indices of the points that got a tile.

        `days` are the points' dates, in days since 1970. No store is written if none got a tile.
        """

    def cut_cells(
        self, cells: Cells, path: Path
    ) -> tuple[TileStore | MemoryStore | None, np.ndarray]:
        """Return the tiles of a map's chunk, in memory or at `path`, and which cells have one."""

    def cut_classes(self, cells: Cells, codes: Mapping[str, Sequence[int]]) -> MemoryStore | None:
        """Return class maps with just these codes, or None if `cut_cells` provides them."""

    def extent(self, crs: str) -> Bounds:
        """Return the bounds of the layers, in `crs`."""

    def requests(self, lon: np.ndarray, lat: np.ndarray) -> int:
        """Return an estimate of the Earth Engine requests that these points still need."""

    def seconds_per_tile(self, lon: np.ndarray, lat: np.ndarray) -> float:
        """Return the seconds per tile in a trial at these points; 0 if that would cost requests."""

    def clear_remarks(self) -> None:
        """Discard the remarks collected so far, such as those from a trial."""

    def remarks(self) -> list[str]:
        """Return messages for the user about the tiles cut so far, such as missing layers."""


def unlabelled_points(lon: np.ndarray, lat: np.ndarray) -> Points:
    """Return points numbered from 0, with NaN labels."""
    return Points(np.arange(len(lon)), lon, lat, np.full(len(lon), np.nan))
