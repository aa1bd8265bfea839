"""DINOv3 on any image."""

from torch import Tensor

from earthadapt.models.encoders import dinov3
from earthadapt.models.encoders.band_matching import RGB
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.study.earthshift_encoders import Dinov3ImageSettings


class Dinov3Image(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[:, self.network.num_prefix_tokens :])


def build(settings: Dinov3ImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    lender = dinov3.build(settings.lender(), spec, weights)
    return Dinov3Image(settings, spec, lender.network, lender.width, RGB)
