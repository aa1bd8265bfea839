"""What happens when Earth Engine, the network or the account is at fault."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ee
import pytest
import shapely

from earthadapt.cli.app import print_live_check
from earthadapt.labels.ledger import read_ledger
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import FatalError
from earthadapt.sources.earth_engine import live_check
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.live_check import check_access
from earthadapt.sources.earth_engine.service import RequestFailed, Service, run_in_parallel
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from tests.support.earth_engine import acquire, plan_for
from tests.support.guard.sitecustomize import OutsideHost
from tests.support.stand_in.service import (
    BROKEN,
    BUSY,
    CUT,
    JUNK,
    PIXELS,
    TIMED_OUT,
    TOKEN,
    TRICKLE,
)
from tests.support.stand_in.world import ASSETS
from tests.support.tiny import build, tiles_of

LOCATIONS = [(10.25, 47), (20.25, 47), (30.25, 47)]
SOURCE = EarthEngineSettings(kind="earth_engine")


@pytest.fixture
def sites(world):
    return [world.site(*location).whole() for location in LOCATIONS]


def connected(server, **changes):
    service = Service(Connection(**server.connection(**changes)), ASSETS)
    service.connect()
    return service


def test_the_guard_is_up_here_and_in_child_processes(loopback_only):
    """The event is raised by hand, so nothing is looked up."""
    assert "storage.googleapis.com" in Path(ee.deprecation.__file__).read_text()
    assert hasattr(ee.deprecation, "_FetchDataCatalogStac")
    assert ee.deprecation._DEPRECATED_ASSETS_URL
    with pytest.raises(OutsideHost):
        sys.audit("socket.getaddrinfo", "host.invalid", 443, 0, 0, 0)
    code = "import sys; sys.audit('socket.connect', None, ('host.invalid', 443))"
    assert (
        b"OutsideHost" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    )


@pytest.mark.slow
def test_a_tile_that_times_out_is_failed_not_empty_and_alone_is_tried_again(server, sites):
    server.fault = lambda kind, body: TIMED_OUT if kind == PIXELS and "32634" in body else None
    with pytest.raises(UserError, match=r"1 of 3 tiles failed, such as point 3 .*timed out"):
        acquire(server, LOCATIONS)
    assert [fault for _, _, fault in server.requests if fault] == [TIMED_OUT] * 3
    assert not Path("data/tiles").exists()
    (entry,) = read_ledger(Path("logs/ledgers/plots/so_far.csv"))
    assert (entry.id, entry.lon, entry.outcome) == (3, 20.25, "failed")

    build(tiles_of(plan_for(server, LOCATIONS, {"allow_failures": 1})).inputs["ledger"])
    before = server.count(PIXELS)
    store, ledger = acquire(server, LOCATIONS, {"allow_failures": 1})
    assert server.count(PIXELS) == before
    assert store.label.values.tolist() == [1, 3]
    assert ledger[3][0].outcome == "failed"

    server.fault, before = lambda kind, body: None, server.count()
    store, ledger = acquire(server, LOCATIONS)
    assert store.label.values.tolist() == [1, 2, 3]
    assert not ledger
    assert server.count() == before + 1  # its scenes are not surveyed again


@pytest.mark.slow
def test_an_edit_or_a_lost_file_fetches_only_what_is_new(server, sites):
    acquire(server, LOCATIONS[:2])
    before = server.count()
    store, ledger = acquire(server, [LOCATIONS[2], LOCATIONS[0], LOCATIONS[1], (20.2501, 47)][::-1])
    assert server.count() == before + 2
    assert ledger[2][0].cause == "overlap"
    next(Path("downloads/earth_engine/tiles").glob("*/*.zst")).unlink()
    shutil.rmtree("data/tiles")
    assert acquire(server, [LOCATIONS[2], LOCATIONS[0], LOCATIONS[1], (20.2501, 47)][::-1])[
        0
    ].identical(store)
    assert server.count() == before + 4


def test_neither_the_connection_nor_the_division_of_work_is_in_a_key(server):
    other = {"shards": 7, "requests": 9, "project": "other", "url": "http://localhost:1"}
    assert (
        plan_for(server, LOCATIONS).data_files
        == plan_for(server, LOCATIONS, None, other).data_files
    )
    assert (
        tiles_of(plan_for(server, LOCATIONS)).key
        != tiles_of(plan_for(server, LOCATIONS, {"year": 2021})).key
    )


@pytest.mark.parametrize(
    ("fault", "tries", "message"),
    [
        ((429, "Too many concurrent aggregations."), 3, "HTTP 429.* Lowering"),
        (BROKEN, 3, "HTTP 500"),
        ((503, "Earth Engine memory capacity exceeded."), 3, "HTTP 503"),
        (CUT, 3, "connection failed"),
        (JUNK, 3, "not readable"),
        (TRICKLE, 3, "no whole reply within 0.4 s"),
        ((400, f"Bad header: Bearer {TOKEN}."), 1, r"Bad header: \[hidden\]$"),
    ],
)
def test_retries_are_bounded(server, fault, tries, message):
    service = connected(server, retries=2, deadline_seconds=0.4 if fault == TRICKLE else 30)
    server.fault = lambda kind, body: fault
    with pytest.raises(RequestFailed, match=message):
        service.compute(ee.List(list(range(99))))
    assert server.count() == tries


def test_pauses_grow(server, monkeypatch):
    service, pauses = connected(server, retries=8, pause_seconds=2), []
    monkeypatch.setattr("random.uniform", max)
    monkeypatch.setattr("time.sleep", lambda seconds: seconds and pauses.append(seconds))
    server.fault = lambda kind, body: BROKEN
    with pytest.raises(RequestFailed):
        service.compute(ee.Number(1))
    assert pauses == [2, 4, 8, 16, 32, 64, 120, 120]


@pytest.mark.parametrize("refusal", [BUSY, (403, "User rate limit exceeded.")])
def test_being_throttled_is_no_failure_until_nothing_gets_through(server, refusal):
    server.fault = lambda kind, body: refusal if server.count() < 9 else None
    assert connected(server, retries=0).compute(ee.Number(7)) == 7
    server.fault = lambda kind, body: refusal
    with pytest.raises(FatalError, match=r"refused every request .* Check the project's quota"):
        connected(server, patience_seconds=0.05).compute(ee.Number(7))


def test_concurrency_follows_the_service_down_and_up_again(server, capsys):
    service, server.latency, server.slots = connected(server, requests=8, retries=0), 0.02, 2

    def answers(count):
        results = run_in_parallel(service, lambda n: service.compute(ee.Number(n)), range(count))
        return [result for _, result in sorted(results)]

    assert answers(40) == list(range(40))
    assert sum(bool(fault) for _, _, fault in server.requests) < 30
    assert capsys.readouterr().err.count("is in restricted mode") == 1
    server.slots, server.max_open_requests = None, 0
    answers(100)
    assert server.max_open_requests > 4


def test_jobs_share_one_limit_and_give_up_on_a_dead_service(server, monkeypatch):
    service, server.latency = connected(server, requests=3, retries=0), 0.05

    def job(numbers):
        results = run_in_parallel(service, lambda n: service.compute(ee.Number(n)), numbers)
        return [result for _, result in sorted(results)]

    with ThreadPoolExecutor() as jobs:
        assert list(jobs.map(job, [range(12)] * 3)) == [list(range(12))] * 3
    assert server.max_open_requests == 3
    monkeypatch.setattr("earthadapt.sources.earth_engine.service.MAX_CONSECUTIVE_FAILURES", 5)
    monkeypatch.setenv("EARTHADAPT_HALT", "note.txt")
    server.fault = lambda kind, body: (400, "Nonsense.")
    assert len(job(range(4))) == 4
    with pytest.raises(FatalError, match=r"5 requests in a row failed.*Nonsense"):
        job(range(4))


@pytest.mark.slow
def test_faults_of_the_account_and_of_assets_come_with_their_remedy(server, world, sites):
    def refusal(**changes):
        with pytest.raises(FatalError) as caught:
            check_access(SOURCE, Connection(**server.connection(**changes)))
        return str(caught.value)

    assert "earthengine authenticate" in refusal(key_file=None)
    Path("broken.json").write_text(json.dumps({"private_key": "SECRET", "client_email": "a"}))
    assert refusal(key_file="broken.json").startswith(
        "broken.json: not a service account's JSON key."
    )
    server.registered = False
    assert "not registered" in refusal()
    assert "code.earthengine.google.com/register" in refusal()
    server.registered = True
    moved = world.assets["my/copy"] = world.assets.pop(ASSETS.canopy_height)
    assert "assets.canopy_height." in refusal()
    assert server.count() == 1
    with pytest.raises(FatalError, match="is gone"):
        acquire(server, LOCATIONS)
    store, _ = acquire(server, LOCATIONS, {"assets": {"canopy_height": "my/copy"}})
    assert moved
    assert store.ETH_GCH.notnull().all()


@pytest.mark.parametrize(
    ("source", "connection", "message"),
    [
        ({"year": 2016}, {}, "year: give a year from 2017"),
        ({"year": 2999}, {}, "the last that is over"),
        ({"tile_size": 15}, {}, "even number"),
        ({"assets": {"dem": "x"}}, {}, "unknown key 'dem'"),
        ({}, {"requests": 41}, "requests: .* 40"),
        ({}, {"url": "https://googleapis.com.invalid"}, "requests carry your credentials"),
        ({}, {"key_file": "absent.json"}, "there is no file"),
    ],
)
def test_mistakes_in_the_study(server, source, connection, message):
    with pytest.raises(UserError, match=message):
        plan_for(server, LOCATIONS, source, connection)


def test_the_live_check_passes_and_notices_each_broken_assumption(server, world, capsys):
    world.site(*live_check.LAND, reach=900).whole()
    world.site(*live_check.SEA).ground(lambda x, y: -9999, lambda x, y: 255)
    for exists in (True, False, True):
        world.gedi_table([(*live_check.LAND, 80, {})], exists=exists)
    boxes = [shapely.box(9, 50, 10, 51), *[shapely.box(0, 0, 1, 1)] * 845]
    world.ecoregions([(f"region {n}", f"biome {n % 14}", box) for n, box in enumerate(boxes)])
    options = {name: server.connection()[name] for name in ("project", "key_file", "url")}
    assert print_live_check(**options), capsys.readouterr().out

    world.patches[ASSETS.canopy_height][1][1][:] = 254
    world.assets[ASSETS.climate].pop(0)
    world.assets[ASSETS.ecoregions].pop()
    del world.assets[ASSETS.gedi_index]
    assert not print_live_check(**options)
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert [line.split()[1] for line in failed] == ["elevation", "ERA5-Land", "there", "GEDI's"]
