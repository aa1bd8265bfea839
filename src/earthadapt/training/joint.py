"""`jt`: fine-tuning while a second decoder learns to reconstruct every modality."""

from collections.abc import Mapping

import torch
from torch import Tensor

from earthadapt.models.model import TaskModel
from earthadapt.models.reconstruction import Reconstruction
from earthadapt.runtime.job import Job
from earthadapt.study.run_settings import EncoderSettings, Training
from earthadapt.tiles.store import LABEL
from earthadapt.training.data import TileBatches
from earthadapt.training.fine_tune import FineTuning
from earthadapt.training.fit import TrainingRun


class JointTraining(FineTuning):
    def __init__(self, model: TaskModel) -> None:
        super().__init__(model)
        reconstruction = Reconstruction(model)
        self.decoder, self.targets = reconstruction.decoder, reconstruction.targets

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        features = self.features(batch)
        losses = self.decoder.losses(features, self.targets(batch))
        return self.head.loss(features, batch[LABEL]) + mean_of_defined(losses)


def mean_of_defined(losses: Mapping[str, Tensor]) -> Tensor:
    """Over all pairs of a tile and a modality that it has; 0 if there is none."""
    stacked = torch.stack(list(losses.values()))
    return stacked.nansum() / (~stacked.isnan()).sum().clamp(min=1)


def train(job: Job, encoder: EncoderSettings, training: Training, budget: int, seed: int) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    run.fit(
        JointTraining(run.model),
        TileBatches(run.data.train, list(run.model.spec.modalities)),
        TileBatches(run.data.val, run.model.encoder.inputs),
    )
