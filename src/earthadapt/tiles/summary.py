"""Where tiles hold values, besides the position and date that every tile has.

What a task's tiles hold: the job that measures it, and the file that the report reads.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.regions import meeting, outlines
from earthadapt.tiles.splits import (
    EVERY_BUDGET,
    SPATIAL_CV,
    TRAIN,
    Splits,
    in_parts,
    mean_and_std,
    tile_moments,
)
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles

TILES_PER_BATCH = 64
MOST_TYPICAL_TILES = 2000
WELL_COVERED = 0.75  # the quantile of the plots that sets what is typical


def has_values(tiles: Tiles) -> np.ndarray:
    found = np.zeros(len(tiles), dtype=bool)
    for modality in sorted(_measured(tiles), key=lambda each: (each.per_pixel, each.channels)):
        for positions in tiles.batches(TILES_PER_BATCH):
            if not found[positions].all():
                found[positions] |= _known(tiles, modality, positions).any(axis=(1, 2, 3))
    return found


class Coverage:
    """A place is covered if it has half of the layers, and of the bands, that most plots have.

    A modality with one value a tile counts as one band.
    """

    def __init__(self, plots: Tiles, without: Collection[str] = ()) -> None:
        self._modalities = [each for each in _measured(plots) if each.name not in without]
        self._least = least_counts(self._under_points(plots.at_most(MOST_TYPICAL_TILES)))

    def at_points(self, tiles: Tiles) -> np.ndarray:
        return np.all(self._under_points(tiles) >= self._least, axis=0)

    def of_pixels(self, tiles: Tiles, position: int) -> np.ndarray:
        """Return (y, x) for one tile."""
        counts = np.zeros((2, tiles.tile_size**2), dtype=int)
        for modality in self._modalities:
            bands = _known(tiles, modality, np.array([position])).sum(axis=1).ravel()
            counts += [bands > 0, bands]
        return np.all(counts >= self._least, axis=0).reshape(tiles.tile_size, -1)

    def _under_points(self, tiles: Tiles) -> np.ndarray:
        """Return (2, tiles): how many layers, and how many bands, have a value."""
        counts = np.zeros((2, len(tiles)), dtype=int)
        for positions in tiles.batches(tiles.patches_at_once):
            for modality in self._modalities:
                if modality.per_pixel:
                    patches = tiles.patches(modality.name, positions, 0)
                    bands = patches.holding(patches.known).sums(0).sum(axis=0, dtype=int)
                else:
                    bands = _known(tiles, modality, positions).ravel().astype(int)
                counts[:, positions] += [bands > 0, bands]
        return counts


def least_counts(counts: np.ndarray) -> np.ndarray:
    """From the layers and the bands that each plot has, return how many a place needs."""
    counts = counts[:, counts[0] > 0]
    typical = np.quantile(counts, WELL_COVERED, axis=1) if counts.size else np.zeros(2)
    return np.maximum(typical / 2, 1)[:, None]


def _measured(tiles: Tiles) -> list[StoredModality]:
    return [each for each in tiles.modalities.values() if not each.encodes]


def _known(tiles: Tiles, modality: StoredModality, positions: np.ndarray) -> np.ndarray:
    """Return (tiles, bands, y, x). A per-tile modality has one band and one pixel."""
    values = tiles.read([modality.name], positions)[modality.name]
    known = values != MISSING_CLASS if modality.categorical else ~np.isnan(values)
    if modality.per_pixel:
        return known.reshape(len(positions), -1, tiles.tile_size, tiles.tile_size)
    return known.reshape(len(positions), -1, 1, 1).any(axis=1, keepdims=True)


FORMAT, FORMAT_VERSION = "summary file", 1
STATISTICS = ("mean", "std", "min", "max")


@dataclass(frozen=True)
class Summary:
    modalities: list[StoredModality]
    label: StoredModality
    # For each modality, the share of tiles that lack it wholly, and the share of missing values.
    missing: dict[str, np.ndarray]
    bands: dict[str, np.ndarray]  # for each continuous modality: (band, STATISTICS)
    labels_by_split: dict[str, np.ndarray]  # (STATISTICS,); of classes a tile if multi-label
    tile_labels: np.ndarray  # (tile, outputs); a map's mean
    # By test split, the share of its tiles that overlap one that their model learnt from.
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
            for part in ("missing", "bands", "labels_by_split")
            for name, values in getattr(self, part).items()
        }
        optional = {"groups": self.groups, "fold_sizes": self.fold_sizes}
        arrays |= {name: values for name, values in optional.items() if values is not None}
        write_archive(path, FORMAT, FORMAT_VERSION, header, arrays | {"labels": self.tile_labels})

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)

        def part(prefix: str) -> dict[str, np.ndarray]:
            return {n.removeprefix(prefix): v for n, v in arrays.items() if n.startswith(prefix)}

        return cls(
            [StoredModality.from_json(fields) for fields in header["modalities"]],
            StoredModality.from_json(header["label"]),
            part("missing."),
            part("bands."),
            part("labels_by_split."),
            arrays["labels"],
            header.get("overlap", {}),
            arrays.get("groups"),
            arrays.get("fold_sizes"),
        )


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
    if not store.kind.is_regression:
        table = _per_tile(lambda rows: tile_labels[rows].sum(axis=1, keepdims=True), len(store))
    by_split = {name: _statistics(table[rows])[0] for name, rows in splits.rows.items()}
    modalities = list(store.modalities.values())
    folds = [*map(Splits.read, numbered_inputs(job.inputs, "fold"))]
    overlap = _overlap(store, [splits, *folds])
    groups = _commonest(store, group_by) if group_by else None
    sizes = [[len(fold.training_rows(budget)) for budget in EVERY_BUDGET] for fold in folds]
    fold_sizes = np.array(sizes) if folds else None
    Summary(
        modalities, store.label, missing, bands, by_split, tile_labels, overlap, groups, fold_sizes
    ).write(job.output)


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
    least, greatest = np.fmin.reduce(per_tile[..., 3]), np.fmax.reduce(per_tile[..., 4])
    return np.stack([*mean_and_std(per_tile[..., :3]), least, greatest], axis=1)
