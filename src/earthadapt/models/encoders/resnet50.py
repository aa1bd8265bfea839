"""ResNet-50, from ImageNet or at random. timm and torchvision name its tensors alike."""

from typing import Any

import timm
import torch
from torch import Tensor

from earthadapt.models.encoders.any_image_settings import ResNetSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import RGB


class ResNet(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        # A ResNet trains markedly faster in this layout on a CPU.
        return self.network.forward_features(z_scores.contiguous(memory_format=torch.channels_last))


def build(settings: ResNetSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network: Any = timm.create_model("resnet50", num_classes=0)
    if path := weights.get("weights"):
        # Older files lack these counters, which no result depends on.
        counters = {n: b for n, b in network.named_buffers() if n.endswith("num_batches_tracked")}
        load_strictly(network, {**counters, **read_weights(path)}, path, "ResNet-50")
    return ResNet(settings, spec, network, network.num_features, RGB)
