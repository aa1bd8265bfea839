"""TerraMind: one vision transformer over the tokens of several modalities, from terratorch.

`terramind` is the paper's encoder, on Sentinel-2, Sentinel-1, elevation and RGB. `terramind_image`
gives the network any resized image in place of Sentinel-2.
"""

from typing import Any

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import TerraMindImageSettings
from earthadapt.models.encoders.base import Encoder, FixedBandEncoder, Weights, tokens_to_map
from earthadapt.models.encoders.loading import import_terratorch_backbone, load_pretrained
from earthadapt.models.encoders.sentinel_settings import TerraMindSettings
from earthadapt.models.inputs import Bands, Batch, RadarPass, ZScores
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import TWELVE_BANDS

TERRATORCH_MODULE = "terramind.model.terramind_register"


class _TerraMind(Encoder):
    """The paper's TerraMind. `readers` select and scale each of the network's modalities."""

    def __init__(self, settings: TerraMindSettings, spec: ModelSpec, weights: Weights) -> None:
        super().__init__()
        readers: dict[str, nn.Module] = {"S2L2A": Bands(spec, settings.input, settings.bands)}
        if not settings.sentinel2_only:
            rgb = Bands(spec, settings.input, settings.bands[3:0:-1])  # B4, B3 and B2
            readers["S1GRD"] = RadarPass(spec, settings)
            readers["DEM"] = Bands(spec, settings.terrain, ["elevation"])
            readers["RGB"] = nn.Sequential(rgb, TrueColour(settings.rgb_offset))
        self.network = _build_network(settings.size, list(readers), weights)
        library = import_terratorch_backbone(TERRATORCH_MODULE)
        means, stds = library.v1_pretraining_mean, library.v1_pretraining_std
        self.readers = nn.ModuleDict()
        for name, key in self.network.mod_name_mapping.items():
            self.readers[name] = nn.Sequential(readers[name], ZScores(means[key], stds[key]))
        self.inputs = tuple(dict.fromkeys(need.modality for need in settings.needs()))
        self.width = self.network.out_channels[-1]

    def forward(self, batch: Batch) -> Tensor:
        images = {name: read(batch) for name, read in self.readers.items()}
        return tokens_to_map(self.network(images)[-1])


def build_terramind(settings: TerraMindSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return _TerraMind(settings, spec, weights)


class _TerraMindImage(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return tokens_to_map(self.network({"S2L2A": z_scores})[-1])


def build_terramind_image(
    settings: TerraMindImageSettings, spec: ModelSpec, weights: Weights
) -> Encoder:
    network = _build_network(settings.variant, ["S2L2A"], weights)
    return _TerraMindImage(settings, spec, network, network.out_channels[-1], TWELVE_BANDS)


def _build_network(size: str, modalities: list[str], weights: Weights) -> Any:
    constructor = getattr(import_terratorch_backbone(TERRATORCH_MODULE), f"terramind_v1_{size}")
    network = constructor(pretrained=False, modalities=modalities)
    # The file has embeddings for more modalities than are used.
    load_pretrained(network, weights, f"TerraMind {size}", unused=("encoder_embeddings.",))
    return network


class TrueColour(nn.Module):
    """Stretches each tile's RGB reflectance by its quantiles to TerraMind's range of 0 to 255."""

    def __init__(self, offset: float) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, image: Tensor) -> Tensor:
        image = image - self.offset
        low, high = _quantiles(image, 0.02, 0.98)
        softened = (image + image.clamp(low, high)) / 2
        darkest, median, brightest = _quantiles(softened, 0.002, 0.5, 0.998)
        black = torch.where(median < 1000, 0, darkest)
        white = brightest.clamp(min=2000)
        return (255 * (softened - black) / (white - black).clamp(min=1e-6)).clamp(0, 255)


def _quantiles(image: Tensor, *levels: float) -> Tensor:
    return image.flatten(1).nanquantile(image.new_tensor(levels), dim=1)[..., None, None, None]
