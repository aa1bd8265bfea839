"""The recipe of a tile, through the real client."""

from datetime import date, timedelta

import ee
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.sources.earth_engine import layers, settings
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.service import Service
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.earth_engine.tile_files import PixelGrid, TileRequest
from earthadapt.sources.release.settings import MODALITIES
from earthadapt.tiles.geography import utm_crs
from earthadapt.tiles.regions import tile_boxes
from earthadapt.tiles.store import TileStore
from tests.support.earth_engine import SIZE, acquire, plan_for, warped
from tests.support.stand_in.geometry import EARTH
from tests.support.stand_in.service import PIXELS, VALUE
from tests.support.stand_in.world import ASSETS, WORLDCOVER_CODES, rain, warmth
from tests.support.tiny import tiles_of

NORTH, SOUTH = (10.3, 47.2), (-47.9, -15.8)


def causes(entries):
    return {entry.cause for entry in entries}


@pytest.mark.slow
def test_every_modality_lies_on_one_snapped_grid_and_takes_two_requests(world, server):
    """At this point, a grid taken through degrees and back would have 139 pixels a side."""
    site = world.site(17.9, 60, reach=900).whole()
    store, ledger = acquire(server, [(17.9, 60)], {"tile_size": 128})
    tile = store.isel(tile=0)
    assert not ledger
    assert store.modalities.split() == list(MODALITIES)
    assert (server.count(VALUE), server.count(PIXELS)) == (2, 1)  # one is for the ecoregions' names
    width, _, left, _, height, top = tile["transform"].values
    assert (tile.crs, width, height, left % 10, top % 10) == ("EPSG:32633", 10, -10, 0, 0)
    assert EARTH.inv(17.9, 60, tile.lon.item(), tile.lat.item())[2] < 7.1
    for name in MODALITIES["Sentinel2"].bands:
        served = warped(site.scene[name], tile)
        np.testing.assert_allclose(tile.Sentinel2.sel(Sentinel2_band=name), served, atol=0.01)
    for orbit, scene in (("ascending", site.ascending), ("descending", site.descending)):
        for name in ("VV", "VH"):
            stored = tile.Sentinel1.sel(Sentinel1_band=f"{orbit}_{name}")
            np.testing.assert_allclose(stored, warped(scene[name], tile), atol=1e-3)
    patch = {asset: patches[0] for asset, patches in world.patches.items()}
    np.testing.assert_allclose(tile.ASTER_GDEM[0], warped(patch[ASSETS.elevation], tile), atol=1e-3)
    np.testing.assert_allclose(tile.ASTER_GDEM[1], np.degrees(np.arctan(0.1)), rtol=0.01)
    for stored, asset in zip(
        tile.ETH_GCH, (ASSETS.canopy_height, ASSETS.canopy_height_std), strict=True
    ):
        np.testing.assert_allclose(stored, warped(patch[asset], tile), atol=1e-3)
    np.testing.assert_array_equal(tile.DynamicWorld, warped(site.cover["label"], tile, "nearest"))
    cover = warped(patch[ASSETS.worldcover_2020], tile, "nearest")
    np.testing.assert_array_equal(WORLDCOVER_CODES[tile.ESA_WorldCover.astype(int)], cover)
    assert tile.date == np.datetime64("2020-06-15")
    assert tile.label == 1
    np.testing.assert_allclose(tile.month_encoding, [-1, 0], atol=1e-6)
    angles = np.radians([17.9, 60])
    expected = np.column_stack([np.cos(angles), np.sin(angles)]).ravel()
    np.testing.assert_allclose(tile.geolocation_encoding, expected, atol=1e-5)
    assert (tile.biome, tile.ecoregion, tile.ecoregion_name) == (0, 1, "North woods")


def test_masked_pixels_stay_apart_from_water_and_from_sea_level(world, server):
    site = world.site(*NORTH)
    site.optical("2020-06-15")
    site.land_cover("2020-06-15", lambda x, y: np.where(x < 0, np.nan, 0))
    site.ground(lambda x, y: np.where(x < 0, -9999, 0), lambda x, y: np.where(x < 0, 255, 0))
    tile = acquire(server, [NORTH])[0].isel(tile=0)
    for layer in (tile.DynamicWorld, *tile.ASTER_GDEM, tile.ETH_GCH[0]):
        assert np.isnan(layer[:, :2]).all()
        assert (layer[:, -2:] == 0).all()
        assert set(np.unique(layer.fillna(0))) == {0}  # no fill value is blended in


