"""The same ground, at other dates."""

from typing import Any

from earthadapt.agents.gym.site import Scene, SceneWindow, ToolError
from earthadapt.agents.gym.tools.arguments import Day, optical_sensors
from earthadapt.agents.gym.tools.sensor import same_ground
from earthadapt.agents.gym.workspace import Workspace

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
