"""An archive as the tools see it: scenes, and windows of them."""

from collections import defaultdict
from datetime import date
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import Resampling, reproject

from earthadapt.agents.archives.archive import Archive, ArchiveEntry, Labels, Raster

RADAR_BANDS = frozenset({"vv", "vh"})
RASTERS_IN_MEMORY = 24


class ToolError(Exception):
    """A call that cannot be served. The agent reads the message, and plays on."""


class Scene(NamedTuple):
    date: date
    sensor: str
    bands: tuple[str, ...]  # in lower case

    @property
    def handle(self) -> str:
        return f"{self.sensor}_{self.date}"

    @property
    def is_radar(self) -> bool:
        return bool(RADAR_BANDS & set(self.bands))


class Box(NamedTuple):
    """A box in pixels from the top left. It ends before x1 and y1."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def size(self) -> tuple[int, int]:
        return self.x1 - self.x0, self.y1 - self.y0

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y0, self.y1), slice(self.x0, self.x1)


class SceneGrid(NamedTuple):
    shape: tuple[int, ...]
    crs: CRS
    transform: Affine

    @property
    def box(self) -> Box:
        return Box(0, 0, self.shape[1], self.shape[0])


class SceneWindow(NamedTuple):
    scene: Scene
    box: Box


class Site:
    """An archive's scenes. Each lies on the grid of its finest band."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self._entries: dict[tuple[date, str], dict[str, ArchiveEntry]] = defaultdict(dict)
        for entry in archive.entries:
            self._entries[entry.date, entry.sensor][entry.band.lower()] = entry
        scenes = sorted(Scene(*key, tuple(bands)) for key, bands in self._entries.items())
        self.scenes = {scene.handle: scene for scene in scenes}
        self.sensors = sorted({scene.sensor for scene in scenes})
        self._read = lru_cache(RASTERS_IN_MEMORY)(archive.read)
        self._grids: dict[Scene, SceneGrid] = {}

    @cached_property
    def labels(self) -> Labels | None:
        return self.archive.labels()

    def grid(self, scene: Scene) -> SceneGrid:
        if scene not in self._grids:
            rasters = map(self._read, self._entries[scene.date, scene.sensor].values())
            self._grids[scene] = grid_of(max(rasters, key=lambda raster: raster.values.size))
        return self._grids[scene]

    def whole(self, scene: Scene) -> SceneWindow:
        return SceneWindow(scene, self.grid(scene).box)

    def band(self, view: SceneWindow, name: str) -> np.ndarray:
        scene = view.scene
        if name not in scene.bands:
            raise ToolError(f"{scene.handle} has no {name} band, only {', '.join(scene.bands)}.")
        raster = self._read(self._entries[scene.date, scene.sensor][name])
        return on_grid(raster, self.grid(scene))[view.box.slices]


def grid_of(raster: Raster) -> SceneGrid:
    return SceneGrid(raster.values.shape, raster.crs, raster.transform)


def on_grid(raster: Raster, grid: SceneGrid) -> np.ndarray:
    if grid_of(raster) == grid:
        return raster.values
    values = np.full(grid.shape, np.nan, np.float32)
    reproject(
        raster.values,
        values,
        src_transform=raster.transform,
        src_crs=raster.crs,
        dst_transform=grid.transform,
        dst_crs=grid.crs,
        src_nodata=np.nan,
        dst_nodata=np.nan,
        resampling=Resampling.nearest,
    )
    return values
