"""A small convolutional network, trained from scratch.

A small network for per-tile values, such as a table's columns, trained from scratch.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, measured_z_scores
from earthadapt.models.encoders.settings import CnnSettings, MlpSettings
from earthadapt.models.inputs import Bands, ReconstructionTargets, channels
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import StoredModality

MOST_GROUPS = 8


class MultimodalCnn(Encoder):
    """Further maps join the image's bands. Per-tile values are added after the first layer."""

    def __init__(
        self,
        spec: ModelSpec,
        bands: Bands,
        further: list[StoredModality],
        network: nn.Sequential,
        widths: Sequence[int],
    ) -> None:
        super().__init__()
        names = [each.name for each in further]
        self.inputs, self.width = (bands.modality, *names), widths[-1]
        self.image = nn.Sequential(bands, measured_z_scores(spec, bands))
        self.scale, self.network = ReconstructionTargets(spec, names), network
        self.maps = [each for each in further if each.per_pixel]
        self.vectors = [each for each in further if not each.per_pixel]
        if self.vectors:
            self.of_vectors = nn.Linear(_count(self.vectors), widths[0])

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        scaled = self.scale(batch)
        maps = [self.image(batch), *(channels(each, scaled[each.name]) for each in self.maps)]
        features = self.network[0](torch.cat(maps, 1).contiguous(memory_format=torch.channels_last))
        if self.vectors:
            vector = torch.cat([channels(each, scaled[each.name]) for each in self.vectors], dim=1)
            features = features + self.of_vectors(vector)[..., None, None]
        return self.network[1:](features)


def _count(modalities: Iterable[StoredModality]) -> int:
    return sum(each.channels + each.categorical for each in modalities)


def build_cnn(settings: CnnSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    layers: list[nn.Module] = []
    bands = Bands(spec, settings.input, settings.bands)
    names = dict.fromkeys(name for name in settings.further_inputs if name != settings.input)
    further = [spec.modalities[name] for name in names]
    taken = len(bands.positions) + _count(each for each in further if each.per_pixel)
    for width, stride in zip(settings.widths, settings.strides, strict=True):
        # A group of one channel would erase a tile's brightness.
        groups = gcd(width, min(MOST_GROUPS, max(1, width // 2)))
        layers += [
            nn.Conv2d(taken, width, kernel_size=3, stride=stride, padding=1),
            nn.GroupNorm(groups, width),
            nn.ReLU(),
        ]
        taken = width
    network = nn.Sequential(*layers)
    if further:
        return MultimodalCnn(spec, bands, further, network, settings.widths)
    return ImageEncoder(bands, measured_z_scores(spec, bands), network, taken)


class Mlp(Encoder):
    """It reads z-scores and one-hot classes, and for each number whether it is missing."""

    def __init__(self, settings: MlpSettings, spec: ModelSpec) -> None:
        super().__init__()
        self.inputs, self.width = tuple(dict.fromkeys(settings.inputs)), settings.widths[-1]
        self.modalities = [spec.modalities[name] for name in self.inputs]
        self.scale = ReconstructionTargets(spec, self.inputs)
        taken = sum(m.channels + (1 if m.categorical else m.channels) for m in self.modalities)
        self.network = nn.Sequential()
        for width in settings.widths:
            self.network.extend([nn.Linear(taken, width), nn.GELU(), nn.Dropout(settings.dropout)])
            taken = width

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        scaled = self.scale(batch)
        columns = [channels(each, scaled[each.name]) for each in self.modalities]
        columns += [scaled[m.name].isnan().float() for m in self.modalities if not m.categorical]
        return self.network(torch.cat(columns, dim=1))[..., None, None]


def build_mlp(settings: MlpSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return Mlp(settings, spec)
