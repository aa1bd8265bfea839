"""`ridge`: the regression of `assimilate` with no network, which is its control.

The head is replaced by the mean label, and the decoder by one that gives zeros. So the regression
of `adaptation.assimilation` has only the observed modalities to go by, the image among them.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from earthadapt.adaptation.assimilation import Assimilation, Labelled
from earthadapt.methods.assimilate import usable_modalities
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.plugin import assign_regions
from earthadapt.methods.settings import MethodSettings
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS

BATCH_SIZE = 64
MIN_PROBABILITY = 1e-4  # of a class that no training tile has, whose logit would be infinite


def predictor(settings: MethodSettings, context: Context) -> Predictor:
    """Fit the regression to the training and validation tiles, on the CPU."""
    data, train = context.data, context.data.train
    link = TASK_KINDS[data.task_kind].link
    modalities = usable_modalities(train.modalities)
    decoder = ModalityDecoder(1, modalities or list(train.modalities.values()), train.tile_size)
    for parameter in decoder.parameters():
        torch.nn.init.zeros_(parameter)
    mean = torch.from_numpy(data.statistics[LABEL].mean).float()
    if link == "sigmoid":
        mean = mean.logit(MIN_PROBABILITY)
    elif link == "softmax":
        mean = (mean + MIN_PROBABILITY).log()
    if data.label.per_pixel:
        mean = mean[:, None, None].expand(-1, train.tile_size, train.tile_size)

    def load(tiles: Tiles, indices: np.ndarray) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Return what stands in for the features, the z-scored modalities, and the outputs."""
        targets = {}
        for name, values in tiles.read([m.name for m in modalities], indices).items():
            if moments := data.statistics.get(name):
                bands_last = (np.moveaxis(values, 1, -1) - moments.mean) / moments.std
                values = np.moveaxis(bands_last, -1, 1).astype(np.float32)
            targets[name] = torch.from_numpy(values)
        return torch.zeros(len(indices), 1, 1, 1), targets, mean.expand(len(indices), *mean.shape)

    def labelled_batches() -> Iterator[Labelled]:
        regions = torch.from_numpy(assign_regions(context, train))
        for indices in train.batches(BATCH_SIZE):
            yield *load(train, indices), torch.from_numpy(train.labels(indices)), regions[indices]

    arrays = context.fit_once(
        "ridge", lambda: Assimilation(decoder, labelled_batches(), link).to_arrays()
    )
    correct = Assimilation.from_arrays(decoder, arrays)

    def predict(tiles: Tiles) -> Predictions:
        for indices in tiles.batches(BATCH_SIZE):
            outputs = correct(*load(tiles, indices))
            if link != "identity":
                outputs = outputs.sigmoid() if link == "sigmoid" else outputs.softmax(dim=1)
            yield indices, outputs.numpy()

    return Predictor(predict, notes={"strength": correct.strength})
