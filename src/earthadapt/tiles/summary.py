"""What a task's tiles hold: where they have data, and summary statistics for the report.

The splits and predictions use `has_values` and `Coverage` to skip tiles that lie on no data. The
job `make_summary` writes a `Summary`, so that the report need not open the tile store.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.regions import overlaps_any, tile_outlines
from earthadapt.tiles.splits import (
    ALL_BUDGETS,
    TRAIN,
    Reader,
    Splits,
    mean_and_std,
    read_in_chunks,
    tile_moments,
)
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles

FORMAT, FORMAT_VERSION = "summary file", 1
STATISTICS = ("mean", "std", "min", "max")
ARRAYS_BY_NAME = ("missing", "bands", "labels_by_split")  # fields of a `Summary`
TILES_PER_BATCH = 64
MAX_SAMPLED_PLOTS = 2000
TYPICAL_QUANTILE = 0.75  # of the plots' counts of layers and bands


def has_values(tiles: Tiles) -> np.ndarray:
    """Return whether each tile holds any value, apart from its location and date."""
    has_any = np.zeros(len(tiles), dtype=bool)
    cheapest_first = sorted(_measured_modalities(tiles), key=lambda m: (m.per_pixel, m.channels))
    for modality in cheapest_first:
        for indices in tiles.batches(TILES_PER_BATCH):
            if not has_any[indices].all():
                has_any[indices] |= _valid_mask(tiles, modality, indices).any(axis=(1, 2, 3))
    return has_any


class Coverage:
    """Tells which locations have at least half of the layers, and of the bands, of a typical plot.

    `counts` are those of `bands_at_points` at the plots, and by default are taken from them. A
    per-tile modality counts as one band, and those named in `without` do not count.
    """

    def __init__(
        self, plots: Tiles, without: Collection[str] = (), counts: Mapping[str, np.ndarray] = {}
    ) -> None:
        self._modalities = [m for m in _measured_modalities(plots) if m.name not in without]
        counts = counts or bands_at_points(plots.subsample(MAX_SAMPLED_PLOTS))
        self._required = min_counts(self._totals(counts, len(next(iter(counts.values()), ()))))

    def at_points(self, tiles: Tiles) -> np.ndarray:
        """Return whether the pixel under each tile's point is covered. A chip needs any value."""
        if tiles.are_chips:
            return has_values(tiles)
        counts = bands_at_points(tiles, self._modalities)
        return np.all(self._totals(counts, len(tiles)) >= self._required, axis=0)

    def of_pixels(self, tiles: Tiles, index: int) -> np.ndarray:
        """Return whether each pixel of one tile is covered, of shape (y, x)."""
        counts = np.zeros((2, tiles.tile_size**2), dtype=int)
        for modality in self._modalities:
            bands = _valid_mask(tiles, modality, np.array([index])).sum(axis=1).ravel()
            counts += [bands > 0, bands]
        return np.all(counts >= self._required, axis=0).reshape(tiles.tile_size, -1)

    def _totals(self, counts: Mapping[str, np.ndarray], tiles: int) -> np.ndarray:
        """Return how many layers, and how many bands, have a value, of shape (2, tiles)."""
        bands = np.reshape([counts[modality.name] for modality in self._modalities], (-1, tiles))
        return np.array([(bands > 0).sum(axis=0), bands.sum(axis=0)])


def bands_at_points(
    tiles: Tiles, modalities: Sequence[StoredModality] | None = None
) -> dict[str, np.ndarray]:
    """Return, for each measured modality, how many bands have a value under each tile's point."""
    modalities = _measured_modalities(tiles) if modalities is None else modalities
    counts = {modality.name: np.zeros(len(tiles), dtype=int) for modality in modalities}
    for indices in tiles.batches(tiles.patch_batch_size):
        for modality in modalities:
            if modality.per_pixel:
                patches = tiles.patches(modality.name, indices, 0)
                bands = patches.replace_values(patches.known).sums(0).sum(axis=0, dtype=int)
            else:
                bands = _valid_mask(tiles, modality, indices).ravel()
            counts[modality.name][indices] = bands
    return counts


def min_counts(counts: np.ndarray) -> np.ndarray:
    """Return the layers and bands that a location needs, (2, 1), from the plots' (2, plots)."""
    counts = counts[:, counts[0] > 0]
    typical = np.quantile(counts, TYPICAL_QUANTILE, axis=1) if counts.size else np.zeros(2)
    return np.maximum(typical / 2, 1)[:, None]


def _measured_modalities(tiles: Tiles) -> list[StoredModality]:
    return [modality for modality in tiles.modalities.values() if not modality.encodes]


def _valid_mask(tiles: Tiles, modality: StoredModality, indices: np.ndarray) -> np.ndarray:
    """Return a mask of shape (tiles, bands, y, x). A per-tile modality has one band and pixel."""
    values = tiles.read([modality.name], indices)[modality.name]
    valid = values != MISSING_CLASS if modality.categorical else ~np.isnan(values)
    if modality.per_pixel:
        return valid.reshape(len(indices), -1, tiles.tile_size, tiles.tile_size)
    return valid.reshape(len(indices), -1, 1, 1).any(axis=1, keepdims=True)


