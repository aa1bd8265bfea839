"""Polygons of regions and of tiles in WGS 84, and which of them intersect.

A region may come in any CRS, cross the date line or surround a pole. It is cut at the date line,
whereas a tile that crosses it reaches past 180°. The splits use this module to hold regions out,
and to keep training tiles from overlapping test tiles.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike
from pyproj import CRS
from shapely.affinity import translate

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import CONTINENT_OUTLINES, COUNTRY_OUTLINES
from earthadapt.tiles import geography
from earthadapt.tiles.geography import transformer, unwrap_longitude
from earthadapt.tiles.settings import CONTINENTS, COUNTRY_SEPARATOR, WGS84
from earthadapt.tiles.store import TileStore

SEGMENTS_PER_SIDE = 2000  # a straight edge bends in another CRS, so it is cut into pieces first
MAX_DATE_LINE_SPAN = 60  # degrees; a larger box is taken to go around the world
MAX_OFFSHORE_DEGREES = 0.5  # a tile at sea belongs to the nearest country within this distance
# A tile's corners and mid-edges, as shares of its side. The inset keeps abutting tiles apart.
INSET = 1e-4
OUTLINE_X = np.array([INSET, 0.5, 1 - INSET, 1 - INSET, 1 - INSET, 0.5, INSET, INSET])
OUTLINE_Y = np.roll(OUTLINE_X, 2)
Layers = dict[str, Any]  # GeoDataFrames, by name


class NoPolygonError(UserError):
    """A vector file holds no polygon."""


def read_continents(path: Path) -> dict[str, shapely.Geometry]:
    features = json.loads(path.read_bytes())["features"]
    return {f["properties"]["continent"]: shapely.geometry.shape(f["geometry"]) for f in features}


def _read_countries() -> dict[str, shapely.Geometry]:
    features = json.loads(COUNTRY_OUTLINES.read_bytes())["features"]
    return {f["properties"]["country"]: shapely.geometry.shape(f["geometry"]) for f in features}


def read_region(
    path: Path,
    setting: str = "splits.hold_out",
    crs: str | None = None,
    encoding: str | None = None,
    choose: Callable[[Layers], Layers] = lambda layers: layers,
) -> shapely.Geometry:
    """Return the union of a vector file's polygons, in WGS 84.

    `setting` is named in errors, `crs` overrides the file's own, and `choose` selects layers.
    """
    layers = choose(_read_layers(path, encoding)).values()
    pieces = (_layer_to_wgs84(layer, path, setting, crs) for layer in layers)
    region = shapely.union_all([shape for shapes in pieces for shape in shapes])
    if not region.area:
        raise NoPolygonError(f"{path}: {setting}: the file holds no polygon.")
    return region


def read_polygons(path: Path, setting: str, limit: int) -> tuple[Any, np.ndarray]:
    """Return the columns of a vector file's polygons as a DataFrame, and their shapes in WGS 84."""
    layers = _read_layers(path, None)
    polygons = {
        n: layer[shapely.area(layer.geometry.to_numpy()) > 0] for n, layer in layers.items()
    }
    names = [name for name, layer in polygons.items() if len(layer)]
    if len(names) != 1:
        found = f"polygons in the layers {', '.join(names)}. Save one" if names else "no polygon"
        raise UserError(f"{path}: {setting}: the file holds {found}.")
    layer = polygons[names[0]]
    if len(layer) > limit:
        raise UserError(f"{path}: it has {len(layer):,} polygons, and the limit is {limit:,}.")
    shapes = _layer_to_wgs84(layer, path, setting, None)
    return layer.drop(columns=layer.geometry.name), np.array(shapes)


def _layer_to_wgs84(
    layer: Any, path: Path, setting: str, crs: str | None
) -> list[shapely.Geometry]:
    """Return each of a layer's polygonal shapes in WGS 84."""
    remedy = "Give it with --crs" if setting == "boundary" else "Save the file with its CRS"
    shapes = layer.geometry.dropna().to_numpy()
    if not len(shapes := shapes[shapely.get_dimensions(shapes) == 2]):
        return []
    could_be_degrees = (np.abs(shapely.total_bounds(shapes)) <= [360.01, 90.01] * 2).all()
    layer_crs = crs or (layer.crs.to_wkt() if layer.crs else WGS84 if could_be_degrees else "")
    if not (layer_crs and geography.is_earth_crs(layer_crs)):
        raise UserError(f"{path}: {setting}: it has no CRS that lies on the Earth. {remedy}.")
    try:
        return [_polygons_to_wgs84(shape, layer_crs) for shape in shapes]
    except ValueError as error:
        raise UserError(f"{path}: {setting}: {error}. Is that its CRS? {remedy}.") from error


