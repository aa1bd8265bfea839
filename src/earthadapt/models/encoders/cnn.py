"""A small convolutional network, trained from scratch."""

from math import gcd

from torch import nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, measured_z_scores
from earthadapt.models.encoders.inputs import Bands
from earthadapt.models.encoders.settings import CnnSettings
from earthadapt.models.spec import ModelSpec

MOST_GROUPS = 8


def build(settings: CnnSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    layers: list[nn.Module] = []
    bands = Bands(spec, settings.input, settings.bands)
    channels = len(bands.positions)
    for width, stride in zip(settings.widths, settings.strides, strict=True):
        # A group of one channel would erase a tile's brightness.
        groups = gcd(width, min(MOST_GROUPS, max(1, width // 2)))
        layers += [
            nn.Conv2d(channels, width, kernel_size=3, stride=stride, padding=1),
            nn.GroupNorm(groups, width),
            nn.ReLU(),
        ]
        channels = width
    return ImageEncoder(bands, measured_z_scores(spec, bands), nn.Sequential(*layers), channels)
