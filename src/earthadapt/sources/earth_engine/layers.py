"""A tile's second request: every layer, as one image."""

from collections.abc import Iterator
from datetime import date
from functools import cache
from typing import Any

import ee

from earthadapt.sources.earth_engine import dates, survey
from earthadapt.sources.earth_engine.settings import Assets
from earthadapt.sources.earth_engine.tile_files import TileRequest
from earthadapt.sources.release.settings import MODALITIES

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


def parts_of(request: TileRequest, found: dict[str, Any], scene: survey.Scene) -> list[Part]:
    """List the layers that the survey found. An empty collection would fail the whole request."""
    assets, day = request.source.assets, dates.day_of(scene["time"])
    bands = list(MODALITIES["Sentinel2"].bands)
    optical = ee.Image(f"{assets.sentinel2}/{scene['index']}").select(bands)
    cover = getattr(assets, f"worldcover_{request.source.worldcover_year}")
    parts = [
        Part("Sentinel2", bands, _smooth(optical)),
        *_radar(assets, found["radar"], scene["time"]),
        *static_parts(assets),
        _worldcover(cover),
        *_climate(assets, dates.month_start(day), tuple(found["climate_months"])),
    ]
    if found["land_cover_scenes"]:
        labels = survey.dynamic_world(request).select("label")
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


def _radar(assets: Assets, scenes: list[survey.Scene], time: float) -> Iterator[Part]:
    for orbit in ORBITS:
        scene = survey.nearest_in_time(scenes, orbit, time)
        present = [band for band in POLARISATIONS if scene and band in scene["bands"]]
        if scene and present:
            image = ee.Image(f"{assets.sentinel1}/{scene['index']}").select(present)
            yield Part("Sentinel1", [f"{orbit}_{band}" for band in present], _smooth(image))


@cache
def _climate(assets: Assets, day: date, times: tuple[float, ...]) -> list[Part]:
    available, rain, warmth = {dates.month_start(dates.day_of(time)) for time in times}, [], []
    periods = {
        "previous_month": dates.months_up_to(dates.month_start(day, -1), 1),
        "month": dates.months_up_to(day, 1),
        "year": dates.months_up_to(day, 12),
    }
    for period, (start, end) in periods.items():
        # A total over fewer months would pass for a dry year.
        if sum(start <= month < end for month in available) < (12 if period == "year" else 1):
            continue
        months = survey.scenes_of(assets.climate, (start, end)).select(CLIMATE_BANDS)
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
