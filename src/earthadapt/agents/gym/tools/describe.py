"""Asking a vision model. Without one, the bands are measured."""

from typing import Any

import numpy as np

from earthadapt.agents.gym.pictures import picture_of
from earthadapt.agents.gym.tools.arguments import Text
from earthadapt.agents.gym.tools.spectral import statistics
from earthadapt.agents.gym.workspace import Workspace

UNAIDED = "No vision model is set, so these are measured means of the whole image."


def analyze_optical_scene(
    workspace: Workspace, optical_image_path: str, prompt_text: Text
) -> dict[str, Any]:
    """Ask what kind of scene an image shows."""
    return _described(workspace, optical_image_path, f"This is a satellite image. {prompt_text}")


def describe_optical_object(
    workspace: Workspace, optical_image_path: str, object_name: Text
) -> dict[str, Any]:
    """Describe the look of an object in an image."""
    prompt = f"Describe the colour, shape and size of the {object_name} in this satellite image."
    return _described(workspace, optical_image_path, prompt)


def _described(workspace: Workspace, handle: str, prompt: str) -> dict[str, Any]:
    view = workspace.view(handle)
    if workspace.describer:
        return {"description": workspace.describer(picture_of(workspace.site, view), prompt)}
    bands = {band: workspace.site.band(view, band) for band in view.scene.bands}
    means = {band: statistics(v)["mean"] for band, v in bands.items() if np.isfinite(v).any()}
    return {"note": UNAIDED, "band_means": means}
