"""TerraMind: one ViT over the tokens of Sentinel-2, Sentinel-1, elevation and RGB.

TerraMind on any image, which it takes for Sentinel-2's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import TerraMindImageSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import backbone_module, load_strictly, read_weights
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.encoders.sentinel_settings import TerraMindSettings
from earthadapt.models.inputs import Bands, RadarPass, ZScores, as_map
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import TWELVE_BANDS

LIBRARY = "terramind.model.terramind_register"


class TrueColour(nn.Module):
    """Red, green and blue reflectance on TerraMind's scale of 0 to 255, tile by tile."""

    def __init__(self, offset: float) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, image: Tensor) -> Tensor:
        image = image - self.offset
        low, high = _quantiles(image, 0.02, 0.98)
        softened = (image + image.clamp(low, high)) / 2
        darkest, median, brightest = _quantiles(softened, 0.002, 0.5, 0.998)
        black, white = torch.where(median < 1000, 0, darkest), brightest.clamp(min=2000)
        return (255 * (softened - black) / (white - black).clamp(min=1e-6)).clamp(0, 255)


def _quantiles(image: Tensor, *shares: float) -> Tensor:
    return image.flatten(1).nanquantile(image.new_tensor(shares), dim=1)[..., None, None, None]


class TerraMind(Encoder):
    def __init__(self, settings: TerraMindSettings, spec: ModelSpec, weights: Weights) -> None:
        super().__init__()
        readers: dict[str, nn.Module] = {"S2L2A": Bands(spec, settings.input, settings.bands)}
        if not settings.sentinel2_only:
            rgb = Bands(spec, settings.input, settings.bands[3:0:-1])
            readers["S1GRD"] = RadarPass(spec, settings)
            readers["DEM"] = Bands(spec, settings.terrain, ["elevation"])
            readers["RGB"] = nn.Sequential(rgb, TrueColour(settings.rgb_offset))
        self.network = terramind_network(settings.size, list(readers), weights)
        library = backbone_module(LIBRARY)
        means, stds = library.v1_pretraining_mean, library.v1_pretraining_std
        self.readers = nn.ModuleDict(
            {
                name: nn.Sequential(readers[name], ZScores(means[key], stds[key]))
                for name, key in self.network.mod_name_mapping.items()
            }
        )
        self.inputs = tuple(dict.fromkeys(need.modality for need in settings.needs()))
        self.width = self.network.out_channels[-1]

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return as_map(self.network({name: read(batch) for name, read in self.readers.items()})[-1])


def terramind_network(size: str, modalities: list[str], weights: Weights) -> Any:
    make = getattr(backbone_module(LIBRARY), f"terramind_v1_{size}")
    network = make(pretrained=False, modalities=modalities)
    if path := weights.get("weights"):
        spare = ("encoder_embeddings.",)
        load_strictly(network, read_weights(path), path, f"TerraMind {size}", spare)
    return network


def build_terramind(settings: TerraMindSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return TerraMind(settings, spec, weights)


class TerraMindImage(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network({"S2L2A": z_scores})[-1])


def build_terramind_image(
    settings: TerraMindImageSettings, spec: ModelSpec, weights: Weights
) -> Encoder:
    network = terramind_network(settings.variant, ["S2L2A"], weights)
    return TerraMindImage(settings, spec, network, network.out_channels[-1], TWELVE_BANDS)
