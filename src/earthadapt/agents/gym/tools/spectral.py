"""Normalised differences of two bands, and masks of them."""

from typing import Any, Literal

import numpy as np

from earthadapt.agents.gym.site import SceneWindow, ToolError
from earthadapt.agents.gym.tools.arguments import MISSIONS, optical_sensors
from earthadapt.agents.gym.workspace import PixelSelection, Workspace

INDICES = {
    "ndvi": ("nir", "red"),
    "ndwi": ("green", "nir"),
    "ndbi": ("swir1", "nir"),
    "ndsi": ("green", "swir1"),
}
THEMES = {"vegetation": ("ndvi", 0.3), "water": ("ndwi", 0.2), "urban": ("ndbi", 0.1)}
LANDSAT_WATER = 0.3
Theme = Literal["vegetation", "water", "urban"]
Found = dict[str, Any]


def compute_ndvi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Found:
    """Statistics of NDVI (vegetation)."""
    return _index_statistics(workspace, multispectral_image_path, "ndvi")


def compute_ndwi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Found:
    """Statistics of NDWI (water)."""
    return _index_statistics(workspace, multispectral_image_path, "ndwi")


def compute_ndbi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Found:
    """Statistics of NDBI (built-up land)."""
    return _index_statistics(workspace, multispectral_image_path, "ndbi")


def compute_ndsi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Found:
    """Statistics of NDSI (snow)."""
    return _index_statistics(workspace, multispectral_image_path, "ndsi")


def compute_vegetation_mask_by_multispectral(
    workspace: Workspace, multispectral_image_path: str, sensor: str
) -> Found:
    """Mask vegetation, by NDVI."""
    return _mask(workspace, multispectral_image_path, sensor, "vegetation")


def compute_water_mask_by_multispectral(
    workspace: Workspace, multispectral_image_path: str, sensor: str
) -> Found:
    """Mask water, by NDWI."""
    return _mask(workspace, multispectral_image_path, sensor, "water")


def compute_urban_mask_by_multispectral(
    workspace: Workspace, multispectral_image_path: str, sensor: str
) -> Found:
    """Mask built-up land, by NDBI."""
    return _mask(workspace, multispectral_image_path, sensor, "urban")


def theme_index_lookup(workspace: Workspace, theme: Theme, sensor: str) -> Found:
    """The index, bands and threshold that suit a theme."""
    index, threshold = _rule(theme, optical_sensors(workspace.site, sensor)[0])
    a, b = INDICES[index]
    expression = f"({a} - {b}) / ({a} + {b})"
    return {"index": index, "expression": expression, "bands": [a, b], "threshold": threshold}


def statistics(values: np.ndarray) -> Found:
    known = values[np.isfinite(values)].astype(float)
    if not known.size:
        raise ToolError("no pixel of this image has data.")
    found = {"mean": known.mean(), "std": known.std(), "min": known.min(), "max": known.max()}
    return {name: round(float(each), 4) for name, each in found.items()} | {"pixels": known.size}


def _index_statistics(workspace: Workspace, handle: str, index: str) -> Found:
    return {"index": index, **statistics(_index(workspace, workspace.optical(handle), index))}


def _index(workspace: Workspace, view: SceneWindow, index: str) -> np.ndarray:
    """A product may hold the index itself, without its bands."""
    if index in view.scene.bands:
        return workspace.site.band(view, index)
    a, b = (workspace.site.band(view, band) for band in INDICES[index])
    with np.errstate(divide="ignore", invalid="ignore"):
        return (a - b) / (a + b)


def _rule(theme: str, sensor: str) -> tuple[str, float]:
    index, threshold = THEMES[theme]
    return index, LANDSAT_WATER if theme == "water" and MISSIONS["ls"].match(sensor) else threshold


def _mask(workspace: Workspace, handle: str, sensor: str, theme: str) -> Found:
    view = workspace.optical(handle)
    if view.scene.sensor not in optical_sensors(workspace.site, sensor):
        raise ToolError(f"the sensor of {handle} is {view.scene.sensor}.")
    index, threshold = _rule(theme, view.scene.sensor)
    values = _index(workspace, view, index)
    above, known = np.isfinite(values) & (values > threshold), statistics(values)["pixels"]
    return {
        "mask_path": workspace.name_mask(f"{index}_mask", PixelSelection(view, above)),
        "pixels": int(above.sum()),
        "share": round(float(above.sum() / known), 4),
    }
