"""Moving about a scene. A window never leaves it."""

from math import ceil, floor
from typing import Any

from earthadapt.agents.gym.site import Box, SceneWindow, ToolError
from earthadapt.agents.gym.tools.arguments import Corners, Handles, Pixels
from earthadapt.agents.gym.workspace import Workspace

SLACK = 0.05  # of a pixel, so that 0.333 of 24 pixels is 8


def crop_optical_or_sar_image(workspace: Workspace, image_url: str, aoi: Corners) -> dict[str, Any]:
    """Crop an image to [x0, y0, x1, y1], as shares of its size from the top left."""
    return workspace.show(_cropped(workspace.view(image_url), aoi))


def crop_multispectral_image(
    workspace: Workspace, ms_folders: Handles, aoi: Corners
) -> list[dict[str, str]]:
    """Crop all bands of each image to [x0, y0, x1, y1], as shares of its size."""
    return [
        {"ms_folder": each, "cropped_path": workspace.name(_cropped(workspace.optical(each), aoi))}
        for each in ms_folders
    ]


def zoom_out_optical_image(
    workspace: Workspace, optical_image_url: str, zoom_out_pixel: Pixels
) -> dict[str, Any]:
    """Widen a crop by some pixels on every side."""
    view, by = workspace.optical(optical_image_url), zoom_out_pixel
    (x0, y0, x1, y1), (width, height) = view.box, workspace.site.grid(view.scene).box.size
    wider = Box(max(0, x0 - by), max(0, y0 - by), min(width, x1 + by), min(height, y1 + by))
    return _changed(workspace, view, wider)


def move_up_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> dict[str, Any]:
    """Shift a crop up."""
    return _moved(workspace, optical_image_url, 0, -move_pixel)


def move_down_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> dict[str, Any]:
    """Shift a crop down."""
    return _moved(workspace, optical_image_url, 0, move_pixel)


def move_left_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> dict[str, Any]:
    """Shift a crop left."""
    return _moved(workspace, optical_image_url, -move_pixel, 0)


def move_right_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> dict[str, Any]:
    """Shift a crop right."""
    return _moved(workspace, optical_image_url, move_pixel, 0)


def _cropped(view: SceneWindow, aoi: list[float]) -> SceneWindow:
    if not (0 <= aoi[0] < aoi[2] <= 1 and 0 <= aoi[1] < aoi[3] <= 1):
        raise ToolError("aoi is [x0, y0, x1, y1], with 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1.")
    (left, top, *_), (width, height) = view.box, view.box.size
    (x0, x1), (y0, y1) = _span(aoi[0], aoi[2], width), _span(aoi[1], aoi[3], height)
    return SceneWindow(view.scene, Box(left + x0, top + y0, left + x1, top + y1))


def _span(start: float, end: float, length: int) -> tuple[int, int]:
    first = min(floor(start * length + SLACK), length - 1)
    return first, max(ceil(end * length - SLACK), first + 1)


def _moved(workspace: Workspace, handle: str, right: int, down: int) -> dict[str, Any]:
    view = workspace.optical(handle)
    (x0, y0, x1, y1), (width, height) = view.box, workspace.site.grid(view.scene).box.size
    right, down = min(max(right, -x0), width - x1), min(max(down, -y0), height - y1)
    return _changed(workspace, view, Box(x0 + right, y0 + down, x1 + right, y1 + down))


def _changed(workspace: Workspace, view: SceneWindow, box: Box) -> dict[str, Any]:
    if box == view.box:
        raise ToolError("the image already reaches the edge of its scene.")
    facts = workspace.show(SceneWindow(view.scene, box))
    return {"new_image_url": facts.pop("image_url"), **facts}
