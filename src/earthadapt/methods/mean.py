"""`mean`: the baseline that predicts the mean training label, or each class's frequency."""

import numpy as np

from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.settings import MethodSettings
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.subset import Tiles

BATCH_SIZE = 64


def predictor(settings: MethodSettings, context: Context) -> Predictor:
    mean = context.data.statistics[LABEL].mean

    def predict(tiles: Tiles) -> Predictions:
        size = tiles.tile_size
        tile = np.tile(mean[:, None, None], (size, size)) if context.data.label.per_pixel else mean
        for indices in tiles.batches(BATCH_SIZE):
            yield indices, np.broadcast_to(tile, (len(indices), *tile.shape))

    return Predictor(predict)
