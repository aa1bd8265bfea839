"""What the tools work on in one episode. A handle is a key of a table here, and never a path."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from earthadapt.agents.gym.pictures import Picture, picture_of
from earthadapt.agents.gym.site import SceneWindow, Site, ToolError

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
