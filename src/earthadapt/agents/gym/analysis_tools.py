"""Normalised differences of two bands, and masks of them.

Asking a vision model. Without one, the bands are measured.

Objects are connected pixels of one class: in the labels, or in a detector's prediction.
"""

import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from earthadapt.agents.gym.workspace import (
    MISSIONS,
    Cover,
    Handles,
    PixelSelection,
    SceneWindow,
    Site,
    Text,
    ToolError,
    Workspace,
    on_grid,
    optical_sensors,
    picture_of,
    quoted,
)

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


MOST_BOXES = 50
TOUCHING = np.ones((3, 3))


def get_object_bbox_by_optical_image(
    workspace: Workspace, optical_image_urls: Handles, text_prompt: Text
) -> Any:
    """Find the named objects in optical images, as boxes [x0, y0, x1, y1] in pixels."""
    return _each(_boxes, workspace, [*map(workspace.optical, optical_image_urls)], text_prompt)


def get_object_bbox_by_sar_image(
    workspace: Workspace, sar_image_urls: Handles, text_prompt: Text
) -> Any:
    """Find the named objects in SAR images, as boxes."""
    return _each(_boxes, workspace, [*map(workspace.radar, sar_image_urls)], text_prompt)


def get_object_bbox_by_optical_sar_image(
    workspace: Workspace, optical_image_path: str, sar_image_path: str, text_prompt: Text
) -> Found:
    """Find the named objects in a pair of images, as boxes in the optical one."""
    view, _ = workspace.optical(optical_image_path), workspace.radar(sar_image_path)
    return _boxes(workspace, view, labelled(workspace.site, view), text_prompt)


def get_object_mask_by_optical_image(
    workspace: Workspace, optical_image_urls: Handles, text_prompt: Text
) -> Any:
    """Mask the named objects in optical images."""
    return _each(_masks, workspace, [*map(workspace.optical, optical_image_urls)], text_prompt)


def get_road_mask_by_optical_image(workspace: Workspace, optical_image_urls: Handles) -> Any:
    """Mask the roads in optical images."""
    return get_object_mask_by_optical_image(workspace, optical_image_urls, "road")


def get_building_mask_by_optical_image(workspace: Workspace, optical_image_urls: Handles) -> Any:
    """Mask the buildings in optical images."""
    return get_object_mask_by_optical_image(workspace, optical_image_urls, "building")


def labelled(site: Site, view: SceneWindow) -> Cover:
    if not site.labels:
        raise ToolError("this archive has no labels to detect objects with.")
    raster, names = site.labels
    codes = on_grid(raster, site.grid(view.scene))[view.box.slices]
    classes, places = tuple(dict.fromkeys(names.values())), np.full(codes.shape, -1)
    for code, name in names.items():
        places[codes == code] = classes.index(name)
    return Cover(classes, places, np.ones(codes.shape))


def _each(
    report: Callable[[Workspace, SceneWindow, Cover, str], Found],
    workspace: Workspace,
    views: list[SceneWindow],
    prompt: str,
) -> Found | list[Found]:
    found = []
    for view in views:
        detector = labelled if view.scene.is_radar else workspace.detector or labelled
        found.append(report(workspace, view, detector(workspace.site, view), prompt))
    return found if len(found) > 1 else found[0]


def _boxes(workspace: Workspace, view: SceneWindow, cover: Cover, prompt: str) -> Found:
    boxes = []
    for name, pixels in _named(cover, prompt).items():
        objects, _ = ndimage.label(pixels, TOUCHING)
        for number, (rows, columns) in enumerate(ndimage.find_objects(objects), 1):
            scores = cover.scores[rows, columns][objects[rows, columns] == number]
            corners = columns.start, rows.start, columns.stop, rows.stop
            score = round(float(scores.mean()), 2)
            boxes.append((scores.size, {"label": name, "bbox": corners, "score": score}))
    largest = sorted(boxes, key=lambda pair: -pair[0])[:MOST_BOXES]
    return {
        "image": workspace.facts(view),
        "count": len(boxes),
        "detections": [b for _, b in largest],
    }


def _masks(workspace: Workspace, view: SceneWindow, cover: Cover, prompt: str) -> Found:
    masks = [
        {
            "label": name,
            "mask_url": workspace.name_mask(f"mask_{name}", PixelSelection(view, pixels)),
            "mask_count": ndimage.label(pixels, TOUCHING)[1],
            "pixels": int(pixels.sum()),
        }
        for name, pixels in _named(cover, prompt).items()
    ]
    return {"image": workspace.facts(view), "masks": masks}


def _named(cover: Cover, prompt: str) -> dict[str, np.ndarray]:
    """The classes whose words are all in the prompt; or else those that hold all of its words."""
    asked = _words(prompt)
    named = [name for name in cover.classes if _words(name) and _words(name) <= asked]
    named = named or [name for name in cover.classes if asked and asked <= _words(name)]
    if not named:
        raise ToolError(f"{quoted(prompt)} names none of the classes: {', '.join(cover.classes)}.")
    return {name: cover.places == cover.classes.index(name) for name in named}


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.casefold())}
