"""The same ground, at other dates."""

from typing import Any

from earthadapt.agents.gym.desk import Desk
from earthadapt.agents.gym.site import Scene, ToolError, View
from earthadapt.agents.gym.tools.arguments import Day, optical_sensors
from earthadapt.agents.gym.tools.sensor import same_ground

MOST_LISTED = 100


def get_optical_image_list(
    desk: Desk, optical_image_path: str, start_date: Day, end_date: Day
) -> list[dict[str, str]]:
    """List the optical images of the same ground between two dates (YYYY-MM-DD)."""
    view = desk.optical(optical_image_path)
    return _listed(desk, view, _scenes(desk), start_date, end_date, "image_url")


def get_previous_optical_image(
    desk: Desk, optical_image_path: str, reference_date: Day
) -> dict[str, Any]:
    """The last optical image before a date."""
    view = desk.optical(optical_image_path)
    return desk.show(_beside(desk, view, _scenes(desk), "before", reference_date))


def get_next_optical_image(
    desk: Desk, optical_image_path: str, reference_date: Day
) -> dict[str, Any]:
    """The first optical image after a date."""
    view = desk.optical(optical_image_path)
    return desk.show(_beside(desk, view, _scenes(desk), "after", reference_date))


def get_multispectral_list(
    desk: Desk, ms_folder: str, sensor: str, start_date: Day, end_date: Day
) -> list[dict[str, str]]:
    """List one sensor's images of the same ground between two dates (YYYY-MM-DD)."""
    view = desk.view(ms_folder)
    return _listed(desk, view, _scenes(desk, sensor), start_date, end_date, "ms_folder")


def get_previous_multispectral(
    desk: Desk, ms_folder: str, sensor: str, reference_date: Day
) -> dict[str, str]:
    """One sensor's last image before a date."""
    found = _beside(desk, desk.view(ms_folder), _scenes(desk, sensor), "before", reference_date)
    return _entry(desk, found, "ms_folder")


def get_next_multispectral(
    desk: Desk, ms_folder: str, sensor: str, reference_date: Day
) -> dict[str, str]:
    """One sensor's first image after a date."""
    found = _beside(desk, desk.view(ms_folder), _scenes(desk, sensor), "after", reference_date)
    return _entry(desk, found, "ms_folder")


def _scenes(desk: Desk, sensor: str | None = None) -> list[Scene]:
    sensors = desk.site.sensors if sensor is None else optical_sensors(desk.site, sensor)
    return [
        each for each in desk.site.scenes.values() if each.sensor in sensors and not each.is_radar
    ]


def _listed(
    desk: Desk, view: View, scenes: list[Scene], start: str, end: str, key: str
) -> list[dict[str, str]]:
    if start > end:
        raise ToolError("start_date is after end_date.")
    within = [scene for scene in scenes if start <= str(scene.date) <= end]
    if len(within) > MOST_LISTED:
        raise ToolError(f"there are {len(within)} images. Ask for at most {MOST_LISTED} at a time.")
    return [_entry(desk, same_ground(desk.site, view, scene), key) for scene in within]


def _beside(desk: Desk, view: View, scenes: list[Scene], side: str, day: str) -> View:
    earlier = [scene for scene in scenes if str(scene.date) < day]
    later = [scene for scene in scenes if str(scene.date) > day]
    for scene in earlier[-1:] if side == "before" else later[:1]:
        return same_ground(desk.site, view, scene)
    raise ToolError(f"there is no such image {side} {day}.")


def _entry(desk: Desk, view: View, key: str) -> dict[str, str]:
    return {key: desk.name(view), "capture_time": str(view.scene.date)}
