"""Held-out regions, and the tiles that touch them."""

import json
from pathlib import Path

import numpy as np
import shapely
import shapely.affinity
import shapely.geometry

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import transformer
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import TileStore


def read_continents(path: Path) -> dict[str, shapely.Geometry]:
    features = json.loads(path.read_bytes())["features"]
    return {f["properties"]["continent"]: shapely.geometry.shape(f["geometry"]) for f in features}


def read_polygons(path: Path, setting: str = "splits.hold_out") -> shapely.Geometry:
    import geopandas  # slow to import, and continents do without it

    try:
        table = geopandas.read_file(path)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{path}: {setting}: not a readable vector file ({error})") from error
    if (
        not isinstance(table, geopandas.GeoDataFrame)
        or not (shapely.area(table.geometry) > 0).any()
    ):
        raise UserError(f"{path}: {setting}: the file holds no polygon.")
    if table.crs is None:
        raise UserError(f"{path}: {setting}: the file has no CRS. Save it with one.")
    return shapely.union_all(table.geometry.dropna().to_crs(WGS84).make_valid().to_numpy())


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
        inside = touching(boxes, read_polygons(file, setting))
        return inside, ~inside
    continents = read_continents(file)
    inside = touching(boxes, continents.pop(continent))
    on_another = touching(boxes, shapely.union_all(list(continents.values())))
    return inside & ~on_another, ~inside
