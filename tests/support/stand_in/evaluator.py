"""From a request's expression graph to its answer."""

import io
import json
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import shapely.geometry

from tests.support.stand_in.algorithms import ALGORITHMS, Collection, Element
from tests.support.stand_in.rasters import EvaluationError, Grid

MAX_BYTES, MAX_BANDS = 48 << 20, 1024
MAX_REDUCTIONS = 20  # in one request. The service does not publish its limit.
# The service's own signatures, as the client's package ships them.
SIGNATURES = Path(find_spec("ee").origin).parent / "tests" / "algorithms.json"


@cache
def _arguments():
    listed = json.loads(SIGNATURES.read_bytes())["algorithms"]
    return {
        signature["name"].rpartition("/")[2]: signature.get("arguments", []) for signature in listed
    }


def not_found(kind, asset):
    return f"{kind} asset '{asset}' not found (does not exist or caller does not have access)."


def evaluate(expression, assets):
    def load(kind, asset):
        folder, _, index = asset.rpartition("/")
        members = assets.get(folder, ()) if kind == "Image" else ()
        found = assets.get(
            asset, next((e for e in members if e.get("system:index") == index), None)
        )
        if found is None:
            raise EvaluationError(f"{kind}.load: {not_found(kind, asset)}")
        if isinstance(found, Element) != (kind == "Image"):
            raise EvaluationError(f"{kind}.load: Asset '{asset}' is not an {kind}.")
        return found if kind == "Image" else Collection(found)

    known = ALGORITHMS | {
        "Image.load": lambda id: load("Image", id),
        "ImageCollection.load": lambda id: load("ImageCollection", id),
        "Collection.loadTable": lambda tableId: load("Collection", tableId),
    }

    reductions = count(1)

    def reduce_region(**arguments):
        if next(reductions) > MAX_REDUCTIONS:
            raise EvaluationError("Too many concurrent aggregations.")
        return ALGORITHMS["Image.reduceRegion"](**arguments)

    known["Image.reduceRegion"] = reduce_region

    def reference(name, scope):
        if name not in scope:
            scope[name] = value(expression["values"][name], scope)
        return scope[name]

    def call(invocation, scope):
        name, given = invocation["functionName"], invocation.get("arguments", {})
        if name not in known:
            raise EvaluationError(f"Unknown algorithm: {name}.")
        declared = {
            argument["argumentName"]: argument.get("optional") for argument in _arguments()[name]
        }
        required = {argument for argument, optional in declared.items() if not optional}
        if not required <= set(given) <= set(declared):
            raise EvaluationError(f"{name} takes {list(declared)}, not {list(given)}.")
        return known[name](**{argument: value(node, scope) for argument, node in given.items()})

    def value(node, scope):
        ((kind, content),) = node.items()
        match kind:
            case "constantValue":
                return content
            case "valueReference":
                return reference(content, scope)
            case "argumentReference":
                return scope[content]
            case "arrayValue":
                return [value(item, scope) for item in content["values"]]
            case "dictionaryValue":
                return {key: value(item, scope) for key, item in content["values"].items()}
            case "functionInvocationValue":
                return call(content, scope)
            case "functionDefinitionValue":
                (argument,) = content["argumentNames"]
                outer = {key: bound for key, bound in scope.items() if key.startswith("_MAPPING")}
                return lambda given: reference(content["body"], outer | {argument: given})
        raise EvaluationError(f"Unknown kind of node: {kind}.")

    return reference(expression["result"], {})


def as_json(value):
    if isinstance(value, Collection):  # within another value, the service leaves its features out
        return {"type": "FeatureCollection"}
    if isinstance(value, Grid):
        transform = [value.step, 0, value.left, 0, -value.step, value.top]
        return {"type": "Projection", "crs": value.crs, "transform": [*map(float, transform)]}
    if isinstance(value, Element):
        shape = shapely.geometry.mapping(value.geometry)
        return {"type": "Feature", "geometry": shape, "properties": value.properties}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list) else value


def pixels(request, assets):
    image, asked = evaluate(request["expression"], assets), request["grid"]
    affine, size = asked["affineTransform"], asked["dimensions"]
    if request["fileFormat"] != "NPY" or affine["scaleX"] != -affine["scaleY"]:
        raise EvaluationError("The stand-in serves NPY, with square pixels and north up.")
    corner = affine["translateX"], affine["translateY"]
    grid = Grid(asked["crsCode"], *corner, affine["scaleX"], size["height"], size["width"])
    bands = ALGORITHMS["Image.select"](image, request["bandIds"]).bands
    needed = sum(np.dtype(band.dtype).itemsize + 1 for band in bands) * grid.height * grid.width
    if needed > MAX_BYTES or len(bands) > MAX_BANDS:
        raise EvaluationError(f"Total request size ({needed} bytes) must be at most {MAX_BYTES}.")
    table = np.zeros((grid.height, grid.width), [(band.name, band.dtype) for band in bands])
    for band in bands:
        table[band.name] = np.nan_to_num(band.read(grid))  # the format has no mask
    body = io.BytesIO()
    np.save(body, table)
    return body.getvalue()
