"""TerraMind: one ViT over the tokens of Sentinel-2, Sentinel-1, elevation and RGB."""

import os
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import Bands, RadarPass, ZScores, as_map
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.spec import ModelSpec
from earthadapt.study.paper_encoders import TerraMindSettings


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
    def __init__(self, settings: TerraMindSettings, spec: ModelSpec) -> None:
        super().__init__()
        readers: dict[str, nn.Module] = {"S2L2A": Bands(spec, settings.input, settings.bands)}
        if not settings.sentinel2_only:
            rgb = Bands(spec, settings.input, settings.bands[3:0:-1])
            readers["S1GRD"] = RadarPass(spec, settings)
            readers["DEM"] = Bands(spec, settings.terrain, ["elevation"])
            readers["RGB"] = nn.Sequential(rgb, TrueColour(settings.rgb_offset))
        library = _terramind()
        make = getattr(library, f"terramind_v1_{settings.size}")
        self.network = make(pretrained=False, modalities=list(readers))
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


def build(settings: TerraMindSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    encoder = TerraMind(settings, spec)
    if path := weights.get("weights"):
        what = f"TerraMind {settings.size}"
        load_strictly(encoder.network, read_weights(path), path, what, ("encoder_embeddings.",))
    return encoder


def _terramind() -> ModuleType:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    # Importing terratorch lowers the precision of matrix products for the whole process.
    precision = torch.get_float32_matmul_precision()
    library = import_module("terratorch.models.backbones.terramind.model.terramind_register")
    torch.set_float32_matmul_precision(precision)
    return library
