"""The survey's one reduction, and further layers of the catalogue."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import FatalError
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.live_check import check_access
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from tests.support.commands import earthadapt
from tests.support.earth_engine import acquire, plan_for, warped, write_study
from tests.support.stand_in.service import PIXELS, TIMED_OUT, VALUE
from tests.support.stand_in.world import ASSETS
from tests.support.tiny import build

LOCATION, EMBEDDINGS = (10.25, 47), "GOOGLE/SATELLITE_EMBEDDING/V1/ANNUAL"
LAYER = {"asset": EMBEDDINGS, "bands": ["A00", "A01"], "reducer": "mosaic"}


def embed(site, year, value=None):
    """The catalogue has an image a year for each part of a UTM zone, with bands A00 to A63."""
    grid, site.world.assets[EMBEDDINGS] = site.grid(10), site.world.assets.get(EMBEDDINGS, [])
    bands = (f"A{number:02}" for number in range(3))
    patches = {n: site.filled(grid, value) if value else site.noise(grid, -1, 1) for n in bands}
    return site.world.add_scene(EMBEDDINGS, f"{year}-01-01", patches)


def test_a_season_of_scenes_takes_one_reduction(world, server):
    site = world.site(*LOCATION).ground()
    for day in range(1, 31):
        site.optical(f"2020-06-{day:02}", clouds=100 * (day != 23))
    store, _ = acquire(server, [LOCATION])
    assert store.date == np.datetime64("2020-06-23")
    assert server.count(VALUE) == 2  # one is for the ecoregions' names


@pytest.mark.slow
@pytest.mark.parametrize("edge", [51, 55, 59])
def test_a_scene_of_the_next_zone_is_judged_on_its_own_pixels(world, server, edge):
    site = world.site(12.01, 45, crs="EPSG:32632").ground()
    scene = site.optical("2020-06-01", cloudless=lambda x, y: 100 * (x > edge))
    site.optical("2020-07-01")
    distance = site.filled(site.grid(10), np.hypot)[1]
    cloud = world.assets[ASSETS.cloud_probability][0].bands[0].read(scene["B4"][0])
    share = np.mean(cloud[distance < 80] > 0)
    store, _ = acquire(server, [(12.01, 45)])
    assert store.date == np.datetime64("2020-06-01" if share < 0.1 else "2020-07-01")
    assert server.count(VALUE) == 3


@pytest.mark.slow
def test_further_layers_are_fetched_without_fetching_a_tile_again(world, server):
    site, bare = world.site(*LOCATION).whole(), world.site(20.25, 47).whole()
    before, own = embed(site, 2019), embed(site, 2020)
    locations = [LOCATION, (bare.lon, bare.lat)]
    plain, _ = acquire(server, locations)
    requests_before = server.count()
    layers = {
        "embeddings": LAYER,
        "mean": LAYER | {"reducer": "mean", "dates": ["2019-01-01", "2020-01-01"]},
        "canopy": {"asset": ASSETS.canopy_height_std, "bands": "b1", "classes": {3: "c", 1: "a"}},
    }
    store, ledger = acquire(server, locations, {"layers": layers})
    assert server.count() == requests_before + 6
    assert store.Sentinel2.identical(plain.Sentinel2)
    tile = store.isel(tile=0)
    first, second = (warped(scene["A01"], tile, "nearest") for scene in (before, own))
    np.testing.assert_allclose(tile.embeddings[1], second)
    np.testing.assert_allclose(tile["mean"][1], (first + second) / 2, atol=1e-6)
    codes = warped(world.patches[ASSETS.canopy_height_std][0], tile, "nearest")
    np.testing.assert_array_equal(tile.canopy, np.select([codes == 1, codes == 3], [0, 1], np.nan))
    assert store.embeddings[1].isnull().all()
    assert {entry.cause for entry in ledger[3]} == {"embeddings", "mean"}
    acquire(server, locations, {"layers": {"renamed": LAYER}})
    assert server.count() == requests_before + 6


def test_a_layer_that_fails_is_all_that_is_tried_again(world, server):
    embed(world.site(*LOCATION).whole(), 2020)
    server.fault = lambda kind, body: TIMED_OUT if EMBEDDINGS in body else None
    with pytest.raises(UserError, match="1 of 1 tiles failed"):
        acquire(server, [LOCATION], {"layers": {"embeddings": LAYER}})
    server.fault, requests_before = lambda kind, body: None, server.count(PIXELS)
    store, _ = acquire(server, [LOCATION], {"layers": {"embeddings": LAYER}})
    assert store.embeddings.notnull().all()
    assert server.count(PIXELS) == requests_before + 1


@pytest.mark.slow
def test_forest_predicts_from_the_embeddings(world, server):
    locations = [(2 + 2 * number, 47) for number in range(14)]
    for value, location in enumerate(locations, start=1):
        embed(world.site(*location).whole(), 2020, value)
    embed(world.site(40, 47).whole(), 2020, 13)
    embed(world.site(42, 47).whole(), 2020, 2)
    write_study(Path(), server, locations, {"tile_size": 4, "layers": {"embeddings": LAYER}})
    study = {"extends": "live.yaml", "methods": ["forest"], "budgets": 100, "seeds": 1}
    Path("map.yaml").write_text(json.dumps(study | {"splits": {"folds": 2}}))
    build(Plan(load_grid({"study": "map.yaml"})).scores)
    Path("new.csv").write_text("lon,lat\n40,47\n42,47\n")
    earthadapt(
        "predict", "new.csv", "--method", "forest", "--out", "out.csv", "--config", "study=map.yaml"
    )
    high, low = pd.read_csv("out.csv")["prediction"]
    assert high > low + 3


def test_a_faulty_layer_is_named_before_any_tile(world, server):
    embed(world.site(*LOCATION).whole(), 2020)
    for changes in ({"bands": "A99"}, {"reducer": None}, {"asset": "no/such"}):
        source = EarthEngineSettings(kind="earth_engine", layers={"mine": LAYER | changes})
        with pytest.raises(FatalError, match=r"layers\.mine: Earth Engine could not open it"):
            check_access(source, Connection(**server.connection()))
    with pytest.raises(UserError, match=r"layers\.mine\.dates: .* must be over"):
        plan_for(
            server,
            [LOCATION],
            {"layers": {"mine": LAYER | {"dates": ["2020-01-01", "2999-01-01"]}}},
        )
