"""TerraMind on any image, which it takes for Sentinel-2's."""

from torch import Tensor

from earthadapt.models.encoders import terramind
from earthadapt.models.encoders.band_matching import TWELVE_BANDS
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.study.earthshift_encoders import TerraMindImageSettings


class TerraMindImage(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network({"S2L2A": z_scores})[-1])


def build(settings: TerraMindImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    lender = terramind.build(settings.lender(), spec, weights)
    return TerraMindImage(settings, spec, lender.network, lender.width, TWELVE_BANDS)
