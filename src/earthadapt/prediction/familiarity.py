"""Whether a tile resembles any that the model has learnt from.

After Meyer and Pebesma's area of applicability: a tile is unfamiliar if it is further from every
training tile than nearly all validated tiles were from theirs.
"""

import numpy as np
from sklearn.neighbors import NearestNeighbors

from earthadapt.methods.tree_features import tile_summaries, usable
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import TRAIN, VAL, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

FAMILIAR_SHARE = 0.95
ABSENCE = 3  # as far as three standard deviations
MOST_REFERENCES = 10_000
PIXELS_PER_BATCH = 250_000


class Familiarity:
    def __init__(self, store: TileStore, splits: Splits) -> None:
        self._modalities = usable(store.modalities)
        step = -(-len(splits.rows[TRAIN]) // MOST_REFERENCES)
        known = self._summaries(Tiles(store, splits.rows[TRAIN][::step]))
        self._centres = [np.ma.masked_invalid(each).mean(axis=0).filled(0) for each in known]
        self._scales = [self._scale(*pair) for pair in zip(self._modalities, known, strict=True)]
        places = self._places(known)
        self._neighbours = NearestNeighbors(n_neighbors=1).fit(places)
        if splits.folds is None:
            validated = self._distances(Tiles(store, splits.rows[VAL]))
        else:
            folds = splits.folds[::step]
            validated = np.concatenate(
                [_nearest(places[folds == f], places[folds != f]) for f in np.unique(folds)]
            )
        self._limit = np.quantile(validated, FAMILIAR_SHARE) + 1e-6

    def unfamiliar(self, tiles: Tiles) -> np.ndarray:
        return self._distances(tiles) > self._limit

    def _distances(self, tiles: Tiles) -> np.ndarray:
        return self._neighbours.kneighbors(self._places(self._summaries(tiles)))[0][:, 0]

    def _summaries(self, tiles: Tiles) -> list[np.ndarray]:
        batches = list(tiles.batches(max(1, PIXELS_PER_BATCH // tiles.tile_size**2)))
        return [
            np.concatenate([tile_summaries([each], tiles.read([each.name], b)) for b in batches])
            for each in self._modalities
        ]

    @staticmethod
    def _scale(modality: StoredModality, known: np.ndarray) -> np.ndarray:
        """Return scales that make each modality weigh alike. Class shares stay unscaled."""
        if modality.categorical:
            return np.ones(known.shape[1])
        spread = np.ma.masked_invalid(known).std(axis=0).filled(0)
        return np.where(spread > 1e-9, spread, 1) * np.sqrt(known.shape[1])

    def _places(self, summaries: list[np.ndarray]) -> np.ndarray:
        """Return features: a missing value stands at the mean, and absence is one more."""
        parts = zip(summaries, self._centres, self._scales, strict=True)
        scaled = [np.nan_to_num((each - centre) / scale) for each, centre, scale in parts]
        absent = [ABSENCE * np.isnan(each).mean(axis=1, keepdims=True) for each in summaries]
        return np.concatenate([*scaled, *absent], axis=1)


def _nearest(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    return NearestNeighbors(n_neighbors=1).fit(others).kneighbors(places)[0][:, 0]
