"""`align`: each batch's features are moved to the mean and deviation of the training features."""

import numpy as np
import torch
from torch import Tensor

from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.joint import batches_of
from earthadapt.methods.settings import AlignSettings
from earthadapt.methods.trained import BATCH_SIZE, TrainedModel
from earthadapt.models.device import device_name
from earthadapt.models.scaling import as_tensors
from earthadapt.tiles.subset import Tiles

VARIANCE_EPSILON = 1e-5


def predictor(settings: AlignSettings, context: Context) -> Predictor:
    trained = TrainedModel(context.job)
    encoder, head = trained.model.encoder, trained.model.head

    @torch.no_grad()
    def features_of(tiles: Tiles, positions: np.ndarray) -> Tensor:
        return encoder(as_tensors(tiles.read(encoder.inputs, positions), trained.device))

    train = context.data.train
    sums = (len(part) * _moments(features_of(train, part)) for part in train.batches(BATCH_SIZE))
    source = torch.stack(list(sums)).sum(dim=0) / len(train)

    @torch.no_grad()
    def predict_after(tiles: Tiles, batch: np.ndarray, positions: np.ndarray) -> np.ndarray:
        features = features_of(tiles, positions)
        found = _moments(features if batch is positions else features_of(tiles, batch))
        mean, deviation = _mean_and_deviation(source.lerp(found, settings.strength))
        source_mean, source_deviation = _mean_and_deviation(source)
        aligned = (features - mean) / deviation * source_deviation + source_mean
        return head.predict(aligned.float()).cpu().numpy()

    def predict(tiles: Tiles) -> Predictions:
        for positions in batches_of(tiles, settings.batching, settings.batch_size, context.seed):
            yield positions, predict_after(tiles, positions, positions)

    return Predictor(
        predict,
        device_name(trained.device),
        trained.notes(),
        adapts_to=settings.batch_size,
        predict_after=predict_after,
    )


def _moments(features: Tensor) -> Tensor:
    """Each channel's mean and mean square."""
    powers = torch.stack([features.double(), features.double().square()])
    return powers.mean(dim=(1, 3, 4), keepdim=True)


def _mean_and_deviation(moments: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = moments
    return mean, ((square - mean.square()).clamp(min=0) + VARIANCE_EPSILON).sqrt()
