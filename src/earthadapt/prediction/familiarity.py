"""How unlike a tile is to all that the model has learnt from.

After Meyer and Pebesma's area of applicability: a tile is unfamiliar if it is further from every
training tile than nearly all validated tiles were from theirs.
"""

from collections.abc import Callable

import numpy as np

from earthadapt.methods.tree_features import summaries_of, usable
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import TRAIN, VAL, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

FAMILIAR_SHARE = 0.95
ABSENCE = 3  # as far as three standard deviations
MOST_REFERENCES = 10_000
DISTANCES_AT_ONCE = 200_000
Places = Callable[[Tiles], np.ndarray]  # gives (tiles, features)


class Familiarity:
    """Distances are between a method's own `places`, or else between summaries of the tiles."""

    def __init__(self, store: TileStore, splits: Splits, places: Places | None) -> None:
        step = -(-len(splits.rows[TRAIN]) // MOST_REFERENCES)
        references = Tiles(store, splits.rows[TRAIN][::step])
        self.places_of = places or SummaryPlaces(references)
        self._known = known = self.places_of(references)
        if splits.folds is None:
            validated = _nearest(self.places_of(Tiles(store, splits.rows[VAL])), known)
        else:
            folds = splits.folds[::step]
            validated = np.concatenate(
                [_nearest(known[folds == f], known[folds != f]) for f in np.unique(folds)]
            )
        self._limit = np.quantile(validated, FAMILIAR_SHARE) + 1e-6

    def dissimilarity(self, places: np.ndarray) -> np.ndarray:
        """Return the distance to the nearest training tile. Above 1, a tile is unfamiliar."""
        return _nearest(places, self._known) / self._limit


class SummaryPlaces:
    def __init__(self, references: Tiles) -> None:
        self._modalities = usable(references.modalities)
        known = self._summaries(references)
        self._centres = [np.ma.masked_invalid(each).mean(axis=0).filled(0) for each in known]
        self._scales = [self._scale(*pair) for pair in zip(self._modalities, known, strict=True)]

    def __call__(self, tiles: Tiles) -> np.ndarray:
        """Return features: a missing value stands at the mean, and absence is one more."""
        summaries = self._summaries(tiles)
        parts = zip(summaries, self._centres, self._scales, strict=True)
        scaled = [np.nan_to_num((each - centre) / scale) for each, centre, scale in parts]
        absent = [ABSENCE * np.isnan(each).mean(axis=1, keepdims=True) for each in summaries]
        return np.concatenate([*scaled, *absent], axis=1)

    def _summaries(self, tiles: Tiles) -> list[np.ndarray]:
        return [summaries_of(tiles, each) for each in self._modalities]

    @staticmethod
    def _scale(modality: StoredModality, known: np.ndarray) -> np.ndarray:
        """Return scales that make each modality weigh alike. Class shares stay unscaled."""
        if modality.categorical:
            return np.ones(known.shape[1])
        spread = np.ma.masked_invalid(known).std(axis=0).filled(0)
        size = np.abs(np.nan_to_num(known)).max(axis=0)
        return np.where(spread > 1e-9 * size, spread, 1) * np.sqrt(known.shape[1])


def _nearest(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    """One product finds the nearest. Its distance is then taken exactly."""
    halves, columns = (others**2).sum(axis=1) / 2, np.ascontiguousarray(others.T)
    step, nearest = max(64, DISTANCES_AT_ONCE // len(others)), np.empty(len(places), dtype=int)
    for start in range(0, len(places), step):
        closeness = places[start : start + step] @ columns
        closeness -= halves
        nearest[start : start + step] = closeness.argmax(axis=1)
    differences = others[nearest] - places
    return np.sqrt(np.einsum("ij,ij->i", differences, differences), dtype=np.float64)
