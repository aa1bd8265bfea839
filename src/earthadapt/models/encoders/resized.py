"""Encoders for tiles of any size, bands and units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.any_image_settings import ResizedSettings
from earthadapt.models.encoders.band_matching import matching, wavelengths_of
from earthadapt.models.encoders.base import Encoder, measured_z_scores
from earthadapt.models.inputs import Bands
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import stand_ins_of


def band_wavelengths(settings: ResizedSettings, spec: ModelSpec, required: bool) -> np.ndarray:
    bands = settings.bands or spec.modalities[settings.input].bands
    return wavelengths_of(bands, settings.wavelengths, required)


def two_deviations(z_scores: Tensor) -> Tensor:
    """The scale on which 0 and 1 lie two standard deviations from the mean."""
    return z_scores / 4 + 0.5


class ResizedEncoder(Encoder):
    def __init__(
        self, settings: ResizedSettings, spec: ModelSpec, network: Any, width: int
    ) -> None:
        super().__init__()
        self.inputs, self.width, self.size = (settings.input,), width, settings.size
        self.bands = Bands(spec, settings.input, settings.bands)
        self.normalise = measured_z_scores(spec, self.bands)
        self.network = network

    def z_scores(self, batch: Mapping[str, Tensor]) -> Tensor:
        # Gaps are filled first, or they would spread. Nothing learnt comes earlier, because the
        # gradient of resizing is not repeatable on CUDA.
        image = self.normalise(self.bands(batch))
        if image.shape[-2:] == (self.size, self.size):
            return image
        return functional.interpolate(image, self.size, mode="bilinear", antialias=True)


class FixedBandEncoder(ResizedEncoder):
    """An encoder in which a 1x1 convolution gives the network its `expected` bands.

    It starts from matching bands, never at random: a linear probe leaves it as it starts.
    """

    def __init__(
        self,
        settings: ResizedSettings,
        spec: ModelSpec,
        network: Any,
        width: int,
        expected: Sequence[str],
    ) -> None:
        super().__init__(settings, spec, network, width)
        start = matching(band_wavelengths(settings, spec, required=False), expected)
        self.adapter = nn.Parameter(torch.tensor(start, dtype=torch.float32))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        image = functional.conv2d(self.z_scores(batch), self.adapter[..., None, None])
        return self.feature_map(image)

    def feature_map(self, z_scores: Tensor) -> Tensor:
        return self.network(z_scores)


class WavelengthEncoder(ResizedEncoder):
    """An encoder that is told the wavelength of each band, or of the one in its place."""

    wavelengths: Tensor

    def __init__(
        self, settings: ResizedSettings, spec: ModelSpec, network: Any, width: int
    ) -> None:
        super().__init__(settings, spec, network, width)
        self.inputs = (settings.input, stand_ins_of(settings.input))
        own = torch.tensor(band_wavelengths(settings, spec, required=True), dtype=torch.float32)
        self.register_buffer("wavelengths", own, persistent=False)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        stand_ins = batch[self.inputs[1]][0, self.bands.positions]  # a batch has one sensor
        wavelengths = torch.where(stand_ins.isnan(), self.wavelengths, stand_ins)
        return self.feature_map(self.z_scores(batch), wavelengths)

    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        raise NotImplementedError
