"""EO-Gym's tools that lead from one image to another: in time, across sensors and in space.

A tool's signature is its schema, and its docstring is the description that the agent reads. Editing
either changes the prompt. `environment.py` offers the tools and checks their arguments.
"""

from math import ceil, floor

import numpy as np
from rasterio.warp import transform

from earthadapt.agents.gym.workspace import (
    Box,
    Corners,
    Day,
    Handles,
    Output,
    Pixels,
    Scene,
    SceneWindow,
    Site,
    ToolError,
    Workspace,
)

MAX_SCENES = 100  # in one list
ROUNDING_SLACK = 0.05  # of a pixel, so that 0.333 of 24 pixels is 8


def get_optical_image_list(
    workspace: Workspace, optical_image_path: str, start_date: Day, end_date: Day
) -> list[Output]:
    """List the optical images of the same ground between two dates (YYYY-MM-DD)."""
    window = workspace.optical(optical_image_path)
    windows = _between(workspace.site, window, start_date, end_date)
    return [_list_entry(workspace, window, "image_url") for window in windows]


def get_previous_optical_image(
    workspace: Workspace, optical_image_path: str, reference_date: Day
) -> Output:
    """The last optical image before a date."""
    window = workspace.optical(optical_image_path)
    return workspace.show(_adjacent(workspace.site, window, "before", reference_date))


def get_next_optical_image(
    workspace: Workspace, optical_image_path: str, reference_date: Day
) -> Output:
    """The first optical image after a date."""
    window = workspace.optical(optical_image_path)
    return workspace.show(_adjacent(workspace.site, window, "after", reference_date))


def get_multispectral_list(
    workspace: Workspace, ms_folder: str, sensor: str, start_date: Day, end_date: Day
) -> list[Output]:
    """List one sensor's images of the same ground between two dates (YYYY-MM-DD)."""
    windows = _between(workspace.site, workspace.window(ms_folder), start_date, end_date, sensor)
    return [_list_entry(workspace, window, "ms_folder") for window in windows]


def get_previous_multispectral(
    workspace: Workspace, ms_folder: str, sensor: str, reference_date: Day
) -> Output:
    """One sensor's last image before a date."""
    image = _adjacent(workspace.site, workspace.window(ms_folder), "before", reference_date, sensor)
    return _list_entry(workspace, image, "ms_folder")


def get_next_multispectral(
    workspace: Workspace, ms_folder: str, sensor: str, reference_date: Day
) -> Output:
    """One sensor's first image after a date."""
    image = _adjacent(workspace.site, workspace.window(ms_folder), "after", reference_date, sensor)
    return _list_entry(workspace, image, "ms_folder")


def _optical_scenes(site: Site, sensor: str | None) -> list[Scene]:
    sensors = site.sensors if sensor is None else site.optical_sensors(sensor)
    return [s for s in site.scenes.values() if s.sensor in sensors and not s.is_radar]


def _between(
    site: Site, window: SceneWindow, start: str, end: str, sensor: str | None = None
) -> list[SceneWindow]:
    """Return the window's ground in each optical scene from `start` to `end`."""
    scenes = [scene for scene in _optical_scenes(site, sensor) if start <= str(scene.date) <= end]
    if start > end:
        raise ToolError("start_date is after end_date.")
    if len(scenes) > MAX_SCENES:
        raise ToolError(f"there are {len(scenes)} images. Ask for at most {MAX_SCENES} at a time.")
    return [_same_ground(site, window, scene) for scene in scenes]


def _adjacent(
    site: Site, window: SceneWindow, side: str, day: str, sensor: str | None = None
) -> SceneWindow:
    """Return the window's ground in the optical scene just `before` or `after` a day."""
    scenes = _optical_scenes(site, sensor)
    earlier = [scene for scene in reversed(scenes) if str(scene.date) < day]
    later = [scene for scene in scenes if str(scene.date) > day]
    if not (nearest_first := earlier if side == "before" else later):
        raise ToolError(f"there is no such image {side} {day}.")
    return _same_ground(site, window, nearest_first[0])


def _list_entry(workspace: Workspace, window: SceneWindow, key: str) -> Output:
    return {key: workspace.register(window), "capture_time": str(window.scene.date)}


def get_sar_from_optical(workspace: Workspace, optical_image_path: str) -> Output:
    """The SAR image of the same ground that is nearest in time."""
    return _show_counterpart(workspace, workspace.optical(optical_image_path), "SAR")


def get_optical_from_sar(workspace: Workspace, sar_image_path: str) -> Output:
    """The optical image of the same ground that is nearest in time."""
    return _show_counterpart(workspace, workspace.radar(sar_image_path), "optical")


