"""Checks against the live service.

`check_access` runs before any job starts, and tests that the account can open the source's assets.
`LiveCheck` is `earthadapt check-earth-engine`, and tests what `layers` and `biomass` assume.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import ee
import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import FatalError
from earthadapt.sources.earth_engine import biomass, fetching, layers
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import NO_ASSET, RequestFailed, Service
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings, date_of
from earthadapt.sources.earth_engine.tile_files import PixelGrid, TileHeader, TileRequest
from earthadapt.sources.release.settings import MODALITIES
from earthadapt.tiles.geography import transformer_from_wgs84, utm_crs

# Hilly forest in Hesse, under GEDI's orbit; and the Wadden Sea, where land layers have no value.
LAND, SEA = (9.05, 50.25), (5.3, 53.25)
PLAUSIBLE_RANGES = {
    "Sentinel2": (0, 30_000),
    "Sentinel1": (-70, 40),
    "ASTER_GDEM": (-500, 9000),
    "ETH_GCH": (0, 100),
    "precipitation": (-0.01, 20),
    "temperature": (180, 340),
}
MAX_TABLES = 15
Verdict = tuple[bool, str]  # whether an assumption holds, and what was observed


class Finding(NamedTuple):
    """The outcome of testing one assumption."""

    holds: bool
    assumption: str
    observed: str


class LiveCheck:
    """Tests each assumption on one live tile. Nothing is cached on disk."""

    def __init__(self, service: Service, request: TileRequest) -> None:
        self._service = service
        self._request = request
        self._assets = request.source.assets

    def findings(self) -> Iterator[Finding]:
        """Run the checks one by one. A failed request fails only its own check."""
        checks: dict[str, Callable[[], Verdict]] = {
            "a tile has all 12 modalities": self._check_modalities,
            "its values are in the expected units": self._check_units,
            "masked pixels arrive as no data, also beyond a scene": self._check_masks,
            "both cloud layers are found, and clear pixels are not masked": self._check_clouds,
            "slope is in degrees, and agrees with elevation": self._check_slope,
            "elevation and canopy are single images, whose fill is masked": self._check_fills,
            "ERA5-Land has an image on the 1st of each month": self._check_months,
            "there are 846 ecoregions in 14 biomes, without rock and ice": self._check_ecoregions,
            "GEDI's index leads to tables with the expected fields": self._check_shots,
            "an absent asset is reported by name": self._check_absent_asset,
        }
        for assumption, check in checks.items():
            try:
                holds, observed = check()
            except (RequestFailed, UserError) as error:
                holds, observed = False, str(error)
            except (LookupError, TypeError, ValueError) as error:
                holds, observed = False, f"an answer has an unexpected form ({error!r})"
            yield Finding(bool(holds), assumption, observed)

    @cached_property
    def _survey(self) -> layers.Survey:
        return layers.survey_scenes(self._service, self._request)

    @cached_property
    def _tile(self) -> tuple[TileHeader, dict[str, np.ndarray]]:
        header, values = fetching.fetch_tile(self._service, self._request, self._survey)
        if header.dropped:
            raise RequestFailed(": ".join(header.dropped))
        return header, values

    def _check_modalities(self) -> Verdict:
        header, _ = self._tile
        lacking = "".join(f"; no {name}: {why}" for name, why in header.missing.items())
        return not lacking, f"scene {header.scene} of {header.date}, in {header.ecoregion}{lacking}"

    def _check_units(self) -> Verdict:
        _, values = self._tile
        holds, ranges = True, []
        for name, (lower, upper) in PLAUSIBLE_RANGES.items():
            if name in values:
                low, high = np.nanmin(values[name]), np.nanmax(values[name])
                holds &= lower <= low and high <= upper
                ranges.append(f"{name} {low:.4g} to {high:.4g}")
        return holds, ", ".join(ranges)

    def _check_masks(self) -> Verdict:
        scene = ee.Image(f"{self._assets.sentinel2}/{self._tile[0].scene}").select("B4")
        zero = ee.Image.constant(0)
        images = {"zero": zero, "masked": zero.updateMask(zero), "beyond": scene}
        groups = [layers.BandGroup("test", [name], image) for name, image in images.items()]
        bands = zip(images, self._fetch_at_sea(groups), strict=True)
        values = {name: np.unique(band).tolist()[:3] for name, band in bands}
        return list(values.values()) == [[0], [layers.NO_DATA], [layers.NO_DATA]], str(values)

    def _check_clouds(self) -> Verdict:
        scenes = self._survey["optical"]
        clear = {
            name: sum(scene["shares"][name] < layers.MAX_FAILING_SHARE for scene in scenes)
            for name in layers.SCREENS
        }
        return all(clear.values()), f"of {len(scenes)} scenes, these pass each screen: {clear}"

    def _check_slope(self) -> Verdict:
        elevation, slope = self._tile[1]["ASTER_GDEM"]
        gradient = np.hypot(*np.gradient(elevation, PIXEL_METRES))
        derived, served = np.nanmean(np.degrees(np.arctan(gradient))), np.nanmean(slope)
        observed = f"{served:.1f}°; from the elevation, {derived:.1f}°"
        return 0.5 * derived <= served <= 1.5 * derived, observed

    def _check_fills(self) -> Verdict:
        values = self._fetch_at_sea(layers.terrain_and_canopy_groups(self._assets))
        unmasked = values[values != layers.NO_DATA]
        largest = np.abs(unmasked).max(initial=0)
        observed = f"at sea, {unmasked.size} values are not masked; the largest is {largest:g}"
        return largest < 100, observed

    def _check_months(self) -> Verdict:
        days = [date_of(time) for time in self._survey["climate_months"]]
        firsts = {day for day in days if day.day == 1}
        observed = f"{len(days)} images in two years, {len(firsts)} on a 1st"
        return len(days) == len(firsts) == 24, observed

    def _check_ecoregions(self) -> Verdict:
        biomes = fetching.fetch_biomes(self._service, self._assets.ecoregions)
        counts = [len(biomes), len(set(biomes.values()))]
        expected = [len(MODALITIES[name].classes) for name in ("ecoregion", "biome")]
        return counts == expected, f"{counts[0]} in {counts[1]}"

    def _check_shots(self) -> Verdict:
        queries = biomass.GediQueries(self._assets, self._request.source.year)
        disc = ee.Geometry.Point(self._request.lon, self._request.lat).buffer(5000)
        tables = [name.rpartition("/")[2] for name in self._service.compute(queries.tables(disc))]
        page, _ = self._service.list_page(self._assets.gedi)
        first = ee.FeatureCollection(f"{self._assets.gedi}/{page[0]}").toList(1)
        fields = self._service.compute(first)[0]["properties"]
        lacking = [name for name in biomass.FIELDS if name not in fields]
        shots = 0
        # From the middle of the year on, when the trees have leaves.
        for name in sorted(tables)[len(tables) // 2 :][:MAX_TABLES]:
            try:
                answer = self._service.compute(queries.random_shots([name], disc, seed=0, count=10))
                if shots := len([biomass.shot_values(s, [biomass.RANDOM_FIELD]) for s in answer]):
                    break
            except RequestFailed as error:
                if not NO_ASSET.search(str(error)):
                    raise
        area, _ = self._service.compute(queries.area_and_tables(self._tile[0].ecoregion))
        return bool(shots and area) and not lacking, (
            f"{len(tables)} tables within 5 km, {shots} shots read, fields lacking: {lacking}; "
            f"the ecoregion has {area / 1e6:,.0f} km²"
        )

    def _check_absent_asset(self) -> Verdict:
        asset = f"{self._assets.sentinel2}/no_such_scene"
        try:
            self._service.compute(ee.Image(asset).bandNames())
        except RequestFailed as error:
            return bool(NO_ASSET.search(str(error))), str(error)
        return False, f"{asset} was found"

    def _fetch_at_sea(self, groups: list[layers.BandGroup]) -> np.ndarray:
        crs = utm_crs(*SEA)
        grid = PixelGrid(crs, *transformer_from_wgs84(crs).transform(*SEA), size=8)
        return np.stack(list(layers.fetch_bands(self._service, groups, grid).values()))


def check_access(source: EarthEngineSettings, connection: Connection) -> None:
    """Raise a FatalError unless the account can open the source's assets and extra layers."""
    assets = source.assets
    service = Service(connection, assets)
    service.connect()
    collections = (
        assets.sentinel2, assets.cloud_probability, assets.sentinel1,
        assets.dynamic_world, assets.climate,
        getattr(assets, f"worldcover_{source.worldcover_year}"),
    )  # fmt: skip
    images = (assets.elevation, assets.canopy_height, assets.canopy_height_std)
    probes = [
        *(ee.ImageCollection(asset).limit(1).size() for asset in collections),
        *(ee.Image(asset).bandNames() for asset in images),
        ee.FeatureCollection(assets.ecoregions).limit(1).size(),
    ]
    try:
        service.compute(ee.List(probes))
    except RequestFailed as error:
        raise FatalError(
            f"Earth Engine could not open the source's assets ({error}). Run again, or see which "
            "is at fault with `earthadapt check-earth-engine`."
        ) from None
    for name, layer in source.layers.items():
        image = ee.ImageCollection(layer.asset).first() if layer.reducer else layer.asset
        try:
            service.compute(ee.Image(image).select(list(layer.bands)).bandNames())
        except RequestFailed as error:
            raise FatalError(
                f"layers.{name}: Earth Engine could not open it ({error}). Check its `asset` and "
                "`bands`. A collection needs a `reducer`, and a single image takes none."
            ) from None