def test_empty_collections_are_recorded_and_the_rest_go_on(world, server):
    world.site(*NORTH).ground().optical("2020-06-15")
    world.site(*SOUTH).ground().optical("2020-06-15")  # in its winter
    store, ledger = acquire(server, [NORTH, SOUTH])
    assert store.id.values.tolist() == [2]
    assert causes(ledger[2]) == {"Sentinel1", "DynamicWorld"}
    assert "no scene" in ledger[2][0].detail
    assert store.Sentinel1.isnull().all()
    assert store.DynamicWorld.isnull().all()
    assert [(e.outcome, e.cause) for e in ledger[3]] == [("dropped", "no Sentinel-2 scene")]


def test_radar_keeps_its_band_order_and_takes_the_nearest_scene_of_each_orbit(world, server):
    site = world.site(20, 72).ground()
    site.optical("2020-06-15")
    site.radar("2020-06-05", "descending")
    nearest = site.radar("2020-06-19", "descending", ("HH", "HV"))
    site.radar("2020-06-15", "descending", mode="EW")
    site.radar("2020-10-01", "ascending")
    world.site(20.002, 72, reach=200).radar("2020-06-15", "ascending")  # it covers only a part
    tile = acquire(server, [(20, 72)])[0].isel(tile=0)
    assert tile.Sentinel1.notnull().any(["y", "x"]).values.tolist() == [False] * 6 + [True] * 2
    np.testing.assert_allclose(tile.Sentinel1[7], warped(nearest["HV"], tile), atol=1e-3)


@pytest.mark.slow
def test_an_unknown_sky_is_never_clear_and_the_fullest_clear_scene_wins(world, server):
    site = world.site(*NORTH).ground()
    site.optical("2020-05-01", clouds=None)
    site.optical("2020-05-02", clouds=np.nan)
    site.optical("2020-05-03", cloudless=None)
    site.optical("2020-05-04", clouds=lambda x, y: 10 * (x > 40))
    site.optical("2020-05-05", cloudless=lambda x, y: 10 * (x > 40))
    site.optical("2020-05-06", classes=lambda x, y: np.where(x > 40, np.nan, 4))
    world.site(*NORTH, reach=200).optical("2020-05-07")  # too near its edge
    world.site(*SOUTH).whole()
    _, ledger = acquire(server, [NORTH, SOUTH])
    assert causes(ledger[2]) == {"no clear Sentinel-2 scene"}
    assert ledger[2][0].detail[0] == "6"

    site.optical("2020-06-01", classes=lambda x, y: 4 * (x < 65))
    site.optical("2020-07-01", clouds=9, cloudless=lambda x, y: 100 * (x > 70))
    site.optical("2020-08-01")
    store, _ = acquire(server, [NORTH], {"months": [5, 6, 7, 8]})
    assert store.date == np.datetime64("2020-07-01")


def test_a_large_tile_is_surveyed_though_its_scenes_pass_the_default_limit_of_pixels(world, server):
    """The disc has 206,000 pixels, and 17 scenes have 51 bands."""
    site = world.site(*NORTH, reach=2900)
    for day in range(1, 17):
        site.optical(f"2020-06-{day:02}", clouds=100)
    site.optical("2020-07-01")
    service = Service(Connection(**server.connection()), ASSETS)
    service.connect()
    source = EarthEngineSettings(kind="earth_engine", year=2020, tile_size=512)
    scenes = layers.survey_scenes(service, TileRequest.at(*NORTH, source))["optical"]
    assert len(scenes) == 17
    assert settings.date_of(layers.clearest_scene(scenes)["time"]) == date(2020, 7, 1)


def test_a_masked_climate_cell_and_a_point_outside_every_biome_are_no_data(world, server):
    world.climate(land=np.where(np.arange(6) == 0, np.nan, 1)[:, None])
    locations = [(15, 78), (15, 82)]  # on rock and ice, and in no polygon
    for location in locations:
        world.site(*location).whole()
    store, ledger = acquire(server, locations)
    for name in ("precipitation", "temperature", "biome", "ecoregion"):
        assert store[name].isnull().all()
        assert name in causes(ledger[2]) & causes(ledger[3])


