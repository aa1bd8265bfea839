"""Where tiles hold values, besides the position and date that every tile has."""

import numpy as np

from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.subset import Tiles

TILES_PER_BATCH = 64


def has_values(tiles: Tiles) -> np.ndarray:
    found = np.zeros(len(tiles), dtype=bool)
    for modality in _measured(tiles):
        for positions in tiles.batches(TILES_PER_BATCH):
            if not found[positions].all():
                found[positions] |= _known(tiles, modality, positions).any(axis=(1, 2))
    return found


def covered(tiles: Tiles, position: int) -> np.ndarray:
    """(y, x): where any modality has a value. One per tile covers it all."""
    found = np.zeros((tiles.tile_size,) * 2, dtype=bool)
    for modality in _measured(tiles):
        if not found.all():
            found |= _known(tiles, modality, np.array([position]))[0]
    return found


def _measured(tiles: Tiles) -> list[StoredModality]:
    """Return the measured modalities. The cheapest to read come first."""
    measured = (each for each in tiles.modalities.values() if not each.encodes)
    return sorted(measured, key=lambda each: (each.per_pixel, each.channels))


def _known(tiles: Tiles, modality: StoredModality, positions: np.ndarray) -> np.ndarray:
    values = tiles.read([modality.name], positions)[modality.name]
    known = values != MISSING_CLASS if modality.categorical else ~np.isnan(values)
    side = tiles.tile_size if modality.per_pixel else 1
    return known.reshape(len(positions), -1, side, side).any(axis=1)
