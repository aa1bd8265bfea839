"""Clay v1: a ViT-B/8 that is told wavelengths and the ground resolution.

CROMA's optical encoder: a ViT-B/8 for Sentinel-2, with distances in place of positions.

DOFA: a ViT-B/16 whose first layer is generated from the bands' wavelengths.

Prithvi-EO-2.0 300M: a ViT-L/16 for six bands of Landsat and Sentinel-2, at one time step.

TerraFM-B: a ViT-B/16 behind a stem for each sensor, of which one of Sentinel-2's is used.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import (
    ClaySettings,
    CromaSettings,
    DofaSettings,
    PrithviSettings,
    TerraFmSettings,
)
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import (
    backbone_module,
    load_strictly,
    read_weights,
    renamed,
    resize_positions,
    under,
)
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
    WavelengthEncoder,
    two_deviations,
)
from earthadapt.models.inputs import as_map
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import TWELVE_BANDS, wavelength_of


class Clay(WavelengthEncoder):
    def __init__(self, settings: ClaySettings, spec: ModelSpec, network: Any) -> None:
        super().__init__(settings, spec, network, network.dim)
        self.resolution = settings.resolution

    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        unknown = z_scores.new_zeros(len(z_scores), 4)
        cube = {"pixels": z_scores, "waves": wavelengths, "gsd": self.resolution}
        return as_map(self.network(cube | {"time": unknown, "latlon": unknown})[-1][:, 1:])


def build_clay(settings: ClaySettings, spec: ModelSpec, weights: Weights) -> Encoder:
    library = backbone_module("clay_v1.modules")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")  # of a path that is never taken
        network = library.EmbeddingEncoder(
            img_size=settings.size,
            patch_size=settings.stride,
            dim=768,
            depth=12,
            heads=12,
            dim_head=64,
            mlp_ratio=4,
        )
    if path := weights.get("weights"):
        found = under(read_weights(path), "model.encoder.")
        load_strictly(network, found, path, "Clay v1 base", spare=None)
    return Clay(settings, spec, network)


class Croma(FixedBandEncoder):
    attention_bias: Tensor

    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network(two_deviations(z_scores).clamp(0, 1), self.attention_bias))


def build_croma(settings: CromaSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models.croma import ViT, get_2dalibi

    network = ViT(dim=768, depth=12, in_channels=len(TWELVE_BANDS))
    if path := weights.get("weights"):
        optical = read_weights(path).get("s2_encoder")
        found = optical if isinstance(optical, Mapping) else {}
        load_strictly(network, found, path, "CROMA base", spare=None)
    encoder = Croma(settings, spec, network, network.dim, TWELVE_BANDS)
    bias = get_2dalibi(network.num_heads, (settings.size // settings.stride) ** 2)
    encoder.register_buffer("attention_bias", bias, persistent=False)
    return encoder


RADAR = 3.75  # what stood for either polarisation in pretraining


class Dofa(WavelengthEncoder):
    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        network = self.network
        radar = (wavelengths == wavelength_of("VV")) | (wavelengths == wavelength_of("VH"))
        # It takes sines of nanometres, which bfloat16 would round by several radians.
        with torch.autocast(z_scores.device.type, enabled=False):
            patches, _ = network.patch_embed(z_scores, torch.where(radar, RADAR, wavelengths))
        # The library's own forward pass returns pooled vectors only.
        tokens = torch.cat([network.cls_token.expand(len(patches), -1, -1), patches], dim=1)
        tokens = tokens + network.pos_embed
        for block in network.blocks:
            tokens = block(tokens)
        return as_map(tokens[:, 1:])


def build_dofa(settings: DofaSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models import dofa_base_patch16_224

    network = dofa_base_patch16_224(num_classes=0)
    del network.fc_norm  # not pretrained
    nn.init.normal_(network.pos_embed, std=0.02)  # the library leaves a random start without any
    if path := weights.get("weights"):
        load_strictly(network, read_weights(path), path, "DOFA base")
    resize_positions(network, settings.size // settings.stride)
    return Dofa(settings, spec, network, network.embed_dim)


BANDS = ("B2", "B3", "B4", "B8A", "B11", "B12")


class Prithvi(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[-1][:, 1:])


def build_prithvi(settings: PrithviSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = backbone_module("prithvi_mae").PrithviViT(
        img_size=settings.size, in_chans=len(BANDS), embed_dim=1024, depth=24, num_heads=16
    )
    if path := weights.get("weights"):
        # Positions are computed, not learnt, and the file has those of four time steps.
        found = under(read_weights(path), "encoder.") | {"pos_embed": network.pos_embed}
        load_strictly(network, found, path, "Prithvi-EO-2.0 300M", spare=None)
    return Prithvi(settings, spec, network, network.embed_dim, BANDS)


SENSORS = ("s1", "s2_l1c", "s2_l2a")
PROJECTION = ("proj1", "norm_input", "proj2", "proj3")  # the published names of its layers


class Stem(nn.Module):
    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        inner = 3 * width
        self.convolution = nn.Conv2d(len(TWELVE_BANDS), inner, patch_size, stride=patch_size)
        self.sensor = nn.Parameter(torch.zeros(1, inner))
        self.projection = nn.Sequential(
            nn.Linear(inner, inner, bias=False),
            nn.LayerNorm(inner),
            nn.Linear(inner, inner),
            nn.Linear(inner, width),
        )

    def forward(self, image: Tensor) -> Tensor:
        return self.projection(self.convolution(image).flatten(2).transpose(1, 2) + self.sensor)


class TerraFm(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(two_deviations(z_scores))[:, 1:])


def build_terrafm(settings: TerraFmSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network: Any = timm.create_model("vit_base_patch16_224", num_classes=0)
    network.patch_embed = Stem(settings.stride, network.embed_dim)
    if path := weights.get("weights"):
        sensor = f"s2_{settings.level.lower()}"
        names = {f"conv2d_{sensor}": "convolution", f"{sensor}_embed": "sensor"}
        names |= {rf"projection\.{n}": f"projection.{i}" for i, n in enumerate(PROJECTION)}
        other_stems = tuple(
            f"patch_embed.{part}"
            for each in SENSORS
            for part in (f"conv2d_{each}.", f"{each}_embed")
        )
        load_strictly(network, renamed(read_weights(path), names), path, "TerraFM-B", other_stems)
    resize_positions(network, settings.size // settings.stride)
    return TerraFm(settings, spec, network, network.embed_dim, TWELVE_BANDS)
