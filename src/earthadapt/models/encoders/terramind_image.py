"""TerraMind on any image, which it takes for Sentinel-2's."""

from torch import Tensor

from earthadapt.models.encoders.any_image_settings import TerraMindImageSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.encoders.terramind import terramind_network
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import TWELVE_BANDS


class TerraMindImage(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network({"S2L2A": z_scores})[-1])


def build(settings: TerraMindImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = terramind_network(settings.variant, ["S2L2A"], weights)
    return TerraMindImage(settings, spec, network, network.out_channels[-1], TWELVE_BANDS)
