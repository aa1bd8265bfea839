"""Prithvi-EO-2.0 300M: a ViT-L/16 for six bands of Landsat and Sentinel-2, at one time step."""

from torch import Tensor

from earthadapt.models.encoders.any_image_settings import PrithviSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.loading import backbone_module, load_strictly, read_weights, under
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.spec import ModelSpec

BANDS = ("B2", "B3", "B4", "B8A", "B11", "B12")


class Prithvi(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[-1][:, 1:])


def build(settings: PrithviSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = backbone_module("prithvi_mae").PrithviViT(
        img_size=settings.size, in_chans=len(BANDS), embed_dim=1024, depth=24, num_heads=16
    )
    if path := weights.get("weights"):
        # Positions are computed, not learnt, and the file has those of four time steps.
        found = under(read_weights(path), "encoder.") | {"pos_embed": network.pos_embed}
        load_strictly(network, found, path, "Prithvi-EO-2.0 300M", spare=None)
    return Prithvi(settings, spec, network, network.embed_dim, BANDS)
