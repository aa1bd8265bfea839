"""A tiny study on made-up rasters, and ways to build parts of it within the test's process."""

import shutil
from contextlib import contextmanager
from unittest import mock

import netCDF4
import numpy as np
import rasterio
from rasterio.transform import from_bounds

from earthadapt.keys import revisions
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.workflow.jobs import make

BOUNDS = (-8, 20, 32, 56)  # north Africa and Europe
SHAPE = (72, 80)

STUDY = """\
description: Made-up data.
sources:
  local:
    grid: {bounds: [-8, 20, 32, 56], resolution: 0.5, tile_size: 8}
    modalities:
      image: {raster: rasters/image.tif, bands: [red, green, blue]}
      cover: {raster: rasters/cover.tif, classes: &classes {10: low, 20: middle, 300: high}}
      rain: {raster: rasters/rain.tif, per_pixel: false}
tasks:
  height: {source: local, kind: pixel_regression, label: {raster: rasters/height.tif}}
encoders:
  cnn: {kind: cnn, input: image, widths: [8, 8], strides: [1, 2]}
methods: [ft, jt, ttt_geo]
budgets: [100]
seeds: [1]
training: {epochs: 3, warmup_epochs: 1, peak_rate: 1e-2, batch_size: 16}
bootstrap: {resamples: 100}
"""
OTHER_TASKS = {
    "mean_height": {
        "source": "local",
        "kind": "tile_regression",
        "label": {"raster": "rasters/height.tif"},
    },
    "covers": {
        "source": "local",
        "kind": "multilabel",
        "label": {"raster": "rasters/cover.tif", "classes": {"10": "low", "300": "high"}},
    },
}


def write_raster(path, values, bounds=BOUNDS, crs="EPSG:4326", **profile):
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = from_bounds(*bounds, width, height)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, values.dtype, **profile
    ) as raster:
        raster.write(values)
    return path


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read()


def write_tiny_study(folder):
    generator = np.random.default_rng(0)
    row, column = np.indices(SHAPE)
    relief = np.sin(row / 5) + np.cos(column / 7)
    image = 1500 + 500 * np.stack([relief, -relief, 0 * relief])
    image += generator.normal(0, 100, image.shape)
    image[:, :3, :5] = np.nan
    height = 100 + 30 * relief
    height[::9, ::7] = np.nan
    cover = np.array([10, 20, 300], dtype=np.int16)[np.digitize(relief, [-0.7, 0.7])]
    rasters = folder / "rasters"
    write_raster(rasters / "image.tif", image.astype(np.float32), nodata=np.nan)
    write_raster(rasters / "height.tif", height.astype(np.float32), nodata=np.nan)
    write_raster(rasters / "cover.tif", cover)
    write_raster(rasters / "rain.tif", (50 + 10 * relief).astype(np.float32))
    (folder / "tiny.yaml").write_text(STUDY)


def changed_store(path, copy):
    """Open a copy for writing, without the checksums that would refuse its new values."""
    file = netCDF4.Dataset(shutil.copy(path, copy), "r+")
    file.renameGroup("checksums", "former_checksums")
    return file


def plan_of(**changes):
    return Plan(load_grid({"study": "tiny.yaml", **changes}))


def build(artifact):
    """Make an artifact and what it needs, as the workflow would, and return its path."""
    if not artifact.path.exists():
        for upstream in artifact.upstream:
            build(upstream)
        make(artifact)
    return artifact.path


def record_of(plan, method, task=None):
    return next(
        record
        for run, record in plan.records.items()
        if run.method == method and task in (None, run.task)
    )


def checkpoint_of(plan, method, task=None):
    return record_of(plan, method, task).inputs["checkpoint"]


def tiles_of(plan, task=None):
    return record_of(plan, "mean", task).inputs["tiles"]


def splits_of(plan, task=None):
    return record_of(plan, "mean", task).inputs["splits"]


@contextmanager
def as_if_edited(*stages):
    """Within the block, keys are as they would be after an edit to the code of these stages."""
    real_hash = revisions.logic_hash
    revisions.code_digest.cache_clear()
    try:
        with mock.patch.object(
            revisions, "logic_hash", lambda path: "edited" if path in stages else real_hash(path)
        ):
            yield
    finally:
        revisions.code_digest.cache_clear()
