"""Held-out regions, and the tiles that touch them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.affinity
import shapely.geometry

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import lies_on_the_earth, transformer
from earthadapt.tiles.polygons import in_degrees
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import TileStore

Layers = dict[str, Any]  # GeoDataFrames, by name


class NoPolygon(UserError):
    pass


def read_continents(path: Path) -> dict[str, shapely.Geometry]:
    features = json.loads(path.read_bytes())["features"]
    return {f["properties"]["continent"]: shapely.geometry.shape(f["geometry"]) for f in features}


def read_region(
    path: Path,
    setting: str = "splits.hold_out",
    crs: str | None = None,
    encoding: str | None = None,
    choose: Callable[[Layers], Layers] = lambda layers: layers,
) -> shapely.Geometry:
    """Return the polygons of all a file's layers, in degrees. `crs` overrides the file's own."""
    pieces = []
    for layer in choose(_layers_of(path, encoding)).values():
        shapes = layer.geometry.dropna().to_numpy()
        if not (shapely.get_dimensions(shapes) == 2).any():
            continue
        could_be_degrees = (np.abs(shapely.total_bounds(shapes)) <= [360.01, 90.01] * 2).all()
        own = crs or (layer.crs.to_wkt() if layer.crs else WGS84 if could_be_degrees else "")
        remedy = "Give it with --crs" if setting == "boundary" else "Save the file with its CRS"
        if not (own and lies_on_the_earth(own)):
            raise UserError(f"{path}: {setting}: it has no CRS that lies on the Earth. {remedy}.")
        try:
            pieces.append(in_degrees(shapes, own))
        except ValueError as error:
            raise UserError(f"{path}: {setting}: {error}. Is that its CRS? {remedy}.") from error
    region = shapely.union_all(pieces)
    if not region.area:
        raise NoPolygon(f"{path}: {setting}: the file holds no polygon.")
    return region


def outline_of(file: Path, continent: str | None, setting: str) -> shapely.Geometry:
    return read_continents(file)[continent] if continent else read_region(file, setting)


def _layers_of(path: Path, encoding: str | None) -> Layers:
    import geopandas  # slow to import, and continents do without it

    from earthadapt.tiles import vector_files

    layers: Layers = {}
    with vector_files.main_files(path) as files:
        for file in files:
            with vector_files.reading_vectors(file):
                if file.suffix.lower() in vector_files.PARQUET:
                    layers[file.stem] = geopandas.read_parquet(file)
                    continue
                for name in geopandas.list_layers(file)["name"]:
                    title = f"{file}: {name}" if name in layers else name
                    layers[title] = vector_files.read_layer(file, name, encoding)
    return {name: each for name, each in layers.items() if isinstance(each, geopandas.GeoDataFrame)}


def footprints(store: TileStore) -> np.ndarray:
    """Each tile's bounding box in WGS 84. One across the date line reaches past 180."""
    crs_of_tile, transforms = store.grids()
    boxes = []
    for crs, (width, _, left, _, height, top) in zip(crs_of_tile, transforms, strict=True):
        right, bottom = left + width * store.tile_size, top + height * store.tile_size
        west, south, east, north = transformer(crs).transform_bounds(left, bottom, right, top)
        boxes.append(shapely.box(west, south, east + 360 * (east < west), north))
    return np.array(boxes)


def touching(boxes: np.ndarray, region: shapely.Geometry) -> np.ndarray:
    found = np.zeros(len(boxes), dtype=bool)
    for turn in (-360, 0, 360):
        copy = shapely.affinity.translate(region, turn)
        shapely.prepare(copy)
        found |= shapely.intersects(copy, boxes)
    return found


def sides(
    boxes: np.ndarray, file: Path, continent: str | None, setting: str
) -> tuple[np.ndarray, np.ndarray]:
    """Which tiles are in the region, and which outside. Some on a boundary are neither."""
    if continent is None:
        inside = touching(boxes, read_region(file, setting))
        return inside, ~inside
    continents = read_continents(file)
    inside = touching(boxes, continents.pop(continent))
    on_another = touching(boxes, shapely.union_all(list(continents.values())))
    return inside & ~on_another, ~inside
