"""Geometry and arithmetic."""

from math import atan2, pi
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from earthadapt.agents.archives.archive import Raster
from earthadapt.agents.gym.calculator import calculated
from earthadapt.agents.gym.site import SceneGrid, ToolError, on_grid
from earthadapt.agents.gym.tools.arguments import Corners, Number, Pixels
from earthadapt.agents.gym.trajectories import decoded
from earthadapt.agents.gym.workspace import PixelSelection, Workspace

COMPASS = ("east", "northeast", "north", "northwest", "west", "southwest", "south", "southeast")
MOST_RECORDS = 100


class BoxRecord(BaseModel):
    bbox: Corners
    image_width: Pixels
    image_height: Pixels
    image_url: str = ""


# EO-Gym's schema asks for each record as JSON text.
GivenRecord = Annotated[
    BoxRecord, BeforeValidator(lambda r: decoded(r) if isinstance(r, str) else r)
]


def get_bbox_geospatial_relationship(
    workspace: Workspace, loc_a: list[Number], loc_b: list[Number]
) -> dict[str, Any]:
    """Where b lies as seen from a. Each is [x, y] or a box; north is up."""
    (xa, ya), (xb, yb) = _centre(loc_a), _centre(loc_b)
    dx, dy = xb - xa, yb - ya
    direction = COMPASS[round(atan2(-dy, dx) / (pi / 4)) % 8] if dx or dy else "same"
    return {"direction": direction, "dx": round(dx, 4), "dy": round(dy, 4)}


def get_mask_geospatial_relationship(
    workspace: Workspace, mask_a: str, mask_b: str
) -> dict[str, Any]:
    """How two masks overlap on the ground."""
    first, second = workspace.mask(mask_a), workspace.mask(mask_b)
    a, b = (
        _placed(workspace, each, workspace.site.grid(first.view.scene)) for each in (first, second)
    )
    both, either = int((a & b).sum()), int((a | b).sum())
    wholes = {"iou": either, "coverage_a": int(a.sum()), "coverage_b": int(b.sum())}
    shares = {name: round(both / max(whole, 1), 4) for name, whole in wholes.items()}
    return {"intersection": both, "union": either, **shares}


def normalize_bounding_boxes(
    workspace: Workspace,
    records: Annotated[list[GivenRecord], Field(min_length=1, max_length=MOST_RECORDS)],
) -> list[dict[str, Any]]:
    """Divide boxes by the largest width and height among their images."""
    size = max(each.image_width for each in records), max(each.image_height for each in records)
    return [
        each.model_dump(exclude_unset=True)
        | {"normalized_bbox": np.divide(each.bbox, size * 2).round(4).tolist()}
        for each in records
    ]


def basic_calculator(workspace: Workspace, expression: str) -> dict[str, float]:
    """Work out an arithmetic expression."""
    return {"result": calculated(expression)}


def _centre(place: list[float]) -> tuple[float, float]:
    if len(place) not in (2, 4):
        raise ToolError("a location is [x, y] or [x0, y0, x1, y1].")
    return (place[0] + place[-2]) / 2, (place[1] + place[-1]) / 2


def _placed(workspace: Workspace, mask: PixelSelection, grid: SceneGrid) -> np.ndarray:
    own = workspace.site.grid(mask.view.scene)
    values = np.zeros(own.shape, np.float32)
    values[mask.view.box.slices] = mask.values
    return on_grid(Raster(values, own.crs, own.transform), grid) == 1
