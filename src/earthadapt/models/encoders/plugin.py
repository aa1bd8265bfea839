"""The user's own encoder, named by import path."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, Weights, measured_z_scores
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.settings import PluginEncoderSettings
from earthadapt.models.inputs import Bands
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import ENCODER_ARGUMENTS, with_options


class PluginEncoder(Encoder):
    def __init__(self, settings: PluginEncoderSettings, spec: ModelSpec) -> None:
        super().__init__()
        self.takes_one = bool(settings.input)
        self.inputs = (settings.input,) if settings.input else settings.inputs
        self.readers = nn.ModuleList(_reader(name, settings, spec) for name in self.inputs)
        channels = {
            name: spec.modalities[name].channels if name in spec.modalities else 1
            for name in self.inputs
        }
        make = with_options(settings.kind, ENCODER_ARGUMENTS, settings.options)
        self.network = make(
            len(settings.bands) or channels[settings.input] if settings.input else channels
        )
        if not isinstance(self.network, nn.Module):
            raise UserError(f"kind: {settings.kind} must return a torch.nn.Module.")

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        values = {name: read(batch) for name, read in zip(self.inputs, self.readers, strict=True)}
        return self.network(values[self.inputs[0]] if self.takes_one else values)


class Whole(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return batch[self.name]


def build(settings: PluginEncoderSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    encoder = PluginEncoder(settings, spec)
    modes = [(module, module.training) for module in encoder.modules()]
    with torch.no_grad():
        features = encoder.eval()({name: _blank(name, spec) for name in encoder.inputs})
    for module, training in modes:
        module.training = training
    if not isinstance(features, Tensor) or features.ndim != 4:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"kind: {settings.kind} must give a map (B, width, h, w), and gave {found}."
        )
    encoder.width = features.shape[1]
    if path := weights.get("weights"):
        load_strictly(encoder.network, read_weights(path), path, settings.kind, spare=None)
    return encoder


def _reader(name: str, settings: PluginEncoderSettings, spec: ModelSpec) -> nn.Module:
    if name not in spec.statistics:
        return Whole(name)
    bands = Bands(spec, name, settings.bands)
    return nn.Sequential(bands, measured_z_scores(spec, bands)) if settings.normalise else bands


def _blank(name: str, spec: ModelSpec) -> Tensor:
    if name not in spec.modalities:
        return torch.zeros(2)
    modality = spec.modalities[name]
    pixels = (spec.tile_size, spec.tile_size) if modality.per_pixel else ()
    if modality.categorical:
        return torch.zeros(2, *pixels, dtype=torch.int64)
    return torch.zeros(2, modality.channels, *pixels)
