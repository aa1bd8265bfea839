"""Where tiles hold values, besides the position and date that every tile has."""

from collections.abc import Collection

import numpy as np

from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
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
