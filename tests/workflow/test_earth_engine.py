"""Whole studies on Earth Engine's stand-in.

Snakemake runs only where its own behaviour is tested: the rules up to the tile store, and stopping
after a fatal error. All other jobs run in the test's process.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr

from earthadapt.runtime.job import FatalError
from earthadapt.workflow.checks import require_data
from tests.support.earth_engine import acquire, warped, write_study
from tests.support.label_surveys import write_wosis
from tests.support.project import REPOSITORY, Project
from tests.support.real_data import REAL_DATA, needs_real_data
from tests.support.stand_in.geometry import DEGREES, transformer
from tests.support.stand_in.rasters import Grid
from tests.support.stand_in.service import BROKEN, BUSY, CUT, PIXELS, TIMED_OUT, TOKEN, private_key
from tests.support.stand_in.world import ASSETS, OPTICAL_METRES
from tests.support.tiny import build, plan_of, record_of, tiles_of

TERRAMESH = REAL_DATA / "tiles" / "terramesh"
# The last three are in Africa.
LOCATIONS = [(5.3 + 2 * step, 47.5) for step in range(14)] + [(20, 5), (25, -10), (30, -20)]
SMALL_GRID = {
    "methods": ["jt", "ttt_geo"],
    "budgets": [100],
    "seeds": [1],
    "training": {"epochs": 2, "warmup_epochs": 1},
    "bootstrap": {"resamples": 100},
}
CNN = {"cnn": {"kind": "cnn", "input": "Sentinel2", "widths": [8, 8], "strides": [1, 2]}}
BUILD_TILES = """
from tests.support.tiny import build, plan_of, tiles_of
build(tiles_of(plan_of(study="live.yaml")))
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def clone(server, tmp_path, monkeypatch):
    """A copy of the project, as the current folder."""
    project = Project.create(tmp_path / "clone")
    monkeypatch.chdir(project.root)
    return project


@pytest.mark.usefixtures("blank_figures")
def test_from_points_to_a_report(world, server, clone):
    sites = [world.site(*location).whole() for location in LOCATIONS]
    layers = [(n, *location, 0, 5, 4 + n / 4) for n, location in enumerate([*LOCATIONS, (60, 10)])]
    write_wosis(clone.root / "wosis.zip", layers)
    study = SMALL_GRID | {
        "extends": "recreate",
        "sources": {"earth_engine": {"tile_size": 16}},
        "tasks": dict.fromkeys(["biomass", "soil_nitrogen", "soil_organic_carbon", "species"])
        | {"soil_pH": {"points": {"file": "wosis.zip"}}},
        "encoders": CNN,
        "machine": {"workers": 0, "parallel_runs": 2, "earth_engine": server.connection()},
    }
    (clone.root / "tiny.yaml").write_text(json.dumps(study))
    output = clone.run("encoders=[cnn]", options=["--until", "harmonise"])
    assert "non-commercial" not in output
    assert "Earth Engine's terms" in output
    assert "a minute" in output
    assert "left" in output
    plan = plan_of(encoders=["cnn"])
    store = xr.load_dataset(tiles_of(plan).path)
    np.testing.assert_array_equal(store.label, 4 + np.arange(len(LOCATIONS)) / 4)
    for row, site in enumerate(sites):
        tile = store.isel(tile=row)
        np.testing.assert_allclose(tile.Sentinel2[4], warped(site.scene["B5"], tile), atol=0.01)
    assert server.count(PIXELS) == len(LOCATIONS)
    assert server.max_open_requests <= 4
    build(plan.report)
    scores = pd.read_csv(clone.root / "results/tiny/scores.csv")
    assert set(scores["method"]) == {"mean", "trees", "jt", "ttt_geo"}
    assert scores["value"].notna().all()
    assert b"17,60.0,10.0,dropped,no Sentinel-2 scene" in clone.read(
        "results/tiny/ledger_soil_pH.csv"
    )
    assert b"no Sentinel-2 scene" in clone.read("results/tiny/report.html")
    secrets = [TOKEN.encode(), private_key().splitlines()[1].encode()]
    for file in clone.files("."):
        assert not any(secret in clone.read(file) for secret in secrets), file
    assert TOKEN not in output


