"""DOFA: a ViT-B/16 whose first layer is generated from the bands' wavelengths."""

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import DofaSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.loading import load_strictly, read_weights, resize_positions
from earthadapt.models.encoders.resized import (
    WavelengthEncoder,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import wavelength_of

RADAR = 3.75  # what stood for either polarisation in pretraining


class Dofa(WavelengthEncoder):
    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        network = self.network
        radar = (wavelengths == wavelength_of("VV")) | (wavelengths == wavelength_of("VH"))
        # It takes sines of nanometres, which bfloat16 would round by several radians.
        with torch.autocast(z_scores.device.type, enabled=False):
            patches, _ = network.patch_embed(z_scores, torch.where(radar, RADAR, wavelengths))
        # The library's own forward pass returns pooled vectors only.
        tokens = torch.cat([network.cls_token.expand(len(patches), -1, -1), patches], dim=1)
        tokens = tokens + network.pos_embed
        for block in network.blocks:
            tokens = block(tokens)
        return as_map(tokens[:, 1:])


def build(settings: DofaSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models import dofa_base_patch16_224

    network = dofa_base_patch16_224(num_classes=0)
    del network.fc_norm  # not pretrained
    nn.init.normal_(network.pos_embed, std=0.02)  # the library leaves a random start without any
    if path := weights.get("weights"):
        load_strictly(network, read_weights(path), path, "DOFA base")
    resize_positions(network, settings.size // settings.stride)
    return Dofa(settings, spec, network, network.embed_dim)
