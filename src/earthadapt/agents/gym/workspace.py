"""What EO-Gym's tools work on.

A `Site` presents an archive as scenes, and an image is a window of a scene. A `Workspace` holds the
crops and masks of one episode. The agent names them by handles, which are keys of its tables and
never paths. The argument types that the tools share are defined here too.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Callable
from datetime import date
from functools import cached_property, lru_cache
from io import BytesIO
from typing import Annotated, Any, NamedTuple

import numpy as np
from affine import Affine
from PIL import Image
from pydantic import AfterValidator, BeforeValidator, Field
from rasterio.crs import CRS
from rasterio.warp import Resampling, reproject

from earthadapt.agents.archives.archive import Archive, ArchiveEntry, Labels, Raster
from earthadapt.runtime.settings import as_list

RADAR_BANDS = frozenset({"vv", "vh"})
MAX_CACHED_RASTERS = 24
MAX_IMAGES = 20  # in one call
MAX_QUOTE_LENGTH = 60
PICTURE_SIDE = 512  # the longer one, in pixels
COMPOSITES = (("red", "green", "blue"), ("nir", "red", "green"), ("nir", "red", "blue"))
# EO-Gym's sensor names, and the names in an archive that they also match.
MISSIONS = {"ls": re.compile(r"(?i)ls|landsat"), "s2": re.compile(r"(?i)s2|sentinel.?2")}

Picture = np.ndarray  # (y, x, 3) uint8
Describer = Callable[[Picture, str], str]  # a vision model's reply to a picture and a prompt
Output = dict[str, Any]  # of a tool

# The types of the tools' arguments. Pydantic checks each call against them.
Number = Annotated[float, Field(ge=-1e12, le=1e12)]
Corners = Annotated[list[Number], Field(min_length=4, max_length=4)]
Pixels = Annotated[int, Field(ge=1, le=10**9)]
Text = Annotated[str, Field(min_length=1, max_length=2000)]
Handles = Annotated[list[str], Field(min_length=1, max_length=MAX_IMAGES), BeforeValidator(as_list)]
Day = Annotated[str, AfterValidator(lambda text: str(date.fromisoformat(text.strip()[:10])))]


class ToolError(Exception):
    """A call that cannot be served. The agent reads the message, and the episode continues."""


class Scene(NamedTuple):
    """One sensor's bands on one date."""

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
    """The pixel grid of a scene."""

    shape: tuple[int, ...]
    crs: CRS
    transform: Affine

    @property
    def box(self) -> Box:
        return Box(0, 0, self.shape[1], self.shape[0])


class SceneWindow(NamedTuple):
    """An image as the tools see it: a whole scene, or a crop of one."""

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
        self._read = lru_cache(MAX_CACHED_RASTERS)(archive.read)
        self._grids: dict[Scene, SceneGrid] = {}

    @cached_property
    def labels(self) -> Labels | None:
        return self.archive.labels()

    def grid(self, scene: Scene) -> SceneGrid:
        if scene not in self._grids:
            rasters = map(self._read, self._entries[scene.date, scene.sensor].values())
            self._grids[scene] = _grid_of(max(rasters, key=lambda raster: raster.values.size))
        return self._grids[scene]

    def optical_sensors(self, name: str) -> list[str]:
        """Return the optical sensors that an agent means by `name`, or by a key of `MISSIONS`."""
        sensors = sorted({scene.sensor for scene in self.scenes.values() if not scene.is_radar})
        if exact := [sensor for sensor in sensors if sensor.lower() == name.lower()]:
            return exact
        mission = MISSIONS.get(name.lower())
        if of_mission := [sensor for sensor in sensors if mission and mission.match(sensor)]:
            return of_mission
        raise ToolError(f"there is no optical sensor {quoted(name)}, only: {', '.join(sensors)}.")

    def full_window(self, scene: Scene) -> SceneWindow:
        return SceneWindow(scene, self.grid(scene).box)

    def band(self, window: SceneWindow, name: str) -> np.ndarray:
        """Return a band's values within the window, of shape (y, x)."""
        scene = window.scene
        if name not in scene.bands:
            raise ToolError(f"{scene.handle} has no {name} band, only {', '.join(scene.bands)}.")
        raster = self._read(self._entries[scene.date, scene.sensor][name])
        return warp_to_grid(raster, self.grid(scene))[window.box.slices]


def _grid_of(raster: Raster) -> SceneGrid:
    return SceneGrid(raster.values.shape, raster.crs, raster.transform)


