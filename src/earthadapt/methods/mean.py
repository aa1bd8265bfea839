"""`mean`: the training budget's mean label, or each class's frequency, everywhere."""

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
        one = np.tile(mean[:, None, None], (size, size)) if context.data.label.per_pixel else mean
        for positions in tiles.batches(BATCH_SIZE):
            yield positions, np.broadcast_to(one, (len(positions), *one.shape))

    return Predictor(predict)
