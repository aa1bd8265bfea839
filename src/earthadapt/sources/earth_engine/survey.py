"""A tile's first request: which scenes there are, and how cloudy each is at the point."""

from collections.abc import Callable, Iterable
from datetime import date
from functools import cache
from typing import Any

import ee

from earthadapt.sources.earth_engine import dates
from earthadapt.sources.earth_engine.settings import PIXEL_METRES
from earthadapt.sources.earth_engine.tile_files import TileRequest
from earthadapt.tiles.geography import from_degrees, utm_crs

Scene = dict[str, Any]
MARGIN_METRES = 200
CLOUDY_FROM_PERCENT = 10
LARGEST_SHARE = 0.1  # of the disc, under cloud or without data
MOST_SCENES = 5000
ARGUMENT = "_MAPPING_VAR_0_0"  # as the client names that of a function with none inside
TIME, INDEX = "system:time_start", "system:index"
SHARES = CLOUDS, CLOUDLESS, NO_DATA = "MSK_CLDPRB", "probability", "SCL"


def question(request: TileRequest) -> ee.Dictionary:
    assets, year = request.source.assets, request.source.year
    point, square = ee.Geometry.Point(request.lon, request.lat), surroundings(request)
    climate = scenes_of(assets.climate, (date(year - 1, 1, 1), date(year + 1, 1, 1)))
    regions = ee.FeatureCollection(assets.ecoregions).filterBounds(point).limit(1)
    radar = _covering(scenes_of(assets.sentinel1, *request.windows), square)
    return ee.Dictionary(
        {
            "optical": _optical_scenes(request, point),
            "radar": radar.filter(ee.Filter.eq("instrumentMode", "IW"))
            .toList(MOST_SCENES)
            .map(_radar_facts()),
            "land_cover_scenes": dynamic_world(request).size(),
            "climate_months": climate.aggregate_array(TIME),
            "biomes": regions.aggregate_array("BIOME_NAME"),
            "ecoregions": regions.aggregate_array("ECO_NAME"),
        }
    )


def clearest(scenes: Iterable[Scene]) -> Scene | None:
    """Among those that pass every screen, the one with the most data, and of equals the first."""
    passed = (
        scene
        for scene in scenes
        if all(scene["shares"].get(name) is not None for name in SHARES)
        and max(scene["shares"].values()) < LARGEST_SHARE
    )
    return min(passed, key=lambda s: (s["shares"][NO_DATA], s["time"], s["index"]), default=None)


def nearest_in_time(scenes: Iterable[Scene], orbit: str, time: float) -> Scene | None:
    on_orbit = (scene for scene in scenes if scene["orbit"] == orbit.upper())
    return min(
        on_orbit, key=lambda scene: (abs(scene["time"] - time), scene["index"]), default=None
    )


@cache  # building expressions is much of a tile's work here
def scenes_of(asset: str, *windows: dates.Window) -> ee.ImageCollection:
    filters = [ee.Filter.date(str(start), str(end)) for start, end in windows]
    return ee.ImageCollection(asset).filter(
        ee.Filter.Or(*filters) if len(filters) > 1 else filters[0]
    )


def surroundings(request: TileRequest) -> ee.Geometry:
    """The tile and a margin. In metres, so that it stays small on the date line."""
    crs = utm_crs(request.lon, request.lat)
    x, y = (round(value) for value in from_degrees(crs).transform(request.lon, request.lat))
    half = request.source.tile_size * PIXEL_METRES // 2 + MARGIN_METRES
    return ee.Geometry.Rectangle([x - half, y - half, x + half, y + half], crs, False)


def dynamic_world(request: TileRequest) -> ee.ImageCollection:
    scenes = scenes_of(request.source.assets.dynamic_world, dates.whole_year(request.source.year))
    return scenes.filterBounds(surroundings(request))


def _covering(scenes: ee.ImageCollection, area: ee.Geometry) -> ee.ImageCollection:
    return scenes.filterBounds(area).filter(ee.Filter.contains(leftField=".geo", rightValue=area))


def _optical_scenes(request: TileRequest, point: ee.Geometry) -> ee.List:
    assets, radius = request.source.assets, request.source.tile_size * PIXEL_METRES / 2
    clouds = scenes_of(assets.cloud_probability, *request.windows).filterBounds(point)
    disc = point.buffer(radius)

    def describe(element: ee.ComputedObject) -> ee.Dictionary:
        scene = ee.Image(element)
        projection = scene.select("B4").projection()
        # Where a cloud layer is absent or masked, the sky is unknown, which is never clear.
        linked = scene.linkCollection(clouds, [CLOUDLESS])
        chance = linked.addBands(ee.Image.constant(100).rename(CLOUDS)).select([CLOUDS, CLOUDLESS])
        cloudy = chance.unmask(100, False).gte(CLOUDY_FROM_PERCENT)
        empty = scene.select(NO_DATA).unmask(0, False).eq(0)
        shares = cloudy.addBands(empty).reduceRegion(
            ee.Reducer.mean(), disc, crs=projection, scale=PIXEL_METRES
        )
        return ee.Dictionary(
            {
                "index": scene.get(INDEX),
                "time": scene.get(TIME),
                "projection": projection,
                "shares": shares,
            }
        )

    scenes = scenes_of(assets.sentinel2, *request.windows)
    scenes = _covering(scenes, point.buffer(radius + MARGIN_METRES))
    return scenes.toList(MOST_SCENES).map(_function(describe))


@cache
def _radar_facts() -> ee.CustomFunction:
    def describe(element: ee.ComputedObject) -> ee.Dictionary:
        scene = ee.Image(element)
        return ee.Dictionary(
            {
                "index": scene.get(INDEX),
                "time": scene.get(TIME),
                "orbit": scene.get("orbitProperties_pass"),
                "bands": scene.bandNames(),
            }
        )

    return _function(describe)


def _function(body: Callable[[Any], Any]) -> ee.CustomFunction:
    """Wrap `body` with a fixed argument name, which spares the client building it once more."""
    signature = {"name": "", "returns": "Object", "args": [{"name": ARGUMENT, "type": "Object"}]}
    return ee.CustomFunction(signature, body)
