"""A tile's first request: which scenes there are, and how cloudy each is at the point.

A tile's second request: every layer, as one image.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cache
from typing import Any

import ee

from earthadapt.sources.earth_engine import settings
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, Assets
from earthadapt.sources.earth_engine.tile_files import TileRequest
from earthadapt.sources.release.settings import MODALITIES
from earthadapt.tiles.geography import from_degrees, utm_crs

Scene = dict[str, Any]
MARGIN_METRES = 200
CLOUDY_FROM_PERCENT = 10
LARGEST_SHARE = 0.1  # of the disc, under cloud or without data
IN_DOUBT_BELOW = 2 * LARGEST_SHARE
MOST_SCENES = 1600  # each has three of the 5,000 bands that a stack may have
# A pixel counts once for each band, so the default of 10 million allows 15 scenes at 512 pixels.
MAX_PIXELS = 1e10
ARGUMENT = "_MAPPING_VAR_0_0"  # as the client names that of a function with none inside
TIME, INDEX = "system:time_start", "system:index"
SHARES = CLOUDS, CLOUDLESS, SURVEY_NO_DATA = "MSK_CLDPRB", "probability", "SCL"


def answers(ask: Callable[[ee.ComputedObject], Any], request: TileRequest) -> dict[str, Any]:
    """Ask the question, and give each optical scene its `shares`."""
    found, own = ask(_question(request)), utm_crs(request.lon, request.lat)
    _note_shares(found["optical"], found.pop("shares"))
    # A scene of the next zone was resampled. Where that could matter, its own pixels decide.
    in_doubt = {
        scene["projection"]["crs"]
        for scene in found["optical"]
        if 0 < max(share or 0 for share in scene["shares"].values()) < IN_DOUBT_BELOW
    }
    for crs in sorted(in_doubt - {own}):
        scenes = [scene for scene in found["optical"] if scene["projection"]["crs"] == crs]
        _note_shares(scenes, ask(_shares(request, crs)))
    return found


def _note_shares(scenes: Iterable[Scene], shares: dict[str, float | None]) -> None:
    for scene in scenes:
        scene["shares"] = {name: shares.get(f"{scene['index']}_{name}") for name in SHARES}


def _question(request: TileRequest) -> ee.Dictionary:
    assets, year = request.source.assets, request.source.year
    point, square = ee.Geometry.Point(request.lon, request.lat), surroundings(request)
    climate = scenes_of(assets.climate, (date(year - 1, 1, 1), date(year + 1, 1, 1)))
    regions = ee.FeatureCollection(assets.ecoregions).filterBounds(point).limit(1)
    radar = _covering(scenes_of(assets.sentinel1, *request.windows), square)
    return ee.Dictionary(
        {
            "optical": _optical_scenes(request).toList(MOST_SCENES).map(_optical_facts()),
            "shares": _shares(request, utm_crs(request.lon, request.lat)),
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
    return min(
        passed, key=lambda s: (s["shares"][SURVEY_NO_DATA], s["time"], s["index"]), default=None
    )


def nearest_in_time(scenes: Iterable[Scene], orbit: str, time: float) -> Scene | None:
    on_orbit = (scene for scene in scenes if scene["orbit"] == orbit.upper())
    return min(
        on_orbit, key=lambda scene: (abs(scene["time"] - time), scene["index"]), default=None
    )


@cache  # building expressions is much of a tile's work here
def scenes_of(asset: str, *windows: settings.Window) -> ee.ImageCollection:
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
    scenes = scenes_of(
        request.source.assets.dynamic_world, settings.whole_year(request.source.year)
    )
    return scenes.filterBounds(surroundings(request))


def _covering(scenes: ee.ImageCollection, area: ee.Geometry) -> ee.ImageCollection:
    return scenes.filterBounds(area).filter(ee.Filter.contains(leftField=".geo", rightValue=area))


def _optical_scenes(request: TileRequest) -> ee.ImageCollection:
    scenes = scenes_of(request.source.assets.sentinel2, *request.windows)
    return _covering(scenes, _disc(request, MARGIN_METRES)).limit(MOST_SCENES)


def _disc(request: TileRequest, margin: int = 0) -> ee.Geometry:
    radius = request.source.tile_size * PIXEL_METRES / 2
    return ee.Geometry.Point(request.lon, request.lat).buffer(radius + margin)


def _shares(request: TileRequest, crs: str) -> ee.Dictionary:
    """Each scene's SHARES, as `<index>_<name>`. A reduction for each scene would be refused."""
    clouds = scenes_of(request.source.assets.cloud_probability, *request.windows)
    clouds = clouds.filterBounds(ee.Geometry.Point(request.lon, request.lat))

    def screens(scene: ee.Image) -> ee.Image:
        # Where a cloud layer is absent or masked, the sky is unknown, which is never clear.
        linked = scene.linkCollection(clouds, [CLOUDLESS])
        chance = linked.addBands(ee.Image.constant(100).rename(CLOUDS)).select([CLOUDS, CLOUDLESS])
        cloudy = chance.unmask(100, False).gte(CLOUDY_FROM_PERCENT)
        return cloudy.addBands(scene.select(SURVEY_NO_DATA).unmask(0, False).eq(0))

    # With the constant, there is a band to reduce even if there is no scene.
    stack = ee.Image.constant(0).addBands(_optical_scenes(request).map(screens).toBands())
    return stack.reduceRegion(
        ee.Reducer.mean(), _disc(request), crs=crs, scale=PIXEL_METRES, maxPixels=MAX_PIXELS
    )


