"""The Earth Engine expressions behind one tile, which `fetching` evaluates.

The first request is the survey: which scenes exist, and how cloudy each is at the point. The
second stacks the bands of all modalities into one image. A study's extra layers take one each.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cache
from typing import Any

import ee
import numpy as np

from earthadapt.sources.earth_engine import settings
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, Assets, CatalogueLayer
from earthadapt.sources.earth_engine.tile_files import PixelGrid, TileRequest
from earthadapt.sources.release.settings import MODALITIES
from earthadapt.tiles.geography import transformer_from_wgs84, utm_crs

Scene = dict[str, Any]  # the properties of one scene, as the survey lists them
Survey = dict[str, Any]  # the answer to `_survey_query`

MARGIN_METRES = 200
CLOUDY_FROM_PERCENT = 10
MAX_FAILING_SHARE = 0.1  # of the tile's inner disc that may be cloudy, or lack data
RECHECK_BELOW_SHARE = 2 * MAX_FAILING_SHARE
MAX_SCENES = 1600  # each has three of the 5,000 bands that a stack may have
# A pixel counts once for each band, so the default of 10 million allows 15 scenes at 512 pixels.
MAX_PIXELS = 1e10
ARGUMENT = "_MAPPING_VAR_0_0"  # the client's own name for the argument of an unnested function
TIME, INDEX = "system:time_start", "system:index"
# The bands that screen a scene: Sen2Cor's and s2cloudless's cloud probability, and no data.
SEN2COR, CLOUDLESS, SCENE_CLASS = "MSK_CLDPRB", "probability", "SCL"
SCREENS = (SEN2COR, CLOUDLESS, SCENE_CLASS)

# Replies have no mask, and would give masked pixels as 0, which is water or sea level.
NO_DATA = -9999
ELEVATION_FILL, CANOPY_FILL = -9999, 255
ORBITS = ("ascending", "descending")
POLARISATIONS = ("VV", "VH", "HH", "HV")
PRECIPITATION, TEMPERATURE = "total_precipitation_sum", "temperature_2m"
CLIMATE_BANDS = [PRECIPITATION, TEMPERATURE, f"{TEMPERATURE}_max", f"{TEMPERATURE}_min"]
CLASS_BAND = "class"


def survey_scenes(service: Service, request: TileRequest) -> Survey:
    """Return the tile's survey. An optical scene's `shares` are those that fail each screen."""

    def attach_shares(scenes: Iterable[Scene], shares: dict[str, float | None]) -> None:
        for scene in scenes:
            scene["shares"] = {name: shares.get(f"{scene['index']}_{name}") for name in SCREENS}

    survey = service.compute(_survey_query(request))
    attach_shares(survey["optical"], survey.pop("shares"))
    # A scene of the next UTM zone was resampled. Near the limit, its own pixels decide.
    crs_to_recheck = {
        scene["projection"]["crs"]
        for scene in survey["optical"]
        if 0 < max(share or 0 for share in scene["shares"].values()) < RECHECK_BELOW_SHARE
    }
    for crs in sorted(crs_to_recheck - {utm_crs(request.lon, request.lat)}):
        scenes = [scene for scene in survey["optical"] if scene["projection"]["crs"] == crs]
        attach_shares(scenes, service.compute(_shares_query(request, crs)))
    return survey


def clearest_scene(scenes: Iterable[Scene]) -> Scene | None:
    """Among the scenes that pass every screen, return the fullest, and of those the earliest."""

    def passes(share: float | None) -> bool:
        return share is not None and share < MAX_FAILING_SHARE

    clear = [scene for scene in scenes if all(map(passes, scene["shares"].values()))]
    return min(clear, key=lambda s: (s["shares"][SCENE_CLASS], s["time"], s["index"]), default=None)


def _survey_query(request: TileRequest) -> ee.Dictionary:
    assets, year = request.source.assets, request.source.year
    point = ee.Geometry.Point(request.lon, request.lat)
    climate = _collection(assets.climate, (date(year - 1, 1, 1), date(year + 1, 1, 1)))
    regions = ee.FeatureCollection(assets.ecoregions).filterBounds(point).limit(1)
    radar = _covering(_collection(assets.sentinel1, *request.windows), _padded_square(request))
    radar = radar.filter(ee.Filter.eq("instrumentMode", "IW"))
    return ee.Dictionary(
        {
            "optical": _optical_scenes(request).toList(MAX_SCENES).map(_mapper(_describe_optical)),
            "shares": _shares_query(request, utm_crs(request.lon, request.lat)),
            "radar": radar.toList(MAX_SCENES).map(_mapper(_describe_radar)),
            "land_cover_scenes": _dynamic_world_scenes(request).size(),
            "climate_months": climate.aggregate_array(TIME),
            "biomes": regions.aggregate_array("BIOME_NAME"),
            "ecoregions": regions.aggregate_array("ECO_NAME"),
        }
    )


def _shares_query(request: TileRequest, crs: str) -> ee.Dictionary:
    """Return the share of the disc that fails each screen in each scene, by `<index>_<screen>`.

    All scenes are stacked into one reduction, because one for each scene would be refused.
    """
    clouds = _collection(request.source.assets.cloud_probability, *request.windows)
    clouds = clouds.filterBounds(ee.Geometry.Point(request.lon, request.lat))

    def failing_pixels(scene: ee.Image) -> ee.Image:
        # Where a cloud layer is absent or masked, the pixel counts as cloudy.
        linked = scene.linkCollection(clouds, [CLOUDLESS])
        linked = linked.addBands(ee.Image.constant(100).rename(SEN2COR))
        cloudy = linked.select([SEN2COR, CLOUDLESS]).unmask(100, False).gte(CLOUDY_FROM_PERCENT)
        return cloudy.addBands(scene.select(SCENE_CLASS).unmask(0, False).eq(0))

    # With the constant, there is a band to reduce even if there is no scene.
    stack = ee.Image.constant(0).addBands(_optical_scenes(request).map(failing_pixels).toBands())
    return stack.reduceRegion(
        ee.Reducer.mean(), _disc(request), crs=crs, scale=PIXEL_METRES, maxPixels=MAX_PIXELS
    )


def _describe_optical(scene: ee.Image) -> dict[str, Any]:
    return {"projection": scene.select("B4").projection()}


def _describe_radar(scene: ee.Image) -> dict[str, Any]:
    return {"orbit": scene.get("orbitProperties_pass"), "bands": scene.bandNames()}


@cache
def _mapper(describe: Callable[[ee.Image], dict[str, Any]]) -> ee.CustomFunction:
    """Return a function for `ee.List.map` that gives a scene's index, time and description."""

    def body(element: ee.ComputedObject) -> ee.Dictionary:
        scene = ee.Image(element)
        return ee.Dictionary({"index": scene.get(INDEX), "time": scene.get(TIME)} | describe(scene))

    # Given the argument's name, the client builds the body only once.
    signature = {"name": "", "returns": "Object", "args": [{"name": ARGUMENT, "type": "Object"}]}
    return ee.CustomFunction(signature, body)