def _show_counterpart(workspace: Workspace, window: SceneWindow, kind: str) -> Output:
    others = [s for s in workspace.site.scenes.values() if s.is_radar != window.scene.is_radar]
    if not others:
        raise ToolError(f"this archive has no {kind} image.")
    nearest = min(others, key=lambda scene: abs(scene.date - window.scene.date))
    return workspace.show(_same_ground(workspace.site, window, nearest))


def _same_ground(site: Site, window: SceneWindow, scene: Scene) -> SceneWindow:
    """Return the pixels of `scene` that cover a crop, or all of them for a whole scene."""
    source, target = site.grid(window.scene), site.grid(scene)
    if window.box == source.box:
        return site.full_window(scene)
    if source == target:
        return SceneWindow(scene, window.box)
    x0, y0, x1, y1 = window.box
    corners = [source.transform @ pixel for pixel in ((x0, y0), (x1, y0), (x0, y1), (x1, y1))]
    xs, ys = transform(source.crs, target.crs, *zip(*corners, strict=True))
    pixels = np.nan_to_num([~target.transform @ point for point in zip(xs, ys, strict=True)])
    pixels = pixels.clip(0, target.box.size).round(6)
    box = Box(*map(floor, pixels.min(axis=0)), *map(ceil, pixels.max(axis=0)))
    if not all(box.size):
        raise ToolError(f"{scene.handle} does not cover this ground.")
    return SceneWindow(scene, box)


def crop_optical_or_sar_image(workspace: Workspace, image_url: str, aoi: Corners) -> Output:
    """Crop an image to [x0, y0, x1, y1], as shares of its size from the top left."""
    return workspace.show(_crop(workspace.window(image_url), aoi))


def crop_multispectral_image(
    workspace: Workspace, ms_folders: Handles, aoi: Corners
) -> list[Output]:
    """Crop all bands of each image to [x0, y0, x1, y1], as shares of its size."""
    crops = ((handle, _crop(workspace.optical(handle), aoi)) for handle in ms_folders)
    return [{"ms_folder": name, "cropped_path": workspace.register(crop)} for name, crop in crops]


def zoom_out_optical_image(
    workspace: Workspace, optical_image_url: str, zoom_out_pixel: Pixels
) -> Output:
    """Widen a crop by some pixels on every side."""
    window, pad = workspace.optical(optical_image_url), zoom_out_pixel
    x0, y0, x1, y1 = window.box
    width, height = workspace.site.grid(window.scene).box.size
    wider = Box(max(0, x0 - pad), max(0, y0 - pad), min(width, x1 + pad), min(height, y1 + pad))
    return _show_new_box(workspace, window, wider)


def move_up_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> Output:
    """Shift a crop up."""
    return _move(workspace, optical_image_url, 0, -move_pixel)


def move_down_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> Output:
    """Shift a crop down."""
    return _move(workspace, optical_image_url, 0, move_pixel)


def move_left_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> Output:
    """Shift a crop left."""
    return _move(workspace, optical_image_url, -move_pixel, 0)


def move_right_optical_image(
    workspace: Workspace, optical_image_url: str, move_pixel: Pixels
) -> Output:
    """Shift a crop right."""
    return _move(workspace, optical_image_url, move_pixel, 0)


def _crop(window: SceneWindow, aoi: list[float]) -> SceneWindow:
    if not (0 <= aoi[0] < aoi[2] <= 1 and 0 <= aoi[1] < aoi[3] <= 1):
        raise ToolError("aoi is [x0, y0, x1, y1], with 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1.")
    x0, x1 = _pixel_span(aoi[0], aoi[2], window.box.x0, window.box.x1)
    y0, y1 = _pixel_span(aoi[1], aoi[3], window.box.y0, window.box.y1)
    return SceneWindow(window.scene, Box(x0, y0, x1, y1))


def _pixel_span(start: float, end: float, low: int, high: int) -> tuple[int, int]:
    """Convert two fractions of the span from `low` to `high` into a span of at least one pixel."""
    first = min(floor(start * (high - low) + ROUNDING_SLACK), high - low - 1)
    return low + first, low + max(ceil(end * (high - low) - ROUNDING_SLACK), first + 1)


def _move(workspace: Workspace, handle: str, right: int, down: int) -> Output:
    """Shift a window, but no further than the edge of its scene."""
    window = workspace.optical(handle)
    x0, y0, x1, y1 = window.box
    width, height = workspace.site.grid(window.scene).box.size
    right, down = min(max(right, -x0), width - x1), min(max(down, -y0), height - y1)
    return _show_new_box(workspace, window, Box(x0 + right, y0 + down, x1 + right, y1 + down))


def _show_new_box(workspace: Workspace, window: SceneWindow, box: Box) -> Output:
    if box == window.box:
        raise ToolError("the image already reaches the edge of its scene.")
    metadata = workspace.show(SceneWindow(window.scene, box))
    return {"new_image_url": metadata.pop("image_url"), **metadata}