def test_failing_replies_and_a_kill_change_nothing(world, server, monkeypatch):
    for location in LOCATIONS:
        world.site(*location).whole()
    server.replies = {}
    clean, _ = acquire(server, LOCATIONS)
    shutil.rmtree("data")
    shutil.rmtree("downloads")
    write_study(Path(), server, LOCATIONS, connection={"shards": 3})
    faults = [BUSY, BROKEN, TIMED_OUT, CUT]
    server.requests.clear()

    def fault(kind, body):
        if run.poll() is None and server.count(PIXELS) == 9:
            run.kill()
        turn, step = divmod(server.count(), 5)
        return faults[turn % 4] if step == 2 else None

    server.fault = fault
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    run = subprocess.Popen([sys.executable, "-c", BUILD_TILES])
    assert run.wait(300) == -signal.SIGKILL
    finished = len(list(Path().glob("downloads/earth_engine/tiles/*/*.zst")))
    assert 0 < finished < len(LOCATIONS)
    before = len(server.requests)
    assert acquire(server, LOCATIONS, connection={"shards": 3})[0].identical(clean)
    answered = Counter(
        body for kind, body, f in server.requests[before:] if kind == PIXELS and not f
    )
    assert list(answered.values()) == [1] * (len(LOCATIONS) - finished)
    assert {fault for _, _, fault in server.requests} == {None, *faults}


def test_a_run_stops_at_once_when_an_asset_goes(world, server, clone):
    for location in LOCATIONS:
        world.site(*location).whole()
    write_study(clone.root, server, LOCATIONS, connection={"shards": 17, "requests": 1})
    server.fault = lambda kind, body: (
        kind == PIXELS and world.assets.pop(ASSETS.elevation, 0) and None
    )
    output = clone.run("study=live.yaml", status=2)
    assert "assets.elevation" in output.splitlines()[-1]
    assert "Traceback" not in output
    assert server.count(PIXELS) <= 2
    assert len(clone.files("logs/downloads/earth_engine")) <= 4
    before = server.count()
    plan = plan_of(study="live.yaml")
    with pytest.raises(FatalError, match=r"assets\.elevation"):  # now before any job starts
        require_data(plan, {artifact.path for artifact in plan.artifacts})
    assert server.count() == before + 1


@needs_real_data
def test_real_tiles_from_points_to_a_record(world, server):
    """Four tiles of 32 px at each site. The scenes are redated into one year's seasons."""
    locations, served = [], []
    for path in sorted((TERRAMESH / "S2L2A").glob("*.tif")):
        optical, radar, (elevation,), (cover,) = (
            patches_of(TERRAMESH / layer / path.name) for layer in ("S2L2A", "S1RTC", "DEM", "LULC")
        )
        grid, _ = elevation
        for east, south in ((700, 700), (1500, 700), (700, 1500), (1500, 1500)):
            locations.append(
                transformer(grid.crs, DEGREES).transform(grid.left + east, grid.top - south)
            )
            window = np.s_[south // 10 - 16 : south // 10 + 16, east // 10 - 16 : east // 10 + 16]
            served.append([values[window] for _, values in (*optical, *radar, elevation)])
        day = "2020-06-15" if locations[-1][1] > 0 else "2020-02-15"
        clear = (grid, np.zeros_like(cover[1]))
        bands = dict(zip(OPTICAL_METRES, optical, strict=True))
        bands |= {"MSK_CLDPRB": clear, "SCL": (grid, clear[1] + 4)}
        world.add_scene(ASSETS.sentinel2, day, bands, path.stem)
        world.add_scene(ASSETS.cloud_probability, day, {"probability": clear}, path.stem)
        known = {"orbitProperties_pass": "DESCENDING", "instrumentMode": "IW"}
        world.add_scene(ASSETS.sentinel1, day, dict(zip(("VV", "VH"), radar, strict=True)), **known)
        as_dynamic_world = np.array([np.nan, 0, 1, 3, 4, 6, 7, 8, np.nan, 5])[cover[1]]
        world.add_scene(ASSETS.dynamic_world, day, {"label": (grid, as_dynamic_world)})
        world.add_patch(ASSETS.elevation, elevation)
    world.site(0, 0).ground()  # canopy and WorldCover, which TerraMesh lacks
    write_study(Path(), server, locations, {"tile_size": 32})
    splits = {"train_percent": 50, "val_percent": 25}
    study = SMALL_GRID | {"extends": "live.yaml", "encoders": CNN, "splits": splits}
    Path("tiny.yaml").write_text(json.dumps(study))
    plan = plan_of()
    store = xr.load_dataset(build(tiles_of(plan)))
    stored = [store.Sentinel2, store.Sentinel1[:, 4:6], store.ASTER_GDEM[:, :1]]
    np.testing.assert_allclose(np.concatenate(stored, axis=1), served, rtol=1e-6)
    assert store.ETH_GCH.isnull().all()
    assert store.DynamicWorld.notnull().any()
    assert build(record_of(plan, "ttt_geo")).exists()


def patches_of(path):
    with rasterio.open(path) as file:
        left, top = (round(edge, 3) for edge in (file.bounds.left, file.bounds.top))
        return [(Grid(file.crs.to_string(), left, top, 10, *file.shape), b) for b in file.read()]
