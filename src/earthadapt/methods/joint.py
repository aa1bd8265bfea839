"""`jt`: predictions of a jointly trained checkpoint as it is, and what adaptation starts from."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from earthadapt.adaptation.batching import geographic_batches, great_circle_batches, random_batches
from earthadapt.methods import trained
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.quality import ReconstructionQuality
from earthadapt.methods.settings import MethodSettings
from earthadapt.methods.trained import BATCH_SIZE, Batch, TrainedModel
from earthadapt.models.device import device_name
from earthadapt.models.reconstruction import Reconstruction
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.subset import Tiles


class JointModel(TrainedModel):
    def __init__(self, context: Context) -> None:
        super().__init__(context.job)
        reconstruction = Reconstruction.restored(self.checkpoint, self.model)
        self.decoder = reconstruction.to(self.device).requires_grad_(False).decoder
        modalities = list(self.model.spec.modalities.values())
        self.quality = ReconstructionQuality(modalities, context.authors_scores)

    @torch.no_grad()
    def predict_and_reconstruct(self, inputs: Batch, targets: Mapping[str, Tensor]) -> np.ndarray:
        features = self.encoder(inputs)
        self.quality.add(self.decoder(features), targets)
        return self.head.predict(features).cpu().numpy()


def predictor(settings: MethodSettings, context: Context) -> Predictor:
    if not context.is_scored:  # the decoder would take half of a map's time, and serve nothing
        return trained.predictor(settings, context)
    joint = JointModel(context)

    def predict(tiles: Tiles) -> Predictions:
        for positions in tiles.batches(BATCH_SIZE):
            yield positions, joint.predict_and_reconstruct(*joint.load(tiles, positions))

    return Predictor(predict, device_name(joint.device), joint.notes(), joint.quality.take)


def batches_of(tiles: Tiles, batching: str, size: int, seed: int) -> list[np.ndarray]:
    if batching == "random":
        return random_batches(len(tiles), size, seed)
    try:
        by_place = great_circle_batches if batching == "great_circle" else geographic_batches
        return by_place(tiles.lon, tiles.lat, size)
    except ValueError as error:
        raise UserError(f"methods: {error}. Use random batches, as ttt does.") from error
