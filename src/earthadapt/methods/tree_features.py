"""Tables of features for `trees`, made from the modalities."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
from scipy.ndimage import uniform_filter

from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.statistics import tile_moments
from earthadapt.tiles.subset import Tiles

NEIGHBOURHOOD = 5
MOST_CLASSES = 64  # beyond this, a class map such as ecoregions amounts to a location
PIXELS_IN_THE_CACHE = 65_536
_SUMMARIES: WeakKeyDictionary[Tiles, dict[str, np.ndarray]] = WeakKeyDictionary()


def usable(modalities: Mapping[str, StoredModality]) -> list[StoredModality]:
    return [
        modality
        for modality in modalities.values()
        if modality.encodes != "location"
        and not (modality.categorical and modality.channels > MOST_CLASSES)
    ]


def tile_summaries(modalities: list[StoredModality], batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """(tiles, features): class shares, and each band's mean and, per pixel, its deviation."""
    columns = []
    for modality in modalities:
        values = batch[modality.name]
        if modality.categorical:
            flat = values.reshape(len(values), -1)
            counts = np.stack([(flat == c).sum(axis=1) for c in range(modality.channels)], axis=1)
            columns.append(_divide(counts, counts.sum(axis=1, keepdims=True)))
        elif modality.per_pixel:
            count, mean, squares = np.moveaxis(tile_moments(values), 2, 0)
            columns += [np.where(count > 0, mean, np.nan), np.sqrt(_divide(squares, count))]
        else:
            columns.append(values)
    return np.concatenate(columns, axis=1)


def summaries_of(tiles: Tiles, modality: StoredModality) -> np.ndarray:
    """Return one modality's `tile_summaries` for all tiles. A map asks for them twice."""
    known = _SUMMARIES.setdefault(tiles, {})
    if modality.name not in known:
        batches = tiles.batches(max(1, PIXELS_IN_THE_CACHE // tiles.tile_size**2))
        parts = (tile_summaries([modality], tiles.read([modality.name], b)) for b in batches)
        known[modality.name] = np.concatenate(list(parts))
    return known[modality.name]


def pixel_features(modalities: list[StoredModality], batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """(tiles, pixels, features): each pixel's classes and bands, and the bands' local means."""
    layers = []
    for modality in (each for each in modalities if each.per_pixel):
        values = batch[modality.name]
        if modality.categorical:
            layers.append(np.where(values == MISSING_CLASS, np.nan, values)[:, None])
            continue
        valid = np.isfinite(values)
        total, share = (
            uniform_filter(part.astype(np.float64), NEIGHBOURHOOD, mode="constant", axes=(2, 3))
            for part in (np.where(valid, values, 0), valid)
        )
        layers += [values, _divide(total, share.round(6))]
    stacked = np.concatenate(layers, axis=1)
    return stacked.reshape(*stacked.shape[:2], -1).transpose(0, 2, 1)


def across_bands(values: np.ndarray) -> np.ndarray:
    """Summarise (tiles, bands) across the bands. For months, that is alike in both hemispheres."""
    return np.stack([summary(values, axis=1) for summary in (np.mean, np.std, np.min, np.max)], 1)


def _divide(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0)
