"""Objects are connected pixels of one class: in the labels, or in a detector's prediction."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from earthadapt.agents.gym.site import SceneWindow, Site, ToolError, on_grid
from earthadapt.agents.gym.tools.arguments import Handles, Text
from earthadapt.agents.gym.workspace import Cover, PixelSelection, Workspace, quoted

MOST_BOXES = 50
TOUCHING = np.ones((3, 3))
Found = dict[str, Any]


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
