"""EO-Gym's tools for geometry and arithmetic.

A tool's signature and docstring are its schema and description, and so part of the agent's prompt.
The calculator walks a syntax tree instead of calling `eval`, and uses floats, so no step is slow.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from earthadapt.agents.archives.archive import Raster
from earthadapt.agents.gym.trajectories import parse_json
from earthadapt.agents.gym.workspace import (
    Corners,
    Number,
    Output,
    Pixels,
    PixelSelection,
    SceneGrid,
    ToolError,
    Workspace,
    warp_to_grid,
)

COMPASS = ("east", "northeast", "north", "northwest", "west", "southwest", "south", "southeast")
MAX_RECORDS = 100
MAX_EXPRESSION_LENGTH = 500
CONSTANTS = {"pi": math.pi, "e": math.e}
OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., float]] = {
    **{n: getattr(math, n) for n in ("sqrt", "sin", "cos", "tan", "atan", "atan2", "log", "exp")},
    "abs": abs,
    "round": lambda value, digits=0: round(value, int(digits)),
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": lambda *values: math.fsum(values),
}


class BoxRecord(BaseModel):
    """A box with the size of its image."""

    bbox: Corners
    image_width: Pixels
    image_height: Pixels
    image_url: str = ""


# EO-Gym's schema asks for each record as JSON text.
JsonBoxRecord = Annotated[BoxRecord, BeforeValidator(parse_json)]


def get_bbox_geospatial_relationship(
    workspace: Workspace, loc_a: list[Number], loc_b: list[Number]
) -> Output:
    """Where b lies as seen from a. Each is [x, y] or a box; north is up."""
    (xa, ya), (xb, yb) = _centre(loc_a), _centre(loc_b)
    dx, dy = xb - xa, yb - ya
    direction = COMPASS[round(math.atan2(-dy, dx) / (math.pi / 4)) % 8] if dx or dy else "same"
    return {"direction": direction, "dx": round(dx, 4), "dy": round(dy, 4)}


def _centre(location: list[float]) -> tuple[float, float]:
    if len(location) not in (2, 4):
        raise ToolError("a location is [x, y] or [x0, y0, x1, y1].")
    return (location[0] + location[-2]) / 2, (location[1] + location[-1]) / 2


def get_mask_geospatial_relationship(workspace: Workspace, mask_a: str, mask_b: str) -> Output:
    """How two masks overlap on the ground."""
    masks = workspace.mask(mask_a), workspace.mask(mask_b)
    grid = workspace.site.grid(masks[0].window.scene)
    a, b = (_warp_mask(workspace, mask, grid) for mask in masks)
    intersection, union = int((a & b).sum()), int((a | b).sum())
    totals = {"iou": union, "coverage_a": int(a.sum()), "coverage_b": int(b.sum())}
    shares = {name: round(intersection / max(total, 1), 4) for name, total in totals.items()}
    return {"intersection": intersection, "union": union, **shares}


def _warp_mask(workspace: Workspace, mask: PixelSelection, grid: SceneGrid) -> np.ndarray:
    source = workspace.site.grid(mask.window.scene)
    values = np.zeros(source.shape, np.float32)
    values[mask.window.box.slices] = mask.values
    return warp_to_grid(Raster(values, source.crs, source.transform), grid) == 1


def normalize_bounding_boxes(
    workspace: Workspace,
    records: Annotated[list[JsonBoxRecord], Field(min_length=1, max_length=MAX_RECORDS)],
) -> list[Output]:
    """Divide boxes by the largest width and height among their images."""
    size = max(box.image_width for box in records), max(box.image_height for box in records)
    return [
        box.model_dump(exclude_unset=True)
        | {"normalized_bbox": np.divide(box.bbox, (*size, *size)).round(4).tolist()}
        for box in records
    ]


def basic_calculator(workspace: Workspace, expression: str) -> Output:
    """Work out an arithmetic expression."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ToolError(f"an expression has at most {MAX_EXPRESSION_LENGTH} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip().replace("^", "**"), mode="eval")
        if math.isfinite(result := _evaluate(tree.body)):
            return {"result": result}
        raise OverflowError
    except ZeroDivisionError:
        raise ToolError("division by zero.") from None
    except OverflowError:
        raise ToolError("the result is too large.") from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        allowed = f"numbers, + - * / // % ^, and {', '.join(FUNCTIONS)}"
        raise ToolError(f"that has no value. Use {allowed}.") from None


def _evaluate(node: Any) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op=op) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_evaluate(node.operand))
        case ast.BinOp(op=op) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_evaluate(node.left), _evaluate(node.right))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
            # Lists are flattened, so that max([1, 2]) is max(1, 2).
            lists = (a.elts if isinstance(a, ast.List | ast.Tuple) else [a] for a in node.args)
            return FUNCTIONS[name](*(_evaluate(item) for items in lists for item in items))
    raise ValueError("not arithmetic")
