"""The jobs that cut tiles around points from local rasters, and account for them."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from earthadapt.labels.ledger import DROPPED, INCOMPLETE, write_ledger
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.rasters.lattice import tiles_around
from earthadapt.sources.rasters.layers import (
    Layer,
    in_blocks,
    open_layers,
    source_bands_of,
)
from earthadapt.sources.rasters.settings import LOCATION_MODALITY, RasterSettings
from earthadapt.tiles.geography import encode_location
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import Coverage, least_counts
from earthadapt.tiles.writer import Placement, writing

LARGEST_STORE_BYTES = 10**12
CURVE_BITS = 20


def make_store(job: Job, source: RasterSettings, task_kind: str) -> None:
    cut_points(job, Points.read(job.inputs["listed points"]), source, task_kind)


def cut_points(job: Job, points: Points, source: RasterSettings, task_kind: str) -> None:
    placement = replace(tiles_around(source.grid, points.lon, points.lat), date=points.days)
    with ExitStack() as opened:
        layers = open_layers(source, job.inputs, None, opened)
        modalities = [layer.modality for layer in layers.values()]
        _require_small_enough(placement, modalities)
        for layer in layers.values():
            layer.find_classes(map(placement.of, _blocks_of_neighbours(placement)))
        modalities = [layer.modality for layer in layers.values()]
        if source.location:
            modalities.append(LOCATION_MODALITY)
        empty = write_tiles(
            job.output,
            placement,
            layers,
            modalities,
            points,
            task_kind,
            lambda done: job.progress(done, len(points), "tile"),
        )
    if all(empty[name] == len(points) for name in layers):
        raise UserError(
            f"no layer has a value at any of the points, the first of which is {points.lon[0]:g}, "
            f"{points.lat[0]:g}. Check that longitude and latitude are not swapped, and each CRS."
        )
    for name, count in (+empty).items():
        job.log.note(f"{name}: {count:,} of {len(points):,} points lie outside it, or on no data")
    for decision in (line for layer in layers.values() for line in layer.described.in_words()):
        job.log.note(decision)


def write_tiles(
    path: Path,
    placement: Placement,
    layers: Mapping[str, Layer],
    modalities: Sequence[StoredModality],
    points: Points,
    task_kind: str,
    progress: Callable[[int], None] = lambda done: None,
) -> Counter[str]:
    """Write a store, and count the tiles without a value of each modality."""
    empty: Counter[str] = Counter()
    cut = [each for each in modalities if each.name != LOCATION]
    with writing(path, task_kind, placement, modalities, points.label(task_kind)) as store:
        store.file.source_bands = json.dumps(source_bands_of(layers))
        store.file.createVariable("id", "i8", ("tile",))[:] = points.ids
        whole = {LABEL: points.labels, LOCATION: encode_location(placement.lon, placement.lat)}
        whole |= {m.name: np.empty(store.file[m.name].shape) for m in cut if not m.per_pixel}
        done = 0
        for rows in _blocks_of_neighbours(placement):
            tiles = placement.of(rows)
            for name in (each.name for each in cut):
                shape = len(rows), *store.file[name].shape[1:]
                values = layers[name].read(tiles) if name in layers else np.full(shape, np.nan)
                empty[name] += int(np.isnan(values).reshape(len(rows), -1).all(axis=1).sum())
                if name in whole:
                    whole[name][rows] = values
                    continue
                for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows) > 1) + 1):
                    store.put(name, rows[run[0]], values[run])
            progress(done := done + len(rows))
        for name in set(whole) & set(store.unwritten):
            store.put(name, 0, whole[name])
    return empty


def covered_points(source: RasterSettings, points: Points) -> np.ndarray:
    """Whether enough of the user's own layers have a value at each point."""
    pixels = tiles_around(source.grid.model_copy(update={"tile_size": 1}), points.lon, points.lat)
    counts = np.zeros((2, len(points)), dtype=int)
    with ExitStack() as opened:
        for name, settings in source.modalities.items():
            raster = Layer(name, settings, settings.local_files, None, opened).raster
            for rows in _blocks_of_neighbours(pixels):
                bands = np.isfinite(raster.read_at(pixels.of(rows))).sum(axis=(1, 2, 3))
                counts[:, rows] += [bands > 0, bands]
    return np.all(counts >= least_counts(counts), axis=0)


def make_ledger(job: Job, own_plots: bool = False) -> None:
    points, store = Points.read(job.inputs["listed points"]), TileStore(job.inputs["tiles"])
    entries = list(points.ledger)
    for rows in in_blocks(np.arange(len(store)), store.tile_size):
        for name, modality in store.modalities.items():
            values = store.read(name, rows).reshape(len(rows), -1)
            absent = values == MISSING_CLASS if modality.categorical else np.isnan(values)
            lacking = rows[absent.all(axis=1)]
            entries += [
                points.entry(row, INCOMPLETE, name, "outside the layer, or on no data")
                for row in lacking
            ]
    if own_plots:
        every = Tiles(store, np.arange(len(store)))
        bare = np.flatnonzero(~Coverage(every).at_points(every))
        entries += [points.entry(row, DROPPED, "on no data") for row in bare]
    write_ledger(job.output, entries)


def _blocks_of_neighbours(placement: Placement) -> list[np.ndarray]:
    """Group tiles along a Z-order curve, so that GDAL decodes few of a raster's blocks twice."""
    x, y = ((np.array([placement.lon + 180, placement.lat + 90]) / 361) * 2**CURVE_BITS).astype(int)
    curve = sum(((x >> bit & 1) | (y >> bit & 1) << 1) << 2 * bit for bit in range(CURVE_BITS))
    return [
        np.sort(rows) for rows in in_blocks(np.argsort(curve, kind="stable"), placement.tile_size)
    ]


def _require_small_enough(placement: Placement, modalities: Sequence[StoredModality]) -> None:
    maps = sum(1 if each.categorical else each.channels for each in modalities if each.per_pixel)
    size = 4 * len(placement.lon) * maps * placement.tile_size**2
    if size > LARGEST_STORE_BYTES:
        raise UserError(
            f"the tiles would hold {size / 1e12:,.1f} TB of values, and the limit is "
            f"{LARGEST_STORE_BYTES / 1e12:g} TB. Use smaller tiles, or fewer points or bands."
        )
