"""Moving about a scene. A window never leaves it.

The same ground, as another sensor saw it.

The same ground, at other dates.
"""

from math import ceil, floor
from typing import Any

import numpy as np
from rasterio.warp import transform

from earthadapt.agents.gym.workspace import (
    Box,
    Corners,
    Day,
    Handles,
    Pixels,
    Scene,
    SceneWindow,
    Site,
    ToolError,
    Workspace,
    optical_sensors,
)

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


def get_sar_from_optical(workspace: Workspace, optical_image_path: str) -> dict[str, Any]:
    """The SAR image of the same ground that is nearest in time."""
    return _counterpart(workspace, workspace.optical(optical_image_path), "SAR")


def get_optical_from_sar(workspace: Workspace, sar_image_path: str) -> dict[str, Any]:
    """The optical image of the same ground that is nearest in time."""
    return _counterpart(workspace, workspace.radar(sar_image_path), "optical")


def _counterpart(workspace: Workspace, view: SceneWindow, kind: str) -> dict[str, Any]:
    others = [
        each for each in workspace.site.scenes.values() if each.is_radar != view.scene.is_radar
    ]
    if not others:
        raise ToolError(f"this archive has no {kind} image.")
    nearest = min(others, key=lambda scene: abs(scene.date - view.scene.date))
    return workspace.show(same_ground(workspace.site, view, nearest))


def same_ground(site: Site, view: SceneWindow, scene: Scene) -> SceneWindow:
    """A whole scene gives a whole scene, and a crop the pixels that cover it."""
    source, target = site.grid(view.scene), site.grid(scene)
    if view.box == source.box:
        return site.whole(scene)
    if source == target:
        return SceneWindow(scene, view.box)
    x0, y0, x1, y1 = view.box
    corners = [source.transform @ each for each in ((x0, y0), (x1, y0), (x0, y1), (x1, y1))]
    xs, ys = transform(source.crs, target.crs, *zip(*corners, strict=True))
    pixels = np.nan_to_num([~target.transform @ each for each in zip(xs, ys, strict=True)])
    pixels = pixels.clip(0, target.box.size).round(6)
    box = Box(*map(int, (*np.floor(pixels.min(axis=0)), *np.ceil(pixels.max(axis=0)))))
    if not all(box.size):
        raise ToolError(f"{scene.handle} does not cover this ground.")
    return SceneWindow(scene, box)


MOST_LISTED = 100


def get_optical_image_list(
    workspace: Workspace, optical_image_path: str, start_date: Day, end_date: Day
) -> list[dict[str, str]]:
    """List the optical images of the same ground between two dates (YYYY-MM-DD)."""
    view = workspace.optical(optical_image_path)
    return _listed(workspace, view, _scenes(workspace), start_date, end_date, "image_url")


def get_previous_optical_image(
    workspace: Workspace, optical_image_path: str, reference_date: Day
) -> dict[str, Any]:
    """The last optical image before a date."""
    view = workspace.optical(optical_image_path)
    return workspace.show(_beside(workspace, view, _scenes(workspace), "before", reference_date))


def get_next_optical_image(
    workspace: Workspace, optical_image_path: str, reference_date: Day
) -> dict[str, Any]:
    """The first optical image after a date."""
    view = workspace.optical(optical_image_path)
    return workspace.show(_beside(workspace, view, _scenes(workspace), "after", reference_date))


def get_multispectral_list(
    workspace: Workspace, ms_folder: str, sensor: str, start_date: Day, end_date: Day
) -> list[dict[str, str]]:
    """List one sensor's images of the same ground between two dates (YYYY-MM-DD)."""
    view = workspace.view(ms_folder)
    return _listed(workspace, view, _scenes(workspace, sensor), start_date, end_date, "ms_folder")


def get_previous_multispectral(
    workspace: Workspace, ms_folder: str, sensor: str, reference_date: Day
) -> dict[str, str]:
    """One sensor's last image before a date."""
    found = _beside(
        workspace, workspace.view(ms_folder), _scenes(workspace, sensor), "before", reference_date
    )
    return _entry(workspace, found, "ms_folder")


def get_next_multispectral(
    workspace: Workspace, ms_folder: str, sensor: str, reference_date: Day
) -> dict[str, str]:
    """One sensor's first image after a date."""
    found = _beside(
        workspace, workspace.view(ms_folder), _scenes(workspace, sensor), "after", reference_date
    )
    return _entry(workspace, found, "ms_folder")


def _scenes(workspace: Workspace, sensor: str | None = None) -> list[Scene]:
    sensors = workspace.site.sensors if sensor is None else optical_sensors(workspace.site, sensor)
    return [
        each
        for each in workspace.site.scenes.values()
        if each.sensor in sensors and not each.is_radar
    ]


def _listed(
    workspace: Workspace, view: SceneWindow, scenes: list[Scene], start: str, end: str, key: str
) -> list[dict[str, str]]:
    if start > end:
        raise ToolError("start_date is after end_date.")
    within = [scene for scene in scenes if start <= str(scene.date) <= end]
    if len(within) > MOST_LISTED:
        raise ToolError(f"there are {len(within)} images. Ask for at most {MOST_LISTED} at a time.")
    return [_entry(workspace, same_ground(workspace.site, view, scene), key) for scene in within]


def _beside(
    workspace: Workspace, view: SceneWindow, scenes: list[Scene], side: str, day: str
) -> SceneWindow:
    earlier = [scene for scene in scenes if str(scene.date) < day]
    later = [scene for scene in scenes if str(scene.date) > day]
    for scene in earlier[-1:] if side == "before" else later[:1]:
        return same_ground(workspace.site, view, scene)
    raise ToolError(f"there is no such image {side} {day}.")


def _entry(workspace: Workspace, view: SceneWindow, key: str) -> dict[str, str]:
    return {key: workspace.name(view), "capture_time": str(view.scene.date)}
