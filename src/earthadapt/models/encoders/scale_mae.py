"""Scale-MAE: a ViT-L/16 for RGB, whose positions know the ground resolution."""

from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.inputs import Bands, ZScores, as_map, unit_range
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.sentinel_settings import ScaleMaeSettings
from earthadapt.models.spec import ModelSpec


class ScaleMae(ImageEncoder):
    network: Any

    def feature_map(self, image: Tensor) -> Tensor:
        network = self.network
        patches = network.patch_embed(image).float()
        # Positions are worked out in the patches' type, and bfloat16 would be off by up to 0.33.
        with torch.autocast(image.device.type, enabled=False):
            tokens = network._pos_embed(patches)
        return as_map(network.norm(network.blocks(tokens))[:, 1:])


def build(settings: ScaleMaeSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models import scalemae_large_patch16

    network = scalemae_large_patch16(
        res=settings.resolution, img_size=spec.tile_size, num_classes=0
    )
    network.pos_embed = None  # stored for 224 px, and never used
    if path := weights.get("weights"):
        load_strictly(network, read_weights(path), path, "Scale-MAE")
    normalise = nn.Sequential(
        unit_range(settings, spec), ZScores(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    )
    return ScaleMae(
        Bands(spec, settings.input, settings.bands), normalise, network, network.embed_dim
    )
