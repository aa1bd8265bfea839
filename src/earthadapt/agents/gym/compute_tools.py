"""Arithmetic by walking a syntax tree. All is in floats, so no step can take long.

Geometry and arithmetic.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from math import atan2, pi
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from earthadapt.agents.archives.archive import Raster
from earthadapt.agents.gym.trajectories import decoded
from earthadapt.agents.gym.workspace import (
    Corners,
    Number,
    Pixels,
    PixelSelection,
    SceneGrid,
    ToolError,
    Workspace,
    on_grid,
)

LONGEST_EXPRESSION = 500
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


def calculated(expression: str) -> float:
    if len(expression) > LONGEST_EXPRESSION:
        raise ToolError(f"an expression has at most {LONGEST_EXPRESSION} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip().replace("^", "**"), mode="eval")
        if math.isfinite(value := _value(tree.body)):
            return value
        raise OverflowError
    except ZeroDivisionError:
        raise ToolError("division by zero.") from None
    except OverflowError:
        raise ToolError("the result is too large.") from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ToolError(
            f"that has no value. Use numbers, + - * / // % ^, and {', '.join(FUNCTIONS)}."
        ) from None


def _value(node: Any) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op=sign) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(node.operand))
        case ast.BinOp(op=sign) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(node.left), _value(node.right))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
            listed = (a.elts if isinstance(a, ast.List | ast.Tuple) else [a] for a in node.args)
            return FUNCTIONS[name](*(_value(each) for items in listed for each in items))
    raise ValueError("not arithmetic")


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
