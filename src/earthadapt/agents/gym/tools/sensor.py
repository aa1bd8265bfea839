"""The same ground, as another sensor saw it."""

from typing import Any

import numpy as np
from rasterio.warp import transform

from earthadapt.agents.gym.site import Box, Scene, SceneWindow, Site, ToolError
from earthadapt.agents.gym.workspace import Workspace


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
