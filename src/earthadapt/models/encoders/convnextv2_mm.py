"""ConvNeXtV2A-MM: ConvNeXt V2 Atto from scratch, on every modality."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.convnextv2 import WIDTH, atto
from earthadapt.models.encoders.inputs import channels
from earthadapt.models.encoders.sentinel_settings import MultimodalConvNextSettings
from earthadapt.models.scaling import ReconstructionTargets
from earthadapt.models.spec import ModelSpec


class MultimodalConvNext(Encoder):
    """An encoder of all modalities: z-scored bands, and one-hot classes with one for no data.

    The paper repeats per-tile channels at every pixel. The stem has no padding, so they add the
    same vector everywhere, and that is computed once.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.inputs, self.width = tuple(spec.modalities), WIDTH
        self.maps = [each for each in spec.modalities.values() if each.per_pixel]
        self.vectors = [each for each in spec.modalities.values() if not each.per_pixel]
        self.scale = ReconstructionTargets(spec)
        network: Any = atto(sum(m.channels + m.categorical for m in spec.modalities.values()))
        self.stem: Any = network.stem[0]
        network.stem[0] = nn.Identity()
        self.network = network

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        scaled = self.scale(batch)
        maps = torch.cat([channels(each, scaled[each.name]) for each in self.maps], dim=1)
        of_maps, of_vectors = self.stem.weight.tensor_split([maps.shape[1]], dim=1)
        patches = functional.conv2d(maps, of_maps, self.stem.bias, self.stem.stride)
        if self.vectors:
            vector = torch.cat([channels(each, scaled[each.name]) for each in self.vectors], dim=1)
            patches = patches + functional.linear(vector, of_vectors.sum((2, 3)))[..., None, None]
        return self.network(patches)


def build(settings: MultimodalConvNextSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return MultimodalConvNext(spec)
