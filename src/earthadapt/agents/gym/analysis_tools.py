"""EO-Gym's tools that measure an image: spectral indices, descriptions and object detection.

An object is a group of touching pixels of one class, in the labels or in a detector's prediction.
A tool's signature and docstring are its schema and description, and so part of the agent's prompt.
"""

import re
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from earthadapt.agents.gym.workspace import (
    MISSIONS,
    Cover,
    Handles,
    Output,
    PixelSelection,
    SceneWindow,
    Site,
    Text,
    ToolError,
    Workspace,
    quoted,
    render,
    warp_to_grid,
)

# Each index is (a - b) / (a + b) of two bands.
INDICES = {
    "ndvi": ("nir", "red"),
    "ndwi": ("green", "nir"),
    "ndbi": ("swir1", "nir"),
    "ndsi": ("green", "swir1"),
}
# The index of each theme, and the threshold above which a pixel is masked.
THEMES = {"vegetation": ("ndvi", 0.3), "water": ("ndwi", 0.2), "urban": ("ndbi", 0.1)}
LANDSAT_WATER = 0.3
MAX_BOXES = 50
EIGHT_NEIGHBOURS = np.ones((3, 3))
NO_DESCRIBER_NOTE = "No vision model is set, so these are measured means of the whole image."
Theme = Literal["vegetation", "water", "urban"]


def compute_ndvi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Output:
    """Statistics of NDVI (vegetation)."""
    return _index_statistics(workspace, multispectral_image_path, "ndvi")


def compute_ndwi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Output:
    """Statistics of NDWI (water)."""
    return _index_statistics(workspace, multispectral_image_path, "ndwi")


def compute_ndbi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Output:
    """Statistics of NDBI (built-up land)."""
    return _index_statistics(workspace, multispectral_image_path, "ndbi")


def compute_ndsi_by_multispectral(workspace: Workspace, multispectral_image_path: str) -> Output:
    """Statistics of NDSI (snow)."""
    return _index_statistics(workspace, multispectral_image_path, "ndsi")


def compute_vegetation_mask_by_multispectral(
    workspace: Workspace, multispectral_image_path: str, sensor: str
) -> Output:
    """Mask vegetation, by NDVI."""
    return _theme_mask(workspace, multispectral_image_path, sensor, "vegetation")


def compute_water_mask_by_multispectral(
    workspace: Workspace, multispectral_image_path: str, sensor: str
) -> Output:
    """Mask water, by NDWI."""
    return _theme_mask(workspace, multispectral_image_path, sensor, "water")


def compute_urban_mask_by_multispectral(
    workspace: Workspace, multispectral_image_path: str, sensor: str
) -> Output:
    """Mask built-up land, by NDBI."""
    return _theme_mask(workspace, multispectral_image_path, sensor, "urban")


def theme_index_lookup(workspace: Workspace, theme: Theme, sensor: str) -> Output:
    """The index, bands and threshold that suit a theme."""
    index, threshold = _index_and_threshold(theme, workspace.site.optical_sensors(sensor)[0])
    a, b = INDICES[index]
    expression = f"({a} - {b}) / ({a} + {b})"
    return {"index": index, "expression": expression, "bands": [a, b], "threshold": threshold}


def _statistics(values: np.ndarray) -> Output:
    valid = values[np.isfinite(values)].astype(float)
    if not valid.size:
        raise ToolError("no pixel of this image has data.")
    summary = {"mean": valid.mean(), "std": valid.std(), "min": valid.min(), "max": valid.max()}
    return {name: round(float(x), 4) for name, x in summary.items()} | {"pixels": valid.size}


def _index_statistics(workspace: Workspace, handle: str, index: str) -> Output:
    return {"index": index} | _statistics(_index(workspace.site, workspace.optical(handle), index))


def _index(site: Site, window: SceneWindow, index: str) -> np.ndarray:
    """Return the values of an index. A scene may hold the index itself as a band."""
    if index in window.scene.bands:
        return site.band(window, index)
    a, b = (site.band(window, band) for band in INDICES[index])
    with np.errstate(divide="ignore", invalid="ignore"):
        return (a - b) / (a + b)


def _index_and_threshold(theme: str, sensor: str) -> tuple[str, float]:
    index, threshold = THEMES[theme]
    return index, LANDSAT_WATER if theme == "water" and MISSIONS["ls"].match(sensor) else threshold


def _theme_mask(workspace: Workspace, handle: str, sensor: str, theme: str) -> Output:
    window = workspace.optical(handle)
    if window.scene.sensor not in workspace.site.optical_sensors(sensor):
        raise ToolError(f"the sensor of {handle} is {window.scene.sensor}.")
    index, threshold = _index_and_threshold(theme, window.scene.sensor)
    values = _index(workspace.site, window, index)
    valid_pixels = _statistics(values)["pixels"]
    mask = np.isfinite(values) & (values > threshold)
    return {
        "mask_path": workspace.register_mask(f"{index}_mask", PixelSelection(window, mask)),
        "pixels": int(mask.sum()),
        "share": round(float(mask.sum() / valid_pixels), 4),
    }


def analyze_optical_scene(
    workspace: Workspace, optical_image_path: str, prompt_text: Text
) -> Output:
    """Ask what kind of scene an image shows."""
    return _describe(workspace, optical_image_path, f"This is a satellite image. {prompt_text}")


