"""The `Encoder` interface, and the base classes that the encoders of images share.

Each kind of encoder has a function `build(settings, spec, weights) -> Encoder`. If `weights` is
empty, the network starts at random: either the study says so, or a checkpoint is loaded next.
"""

import json
from collections.abc import Mapping, Sequence
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.any_image_settings import ResizedSettings
from earthadapt.models.encoders.band_matching import look_up_wavelengths, matching_weights
from earthadapt.models.encoders.settings import WEIGHT_ROLES
from earthadapt.models.inputs import Bands, Batch, register_constants, training_z_scores
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import stand_in_key

Weights = Mapping[str, Path]  # the pretrained files, by role


def weight_paths(job: Job) -> Weights:
    """Return the pretrained files among a job's inputs."""
    return {role: job.inputs[role] for role in WEIGHT_ROLES if role in job.inputs}


def read_configs(job: Job) -> dict[str, Any]:
    """Return the JSON files among a job's pretrained files. A checkpoint keeps them."""
    configs: dict[str, Any] = {}
    for role, path in weight_paths(job).items():
        try:
            configs |= {role: json.loads(path.read_bytes())} if path.suffix == ".json" else {}
        except ValueError as error:
            raise UserError(f"{path}: not readable as JSON ({error}).") from error
    return configs


class Encoder(nn.Module):
    """Maps a batch of the modalities in `inputs`, in source units, to (B, `width`, h, w)."""

    inputs: tuple[str, ...]
    width: int


class ImageEncoder(Encoder):
    """Feeds bands of one modality to a network, through `normalise`, which must leave no NaN."""

    def __init__(self, bands: Bands, normalise: nn.Module, network: Any, width: int) -> None:
        super().__init__()
        self.inputs, self.width = (bands.modality,), width
        self.bands = bands
        self.normalise = normalise
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        image = self.normalise(self.bands(batch))
        # Convolutional networks train markedly faster in this layout on a CPU.
        return self.feature_map(image.contiguous(memory_format=torch.channels_last))

    def feature_map(self, image: Tensor) -> Tensor:
        return self.network(image)


class _ResizedEncoder(Encoder):
    """An encoder for tiles of any size, bands and units, which it z-scores and resizes."""

    def __init__(
        self, settings: ResizedSettings, spec: ModelSpec, network: Any, width: int
    ) -> None:
        super().__init__()
        self.inputs, self.width = (settings.input,), width
        self.size = settings.size
        self.bands = Bands(spec, settings.input, settings.bands)
        self.normalise = training_z_scores(spec, self.bands)
        self.network = network

    def z_scores(self, batch: Batch) -> Tensor:
        # Gaps are filled first, or resizing would spread them. No learnt layer comes before the
        # resizing, because its gradient is not deterministic on CUDA.
        image = self.normalise(self.bands(batch))
        if image.shape[-2:] == (self.size, self.size):
            return image
        return functional.interpolate(image, self.size, mode="bilinear", antialias=True)


class FixedBandEncoder(_ResizedEncoder):
    """Maps the data's bands to `network_bands` with a learnt 1x1 convolution, the `adapter`.

    The adapter starts from the bands that match, and not at random, since a linear probe never
    trains it. `feature_map` suits timm's vision transformers; other networks override it.
    """

    def __init__(
        self,
        settings: ResizedSettings,
        spec: ModelSpec,
        network: Any,
        width: int,
        network_bands: Sequence[str],
    ) -> None:
        super().__init__(settings, spec, network, width)
        initial = matching_weights(band_wavelengths(settings, spec, required=False), network_bands)
        self.adapter = nn.Parameter(torch.tensor(initial, dtype=torch.float32))

    def forward(self, batch: Batch) -> Tensor:
        image = functional.conv2d(self.z_scores(batch), self.adapter[..., None, None])
        return self.feature_map(image)

    def feature_map(self, z_scores: Tensor) -> Tensor:
        tokens = self.network.forward_features(z_scores)
        return tokens_to_map(tokens[:, self.network.num_prefix_tokens :])


class WavelengthEncoder(_ResizedEncoder):
    """Gives its network any bands, with their wavelengths in micrometres.

    Where a sensor shift has replaced a band, the network gets the replacement's wavelength.
    """

    wavelengths: Tensor

    def __init__(
        self, settings: ResizedSettings, spec: ModelSpec, network: Any, width: int
    ) -> None:
        super().__init__(settings, spec, network, width)
        self.inputs = (settings.input, stand_in_key(settings.input))
        register_constants(self, wavelengths=band_wavelengths(settings, spec, required=True))

    def forward(self, batch: Batch) -> Tensor:
        stand_ins = batch[self.inputs[1]][0, self.bands.indices]  # a batch has one sensor
        wavelengths = torch.where(stand_ins.isnan(), self.wavelengths, stand_ins)
        return self.feature_map(self.z_scores(batch), wavelengths)

    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        raise NotImplementedError


def band_wavelengths(settings: ResizedSettings, spec: ModelSpec, required: bool) -> np.ndarray:
    """Return the wavelengths of the encoder's bands, as `look_up_wavelengths` does."""
    bands = settings.bands or spec.modalities[settings.input].bands
    return look_up_wavelengths(bands, settings.wavelengths, required)


def two_sigma_range(z_scores: Tensor) -> Tensor:
    """Rescale z-scores so that -2 becomes 0 and 2 becomes 1, as some networks were pretrained."""
    return z_scores / 4 + 0.5


def tokens_to_map(tokens: Tensor) -> Tensor:
    """Reshape a square grid's patch tokens from (B, patches, width) to (B, width, h, w)."""
    side = isqrt(tokens.shape[1])
    return tokens.transpose(1, 2).unflatten(2, (side, side))
