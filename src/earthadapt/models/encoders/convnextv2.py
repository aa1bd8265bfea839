"""ConvNeXtV2A: ConvNeXt V2 Atto from scratch, on z-scored bands."""

import timm
from torch import nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, measured_z_scores
from earthadapt.models.encoders.inputs import Bands
from earthadapt.models.encoders.sentinel_settings import ConvNextSettings
from earthadapt.models.spec import ModelSpec

WIDTH = 320


def build(settings: ConvNextSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    bands = Bands(spec, settings.input, settings.bands)
    return ImageEncoder(bands, measured_z_scores(spec, bands), atto(len(bands.positions)), WIDTH)


def atto(channels: int) -> nn.Module:
    return timm.create_model("convnextv2_atto", in_chans=channels, num_classes=0, global_pool="")
