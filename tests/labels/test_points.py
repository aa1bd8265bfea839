"""Where the benchmark's tiles lie, and their labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.keys import stages
from earthadapt.labels import point_set, published
from earthadapt.labels.merging import depth_mean
from earthadapt.labels.point_set import KEPT, Points, resolve_overlaps
from earthadapt.runtime.errors import UserError
from earthadapt.sources.earth_engine import biomass
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from tests.support.earth_engine import acquire, plan_for
from tests.support.label_surveys import write_ranges, write_wosis
from tests.support.server import serving
from tests.support.stand_in.geometry import DEGREES, EARTH, transformer
from tests.support.stand_in.service import BROKEN, TIMED_OUT
from tests.support.stand_in.world import ASSETS
from tests.support.tiny import build, tiles_of


def points_of(server, settings, source=None, connection=None):
    plan = plan_for(server, settings, source, connection)
    return Points.read(build(tiles_of(plan).inputs["points"]))


def meeting(lon, lat, side):
    across, up = point_set.half_side_degrees(lat, side)
    east = np.abs((lon[:, None] - lon + 180) % 360 - 180)
    meets = (east <= across[:, None] + across) & (np.abs(lat[:, None] - lat) <= up[:, None] + up)
    return meets & ~np.eye(len(lon), dtype=bool)


@given(st.integers(0, 2**32), st.sampled_from([(0, 0), (180, -17), (25, 70)]), st.integers(1, 40))
def test_overlap_removal_equals_the_papers_rule(seed, centre, count):
    lon, lat = (np.random.default_rng(seed).uniform(-0.04, 0.04, (count, 2)) + centre).T
    lon = (lon + 180) % 360 - 180
    meets, kept = meeting(lon, lat, 1300), np.ones(count, dtype=bool)
    while (conflicts := (meets & kept).sum(axis=1) * kept).any():
        kept[conflicts.argmax()] = False
    rivals = resolve_overlaps(lon, lat, 1300)
    assert (kept == (rivals == KEPT)).all()
    assert meets[~kept, rivals[~kept]].all()


def test_an_outer_tile_reaches_650_metres_and_a_crowd_costs_no_more_a_point(monkeypatch):
    across, up = point_set.half_side_degrees(np.array([60.0]), 1300)
    assert EARTH.inv(0, 60, across[0], 60)[2] == pytest.approx(650, abs=0.1)
    assert EARTH.inv(0, 60, 0, 60 + up[0])[2] == pytest.approx(650, abs=0.1)
    pairs, conflicts = [], point_set._conflicts
    monkeypatch.setattr(point_set, "_conflicts", lambda *a: pairs.append(conflicts(*a)) or pairs[0])
    lon, lat = np.random.default_rng(0).uniform(10, 10.03, (2, 100_000))
    kept = resolve_overlaps(lon, lat, 1300) == KEPT
    assert len(pairs[0][1]) < 100_000
    assert kept.sum() >= 4
    assert not meeting(lon[kept], lat[kept], 1300).any()


def test_a_profile_gets_one_label_and_every_lost_one_a_reason(server, tmp_path):
    layers = [
        (1, 10, 50, 0, 5, 6.0), (1, 10, 50, 0, 5, 7.0), (1, 10, 50, 3, 10, 9.0),
        (2, 11, 50, 0, 1, 4.0), (2, 11, 50, 1, 5, 9.0), (2, 11, 50, 5, 20, 1.0),
        (3, 12, 50, 0, 5, 5.0), (4, 12.001, 50, 0, 5, 5.5),
        (5, 13, 50, 0, 5, 5.0), (6, 14, 50, 0, 5, None), (7, None, None, 0, 5, 5.0),
        (8, 15, 50, 0, 6, 5.0), (9, 16, 50, -3, 0, 5.0),
    ]  # fmt: skip
    write_wosis(tmp_path / "snapshot.zip", layers, imprecise=[5])
    with serving(tmp_path) as files:
        settings = {"kind": "wosis", "property": "pH", "url": f"{files.url}/snapshot.zip"}
        points = points_of(server, settings)
        carbon = points_of(server, settings | {"property": "organic_carbon"})
    assert dict(zip(points.ids, points.labels, strict=True)) == {1: 6.5, 2: 8.0, 4: 5.5}
    assert (carbon.labels == points.labels + 100).all()
    assert carbon.units == "g/kg"
    assert {entry.id: entry.cause for entry in points.ledger} == {
        1: "overlapping layers",
        2: "several layers",
        3: "overlap",
        5: "imprecise position",
        6: "no value",
        7: "no position",
    }
    assert points.ledger[0].detail == "averaged 2 of 3 layers; 2 overlap another"
    Path("cut.zip").write_bytes(Path("snapshot.zip").read_bytes()[:-99])
    with pytest.raises(UserError, match=r"cut\.zip: not the WoSIS snapshot, or cut short"):
        points_of(server, settings | {"file": "cut.zip"})


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 10), st.integers(0, 99)), min_size=1))
def test_a_depth_mean_is_that_of_every_centimetre(layers):
    by_depth = [[v for top, thick, v in layers if top <= cm < top + thick] for cm in range(30)]
    top, thickness, values = np.array(layers, dtype=float).T
    expected = np.mean([np.mean(values_at_cm) for values_at_cm in by_depth if values_at_cm])
    assert depth_mean(top, top + thickness, values) == pytest.approx(expected)


def test_species_come_from_both_sides_and_label_every_tile_that_they_reach(server):
    sahara, alps = shapely.box(10, 20, 12, 22), shapely.box(10, 45, 12, 47)
    bow_tie = shapely.Polygon([(10, 45), (14, 47), (14, 45), (10, 47)])
    ranges = [
        ("Mus a", sahara), ("Mus a", alps), ("Mus b", sahara), ("Mus b", bow_tie),
        ("Canis endemic", sahara), ("Felis elsewhere", alps), ("Zorilla last", sahara | alps),
        ("Bos scarce", sahara), ("Bos scarce", shapely.box(10, 45, 10.5, 45.5)),
    ]  # fmt: skip
    write_ranges(Path("ranges/mammals.shp"), ranges)
    settings = {"kind": "iucn", "file": "ranges/mammals.shp", "species": 2}
    points = points_of(server, settings, {"tile_size": 128})
    assert sorted(points.classes) == ["Mus a", "Mus b"]
    assert len(points) + len(points.ledger) == 800
    assert 190 < np.sum(points.lat < 30) <= 200
    assert not meeting(points.lon, points.lat, 1300).any()
    boxes = point_set.outer_boxes(points.lon, points.lat, 1300)
    for name, north in (("Mus a", alps), ("Mus b", shapely.make_valid(bow_tie))):
        present = points.labels[:, points.classes.index(name)]
        assert (present == shapely.intersects(sahara | north, boxes)).all()
        assert not present.all()
    assert points.labels.any(axis=1).all()
    with pytest.raises(UserError, match="3 species have 6,000 km² both inside and outside Africa"):
        points_of(server, settings | {"species": 4})


def test_draws_are_uniform_where_the_boxes_of_pieces_overlap():
    corner = shapely.Polygon([(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)])
    part = shapely.MultiPolygon([corner, shapely.box(1.2, 1.2, 2, 2), shapely.box(90, 0, 91, 1)])
    lon, lat = published.draw_locations(part, 8000, 10, np.random.default_rng(0)).T
    shares = [np.mean((lon > 1.1) & (lat > 1.1)), np.mean(lon > 50)]
    np.testing.assert_allclose(shares, np.array([0.64, 1]) / part.area, atol=0.015)


@pytest.mark.slow
def test_recreate_explains_the_range_maps_and_plans_without_a_network(loopback_only, tiny):
    with pytest.raises(UserError, match=r"iucnredlist.*downloads/MAMMALS.*tasks=\[biomass, soil"):
        load_grid({"study": "recreate"})
    assert len(load_grid({"study": "recreate", "tasks": ["soil_pH"]}).tasks) == 1
    folder = Path("downloads/MAMMALS_TERRESTRIAL_ONLY")
    write_ranges(folder / "MAMMALS_TERRESTRIAL_ONLY.shp", [("Mus", shapely.box(0, 0, 1, 1))])
    plan = Plan(load_grid({"study": "recreate"}))
    assert len(plan.records) == 1830
    assert sum(artifact.stage is stages.LEDGER for artifact in plan.artifacts) == 5


def test_quotas_are_equal_by_biome_and_then_go_by_area():
    areas = {"a": 1e9, "b": 3e9, "c": 5e6, "polar": 0}
    biomes = {"a": "forest", "b": "forest", "c": "desert", "polar": "tundra"}
    assert biomass.ecoregion_quotas(areas, biomes, 19) == {"a": 3, "b": 8, "c": 10}


@pytest.mark.slow
def test_biomass_follows_filters_and_quotas_and_resumes(world, server, monkeypatch):
    monkeypatch.setattr(biomass, "TABLES_PER_QUERY", 2)
    world.ecoregions(
        [
            ("Small", "Forests", shapely.box(0, 40, 1, 41)),
            ("Split", "Forests", shapely.box(1, 40, 2, 41)),
            ("Split", "Forests", shapely.box(3, 40, 4.9, 41)),
            ("Crowded", "Tundra", shapely.box(0, 51, 1, 60)),
            ("Polar", "Tundra", shapely.box(0, 70, 90, 80)),
        ]
    )
    for lon in (0.5, 1.5, 3.5):
        world.gedi_table([(lon, 40.01 + step / 100, 50, {}) for step in range(30)])
    faults = [{"degrade_flag": 1}, {"l2_quality_flag": 0}, {"l4_quality_flag": 0}]
    faults += [{"leaf_off_flag": 1}, {"region_class": 0}, {"leaf_on_doy": 300}, {"agbd": 2001}]
    faults += [{"agbd": None}, {"delta_time": 6.3e7}, {"delta_time": 9.47e7}]
    world.gedi_table([(0.2, 51.01 + row / 100, 50, fault) for row, fault in enumerate(faults)])
    crowd = [(0.5 + step / 1e7, 51.2, 50, {}) for step in range(300)]
    world.gedi_table([*crowd, (0.7, 51.2, 50, {})], day="2020-12-31")
    world.gedi_table([(0.9, 51.2, 50, {})], exists=False)
    world.gedi_table([(0.9, 51.3, 50, {})], day="2021-01-01")
    settings = {"kind": "gedi", "tiles": 16}
    server.fault = lambda kind, body: BROKEN if "A_1" in body and "random" in body else None
    with pytest.raises(UserError, match=r"1 of 3 queries failed.*Run again"):
        points_of(server, settings, connection={"retries": 0})
    server.fault = lambda kind, body: None
    points = points_of(server, settings)
    answered = [body for _, body, fault in server.requests if not fault]
    assert len(set(answered)) == len(answered)
    south = points.lat < 45
    assert (np.sum(south & (points.lon < 1)), np.sum(south & (points.lon > 1))) == (3, 6)
    assert sorted(points.lon[~south].round(3)) == [0.5, 0.7]
    shutil.rmtree("downloads/earth_engine")
    shutil.rmtree("data")
    server.fault = lambda kind, body: TIMED_OUT if "A_1" in body and "A_2" in body else None
    assert np.array_equal(points_of(server, settings).shots, points.shots)
    assert TIMED_OUT in [fault for _, _, fault in server.requests]
    assert not np.array_equal(points.lat, points_of(server, settings | {"seed": 1}).lat)
    for name in [name for name in world.assets if name.startswith(f"{ASSETS.gedi}/")]:
        del world.assets[name]
    with pytest.raises(UserError, match=r"is gone.*assets\.gedi\."):
        points_of(server, settings, {"assets": {"gedi": "moved/elsewhere"}})


@pytest.mark.slow
def test_a_biomass_tile_has_its_shots_and_a_scene_of_their_season(world, server):
    site = world.site(10, 40).ground()
    for day in ("2020-02-09", "2020-02-10", "2020-06-15"):
        site.optical(day)
    world.ecoregions([("Point", "Forests", shapely.Point(10, 40).buffer(5e-5))])
    to_metres = transformer(DEGREES, site.crs)
    x, y = to_metres.transform(10, 40)
    season = {"leaf_on_doy": 41, "leaf_off_doy": 60}
    # The third is in a corner of the tile, beyond the disc.
    shots = [
        (0, 0, 0.0, season),
        (40, -30, 120, season),
        (72, 72, 7, {}),
        (-40, 0, 9, {"agbd": -1}),
    ]
    world.gedi_table(
        [
            (*to_metres.transform(x + east, y + north, direction="INVERSE"), *rest)
            for east, north, *rest in shots
        ]
    )
    tile = acquire(server, {"kind": "gedi", "tiles": 1})[0].isel(tile=0)
    assert tile.date == np.datetime64("2020-02-10")
    assert tile.label.units == "Mg/ha"
    _, _, left, _, _, top = tile["transform"].values
    expected = np.full(tile.label.shape, np.nan)
    for east, north, value, _ in shots[:2]:
        expected[int((top - y - north) // 10), int((x + east - left) // 10)] = value
    np.testing.assert_array_equal(tile.label, expected)
