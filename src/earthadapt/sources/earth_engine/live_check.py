"""Whether an account can read the assets, and whether the service is as the recipe assumes."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import ee
import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import FatalError
from earthadapt.sources.earth_engine import biomass, fetching, layers
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.service import NO_ASSET, RequestFailed, Service
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import TileNote, TileRequest
from earthadapt.sources.release.settings import MODALITIES
from earthadapt.tiles.geography import from_degrees, utm_crs

# Hilly forest in Hesse, under GEDI's orbit; and the Wadden Sea, where land layers have no value.
LAND, SEA = (9.05, 50.25), (5.3, 53.25)
PLAUSIBLE = {
    "Sentinel2": (0, 30_000),
    "Sentinel1": (-70, 40),
    "ASTER_GDEM": (-500, 9000),
    "ETH_GCH": (0, 100),
    "precipitation": (-0.01, 20),
    "temperature": (180, 340),
}
MOST_TABLES = 15
Verdict = tuple[bool, str]


class Finding(NamedTuple):
    holds: bool
    assumption: str
    observed: str


class LiveCheck:
    """The check of one live tile. It keeps no answer, so a second check asks again."""

    def __init__(self, service: Service, request: TileRequest) -> None:
        self._service, self._request, self._assets = service, request, request.source.assets

    def findings(self) -> Iterator[Finding]:
        checks: dict[str, Callable[[], Verdict]] = {
            "a tile has all 12 modalities": self._whole_tile,
            "its values are in the expected units": self._units,
            "masked pixels arrive as no data, also beyond a scene": self._masks,
            "both cloud layers are found, and clear pixels are not masked": self._clouds,
            "slope is in degrees, and agrees with elevation": self._slope,
            "elevation and canopy are single images, whose fill is masked": self._fills,
            "ERA5-Land has an image on the 1st of each month": self._months,
            "there are 846 ecoregions in 14 biomes, without rock and ice": self._ecoregions,
            "GEDI's index leads to tables with the expected fields": self._shots,
            "an absent asset is reported by name": self._absence,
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
    def _found(self) -> dict[str, Any]:
        return layers.answers(self._service.value, self._request)

    @cached_property
    def _tile(self) -> tuple[TileNote, dict[str, np.ndarray]]:
        note, values = fetching.fetch(self._service, self._request, self._found)
        if note.dropped:
            raise RequestFailed(": ".join(note.dropped))
        return note, values

    def _whole_tile(self) -> Verdict:
        note, _ = self._tile
        lacking = "".join(f"; no {name}: {why}" for name, why in note.missing.items())
        return not lacking, f"scene {note.scene} of {note.date}, in {note.ecoregion}{lacking}"

    def _units(self) -> Verdict:
        _, values = self._tile
        spans = {n: (np.nanmin(values[n]), np.nanmax(values[n])) for n in PLAUSIBLE if n in values}
        holds = all(
            PLAUSIBLE[n][0] <= lo and hi <= PLAUSIBLE[n][1] for n, (lo, hi) in spans.items()
        )
        return holds, ", ".join(f"{n} {lo:.4g} to {hi:.4g}" for n, (lo, hi) in spans.items())

    def _masks(self) -> Verdict:
        scene = ee.Image(f"{self._assets.sentinel2}/{self._tile[0].scene}").select("B4")
        zero = ee.Image.constant(0)
        images = {"zero": zero, "masked": zero.updateMask(zero), "beyond": scene}
        values = self._at_sea([layers.Part("test", [name], each) for name, each in images.items()])
        found = dict(zip(images, (np.unique(band).tolist()[:3] for band in values), strict=True))
        return [*found.values()] == [[0], [layers.NO_DATA], [layers.NO_DATA]], str(found)

    def _clouds(self) -> Verdict:
        scenes = self._found["optical"]
        clear = {
            name: sum(scene["shares"][name] < layers.LARGEST_SHARE for scene in scenes)
            for name in layers.SHARES
        }
        return all(clear.values()), f"of {len(scenes)} scenes, these pass each screen: {clear}"

    def _slope(self) -> Verdict:
        elevation, slope = self._tile[1]["ASTER_GDEM"]
        ours = np.nanmean(np.degrees(np.arctan(np.hypot(*np.gradient(elevation, PIXEL_METRES)))))
        theirs = np.nanmean(slope)
        return 0.5 * ours <= theirs <= 1.5 * ours, f"{theirs:.1f}°; from the elevation, {ours:.1f}°"

    def _fills(self) -> Verdict:
        values = self._at_sea(layers.static_parts(self._assets))
        present = values[values != layers.NO_DATA]
        largest = np.abs(present).max(initial=0)
        return (
            largest < 100,
            f"at sea, {present.size} values are not masked; the largest is {largest:g}",
        )

    def _months(self) -> Verdict:
        times = [datetime.fromtimestamp(t / 1000, UTC) for t in self._found["climate_months"]]
        firsts = {time.date() for time in times if time.day == 1}
        return len(times) == len(
            firsts
        ) == 24, f"{len(times)} images in two years, {len(firsts)} on a 1st"

    def _ecoregions(self) -> Verdict:
        biomes = fetching.biome_by_ecoregion(self._service, self._assets.ecoregions)
        counts = [len(biomes), len(set(biomes.values()))]
        expected = [len(MODALITIES[name].classes) for name in ("ecoregion", "biome")]
        return counts == expected, f"{counts[0]} in {counts[1]}"

    def _shots(self) -> Verdict:
        queries = biomass.Gedi(self._assets, self._request.source.year)
        disc = ee.Geometry.Point(self._request.lon, self._request.lat).buffer(5000)
        listed = [name.rpartition("/")[2] for name in self._service.value(queries.tables(disc))]
        page, _ = self._service.page_of(self._assets.gedi)
        first = ee.FeatureCollection(f"{self._assets.gedi}/{page[0]}").toList(1)
        fields = self._service.value(first)[0]["properties"]
        lacking = [name for name in biomass.FIELDS if name not in fields]
        shots = 0
        # From the middle of the year on, when the trees have leaves.
        for name in sorted(listed)[len(listed) // 2 :][:MOST_TABLES]:
            if shots:
                break
            try:
                ask = queries.first_shots([name], disc, seed=0, count=10)
                shots += len([biomass.row_of(s, [biomass.ORDER]) for s in self._service.value(ask)])
            except RequestFailed as error:
                if not NO_ASSET.search(str(error)):
                    raise
        area, _ = self._service.value(queries.area_and_tables(self._tile[0].ecoregion))
        return bool(shots and area) and not lacking, (
            f"{len(listed)} tables within 5 km, {shots} shots read, fields lacking: {lacking}; "
            f"the ecoregion has {area / 1e6:,.0f} km²"
        )

    def _absence(self) -> Verdict:
        asset = f"{self._assets.sentinel2}/no_such_scene"
        try:
            self._service.value(ee.Image(asset).bandNames())
        except RequestFailed as error:
            return bool(NO_ASSET.search(str(error))), str(error)
        return False, f"{asset} was found"

    def _at_sea(self, parts: list[layers.Part]) -> np.ndarray:
        crs = utm_crs(*SEA)
        grid = PixelGrid(crs, *from_degrees(crs).transform(*SEA), size=8)
        names = [name for part in parts for name in part.names]
        return self._service.pixels(layers.stacked(parts), names, grid)


def check_access(source: EarthEngineSettings, connection: Connection) -> Service:
    service, assets = Service(connection, source.assets), source.assets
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
        service.value(ee.List(probes))
    except RequestFailed as error:
        raise FatalError(
            f"Earth Engine could not open the source's assets ({error}). Run again, or see which "
            "is at fault with `earthadapt check-earth-engine`."
        ) from None
    for name, layer in source.layers.items():
        try:
            service.value(fetching.probe(layer))
        except RequestFailed as error:
            raise FatalError(
                f"layers.{name}: Earth Engine could not open it ({error}). Check its `asset` and "
                "`bands`. A collection needs a `reducer`, and a single image takes none."
            ) from None
    return service