def read_outline(region: str | Path, setting: str) -> shapely.Geometry:
    """Return the outline of a continent, of some countries, or of the polygons in a file."""
    if isinstance(region, Path):
        return read_region(region, setting)
    if region in CONTINENTS:
        return read_continents(CONTINENT_OUTLINES)[region]
    countries = _read_countries()
    return shapely.union_all([countries[name] for name in region.split(COUNTRY_SEPARATOR)])


def tile_boxes(store: TileStore) -> np.ndarray:
    """Return each tile's bounding box in WGS 84."""
    boxes = []
    for crs, (width, _, left, _, height, top) in zip(*store.grids(), strict=True):
        right, bottom = left + width * store.tile_size, top + height * store.tile_size
        west, south, east, north = transformer(crs).transform_bounds(left, bottom, right, top)
        boxes.append(shapely.box(west, south, east + 360 if east < west else east, north))
    return np.array(boxes)


def tile_outlines(store: TileStore) -> np.ndarray:
    """Return each tile's outline in WGS 84, or None if it has no CRS."""
    return outlines_from_grids(*store.grids(), store.tile_size)


def outlines_from_grids(systems: ArrayLike, transforms: np.ndarray, size: int) -> np.ndarray:
    """Return each tile's outline in WGS 84, from its CRS and its affine transform (tiles, 6).

    A tile without a CRS gets None, which overlaps nothing.
    """
    crs_of_tile = np.array(systems, dtype=object)
    placed = crs_of_tile != ""
    x = transforms[:, [2]] + transforms[:, [0]] * size * OUTLINE_X
    y = transforms[:, [5]] + transforms[:, [4]] * size * OUTLINE_Y
    for crs in set(crs_of_tile[placed]):
        in_crs = crs_of_tile == crs
        x[in_crs], y[in_crs] = transformer(crs).transform(x[in_crs], y[in_crs])
    lon = unwrap_longitude(x[placed], geography.wrap_longitude(x[placed, :1]))
    shapes = np.full(len(placed), None)
    shapes[placed] = shapely.polygons(np.stack([lon, y[placed]], axis=2))
    return shapes


def locate(boxes: np.ndarray, region: str | Path, setting: str) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the boxes inside and outside a region, which is given as for `read_outline`.

    A box that also touches another continent, or another country, is neither.
    """
    if isinstance(region, Path):
        inside = intersects_region(boxes, read_region(region, setting))
        return inside, ~inside
    if region in CONTINENTS:
        continents = read_continents(CONTINENT_OUTLINES)
        inside = intersects_region(boxes, continents.pop(region))
        on_another = intersects_region(boxes, shapely.union_all(list(continents.values())))
    else:
        box, country = _countries_of(boxes)
        is_named = np.isin(country, region.split(COUNTRY_SEPARATOR))
        inside = np.isin(np.arange(len(boxes)), box[is_named])
        on_another = np.isin(np.arange(len(boxes)), box[~is_named])
    return inside & ~on_another, ~inside


def _countries_of(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of a box's index and a country: all that it touches, or else the nearest."""
    countries = _read_countries()
    parts, owner = shapely.get_parts(list(countries.values()), return_index=True)
    west = shapely.transform(parts, lambda xy: np.add(xy, (-360, 0)))
    east = shapely.transform(parts, lambda xy: np.add(xy, (360, 0)))
    land = np.concatenate([parts, west, east])
    # Land is the query, so that each outline is prepared once for all its boxes.
    part, box = shapely.STRtree(boxes).query(land, "intersects")
    at_sea = np.setdiff1d(np.arange(len(boxes)), box)
    near, coast = shapely.STRtree(land).query_nearest(boxes[at_sea], MAX_OFFSHORE_DEGREES)
    names = np.tile(np.array(list(countries))[owner], 3)
    return np.concatenate([box, at_sea[near]]), names[np.concatenate([part, coast])]


def intersects_region(boxes: np.ndarray, region: shapely.Geometry) -> np.ndarray:
    """Return whether each box intersects the region, on either side of the date line."""
    intersects = np.zeros(len(boxes), dtype=bool)
    for offset in (-360, 0, 360):
        copy = translate(region, offset)
        shapely.prepare(copy)
        intersects |= shapely.intersects(copy, boxes)
    return intersects