@dataclass(frozen=True)
class Summary:
    """The statistics of a task's tiles and splits that the report shows."""

    modalities: list[StoredModality]
    label: StoredModality
    missing: dict[str, np.ndarray]  # by modality: the shares of empty tiles and of missing values
    bands: dict[str, np.ndarray]  # by continuous modality: (band, STATISTICS)
    labels_by_split: dict[str, np.ndarray]  # (STATISTICS,); of the classes per tile if multi-label
    tile_labels: np.ndarray  # (tile, outputs); the tile's mean for a per-pixel label
    # By test split, the share of its tiles that overlap a training tile of their model.
    overlap: dict[str, float] = field(default_factory=dict)
    groups: np.ndarray | None = None  # each tile's commonest class of `report.group_by`, or -1
    fold_sizes: np.ndarray | None = None  # (fold, budget - 1): the tiles that a network trains on

    def write(self, path: Path) -> None:
        header = {
            "modalities": [modality.to_json() for modality in self.modalities],
            "label": self.label.to_json(),
            "overlap": self.overlap,
        }
        arrays = {
            f"{part}.{name}": values
            for part in ARRAYS_BY_NAME
            for name, values in getattr(self, part).items()
        }
        others = {"groups": self.groups, "fold_sizes": self.fold_sizes, "labels": self.tile_labels}
        arrays |= {name: values for name, values in others.items() if values is not None}
        write_archive(path, FORMAT, FORMAT_VERSION, header, arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        parts: dict[str, Any] = {part: {} for part in ARRAYS_BY_NAME}
        for key, values in arrays.items():
            part, _, name = key.partition(".")
            if part in parts:
                parts[part][name] = values
        return cls(
            [StoredModality.from_json(fields) for fields in header["modalities"]],
            StoredModality.from_json(header["label"]),
            tile_labels=arrays["labels"],
            overlap=header.get("overlap", {}),
            groups=arrays.get("groups"),
            fold_sizes=arrays.get("fold_sizes"),
            **parts,
        )


def make_summary(job: Job, group_by: str | None) -> None:
    """Write a task's `Summary`. `group_by` names the categorical modality that groups its tiles."""
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    folds = [Splits.read(path) for path in numbered_inputs(job.inputs, "fold")]
    missing, bands = {}, {}
    for done, (name, modality) in enumerate(store.modalities.items(), start=1):
        missing[name], statistics = measure_variable(store, name)
        if not modality.categorical:
            bands[name] = statistics
        job.progress(done, len(store.modalities), "modality")
    table = _tile_table(store.read_labels, len(store))
    tile_labels = np.where(table[..., 0] > 0, table[..., 1], np.nan).astype(np.float32)
    if not store.kind.is_regression:
        table = _tile_table(lambda rows: tile_labels[rows].sum(axis=1, keepdims=True), len(store))
    sizes = [[len(fold.training_rows(budget)) for budget in ALL_BUDGETS] for fold in folds]
    Summary(
        list(store.modalities.values()),
        store.label,
        missing,
        bands,
        labels_by_split={name: _pool_table(table[rows])[0] for name, rows in splits.rows.items()},
        tile_labels=tile_labels,
        overlap=_overlap_shares(store, splits, folds),
        groups=_commonest_classes(store, group_by) if group_by else None,
        fold_sizes=np.array(sizes) if folds else None,
    ).write(job.output)


def measure_variable(store: TileStore, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the shares of empty tiles and of missing values, and (band, STATISTICS)."""
    read = store.read_labels if name == LABEL else partial(_read_as_float, store, name)
    table = _tile_table(read, len(store))
    modality = store.label if name == LABEL else store.modalities[name]
    counts = table[..., 0]
    pixels = store.tile_size**2 if modality.per_pixel else 1
    shares = np.array([np.mean(~counts.any(axis=1)), 1 - counts.mean() / pixels])
    return shares, _pool_table(table)


def _commonest_classes(store: TileStore, name: str) -> np.ndarray:
    tiles = (store.read(name, np.array([row])).ravel() for row in range(len(store)))
    counts = (np.bincount(tile[tile != MISSING_CLASS]) for tile in tiles)
    return np.array([bins.argmax() if len(bins) else MISSING_CLASS for bins in counts], np.int16)


def _overlap_shares(store: TileStore, task_splits: Splits, folds: list[Splits]) -> dict[str, float]:
    shapes = tile_outlines(store)
    if None in shapes:
        return dict.fromkeys(task_splits.test_splits, np.nan)
    masks = defaultdict(list)
    for splits in (task_splits, *folds):
        training_shapes = shapes[splits.rows[TRAIN]]
        for name in splits.test_splits:
            if name != splits.tested_by_folds:
                masks[name].append(overlaps_any(shapes[splits.rows[name]], training_shapes))
    return {name: float(np.concatenate(masks[name]).mean()) for name in task_splits.test_splits}


def _read_as_float(store: TileStore, name: str, rows: np.ndarray) -> np.ndarray:
    values = store.read(name, rows)
    if store.modalities[name].categorical:
        return np.where(values == MISSING_CLASS, np.nan, values)[:, None]
    return values


def _tile_table(read: Reader, count: int) -> np.ndarray:
    """Return (tiles, bands, 5): the three `tile_moments`, the minimum and the maximum."""
    parts = []
    for values in read_in_chunks(read, np.arange(count)):
        flat = values.reshape(*values.shape[:2], -1)
        extremes = np.fmin.reduce(flat, axis=2), np.fmax.reduce(flat, axis=2)
        parts.append(np.dstack([tile_moments(values), *extremes]))
    return np.concatenate(parts)


def _pool_table(table: np.ndarray) -> np.ndarray:
    """Pool a `_tile_table` over its tiles, to the shape (band, STATISTICS)."""
    minimum, maximum = np.fmin.reduce(table[..., 3]), np.fmax.reduce(table[..., 4])
    return np.stack([*mean_and_std(table[..., :3]), minimum, maximum], axis=1)
