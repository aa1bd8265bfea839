"""An archive as the tools see it: scenes, and windows of them.

What a vision model is shown of a view.

What the tools work on in one episode. A handle is a key of a table here, and never a path.

The types of arguments, and the names of sensors.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Callable
from datetime import date
from functools import cached_property, lru_cache
from io import BytesIO
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from affine import Affine
from PIL import Image
from pydantic import AfterValidator, BeforeValidator, Field
from rasterio.crs import CRS
from rasterio.warp import Resampling, reproject

from earthadapt.agents.archives.archive import Archive, ArchiveEntry, Labels, Raster
from earthadapt.runtime.settings import as_list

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


COMPOSITES = (("red", "green", "blue"), ("nir", "red", "green"), ("nir", "red", "blue"))
LONGEST_SIDE = 512
Picture = np.ndarray  # (y, x, 3) uint8


def picture_of(site: Site, view: SceneWindow) -> Picture:
    """Draw a window in the colours of its whole scene. No data is black."""
    bands = view.scene.bands
    shown = next((each for each in COMPOSITES if set(each) <= set(bands)), (bands[-1],) * 3)
    values = np.stack([site.band(site.whole(view.scene), band) for band in shown], axis=-1)
    known = values[np.isfinite(values)]
    low, high = np.percentile(known, (1, 99)) if known.size else (0, 1)
    shades = (values[view.box.slices] - low) / (high - low) if high > low else None
    if shades is None:
        shades = np.where(np.isfinite(values[view.box.slices]), 0.5, 0)
    image = Image.fromarray((255 * np.nan_to_num(shades).clip(0, 1)).astype(np.uint8))
    factor = LONGEST_SIDE / max(image.size)
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    return np.array(image.resize(size, Image.Resampling.BOX))


def data_url(picture: Picture) -> str:
    content = BytesIO()
    Image.fromarray(picture).save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


Describer = Callable[[Picture, str], str]
LONGEST_QUOTE = 60


class Cover(NamedTuple):
    """A window's land cover: each pixel's place in `classes`, or -1, and how sure that is."""

    classes: tuple[str, ...]
    places: np.ndarray
    scores: np.ndarray


class Detector(Protocol):
    def __call__(self, site: Site, view: SceneWindow) -> Cover: ...


class PixelSelection(NamedTuple):
    view: SceneWindow
    values: np.ndarray


class Workspace:
    def __init__(
        self, site: Site, detector: Detector | None = None, describer: Describer | None = None
    ) -> None:
        self.site, self.detector, self.describer = site, detector, describer
        self.shown: list[Picture] = []  # by the call in progress
        self._crops: dict[str, SceneWindow] = {}
        self._masks: dict[str, PixelSelection] = {}

    def view(self, handle: str) -> SceneWindow:
        if handle in self.site.scenes:
            return self.site.whole(self.site.scenes[handle])
        if handle in self._crops:
            return self._crops[handle]
        raise ToolError(
            f"there is no image {quoted(handle)}. Use one that the question or a tool gave you."
        )

    def optical(self, handle: str) -> SceneWindow:
        if (view := self.view(handle)).scene.is_radar:
            raise ToolError(f"{handle} is a SAR image, and this tool takes an optical one.")
        return view

    def radar(self, handle: str) -> SceneWindow:
        if not (view := self.view(handle)).scene.is_radar:
            raise ToolError(f"{handle} is an optical image, and this tool takes a SAR one.")
        return view

    def mask(self, handle: str) -> PixelSelection:
        if handle not in self._masks:
            raise ToolError(f"there is no mask {quoted(handle)}. Use one that a tool gave you.")
        return self._masks[handle]

    def name(self, view: SceneWindow) -> str:
        """Return a window's handle. It is the same in every episode, so calls can be compared."""
        if view == self.site.whole(view.scene):
            return view.scene.handle
        handle = "_".join(map(str, (view.scene.handle, *view.box)))
        self._crops[handle] = view
        return handle

    def name_mask(self, kind: str, mask: PixelSelection) -> str:
        handle = f"{kind}_{self.name(mask.view)}"
        self._masks[handle] = mask
        return handle

    def facts(self, view: SceneWindow) -> dict[str, Any]:
        grid = self.site.grid(view.scene)
        facts: dict[str, Any] = {"image_url": self.name(view), "image_size": view.box.size}
        if grid.crs and grid.crs.is_projected:
            metres = abs(grid.transform.determinant) ** 0.5 * grid.crs.linear_units_factor[1]
            facts["gsd"] = round(metres, 2)
        return facts

    def show(self, view: SceneWindow) -> dict[str, Any]:
        self.shown.append(picture_of(self.site, view))
        return self.facts(view) | {"capture_time": str(view.scene.date)}


def quoted(text: object) -> str:
    return repr(str(text)[:LONGEST_QUOTE])


MOST_IMAGES = 20
# EO-Gym's own names stand for any sensor that is called so.
MISSIONS = {"ls": re.compile(r"(?i)ls|landsat"), "s2": re.compile(r"(?i)s2|sentinel.?2")}

Number = Annotated[float, Field(ge=-1e12, le=1e12)]
Corners = Annotated[list[Number], Field(min_length=4, max_length=4)]
Pixels = Annotated[int, Field(ge=1, le=10**9)]
Text = Annotated[str, Field(min_length=1, max_length=2000)]
Handles = Annotated[
    list[str], Field(min_length=1, max_length=MOST_IMAGES), BeforeValidator(as_list)
]
Day = Annotated[str, AfterValidator(lambda text: str(date.fromisoformat(text.strip()[:10])))]


def optical_sensors(site: Site, name: str) -> list[str]:
    known = sorted({scene.sensor for scene in site.scenes.values() if not scene.is_radar})
    mission = MISSIONS.get(name.lower())
    named = [each for each in known if each.lower() == name.lower()]
    if found := named or [each for each in known if mission and mission.match(each)]:
        return found
    raise ToolError(f"there is no optical sensor {quoted(name)}, only: {', '.join(known)}.")
