"""Two small encoders that train from scratch: `cnn` for images, and `mlp` for a table's columns."""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.settings import CnnSettings, MlpSettings
from earthadapt.models.inputs import (
    Bands,
    Batch,
    ReconstructionTargets,
    as_channels,
    count_channels,
    training_z_scores,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import StoredModality

MAX_GROUPS = 8  # of GroupNorm


def build_cnn(settings: CnnSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build a stack of 3x3 convolutions on z-scored bands, and on any further modalities."""
    layers: list[nn.Module] = []
    bands = Bands(spec, settings.input, settings.bands)
    names = dict.fromkeys(name for name in settings.further_inputs if name != settings.input)
    further = [spec.modalities[name] for name in names]
    channels = len(bands.indices) + count_channels(m for m in further if m.per_pixel)
    for width, stride in zip(settings.widths, settings.strides, strict=True):
        # A group of one channel would erase a tile's brightness.
        groups = gcd(width, min(MAX_GROUPS, max(1, width // 2)))
        layers += [
            nn.Conv2d(channels, width, kernel_size=3, stride=stride, padding=1),
            nn.GroupNorm(groups, width),
            nn.ReLU(),
        ]
        channels = width
    network = nn.Sequential(*layers)
    if further:
        return _MultimodalCnn(spec, bands, further, network, settings.widths)
    return ImageEncoder(bands, training_z_scores(spec, bands), network, channels)


class _MultimodalCnn(Encoder):
    """A `cnn` with further inputs. Maps join the bands; per-tile values join after one layer."""

    def __init__(
        self,
        spec: ModelSpec,
        bands: Bands,
        further: list[StoredModality],
        network: nn.Sequential,
        widths: Sequence[int],
    ) -> None:
        super().__init__()
        names = [m.name for m in further]
        self.inputs, self.width = (bands.modality, *names), widths[-1]
        self.image = nn.Sequential(bands, training_z_scores(spec, bands))
        self.scale = ReconstructionTargets(spec, names)
        self.network = network
        self.maps = [m for m in further if m.per_pixel]
        self.vectors = [m for m in further if not m.per_pixel]
        if self.vectors:
            self.of_vectors = nn.Linear(count_channels(self.vectors), widths[0])

    def forward(self, batch: Batch) -> Tensor:
        scaled = self.scale(batch)
        maps = [self.image(batch), *(as_channels(m, scaled) for m in self.maps)]
        features = self.network[0](torch.cat(maps, 1).contiguous(memory_format=torch.channels_last))
        if self.vectors:
            vector = torch.cat([as_channels(m, scaled) for m in self.vectors], dim=1)
            features = features + self.of_vectors(vector)[..., None, None]
        return self.network[1:](features)


class _Mlp(Encoder):
    """A multilayer perceptron on z-scores, one-hot classes, and a flag for each missing number."""

    def __init__(self, settings: MlpSettings, spec: ModelSpec) -> None:
        super().__init__()
        self.inputs = tuple(dict.fromkeys(settings.inputs))
        self.width = settings.widths[-1]
        self.modalities = [spec.modalities[name] for name in self.inputs]
        self.scale = ReconstructionTargets(spec, self.inputs)
        flags = sum(m.channels for m in self.modalities if not m.categorical)
        self.network = nn.Sequential()
        for n_in, n_out in pairwise([count_channels(self.modalities) + flags, *settings.widths]):
            self.network.extend([nn.Linear(n_in, n_out), nn.GELU(), nn.Dropout(settings.dropout)])

    def forward(self, batch: Batch) -> Tensor:
        scaled = self.scale(batch)
        columns = [as_channels(m, scaled) for m in self.modalities]
        columns += [scaled[m.name].isnan().float() for m in self.modalities if not m.categorical]
        return self.network(torch.cat(columns, dim=1))[..., None, None]


def build_mlp(settings: MlpSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return _Mlp(settings, spec)