def _optical_scenes(request: TileRequest) -> ee.ImageCollection:
    scenes = _collection(request.source.assets.sentinel2, *request.windows)
    return _covering(scenes, _disc(request, MARGIN_METRES)).limit(MAX_SCENES)


def _dynamic_world_scenes(request: TileRequest) -> ee.ImageCollection:
    year = settings.whole_year(request.source.year)
    scenes = _collection(request.source.assets.dynamic_world, year)
    return scenes.filterBounds(_padded_square(request))


@cache  # building expressions takes much of a tile's CPU time
def _collection(asset: str, *windows: settings.Window) -> ee.ImageCollection:
    filters = [ee.Filter.date(str(start), str(end)) for start, end in windows]
    in_any_window = ee.Filter.Or(*filters) if len(filters) > 1 else filters[0]
    return ee.ImageCollection(asset).filter(in_any_window)


def _covering(scenes: ee.ImageCollection, area: ee.Geometry) -> ee.ImageCollection:
    return scenes.filterBounds(area).filter(ee.Filter.contains(leftField=".geo", rightValue=area))


def _padded_square(request: TileRequest) -> ee.Geometry:
    """Return the tile with a margin. It is in UTM, so that it stays small on the date line."""
    crs = utm_crs(request.lon, request.lat)
    x, y = map(round, transformer_from_wgs84(crs).transform(request.lon, request.lat))
    half = request.source.tile_size * PIXEL_METRES // 2 + MARGIN_METRES
    return ee.Geometry.Rectangle([x - half, y - half, x + half, y + half], crs, False)


def _disc(request: TileRequest, margin: int = 0) -> ee.Geometry:
    radius = request.source.tile_size * PIXEL_METRES / 2
    return ee.Geometry.Point(request.lon, request.lat).buffer(radius + margin)


class BandGroup:
    """Some bands of one modality, as a float32 image with NO_DATA where it is masked."""

    def __init__(self, modality: str, bands: list[str], image: ee.Image) -> None:
        self.modality = modality
        self.names = [f"{modality}_{band}" for band in bands]
        # Without False, pixels beyond a scene's footprint would stay masked.
        self.image = image.toFloat().unmask(NO_DATA, False)


def fetch_bands(
    service: Service, groups: list[BandGroup], grid: PixelGrid
) -> dict[str, np.ndarray]:
    """Stack the groups into one image, and return its (y, x) bands by `<modality>_<band>`."""
    names = [name for group in groups for name in group.names]
    image = ee.Image.cat([group.image for group in groups]).rename(names)
    return dict(zip(names, service.compute_pixels(image, names, grid), strict=True))


