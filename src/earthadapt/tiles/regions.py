"""Polygons from any CRS into WGS 84, across the date line and around the poles.

Held-out regions, and the tiles that touch them.

Which tiles share ground.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.affinity
import shapely.geometry
from numpy.typing import ArrayLike
from pyproj import CRS

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import (
    from_degrees,
    is_geographic,
    is_same,
    lies_on_the_earth,
    near,
    transformer,
    wrapped,
)
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import TileStore

EDGES_A_SIDE = 2000  # a straight edge bends in another CRS, so it is cut into pieces first
LARGEST_ACROSS_THE_DATE_LINE = 60  # degrees; a larger box is taken to go around the world


def in_degrees(shapes: np.ndarray, crs: str) -> shapely.Geometry:
    """Return the polygons as one shape, cut at the date line, or raise a ValueError."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    polygons = parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]
    pieces = []
    for polygon in polygons[~shapely.is_empty(polygons)]:
        outer, *holes = (_enclosed_by(ring, crs) for ring in shapely.get_rings(polygon))
        pieces.append(outer.difference(shapely.union_all(holes)) if holes else outer)
    return shapely.union_all(pieces)


def _enclosed_by(ring: shapely.LinearRing, crs: str) -> shapely.Geometry:
    x, y = shapely.get_coordinates(ring).T
    if is_geographic(crs):
        x = _over_the_date_line(x, y)
    lon, lat = x, y
    if not is_same(crs, WGS84):
        longest = max(np.ptp(x), np.ptp(y)) / EDGES_A_SIDE or 1
        x, y = shapely.get_coordinates(shapely.linestrings(x, y).segmentize(longest)).T
        lon, lat = transformer(crs).transform(x, y)
        lon = np.unwrap(lon, period=360) if np.isfinite(lon).all() else lon
    if not (np.isfinite(lon).all() and np.abs(lat).max() <= 90.01 and np.abs(lon).max() <= 720):
        raise ValueError(f"some of its corners have no place in {CRS(crs).name}")
    if abs(lon[-1] - lon[0]) > 180:  # it has gone once around a pole
        pole = np.copysign(90, np.trapezoid(lat, lon) / (lon[-1] - lon[0]))
        if not is_geographic(crs):
            inside = shapely.contains_xy(
                shapely.Polygon(ring), *from_degrees(crs).transform(0, -pole)
            )
            pole = -pole if inside else pole
        lon, lat = np.append(lon, [lon[-1], lon[0]]), np.append(lat, [pole, pole])
    return _cut_at_the_date_line(shapely.make_valid(shapely.Polygon(np.column_stack([lon, lat]))))


def _over_the_date_line(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Take an edge such as 179 to -179 the short way. One along the world's rim stays as it is."""
    steps = np.abs(np.diff(lon))
    on_the_rim = np.isclose(np.abs(lon), 180) | np.isclose(lon, 360) | np.isclose(lon, 0)
    follows_the_rim = ((steps < 1e-6) & (np.diff(lat) != 0) & on_the_rim[1:]).any()
    is_a_tall_box = len(lon) <= 5 and np.ptp(lat) >= LARGEST_ACROSS_THE_DATE_LINE
    crosses = (steps > 360 - LARGEST_ACROSS_THE_DATE_LINE) & (np.abs(lat[1:]) < 90)
    crosses &= ~((steps > 360 - 1e-6) & follows_the_rim) & (not is_a_tall_box)
    return lon + np.append(0, np.cumsum(np.where(crosses, near(np.diff(lon), 0) - np.diff(lon), 0)))


def _cut_at_the_date_line(shape: shapely.Geometry) -> shapely.Geometry:
    west, _, east, _ = shape.bounds
    if west >= -180 and east <= 180:
        return shape
    turned = (shapely.affinity.translate(shape, turn) for turn in range(-720, 721, 360))
    return shapely.union_all(
        [each.intersection(shapely.box(-180, -91, 180, 91)) for each in turned]
    )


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


# As shares of a tile. Tiles that only abut do not overlap.
_INSET = 1e-4
_ACROSS = np.array([_INSET, 0.5, 1 - _INSET, 1 - _INSET, 1 - _INSET, 0.5, _INSET, _INSET])
_DOWN = np.roll(_ACROSS, 2)


def outlines(store: TileStore) -> np.ndarray:
    return outlines_of(*store.grids(), store.tile_size)


def outlines_of(systems: ArrayLike, transforms: np.ndarray, size: int) -> np.ndarray:
    """Each tile's own outline in WGS 84. One across the date line reaches past 180.

    A tile without a CRS has None, which meets nothing.
    """
    crs_of_tile = np.array(systems, dtype=object)
    if not (placed := crs_of_tile != "").all():
        shapes = np.full(len(placed), None)
        shapes[placed] = outlines_of(crs_of_tile[placed], transforms[placed], size)
        return shapes
    x = transforms[:, [2]] + transforms[:, [0]] * size * _ACROSS
    y = transforms[:, [5]] + transforms[:, [4]] * size * _DOWN
    for crs in set(crs_of_tile):
        here = crs_of_tile == crs
        x[here], y[here] = transformer(crs).transform(x[here], y[here])
    return shapely.polygons(np.stack([near(x, wrapped(x[:, :1])), y], axis=2))


def meeting(shapes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of `shapes` overlaps any of `others`."""
    found = np.zeros(len(shapes), dtype=bool)
    far_out = others[np.abs(shapely.bounds(others)[:, ::2]).max(axis=1, initial=0) > 90]
    copies = (
        shapely.transform(far_out, lambda xy, t=turn: xy + np.array([t, 0])) for turn in (-360, 360)
    )
    tree = shapely.STRtree(np.concatenate([others, *copies]))
    # One hit a shape is enough. All pairs would be quadratic where plots are crowded.
    found[tree.query_nearest(shapes, max_distance=1e-12, all_matches=False)[0]] = True
    return found
