"""TerraFM-B: a ViT-B/16 behind a stem for each sensor, of which one of Sentinel-2's is used."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import TerraFmSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.loading import (
    load_strictly,
    read_weights,
    renamed,
    resize_positions,
)
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
    two_deviations,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import TWELVE_BANDS

SENSORS = ("s1", "s2_l1c", "s2_l2a")
PROJECTION = ("proj1", "norm_input", "proj2", "proj3")  # the published names of its layers


class Stem(nn.Module):
    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        inner = 3 * width
        self.convolution = nn.Conv2d(len(TWELVE_BANDS), inner, patch_size, stride=patch_size)
        self.sensor = nn.Parameter(torch.zeros(1, inner))
        self.projection = nn.Sequential(
            nn.Linear(inner, inner, bias=False),
            nn.LayerNorm(inner),
            nn.Linear(inner, inner),
            nn.Linear(inner, width),
        )

    def forward(self, image: Tensor) -> Tensor:
        return self.projection(self.convolution(image).flatten(2).transpose(1, 2) + self.sensor)


class TerraFm(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(two_deviations(z_scores))[:, 1:])


def build(settings: TerraFmSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network: Any = timm.create_model("vit_base_patch16_224", num_classes=0)
    network.patch_embed = Stem(settings.stride, network.embed_dim)
    if path := weights.get("weights"):
        sensor = f"s2_{settings.level.lower()}"
        names = {f"conv2d_{sensor}": "convolution", f"{sensor}_embed": "sensor"}
        names |= {rf"projection\.{n}": f"projection.{i}" for i, n in enumerate(PROJECTION)}
        other_stems = tuple(
            f"patch_embed.{part}"
            for each in SENSORS
            for part in (f"conv2d_{each}.", f"{each}_embed")
        )
        load_strictly(network, renamed(read_weights(path), names), path, "TerraFM-B", other_stems)
    resize_positions(network, settings.size // settings.stride)
    return TerraFm(settings, spec, network, network.embed_dim, TWELVE_BANDS)