def band_groups(request: TileRequest, survey: Survey, scene: Scene) -> list[BandGroup]:
    """Return the bands that exist at a tile. An empty collection would fail the whole request."""
    assets = request.source.assets
    month = settings.month_start(settings.date_of(scene["time"]))
    bands = list(MODALITIES["Sentinel2"].bands)
    optical = ee.Image(f"{assets.sentinel2}/{scene['index']}").select(bands)
    groups = [
        BandGroup("Sentinel2", bands, optical.resample("bilinear")),
        *_radar_groups(assets, survey["radar"], scene["time"]),
        *terrain_and_canopy_groups(assets),
        _worldcover_group(getattr(assets, f"worldcover_{request.source.worldcover_year}")),
        *_climate_groups(assets, month, tuple(survey["climate_months"])),
    ]
    if survey["land_cover_scenes"]:
        labels = _dynamic_world_scenes(request).select("label")
        groups.append(BandGroup("DynamicWorld", [CLASS_BAND], labels.mode()))
    return groups


def _radar_groups(assets: Assets, scenes: list[Scene], time: float) -> Iterator[BandGroup]:
    """Yield the bands of the scene nearest to `time`, for each orbit direction that has one."""
    for orbit in ORBITS:
        on_orbit = [scene for scene in scenes if scene["orbit"] == orbit.upper()]
        nearest = min(on_orbit, key=lambda s: (abs(s["time"] - time), s["index"]), default=None)
        if nearest and (bands := [band for band in POLARISATIONS if band in nearest["bands"]]):
            image = ee.Image(f"{assets.sentinel1}/{nearest['index']}").select(bands)
            names = [f"{orbit}_{band}" for band in bands]
            yield BandGroup("Sentinel1", names, image.resample("bilinear"))


@cache
def terrain_and_canopy_groups(assets: Assets) -> list[BandGroup]:
    elevation = _mask_fill(assets.elevation, ELEVATION_FILL)
    height = _mask_fill(assets.canopy_height, CANOPY_FILL)
    height_std = _mask_fill(assets.canopy_height_std, CANOPY_FILL)
    return [
        BandGroup("ASTER_GDEM", ["elevation"], elevation.resample("bilinear")),
        BandGroup("ASTER_GDEM", ["slope"], ee.Terrain.slope(elevation).resample("bilinear")),
        BandGroup("ETH_GCH", ["height"], height.resample("bilinear")),
        BandGroup("ETH_GCH", ["height_std"], height_std.resample("bilinear")),
    ]


def _mask_fill(asset: str, fill: int) -> ee.Image:
    image = ee.Image(asset).select([0])
    return image.updateMask(image.neq(fill))


@cache
def _worldcover_group(asset: str) -> BandGroup:
    image = ee.Image(ee.ImageCollection(asset).first()).select("Map")
    return BandGroup("ESA_WorldCover", [CLASS_BAND], image)


@cache
def _climate_groups(assets: Assets, month: date, times: tuple[float, ...]) -> list[BandGroup]:
    """Return the climate up to `month`. `times` are those of the monthly images that exist."""
    available = {settings.month_start(settings.date_of(time)) for time in times}
    precipitation, temperature = {}, {}
    for period, offset, length in (("previous_month", -1, 1), ("month", 0, 1), ("year", 0, 12)):
        start, end = settings.months_up_to(settings.month_start(month, offset), length)
        if sum(start <= first_day < end for first_day in available) < length:
            continue  # a total over fewer months would pass for a dry year
        images = _collection(assets.climate, (start, end)).select(CLIMATE_BANDS)
        precipitation[period] = images.sum().select(PRECIPITATION)
        temperature[f"{period}_max"] = images.max().select(f"{TEMPERATURE}_max")
        temperature[f"{period}_mean"] = images.mean().select(TEMPERATURE)
        temperature[f"{period}_min"] = images.min().select(f"{TEMPERATURE}_min")
    return [
        BandGroup(modality, list(bands), ee.Image.cat(list(bands.values())))
        for modality, bands in (("precipitation", precipitation), ("temperature", temperature))
        if bands
    ]


def extra_layer_image(layer: CatalogueLayer, year: int, grid: PixelGrid) -> ee.Image:
    """Return one of a study's extra layers around a tile, with NO_DATA where it is masked."""
    bands = list(layer.bands)
    if layer.reducer:
        side = grid.size * PIXEL_METRES
        corners = [grid.left, grid.top - side, grid.left + side, grid.top]
        window = layer.window(year)
        scenes = _collection(layer.asset, window) if window else ee.ImageCollection(layer.asset)
        scenes = scenes.filterBounds(ee.Geometry.Rectangle(corners, grid.crs, False)).select(bands)
        # A composite of no scene has no bands. These masked ones then take their names.
        zero = ee.Image.constant(0)
        masked = ee.Image.cat([zero.updateMask(zero)] * len(bands)).rename(bands)
        image = getattr(scenes, layer.reducer)().addBands(masked)
    else:
        image = ee.Image(layer.asset)
    return image.select(bands).toFloat().unmask(NO_DATA, False)
