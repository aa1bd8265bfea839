"""CROMA's optical encoder: a ViT-B/8 for Sentinel-2, with distances in place of positions."""

from collections.abc import Mapping

from torch import Tensor

from earthadapt.models.encoders.any_image_settings import CromaSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
    two_deviations,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import TWELVE_BANDS


class Croma(FixedBandEncoder):
    attention_bias: Tensor

    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network(two_deviations(z_scores).clamp(0, 1), self.attention_bias))


def build(settings: CromaSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models.croma import ViT, get_2dalibi

    network = ViT(dim=768, depth=12, in_channels=len(TWELVE_BANDS))
    if path := weights.get("weights"):
        optical = read_weights(path).get("s2_encoder")
        found = optical if isinstance(optical, Mapping) else {}
        load_strictly(network, found, path, "CROMA base", spare=None)
    encoder = Croma(settings, spec, network, network.dim, TWELVE_BANDS)
    bias = get_2dalibi(network.num_heads, (settings.size // settings.stride) ** 2)
    encoder.register_buffer("attention_bias", bias, persistent=False)
    return encoder