def warp_to_grid(raster: Raster, grid: SceneGrid) -> np.ndarray:
    """Return the raster's values on `grid`, by nearest neighbour, with NaN outside it."""
    if _grid_of(raster) == grid:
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


def render(site: Site, window: SceneWindow) -> Picture:
    """Render a window as RGB, with the contrast stretch of its whole scene. No data is black."""
    bands = window.scene.bands
    composite = next((rgb for rgb in COMPOSITES if set(rgb) <= set(bands)), (bands[-1],) * 3)
    full = site.full_window(window.scene)
    scene = np.stack([site.band(full, band) for band in composite], axis=-1)
    valid = scene[np.isfinite(scene)]
    low, high = np.percentile(valid, (1, 99)) if valid.size else (0, 1)
    values = scene[window.box.slices]
    shades = (values - low) / (high - low) if high > low else np.where(np.isfinite(values), 0.5, 0)
    image = Image.fromarray((255 * np.nan_to_num(shades).clip(0, 1)).astype(np.uint8))
    factor = PICTURE_SIDE / max(image.size)
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    return np.array(image.resize(size, Image.Resampling.BOX))


def data_url(picture: Picture) -> str:
    content = BytesIO()
    Image.fromarray(picture).save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


class Cover(NamedTuple):
    """The land cover of a window, from the archive's labels or from a detector."""

    classes: tuple[str, ...]
    class_indices: np.ndarray  # (y, x), into `classes`, or -1 for none
    scores: np.ndarray  # (y, x), the probability of that class


Detector = Callable[[Site, SceneWindow], Cover]


class PixelSelection(NamedTuple):
    """A mask over a window."""

    window: SceneWindow
    values: np.ndarray  # (y, x) bool


class Workspace:
    """The state of one episode, which every tool takes as its first argument."""

    def __init__(
        self, site: Site, detector: Detector | None = None, describer: Describer | None = None
    ) -> None:
        self.site = site
        self.detector, self.describer = detector, describer
        self.pictures: list[Picture] = []  # that the call in progress shows the agent
        self._crops: dict[str, SceneWindow] = {}
        self._masks: dict[str, PixelSelection] = {}

    def window(self, handle: str) -> SceneWindow:
        """Return the image that a handle names. `optical` and `radar` also check its kind."""
        if handle in self.site.scenes:
            return self.site.full_window(self.site.scenes[handle])
        if handle in self._crops:
            return self._crops[handle]
        remedy = "Use one that the question or a tool gave you."
        raise ToolError(f"there is no image {quoted(handle)}. {remedy}")

    def optical(self, handle: str) -> SceneWindow:
        if (window := self.window(handle)).scene.is_radar:
            raise ToolError(f"{handle} is a SAR image, and this tool takes an optical one.")
        return window

    def radar(self, handle: str) -> SceneWindow:
        if not (window := self.window(handle)).scene.is_radar:
            raise ToolError(f"{handle} is an optical image, and this tool takes a SAR one.")
        return window

    def mask(self, handle: str) -> PixelSelection:
        if handle not in self._masks:
            raise ToolError(f"there is no mask {quoted(handle)}. Use one that a tool gave you.")
        return self._masks[handle]

    def register(self, window: SceneWindow) -> str:
        """Return a window's handle. It is the same in every episode, so calls can be compared."""
        if window == self.site.full_window(window.scene):
            return window.scene.handle
        handle = "_".join(map(str, (window.scene.handle, *window.box)))
        self._crops[handle] = window
        return handle

    def register_mask(self, kind: str, mask: PixelSelection) -> str:
        handle = f"{kind}_{self.register(mask.window)}"
        self._masks[handle] = mask
        return handle

    def metadata(self, window: SceneWindow) -> Output:
        """Return a window's handle and size, and its pixel size in metres if that is known."""
        grid = self.site.grid(window.scene)
        metadata: Output = {"image_url": self.register(window), "image_size": window.box.size}
        if grid.crs and grid.crs.is_projected:
            metres = abs(grid.transform.determinant) ** 0.5 * grid.crs.linear_units_factor[1]
            metadata["gsd"] = round(metres, 2)
        return metadata

    def show(self, window: SceneWindow) -> Output:
        """Show the agent a picture of the window, and return its metadata and date."""
        self.pictures.append(render(self.site, window))
        return self.metadata(window) | {"capture_time": str(window.scene.date)}


def quoted(text: object) -> str:
    """Quote the start of an agent's argument, for an error message."""
    return repr(str(text)[:MAX_QUOTE_LENGTH])
