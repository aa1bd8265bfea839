"""DINOv3 on any image."""

from torch import Tensor

from earthadapt.models.encoders.any_image_settings import Dinov3ImageSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.dinov3 import dinov3_network
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import RGB


class Dinov3Image(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[:, self.network.num_prefix_tokens :])


def build(settings: Dinov3ImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = dinov3_network(settings.variant, settings.pretraining, weights)
    return Dinov3Image(settings, spec, network, network.embed_dim, RGB)
