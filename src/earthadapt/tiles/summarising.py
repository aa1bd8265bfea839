"""The job that describes a task's tiles and labels."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from earthadapt.runtime.job import Job
from earthadapt.tiles.folds import fold_inputs
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.overlap import meeting, outlines
from earthadapt.tiles.splits import SPATIAL_CV, TRAIN, Splits
from earthadapt.tiles.statistics import in_parts, tile_moments
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.summary import Summary


def make_summary(job: Job, group_by: str | None) -> None:
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    missing, bands = {}, {}
    for done, (name, modality) in enumerate(store.modalities.items(), start=1):
        missing[name], statistics = measure(store, name)
        if not modality.categorical:
            bands[name] = statistics
        job.progress(done, len(store.modalities), "modality")
    table = _per_tile(store.read_labels, len(store))
    tile_labels = np.where(table[..., 0] > 0, table[..., 1], np.nan).astype(np.float32)
    if not store.task_kind.endswith("regression"):
        table = _per_tile(lambda rows: tile_labels[rows].sum(axis=1, keepdims=True), len(store))
    by_split = {name: _statistics(table[rows])[0] for name, rows in splits.rows.items()}
    modalities = list(store.modalities.values())
    overlap = _overlap(store, [splits, *(Splits.read(job.inputs[r]) for r in fold_inputs(job))])
    groups = _commonest(store, group_by) if group_by else None
    Summary(modalities, store.label, missing, bands, by_split, tile_labels, overlap, groups).write(
        job.output
    )


def measure(store: TileStore, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The shares of tiles and of values that are missing, and each band's statistics."""
    is_label = name == LABEL
    table = _per_tile(
        store.read_labels if is_label else partial(_with_nan, store, name), len(store)
    )
    per_pixel = (store.label if is_label else store.modalities[name]).per_pixel
    counts, values_a_band = table[..., 0], store.tile_size**2 if per_pixel else 1
    shares = np.array([np.mean(~counts.any(axis=1)), 1 - counts.mean() / values_a_band])
    return shares, _statistics(table)


def _commonest(store: TileStore, name: str) -> np.ndarray:
    tiles = (store.read(name, np.array([row])).ravel() for row in range(len(store)))
    counts = (np.bincount(tile[tile != MISSING_CLASS]) for tile in tiles)
    return np.array([each.argmax() if len(each) else MISSING_CLASS for each in counts], np.int16)


def _overlap(store: TileStore, divisions: list[Splits]) -> dict[str, float]:
    shapes, found = outlines(store), defaultdict(list)
    for splits in divisions:
        for name in splits.test_splits:
            if not (name == SPATIAL_CV and splits.folds is not None):
                found[name].append(meeting(shapes[splits.rows[name]], shapes[splits.rows[TRAIN]]))
    if None in shapes:
        return dict.fromkeys(divisions[0].test_splits, np.nan)
    return {name: float(np.concatenate(found[name]).mean()) for name in divisions[0].test_splits}


def _with_nan(store: TileStore, name: str, rows: np.ndarray) -> np.ndarray:
    values = store.read(name, rows)
    if store.modalities[name].categorical:
        return np.where(values == MISSING_CLASS, np.nan, values)[:, None]
    return values


def _per_tile(read: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """(tiles, bands, 5): count, mean, squared deviations, least and greatest."""
    parts = []
    for values in in_parts(read, np.arange(count)):
        flat = values.reshape(*values.shape[:2], -1)
        ends = [extreme.reduce(flat, axis=2)[..., None] for extreme in (np.fmin, np.fmax)]
        parts.append(np.concatenate([tile_moments(values), *ends], axis=2))
    return np.concatenate(parts)


def _statistics(per_tile: np.ndarray) -> np.ndarray:
    count, mean, squares, least, greatest = np.moveaxis(per_tile, 2, 0)
    total = np.where(count.any(axis=0), count.sum(axis=0), np.nan)
    grand_mean = (count * mean).sum(axis=0) / total
    std = np.sqrt((squares + count * (mean - grand_mean) ** 2).sum(axis=0) / total)
    return np.stack([grand_mean, std, np.fmin.reduce(least), np.fmax.reduce(greatest)], axis=1)
