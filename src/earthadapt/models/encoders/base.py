"""What the workflow asks of an encoder.

A kind is a function `build(settings, spec, weights) -> Encoder`. Without `weights` the network
starts at random: the study said so, or a checkpoint is about to be loaded into it.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from earthadapt.models.inputs import Bands, ZScores
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.job import Job

Weights = Mapping[str, Path]  # by role


def weights_of(job: Job) -> Weights:
    return {role: job.inputs[role] for role in ("weights", "embeddings") if role in job.inputs}


class Encoder(nn.Module):
    """Maps the modalities in `inputs`, in source units, to features (B, `width`, h, w)."""

    inputs: tuple[str, ...]
    width: int


class ImageEncoder(Encoder):
    """Feeds bands of one modality to a network, through `normalise`, which leaves no NaN."""

    def __init__(self, bands: Bands, normalise: nn.Module, network: nn.Module, width: int) -> None:
        super().__init__()
        self.inputs, self.width = (bands.modality,), width
        self.bands, self.normalise, self.network = bands, normalise, network

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        image = self.normalise(self.bands(batch))
        # A ResNet trains markedly faster in this layout on a CPU.
        return self.feature_map(image.contiguous(memory_format=torch.channels_last))

    def feature_map(self, image: Tensor) -> Tensor:
        return self.network(image)


def measured_z_scores(spec: ModelSpec, bands: Bands) -> ZScores:
    """Return z-scores with the training budget's statistics."""
    measured = spec.statistics[bands.modality]
    return ZScores(measured.mean[bands.positions], measured.std[bands.positions])