@cache
def _optical_facts() -> ee.CustomFunction:
    def describe(element: ee.ComputedObject) -> ee.Dictionary:
        scene = ee.Image(element)
        projection = scene.select("B4").projection()
        return ee.Dictionary(
            {"index": scene.get(INDEX), "time": scene.get(TIME), "projection": projection}
        )

    return _function(describe)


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


# Replies have no mask, and would give masked pixels as 0, which is water or sea level.
NO_DATA = -9999
ELEVATION_FILL, CANOPY_FILL = -9999, 255
ORBITS, POLARISATIONS = ("ascending", "descending"), ("VV", "VH", "HH", "HV")
CLIMATE_BANDS = [
    "total_precipitation_sum",
    "temperature_2m",
    "temperature_2m_max",
    "temperature_2m_min",
]
CLASS = "class"


class Part:
    def __init__(self, modality: str, bands: list[str], image: ee.Image) -> None:
        self.modality, self.names = modality, [f"{modality}_{band}" for band in bands]
        # Without False, pixels beyond a scene's footprint would stay masked.
        self.image = image.toFloat().unmask(NO_DATA, False)


def parts_of(request: TileRequest, found: dict[str, Any], scene: Scene) -> list[Part]:
    """List the layers that the survey found. An empty collection would fail the whole request."""
    assets, day = request.source.assets, settings.day_of(scene["time"])
    bands = list(MODALITIES["Sentinel2"].bands)
    optical = ee.Image(f"{assets.sentinel2}/{scene['index']}").select(bands)
    cover = getattr(assets, f"worldcover_{request.source.worldcover_year}")
    parts = [
        Part("Sentinel2", bands, _smooth(optical)),
        *_radar(assets, found["radar"], scene["time"]),
        *static_parts(assets),
        _worldcover(cover),
        *_climate(assets, settings.month_start(day), tuple(found["climate_months"])),
    ]
    if found["land_cover_scenes"]:
        labels = dynamic_world(request).select("label")
        parts.append(Part("DynamicWorld", [CLASS], labels.mode()))
    return parts


def stacked(parts: list[Part]) -> ee.Image:
    names = [name for part in parts for name in part.names]
    return ee.Image.cat([part.image for part in parts]).rename(names)


@cache
def static_parts(assets: Assets) -> list[Part]:
    elevation = _without_fill(assets.elevation, ELEVATION_FILL)
    height, spread = (
        _without_fill(asset, CANOPY_FILL)
        for asset in (assets.canopy_height, assets.canopy_height_std)
    )
    return [
        Part("ASTER_GDEM", ["elevation"], _smooth(elevation)),
        Part("ASTER_GDEM", ["slope"], _smooth(ee.Terrain.slope(elevation))),
        Part("ETH_GCH", ["height"], _smooth(height)),
        Part("ETH_GCH", ["height_std"], _smooth(spread)),
    ]


@cache
def _worldcover(asset: str) -> Part:
    return Part(
        "ESA_WorldCover", [CLASS], ee.Image(ee.ImageCollection(asset).first()).select("Map")
    )


def _smooth(image: ee.Image) -> ee.Image:
    return image.resample("bilinear")


def _without_fill(asset: str, fill: int) -> ee.Image:
    image = ee.Image(asset).select([0])
    return image.updateMask(image.neq(fill))


def _radar(assets: Assets, scenes: list[Scene], time: float) -> Iterator[Part]:
    for orbit in ORBITS:
        scene = nearest_in_time(scenes, orbit, time)
        present = [band for band in POLARISATIONS if scene and band in scene["bands"]]
        if scene and present:
            image = ee.Image(f"{assets.sentinel1}/{scene['index']}").select(present)
            yield Part("Sentinel1", [f"{orbit}_{band}" for band in present], _smooth(image))


@cache
def _climate(assets: Assets, day: date, times: tuple[float, ...]) -> list[Part]:
    available, rain, warmth = (
        {settings.month_start(settings.day_of(time)) for time in times},
        [],
        [],
    )
    periods = {
        "previous_month": settings.months_up_to(settings.month_start(day, -1), 1),
        "month": settings.months_up_to(day, 1),
        "year": settings.months_up_to(day, 12),
    }
    for period, (start, end) in periods.items():
        # A total over fewer months would pass for a dry year.
        if sum(start <= month < end for month in available) < (12 if period == "year" else 1):
            continue
        months = scenes_of(assets.climate, (start, end)).select(CLIMATE_BANDS)
        rain.append((period, months.sum().select("total_precipitation_sum")))
        warmth += [
            (f"{period}_max", months.max().select("temperature_2m_max")),
            (f"{period}_mean", months.mean().select("temperature_2m")),
            (f"{period}_min", months.min().select("temperature_2m_min")),
        ]
    return [
        Part(name, [band for band, _ in found], ee.Image.cat([image for _, image in found]))
        for name, found in (("precipitation", rain), ("temperature", warmth))
        if found
    ]
