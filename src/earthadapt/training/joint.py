"""`jt`: fine-tuning while a second decoder learns to reconstruct every modality."""

from collections.abc import Mapping

import torch
from torch import Tensor

from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.model import TaskModel
from earthadapt.models.reconstruction import Reconstruction
from earthadapt.runtime.job import Job
from earthadapt.runtime.settings import PluginSettings
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.training.data import TileBatches
from earthadapt.training.fine_tune import FineTuning
from earthadapt.training.fit import TrainingRun
from earthadapt.training.objective import Batch, share
from earthadapt.training.plugin import fit_with_plugin
from earthadapt.training.settings import Training


class JointTraining(FineTuning):
    def __init__(self, model: TaskModel, precision: str, weight: float = 1) -> None:
        super().__init__(model, precision)
        self.reconstruction_weight = weight
        reconstruction = Reconstruction(model)
        self.decoder, self.targets = reconstruction.decoder, reconstruction.targets

    def loss(self, part: Batch, whole: Batch) -> Tensor:
        features = self.features(part)
        losses = self.decoder.losses(features, self.targets(part))
        weight = self.reconstruction_weight * share(self._defined_losses, part, whole)
        return self.task_loss(features, part, whole) + weight * mean_of_defined(losses)

    def _defined_losses(self, batch: Batch) -> Tensor:
        present = [
            batch[m.name] != MISSING_CLASS if m.categorical else batch[m.name].isfinite()
            for m in self.decoder.modalities
        ]
        return torch.stack([each.reshape(len(each), -1).any(dim=1) for each in present]).sum()


def mean_of_defined(losses: Mapping[str, Tensor]) -> Tensor:
    """Average over all pairs of a tile and a modality that it has; 0 if there is none."""
    stacked = torch.stack(list(losses.values()))
    return stacked.nansum() / (~stacked.isnan()).sum().clamp(min=1)


def train(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    objective: PluginSettings | None = None,
    reconstruction_weight: float = 1,
) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    if objective:
        fit_with_plugin(run, objective, Reconstruction(run.model).decoder)
        return
    inputs = run.model.encoder.inputs
    run.fit(
        JointTraining(run.model, training.precision, reconstruction_weight),
        TileBatches(run.data.train, list(dict.fromkeys([*run.model.spec.modalities, *inputs]))),
        TileBatches(run.data.val, inputs),
    )
