"""The user's own encoder: a torch module from a function that the study names by import path."""

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import load_pretrained
from earthadapt.models.encoders.settings import PluginEncoderSettings
from earthadapt.models.inputs import Bands, Batch, training_z_scores
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import ENCODER_ARGUMENTS, load_plugin


def build(settings: PluginEncoderSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build the user's module, run it once on zeros to check it and find its width, and load it."""
    encoder = _PluginEncoder(settings, spec)
    modes = [(module, module.training) for module in encoder.modules()]
    with torch.no_grad():
        features = encoder.eval()({name: _zeros(name, spec) for name in encoder.inputs})
    for module, training in modes:
        module.training = training
    if not isinstance(features, Tensor) or features.ndim != 4:
        shape = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"kind: {settings.kind} must give a map (B, width, h, w), and gave {shape}."
        )
    encoder.width = features.shape[1]
    load_pretrained(encoder.network, weights, settings.kind, unused=None)
    return encoder


class _PluginEncoder(Encoder):
    """Gives the user's module one tensor if the study sets `input`, and a dict for `inputs`."""

    def __init__(self, settings: PluginEncoderSettings, spec: ModelSpec) -> None:
        super().__init__()
        self.input = settings.input
        self.inputs = (settings.input,) if settings.input else settings.inputs
        self.measured = [name for name in self.inputs if name in spec.statistics]
        self.readers = nn.ModuleList(_reader(name, settings, spec) for name in self.measured)
        channels = {
            name: spec.modalities[name].channels if name in spec.modalities else 1
            for name in self.inputs
        }
        create = load_plugin(settings.kind, ENCODER_ARGUMENTS, settings.options)
        if self.input:
            self.network = create(len(settings.bands) or channels[self.input])
        else:
            self.network = create(channels)
        if not isinstance(self.network, nn.Module):
            raise UserError(f"kind: {settings.kind} must return a torch.nn.Module.")

    def forward(self, batch: Batch) -> Tensor:
        values = {name: batch[name] for name in self.inputs}
        for name, read in zip(self.measured, self.readers, strict=True):
            values[name] = read(batch)
        return self.network(values[self.input] if self.input else values)


def _reader(name: str, settings: PluginEncoderSettings, spec: ModelSpec) -> nn.Module:
    bands = Bands(spec, name, settings.bands)
    return nn.Sequential(bands, training_z_scores(spec, bands)) if settings.normalise else bands


def _zeros(name: str, spec: ModelSpec) -> Tensor:
    """Return two tiles of zeros, in the shape and dtype of a modality or a coordinate."""
    if name not in spec.modalities:
        return torch.zeros(2)
    modality = spec.modalities[name]
    pixels = (spec.tile_size, spec.tile_size) if modality.per_pixel else ()
    if modality.categorical:
        return torch.zeros(2, *pixels, dtype=torch.int64)
    return torch.zeros(2, modality.channels, *pixels)