def test_january_follows_december_and_a_year_has_twelve_months_and_its_last_day(world, server):
    site = world.site(*SOUTH).ground()
    site.optical("2020-01-15")
    for day, label in (("2019-12-31", 1), ("2020-12-31", 5), ("2021-01-01", 2)):
        site.land_cover(day, label)
    tile = acquire(server, [SOUTH])[0].isel(tile=0)
    year = [(2019, month) for month in range(2, 13)] + [(2020, 1)]
    expected = [rain(2019, 12), rain(2020, 1), sum(rain(*month) for month in year)]
    np.testing.assert_allclose(tile.precipitation, expected, rtol=1e-6)
    means = np.array([warmth(*month) for month in year])
    expected = [[t + 5, t, t - 7] for t in means[-2:]] + [
        [max(means) + 5, means.mean(), min(means) - 7]
    ]
    np.testing.assert_allclose(tile.temperature, np.ravel(expected), rtol=1e-6)
    assert (tile.DynamicWorld == 5).all()


@pytest.mark.slow
@pytest.mark.parametrize(("years", "total"), [((2019, 2020), 1.2), ((2020,), np.nan)])
def test_a_tenth_of_a_metre_a_month_gives_a_whole_year_or_none(world, server, years, total):
    world.climate(rain=lambda year, month: 0.1, years=years)
    world.site(*NORTH).whole()
    store, _ = acquire(server, [NORTH])
    np.testing.assert_allclose(store.precipitation[0], [0.1, 0.1, total], rtol=1e-6)


def test_seasons_hold_their_last_day_and_another_year_takes_its_own_layers(world, server):
    scenes = {
        NORTH: "2021-09-30",
        SOUTH: "2021-12-31",
        (30, -9): "2021-03-31",
        (20, 0): "2021-05-01",
    }
    for location, day in scenes.items():
        world.site(*location).ground().optical(day)
    store, _ = acquire(server, list(scenes), {"year": 2021})
    assert store.date.dt.strftime("%F").values.tolist() == list(scenes.values())
    assert (store.ESA_WorldCover == 4).all()


def test_the_date_line_and_a_scene_from_the_next_zone(world, server):
    assert [utm_crs(lon, 0) for lon in (-180, 179.99, 180)] == [
        "EPSG:32601",
        "EPSG:32660",
        "EPSG:32601",
    ]
    sites = [
        world.site(180, 0),
        world.site(179.9995, -16.8),
        world.site(12.01, 45, crs="EPSG:32632"),
    ]
    locations = [(site.whole().lon, site.lat) for site in sites]
    store, ledger = acquire(server, locations)
    assert not ledger
    assert store.crs.values.tolist() == ["EPSG:32601", "EPSG:32760", "EPSG:32632"]
    for row, site in enumerate(sites):
        tile = store.isel(tile=row)
        assert EARTH.inv(site.lon, site.lat, tile.lon.item(), tile.lat.item())[2] < 7.1
        np.testing.assert_allclose(tile.Sentinel2[3], warped(site.scene["B4"], tile))
        assert tile.ASTER_GDEM.notnull().all()
    boxes = tile_boxes(TileStore(tiles_of(plan_for(server, locations)).path))
    assert all(box.bounds[2] - box.bounds[0] < 0.0002 * SIZE for box in boxes)


def test_a_request_past_the_limit_is_split_and_unknown_algorithms_are_refused(server):
    service = Service(Connection(**server.connection()), ASSETS)
    service.connect()
    names = [f"b{number}" for number in range(615)]

    def joined(numbers):
        if len(numbers) == 1:
            return ee.Image.constant(numbers[0]).rename(names[numbers[0]]).toFloat()
        return joined(numbers[: len(numbers) // 2]).addBands(joined(numbers[len(numbers) // 2 :]))

    image, grid = joined(range(615)), PixelGrid("EPSG:32633", 500_000, 0, 128)
    np.testing.assert_array_equal(service.compute_pixels(image, names, grid)[:, 5, 5], range(615))
    assert server.count(PIXELS) == 2
    with pytest.raises(Exception, match="Total request size"):
        service._request_pixels(image, names, grid)
    with pytest.raises(Exception, match="Unknown algorithm: Number"):
        service.compute(ee.Number(4).sqrt())


@given(
    st.lists(st.tuples(st.integers(1, 370), st.integers(1, 370)), max_size=5),
    st.integers(2019, 2024),
)
def test_leaf_windows_hold_exactly_the_days_of_their_seasons(seasons, year):
    days = (date(year - 1, 12, 25) + timedelta(number) for number in range(385))
    windows = settings.leaf_windows(year, seasons)
    for day in days:
        number = day.timetuple().tm_yday
        expected = day.year == year and any(first <= number <= last for first, last in seasons)
        assert sum(start <= day < end for start, end in windows) == expected