def describe_optical_object(
    workspace: Workspace, optical_image_path: str, object_name: Text
) -> Output:
    """Describe the look of an object in an image."""
    prompt = f"Describe the colour, shape and size of the {object_name} in this satellite image."
    return _describe(workspace, optical_image_path, prompt)


def _describe(workspace: Workspace, handle: str, prompt: str) -> Output:
    window = workspace.window(handle)
    if workspace.describer:
        return {"description": workspace.describer(render(workspace.site, window), prompt)}
    bands = {band: workspace.site.band(window, band) for band in window.scene.bands}
    means = {band: _statistics(x)["mean"] for band, x in bands.items() if np.isfinite(x).any()}
    return {"note": NO_DESCRIBER_NOTE, "band_means": means}


def get_object_bbox_by_optical_image(
    workspace: Workspace, optical_image_urls: Handles, text_prompt: Text
) -> Any:
    """Find the named objects in optical images, as boxes [x0, y0, x1, y1] in pixels."""
    windows = [workspace.optical(handle) for handle in optical_image_urls]
    return _unwrap_single([_boxes(workspace, window, text_prompt) for window in windows])


def get_object_bbox_by_sar_image(
    workspace: Workspace, sar_image_urls: Handles, text_prompt: Text
) -> Any:
    """Find the named objects in SAR images, as boxes."""
    windows = [workspace.radar(handle) for handle in sar_image_urls]
    return _unwrap_single([_boxes(workspace, window, text_prompt) for window in windows])


def get_object_bbox_by_optical_sar_image(
    workspace: Workspace, optical_image_path: str, sar_image_path: str, text_prompt: Text
) -> Output:
    """Find the named objects in a pair of images, as boxes in the optical one."""
    window = workspace.optical(optical_image_path)
    workspace.radar(sar_image_path)  # only checked, because a pair is detected from the labels
    return _boxes(workspace, window, text_prompt, from_labels=True)


def get_object_mask_by_optical_image(
    workspace: Workspace, optical_image_urls: Handles, text_prompt: Text
) -> Any:
    """Mask the named objects in optical images."""
    windows = [workspace.optical(handle) for handle in optical_image_urls]
    return _unwrap_single([_masks(workspace, window, text_prompt) for window in windows])


def get_road_mask_by_optical_image(workspace: Workspace, optical_image_urls: Handles) -> Any:
    """Mask the roads in optical images."""
    return get_object_mask_by_optical_image(workspace, optical_image_urls, "road")


def get_building_mask_by_optical_image(workspace: Workspace, optical_image_urls: Handles) -> Any:
    """Mask the buildings in optical images."""
    return get_object_mask_by_optical_image(workspace, optical_image_urls, "building")


def _unwrap_single(outputs: list[Output]) -> Output | list[Output]:
    return outputs if len(outputs) > 1 else outputs[0]


def _boxes(
    workspace: Workspace, window: SceneWindow, prompt: str, from_labels: bool = False
) -> Output:
    cover = _detect(workspace, window, from_labels)
    boxes = []  # each with its object's number of pixels
    for name, pixels in _class_masks(cover, prompt).items():
        objects, _ = ndimage.label(pixels, EIGHT_NEIGHBOURS)
        for number, (rows, columns) in enumerate(ndimage.find_objects(objects), 1):
            scores = cover.scores[rows, columns][objects[rows, columns] == number]
            corners = columns.start, rows.start, columns.stop, rows.stop
            score = round(float(scores.mean()), 2)
            boxes.append((scores.size, {"label": name, "bbox": corners, "score": score}))
    largest = [box for _, box in sorted(boxes, key=lambda pair: -pair[0])[:MAX_BOXES]]
    return {"image": workspace.metadata(window), "count": len(boxes), "detections": largest}


def _masks(workspace: Workspace, window: SceneWindow, prompt: str) -> Output:
    masks = [
        {
            "label": name,
            "mask_url": workspace.register_mask(f"mask_{name}", PixelSelection(window, pixels)),
            "mask_count": ndimage.label(pixels, EIGHT_NEIGHBOURS)[1],
            "pixels": int(pixels.sum()),
        }
        for name, pixels in _class_masks(_detect(workspace, window), prompt).items()
    ]
    return {"image": workspace.metadata(window), "masks": masks}


def _detect(workspace: Workspace, window: SceneWindow, from_labels: bool = False) -> Cover:
    """Return a window's land cover: the detector's for an optical image, or else the labels'."""
    site = workspace.site
    if workspace.detector and not (from_labels or window.scene.is_radar):
        return workspace.detector(site, window)
    if not site.labels:
        raise ToolError("this archive has no labels to detect objects with.")
    raster, names = site.labels
    codes = warp_to_grid(raster, site.grid(window.scene))[window.box.slices]
    classes = tuple(dict.fromkeys(names.values()))
    class_indices = np.full(codes.shape, -1)
    for code, name in names.items():
        class_indices[codes == code] = classes.index(name)
    return Cover(classes, class_indices, np.ones(codes.shape))


def _class_masks(cover: Cover, prompt: str) -> dict[str, np.ndarray]:
    """Mask each class whose words are all in the prompt, or else each that has all its words."""
    words = _words(prompt)
    names = [name for name in cover.classes if _words(name) and _words(name) <= words]
    names = names or [name for name in cover.classes if words and words <= _words(name)]
    if not names:
        raise ToolError(f"{quoted(prompt)} names none of the classes: {', '.join(cover.classes)}.")
    return {name: cover.class_indices == cover.classes.index(name) for name in names}


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.casefold())}
