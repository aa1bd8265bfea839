"""`lp` and `ft`: predictions of a checkpoint as it is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.settings import MethodSettings
from earthadapt.models.checkpoint import Checkpoint
from earthadapt.models.device import device_name, prepare_device
from earthadapt.models.encoders.base import weights_of
from earthadapt.models.scaling import ReconstructionTargets, as_tensors
from earthadapt.runtime.job import Job
from earthadapt.tiles.subset import Tiles

BATCH_SIZE = 64
Batch = dict[str, Tensor]


class TrainedModel:
    """A job's checkpoint, in eval mode on the device."""

    def __init__(self, job: Job) -> None:
        self.device = prepare_device()
        self.checkpoint = Checkpoint.read(job.inputs["checkpoint"])
        self.model = self.checkpoint.model(weights_of(job)).to(self.device)
        self.encoder, self.head = self.model.encoder, self.model.head
        self._targets = ReconstructionTargets(self.model.spec).to(self.device)

    def load(self, tiles: Tiles, positions: np.ndarray) -> tuple[Batch, Batch]:
        """The encoder's inputs, and a decoder's targets."""
        names = dict.fromkeys([*tiles.modalities, *self.encoder.inputs])
        batch = as_tensors(tiles.read(names, positions), self.device)
        return batch, self._targets(batch)

    @torch.no_grad()
    def predict(self, batch: Mapping[str, Tensor]) -> np.ndarray:
        return self.model.head.predict(self.model.encoder(batch)).cpu().numpy()

    def notes(self) -> dict[str, Any]:
        notes = self.checkpoint.notes
        return {
            "checkpoint": {
                "digest": self.checkpoint.digest,
                "best_epoch": notes["best_epoch"],
                **notes["provenance"],
            }
        }


def predictor(settings: MethodSettings, context: Context) -> Predictor:
    trained = TrainedModel(context.job)

    def predict(tiles: Tiles) -> Predictions:
        for positions in tiles.batches(BATCH_SIZE):
            inputs = tiles.read(trained.model.encoder.inputs, positions)
            yield positions, trained.predict(as_tensors(inputs, trained.device))

    return Predictor(predict, device_name(trained.device), trained.notes())
