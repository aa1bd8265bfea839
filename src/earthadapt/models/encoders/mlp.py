"""A small network for per-tile values, such as a table's columns, trained from scratch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import channels
from earthadapt.models.encoders.settings import MlpSettings
from earthadapt.models.scaling import ReconstructionTargets
from earthadapt.models.spec import ModelSpec


class Mlp(Encoder):
    """It reads z-scores and one-hot classes, and for each number whether it is missing."""

    def __init__(self, settings: MlpSettings, spec: ModelSpec) -> None:
        super().__init__()
        self.inputs, self.width = tuple(dict.fromkeys(settings.inputs)), settings.widths[-1]
        self.modalities = [spec.modalities[name] for name in self.inputs]
        self.scale = ReconstructionTargets(spec, self.inputs)
        taken = sum(m.channels + (1 if m.categorical else m.channels) for m in self.modalities)
        self.network = nn.Sequential()
        for width in settings.widths:
            self.network.extend([nn.Linear(taken, width), nn.GELU(), nn.Dropout(settings.dropout)])
            taken = width

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        scaled = self.scale(batch)
        columns = [channels(each, scaled[each.name]) for each in self.modalities]
        columns += [scaled[m.name].isnan().float() for m in self.modalities if not m.categorical]
        return self.network(torch.cat(columns, dim=1))[..., None, None]


def build(settings: MlpSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return Mlp(settings, spec)
