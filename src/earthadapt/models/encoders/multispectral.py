"""EarthShift's encoders with multispectral pretraining: Clay, CROMA, DOFA, Prithvi and TerraFM.

All run on resized tiles. Clay and DOFA take any bands, with their wavelengths. The others get
their own bands through the adapter of `FixedBandEncoder`.
"""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from earthadapt.models.encoders import base, loading
from earthadapt.models.encoders.any_image_settings import (
    ClaySettings,
    CromaSettings,
    DofaSettings,
    PrithviSettings,
    TerraFmSettings,
)
from earthadapt.models.encoders.base import Encoder, FixedBandEncoder, WavelengthEncoder, Weights
from earthadapt.models.encoders.loading import StateDict, load_pretrained
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import TWELVE_BANDS, wavelength_of

DOFA_RADAR_WAVELENGTH = 3.75  # what DOFA's pretraining used for both polarisations
PRITHVI_BANDS = ("B2", "B3", "B4", "B8A", "B11", "B12")
TERRAFM_SENSORS = ("s1", "s2_l1c", "s2_l2a")
TERRAFM_PROJECTION = ("proj1", "norm_input", "proj2", "proj3")  # the layers' published names


class _Clay(WavelengthEncoder):
    def __init__(self, settings: ClaySettings, spec: ModelSpec, network: Any) -> None:
        super().__init__(settings, spec, network, network.dim)
        self.resolution = settings.resolution

    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        unknown = z_scores.new_zeros(len(z_scores), 4)
        cube = {"pixels": z_scores, "waves": wavelengths, "gsd": self.resolution}
        tokens = self.network(cube | {"time": unknown, "latlon": unknown})[-1]
        return base.tokens_to_map(tokens[:, 1:])


def build_clay(settings: ClaySettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build Clay v1: a ViT-B/8 that is given the wavelengths and the ground resolution."""
    library = loading.import_terratorch_backbone("clay_v1.modules")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")  # about a path that is not used
        network = library.EmbeddingEncoder(
            img_size=settings.size,
            patch_size=settings.stride,
            dim=768,
            depth=12,
            heads=12,
            dim_head=64,
            mlp_ratio=4,
        )
    convert = partial(loading.strip_prefix, prefix="model.encoder.")
    load_pretrained(network, weights, "Clay v1 base", convert, unused=None)
    return _Clay(settings, spec, network)


class _Croma(FixedBandEncoder):
    attention_bias: Tensor

    def feature_map(self, z_scores: Tensor) -> Tensor:
        image = base.two_sigma_range(z_scores).clamp(0, 1)
        return base.tokens_to_map(self.network(image, self.attention_bias))


def build_croma(settings: CromaSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build CROMA's optical encoder: a ViT-B/8 for Sentinel-2, with ALiBi attention biases."""
    from torchgeo.models.croma import ViT, get_2dalibi

    network = ViT(dim=768, depth=12, in_channels=len(TWELVE_BANDS))
    load_pretrained(network, weights, "CROMA base", _croma_optical_encoder, unused=None)
    encoder = _Croma(settings, spec, network, network.dim, TWELVE_BANDS)
    bias = get_2dalibi(network.num_heads, (settings.size // settings.stride) ** 2)
    encoder.register_buffer("attention_bias", bias, persistent=False)
    return encoder


def _croma_optical_encoder(state: StateDict) -> StateDict:
    return state["s2_encoder"] if isinstance(state.get("s2_encoder"), Mapping) else {}


class _Dofa(WavelengthEncoder):
    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        network = self.network
        radar = (wavelengths == wavelength_of("VV")) | (wavelengths == wavelength_of("VH"))
        wavelengths = torch.where(radar, DOFA_RADAR_WAVELENGTH, wavelengths)
        # The layer takes sines of nanometres, which bfloat16 would round by several radians.
        with torch.autocast(z_scores.device.type, enabled=False):
            patches, _ = network.patch_embed(z_scores, wavelengths)
        # The library's own forward pass returns pooled vectors only.
        tokens = torch.cat([network.cls_token.expand(len(patches), -1, -1), patches], dim=1)
        tokens = tokens + network.pos_embed
        for block in network.blocks:
            tokens = block(tokens)
        return base.tokens_to_map(tokens[:, 1:])


def build_dofa(settings: DofaSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build DOFA: a ViT-B/16 whose first layer is generated from the bands' wavelengths."""
    from torchgeo.models import dofa_base_patch16_224

    network = dofa_base_patch16_224(num_classes=0)
    del network.fc_norm  # not pretrained
    nn.init.normal_(network.pos_embed, std=0.02)  # torchgeo does not initialise it
    load_pretrained(network, weights, "DOFA base")
    _resize_position_embedding(network, settings.size // settings.stride)
    return _Dofa(settings, spec, network, network.embed_dim)


class _Prithvi(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return base.tokens_to_map(self.network.forward_features(z_scores)[-1][:, 1:])


def build_prithvi(settings: PrithviSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build Prithvi-EO-2.0 300M: a ViT-L/16 for six bands, here at one time step."""
    network = loading.import_terratorch_backbone("prithvi_mae").PrithviViT(
        img_size=settings.size, in_chans=len(PRITHVI_BANDS), embed_dim=1024, depth=24, num_heads=16
    )

    def convert(state: StateDict) -> StateDict:
        # The position embedding is computed, not learnt, and the file's is for four time steps.
        return loading.strip_prefix(state, "encoder.") | {"pos_embed": network.pos_embed}

    load_pretrained(network, weights, "Prithvi-EO-2.0 300M", convert, unused=None)
    return _Prithvi(settings, spec, network, network.embed_dim, PRITHVI_BANDS)


class _TerraFmStem(nn.Module):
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


class _TerraFm(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return super().feature_map(base.two_sigma_range(z_scores))


def build_terrafm(settings: TerraFmSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build TerraFM-B: a ViT-B/16 with a stem for each sensor, of which one is kept."""
    network: Any = timm.create_model("vit_base_patch16_224", num_classes=0)
    network.patch_embed = _TerraFmStem(settings.stride, network.embed_dim)
    sensor = f"s2_{settings.level.lower()}"
    names = {f"conv2d_{sensor}": "convolution", f"{sensor}_embed": "sensor"}
    names |= {rf"projection\.{n}": f"projection.{i}" for i, n in enumerate(TERRAFM_PROJECTION)}
    stems = [f"patch_embed.conv2d_{name}." for name in TERRAFM_SENSORS]
    stems += [f"patch_embed.{name}_embed" for name in TERRAFM_SENSORS]
    convert = partial(loading.rename_tensors, patterns=names)
    load_pretrained(network, weights, "TerraFM-B", convert, unused=tuple(stems))
    _resize_position_embedding(network, settings.size // settings.stride)
    return _TerraFm(settings, spec, network, network.embed_dim, TWELVE_BANDS)


def _resize_position_embedding(network: Any, side: int) -> None:
    """Resample it to `side` x `side` patches. Call this after loading, which checks its shape."""
    embedding = resample_abs_pos_embed(network.pos_embed.detach(), [side, side])
    network.pos_embed = nn.Parameter(embedding.contiguous(), network.pos_embed.requires_grad)
