"""Studies on the stand-in, built within the test's process."""

import json
from pathlib import Path

import numpy as np
import xarray as xr
from rasterio.enums import Resampling
from rasterio.io import MemoryFile
from rasterio.transform import Affine, from_origin
from rasterio.vrt import WarpedVRT

from earthadapt.labels.ledger import read_ledger
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.workflow.checks import discard_incomplete_files
from tests.support.tiny import build, tiles_of

SIZE = 16


def write_study(folder, server, points, source=None, connection=None):
    """`points` are settings, or the (lon, lat) rows of a table whose values count from 1."""
    if not isinstance(points, dict):
        rows = [f"{lon},{lat},{value}" for value, (lon, lat) in enumerate(points, start=1)]
        (folder / "plots.csv").write_text("\n".join(["lon,lat,value", *rows]))
        points = {"file": "plots.csv", "value": "value"}
    study = {
        "sources": {"live": {"kind": "earth_engine", "tile_size": SIZE} | (source or {})},
        "tasks": {"plots": {"source": "live", "points": points}},
        "machine": {"earth_engine": server.connection(**connection or {})},
    }
    (folder / "live.yaml").write_text(json.dumps(study))


def plan_for(server, points, source=None, connection=None):
    write_study(Path(), server, points, source, connection)
    plan = Plan(load_grid({"study": "live.yaml"}))
    discard_incomplete_files(plan)
    return plan


def acquire(server, points, source=None, connection=None):
    """Build the tile store. Return it, and the ledger's entries by point."""
    tiles = tiles_of(plan_for(server, points, source, connection))
    store, ledger = xr.load_dataset(build(tiles)), {}
    for entry in read_ledger(tiles.inputs["ledger"].path):
        ledger.setdefault(entry.id, []).append(entry)
    return store, ledger


def warped(patch, tile, resampling="bilinear"):
    """What GDAL makes of a served raster on a tile's grid. The stand-in does not use GDAL."""
    grid, values = patch
    transform = from_origin(grid.left, grid.top, grid.step, grid.step)
    size = tile.sizes["x"]
    with MemoryFile() as memory:
        with memory.open(
            "GTiff", grid.width, grid.height, 1, grid.crs, transform, "float64"
        ) as file:
            file.write(values.astype(np.float64), 1)
        with (
            memory.open() as file,
            WarpedVRT(
                file,
                crs=tile.crs.item(),
                transform=Affine(*tile["transform"].values),
                width=size,
                height=size,
                resampling=Resampling[resampling],
                tolerance=1e-6,
                XSCALE=1,  # or it would widen the kernel where the source is finer
                YSCALE=1,
            ) as view,
        ):
            return view.read(1)
