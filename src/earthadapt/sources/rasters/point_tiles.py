"""The jobs that cut a tile around each point from rasters, and list the incomplete tiles.

The command `tiles` calls `cut_points` directly, and `predict` calls `write_tiles`.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from earthadapt.labels.ledger import DROPPED, INCOMPLETE, write_ledger
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.rasters.lattice import tiles_around
from earthadapt.sources.rasters.layers import Layer, make_batches, open_layers, source_bands_of
from earthadapt.sources.rasters.settings import LOCATION_MODALITY, RasterSettings
from earthadapt.tiles.geography import encode_location
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import Coverage, min_counts
from earthadapt.tiles.writer import Placement, open_store_writer

MAX_STORE_BYTES = 10**12
CURVE_BITS = 20  # per coordinate, of the Z-order curve


def make_store(job: Job, source: RasterSettings, task_kind: str) -> None:
    """Write the tile store of a task around points."""
    cut_points(job, Points.read(job.inputs["listed points"]), source, task_kind)


def cut_points(job: Job, points: Points, source: RasterSettings, task_kind: str) -> None:
    """Write a tile around each point as the job's output, and note what is missing."""
    placement = replace(tiles_around(source.grid, points.lon, points.lat), date=points.days)
    with ExitStack() as exit_stack:
        layers = open_layers(source.modalities, job.inputs, None, exit_stack)
        _check_store_size(placement, [layer.modality for layer in layers.values()])
        for layer in layers.values():
            layer.find_classes(map(placement.of, _spatial_batches(placement)))
        modalities = [layer.modality for layer in layers.values()]
        if source.location:
            modalities.append(LOCATION_MODALITY)
        empty = write_tiles(job.output, placement, layers, modalities, points, task_kind, job)
    if all(empty[name] == len(points) for name in layers):
        raise UserError(
            f"no layer has a value at any of the points, the first of which is {points.lon[0]:g}, "
            f"{points.lat[0]:g}. Check that longitude and latitude are not swapped, and each CRS."
        )
    for name, count in (+empty).items():
        job.log.note(f"{name}: {count:,} of {len(points):,} points lie outside it, or on no data")
    for layer in layers.values():
        for decision in layer.description.notes():
            job.log.note(decision)


def write_tiles(
    path: Path,
    placement: Placement,
    layers: Mapping[str, Layer],
    modalities: Sequence[StoredModality],
    points: Points,
    task_kind: str,
    job: Job | None = None,
) -> Counter[str]:
    """Write a tile store, and return for each modality how many tiles have no value.

    A modality that is not among the `layers` is written as missing. A `job` shows the progress.
    """
    empty: Counter[str] = Counter()
    rasters = [modality for modality in modalities if modality.name != LOCATION]
    label = points.label(task_kind)
    with open_store_writer(path, task_kind, placement, modalities, label) as store:
        store.file.source_bands = json.dumps(source_bands_of(layers))
        store.file.createVariable("id", "i8", ("tile",))[:] = points.ids
        # Per-tile values are small, so they are gathered here and written at the end.
        small = {LABEL: points.labels, LOCATION: encode_location(placement.lon, placement.lat)}
        small |= {m.name: np.empty(store.file[m.name].shape) for m in rasters if not m.per_pixel}
        done = 0
        for indices in _spatial_batches(placement):
            tiles = placement.of(indices)
            # Tiles with consecutive indices are written together.
            runs = np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices) > 1) + 1)
            for name in (modality.name for modality in rasters):
                shape = len(indices), *store.file[name].shape[1:]
                values = layers[name].read(tiles) if name in layers else np.full(shape, np.nan)
                empty[name] += int(np.isnan(values).reshape(len(indices), -1).all(axis=1).sum())
                if name in small:
                    small[name][indices] = values
                    continue
                for run in runs:
                    store.put(name, indices[run[0]], values[run])
            done += len(indices)
            if job:
                job.progress(done, len(points), "tile")
        for name in set(small) & set(store.unwritten):
            store.put(name, 0, small[name])
    return empty


def covered_points(source: RasterSettings, points: Points) -> np.ndarray:
    """Return a mask of the points at which enough of the user's own layers have a value."""
    pixels = tiles_around(source.grid.model_copy(update={"tile_size": 1}), points.lon, points.lat)
    counts = np.zeros((2, len(points)), dtype=int)
    with ExitStack() as exit_stack:
        for name, settings in source.modalities.items():
            raster = Layer(name, settings, settings.local_files, None, exit_stack).raster
            for indices in _spatial_batches(pixels):
                bands = np.isfinite(raster.read_at(pixels.of(indices))).sum(axis=(1, 2, 3))
                counts[:, indices] += [bands > 0, bands]
    return np.all(counts >= min_counts(counts), axis=0)


def make_ledger(job: Job, own_plots: bool = False) -> None:
    """Write the points' ledger, with an entry for each modality that a tile lacks.

    With `own_plots`, it also lists as dropped the points at which too few layers have a value.
    """
    points = Points.read(job.inputs["listed points"])
    store = TileStore(job.inputs["tiles"])
    entries = list(points.ledger)
    for indices in make_batches(np.arange(len(store)), store.tile_size):
        for name, modality in store.modalities.items():
            values = store.read(name, indices).reshape(len(indices), -1)
            absent = values == MISSING_CLASS if modality.categorical else np.isnan(values)
            empty = indices[absent.all(axis=1)]
            entries += points.entries(empty, INCOMPLETE, name, "outside the layer, or on no data")
    if own_plots:
        tiles = Tiles(store, np.arange(len(store)))
        uncovered = np.flatnonzero(~Coverage(tiles).at_points(tiles))
        entries += points.entries(uncovered, DROPPED, "on no data")
    write_ledger(job.output, entries)


def _spatial_batches(placement: Placement) -> list[np.ndarray]:
    """Group tiles along a Z-order curve, so that GDAL decodes few of a raster's blocks twice."""
    x, y = ((np.array([placement.lon + 180, placement.lat + 90]) / 361) * 2**CURVE_BITS).astype(int)
    curve = sum(((x >> bit & 1) | (y >> bit & 1) << 1) << 2 * bit for bit in range(CURVE_BITS))
    order = np.argsort(curve, kind="stable")
    return [np.sort(batch) for batch in make_batches(order, placement.tile_size)]


def _check_store_size(placement: Placement, modalities: Sequence[StoredModality]) -> None:
    bands = sum(1 if m.categorical else m.channels for m in modalities if m.per_pixel)
    size = 4 * len(placement.lon) * bands * placement.tile_size**2
    if size > MAX_STORE_BYTES:
        raise UserError(
            f"the tiles would hold {size / 1e12:,.1f} TB of values, and the limit is "
            f"{MAX_STORE_BYTES / 1e12:g} TB. Use smaller tiles, or fewer points or bands."
        )
