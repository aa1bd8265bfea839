"""Galileo on any image. Groups of bands that the image lacks are masked, as in pretraining."""

import numpy as np
import torch
from torch import Tensor

from earthadapt.models.encoders import galileo
from earthadapt.models.encoders.any_image_settings import GalileoImageSettings
from earthadapt.models.encoders.band_matching import distances
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
    band_wavelengths,
    two_deviations,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import RGB


class GalileoImage(FixedBandEncoder):
    def __init__(
        self, settings: GalileoImageSettings, spec: ModelSpec, backbone: galileo.Backbone
    ) -> None:
        wavelengths = band_wavelengths(settings, spec, required=False)
        self.names = _bands_to_fill(backbone.space_time, wavelengths)
        super().__init__(settings, spec, backbone.network, backbone.width, self.names)
        self.space_time, self.space = backbone.space_time, backbone.space
        self.time, self.static, self.month = backbone.time, backbone.static, backbone.default_month

    def feature_map(self, z_scores: Tensor) -> Tensor:
        inputs, masks = zip(*self.prepare(z_scores), strict=True)
        months = torch.full((len(z_scores), 1), self.month, device=z_scores.device)
        tokens = self.network(*inputs, *masks, months, patch_size=galileo.PATCH_SIZE)
        return as_map(self.network.apply_mask_and_average_tokens_per_patch(*tokens[:8]))

    def prepare(self, z_scores: Tensor) -> list[tuple[Tensor, Tensor]]:
        count, _, height, width = z_scores.shape
        scale, given = self.space_time, {}
        for name, band in zip(self.names, two_deviations(z_scores.float()).unbind(1), strict=True):
            position = scale.bands.index(name)
            given[name] = band * scale.divisor[position] + scale.shift[position]  # in its own units
        return [
            self.space_time(given, (count, height, width, 1)),
            self.space({}, (count, height, width)),
            self.time({}, (count, 1)),
            self.static({}, (count,)),
        ]


def _bands_to_fill(space_time: galileo.Input, wavelengths: np.ndarray) -> list[str]:
    """Return the bands of each group that holds the nearest to one of the image's bands."""
    if np.isnan(wavelengths).all():
        return list(RGB)
    measured = [band for band in space_time.bands if band != "NDVI"]
    nearest = {measured[each] for each in distances(wavelengths, measured).argmin(axis=0)}
    groups = [[space_time.bands[each] for each in group] for group in space_time.groups]
    return [band for group in groups if nearest.intersection(group) for band in group]


def build(settings: GalileoImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return GalileoImage(settings, spec, galileo.Backbone(settings.variant, weights))