def overlaps_any(shapes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of `shapes` overlaps any of `others`, also across the date line."""
    near_date_line = others[np.abs(shapely.bounds(others)[:, ::2]).max(axis=1, initial=0) > 90]
    west = shapely.transform(near_date_line, lambda xy: np.add(xy, (-360, 0)))
    east = shapely.transform(near_date_line, lambda xy: np.add(xy, (360, 0)))
    tree = shapely.STRtree(np.concatenate([others, west, east]))
    overlaps = np.zeros(len(shapes), dtype=bool)
    # One hit for each shape is enough. All pairs would be quadratic where plots are crowded.
    overlaps[tree.query_nearest(shapes, max_distance=1e-12, all_matches=False)[0]] = True
    return overlaps


def _read_layers(path: Path, encoding: str | None) -> Layers:
    """Return those layers of a file or an archive that have geometries."""
    from geopandas import GeoDataFrame, list_layers, read_parquet  # slow; continents need none

    from earthadapt.tiles import vector_files

    layers: Layers = {}
    with vector_files.open_main_files(path) as files:
        for file in files:
            with vector_files.translate_ogr_errors(file):
                if file.suffix.lower() in vector_files.PARQUET:
                    layers[file.stem] = read_parquet(file)
                    continue
                for name in list_layers(file)["name"]:
                    title = f"{file}: {name}" if name in layers else name
                    layers[title] = vector_files.read_layer(file, name, encoding)
    return {name: table for name, table in layers.items() if isinstance(table, GeoDataFrame)}


def _polygons_to_wgs84(shapes: np.ndarray, crs: str) -> shapely.Geometry:
    """Return the union of the polygons among `shapes`, in WGS 84, or raise a ValueError."""
    parts = shapely.get_parts(shapely.get_parts(shapes))  # a collection may hold multipolygons
    polygons = parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]
    pieces = []
    for polygon in polygons[~shapely.is_empty(polygons)]:
        outer, *holes = (_ring_to_wgs84(ring, crs) for ring in shapely.get_rings(polygon))
        pieces.append(outer.difference(shapely.union_all(holes)) if holes else outer)
    return shapely.union_all(pieces)


def _ring_to_wgs84(ring: shapely.LinearRing, crs: str) -> shapely.Geometry:
    """Return the area that a ring encloses, in WGS 84 and cut at the date line."""
    x, y = shapely.get_coordinates(ring).T
    if geography.is_geographic(crs):
        x = _unwrap_date_line(x, y)
    lon, lat = x, y
    if not geography.is_same_crs(crs, WGS84):
        max_length = max(np.ptp(x), np.ptp(y)) / SEGMENTS_PER_SIDE or 1
        x, y = shapely.get_coordinates(shapely.linestrings(x, y).segmentize(max_length)).T
        lon, lat = transformer(crs).transform(x, y)
        lon = np.unwrap(lon, period=360) if np.isfinite(lon).all() else lon
    if not (np.isfinite(lon).all() and np.abs(lat).max() <= 90.01 and np.abs(lon).max() <= 720):
        raise ValueError(f"some of its corners have no place in {CRS(crs).name}")
    if abs(lon[-1] - lon[0]) > 180:  # the ring goes once around a pole, so close it there
        pole = np.copysign(90, np.trapezoid(lat, lon) / (lon[-1] - lon[0]))  # the nearer one
        if not geography.is_geographic(crs):
            other_pole = geography.transformer_from_wgs84(crs).transform(0, -pole)
            pole = -pole if shapely.contains_xy(shapely.Polygon(ring), *other_pole) else pole
        lon, lat = np.append(lon, [lon[-1], lon[0]]), np.append(lat, [pole, pole])
    return _cut_at_date_line(shapely.make_valid(shapely.Polygon(np.column_stack([lon, lat]))))


def _unwrap_date_line(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return a ring's longitudes, so that an edge such as 179 to -179 goes the short way.

    An edge of a polygon that is drawn along the rim of the world map stays as it is.
    """
    steps = np.abs(np.diff(lon))
    on_rim = np.isclose(np.abs(lon), 180) | np.isclose(lon, 360) | np.isclose(lon, 0)
    follows_rim = ((steps < 1e-6) & (np.diff(lat) != 0) & on_rim[1:]).any()
    is_tall_box = len(lon) <= 5 and np.ptp(lat) >= MAX_DATE_LINE_SPAN
    crosses = (steps > 360 - MAX_DATE_LINE_SPAN) & (np.abs(lat[1:]) < 90)
    crosses &= ~((steps > 360 - 1e-6) & follows_rim) & (not is_tall_box)
    corrections = np.where(crosses, unwrap_longitude(np.diff(lon), 0) - np.diff(lon), 0)
    return lon + np.append(0, np.cumsum(corrections))


def _cut_at_date_line(shape: shapely.Geometry) -> shapely.Geometry:
    west, _, east, _ = shape.bounds
    if west >= -180 and east <= 180:
        return shape
    copies = [translate(shape, offset) for offset in range(-720, 721, 360)]
    return shapely.union_all(shapely.intersection(copies, shapely.box(-180, -91, 180, 91)))
