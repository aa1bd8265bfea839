"""ConvNeXtV2A: ConvNeXt V2 Atto from scratch, on z-scored bands.

ConvNeXtV2A-MM: ConvNeXt V2 Atto from scratch, on every modality.

MP-MAE: MMEarth's ConvNeXt V2 Atto, with a stem that keeps the resolution.
"""

import re
from collections import OrderedDict
from collections.abc import Mapping
from math import isqrt
from typing import Any

import timm
import torch
from timm.layers import LayerNorm2d
from timm.layers.grn import GlobalResponseNorm
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, measured_z_scores
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.sentinel_settings import (
    ConvNextSettings,
    MpmaeSettings,
    MultimodalConvNextSettings,
)
from earthadapt.models.inputs import Bands, ReconstructionTargets, ZScores, channels
from earthadapt.models.spec import ModelSpec

WIDTH = 320


def build_convnextv2(settings: ConvNextSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    bands = Bands(spec, settings.input, settings.bands)
    return ImageEncoder(bands, measured_z_scores(spec, bands), atto(len(bands.positions)), WIDTH)


def atto(channels: int) -> nn.Module:
    return timm.create_model("convnextv2_atto", in_chans=channels, num_classes=0, global_pool="")


class MultimodalConvNext(Encoder):
    """An encoder of all modalities: z-scored bands, and one-hot classes with one for no data.

    The paper repeats per-tile channels at every pixel. The stem has no padding, so they add the
    same vector everywhere, and that is computed once.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.inputs, self.width = tuple(spec.modalities), WIDTH
        self.maps = [each for each in spec.modalities.values() if each.per_pixel]
        self.vectors = [each for each in spec.modalities.values() if not each.per_pixel]
        self.scale = ReconstructionTargets(spec)
        network: Any = atto(sum(m.channels + m.categorical for m in spec.modalities.values()))
        self.stem: Any = network.stem[0]
        network.stem[0] = nn.Identity()
        self.network = network

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        scaled = self.scale(batch)
        maps = torch.cat([channels(each, scaled[each.name]) for each in self.maps], dim=1)
        of_maps, of_vectors = self.stem.weight.tensor_split([maps.shape[1]], dim=1)
        patches = functional.conv2d(maps, of_maps, self.stem.bias, self.stem.stride)
        if self.vectors:
            vector = torch.cat([channels(each, scaled[each.name]) for each in self.vectors], dim=1)
            patches = patches + functional.linear(vector, of_vectors.sum((2, 3)))[..., None, None]
        return self.network(patches)


def build_convnextv2_mm(
    settings: MultimodalConvNextSettings, spec: ModelSpec, weights: Weights
) -> Encoder:
    return MultimodalConvNext(spec)


STEM_WIDTH, MPMAE_WIDTH = 40, 320
MEAN = (
    1349.4, 1480.0, 1720.4, 1899.2, 2253.9, 2808.2,
    3003.4, 3149.5, 3110.8, 3213.8, 2399.1, 1811.8,
)  # fmt: skip
STD = (
    2340.3, 2375.9, 2256.9, 2354.2, 2293.0, 2033.2,
    1920.2, 1816.6, 1988.2, 1947.9, 1473.2, 1390.7,
)  # fmt: skip
# From the sparse network that was pretrained to timm's, in this order.
RENAMINGS: list[tuple[str, Any]] = [
    (r"\.(ln|linear)\.", "."),
    (r"^stem\.(\d)", lambda found: f"stem.{int(found[1]) + 3}"),
    (r"^initial_conv", "stem"),
    (r"^stages\.(\d)\.(\d)", r"stages.\1.blocks.\2"),
    (r"^downsample_layers\.(\d)", lambda found: f"stages.{int(found[1]) + 1}.downsample"),
    ("dwconv", "conv_dw"),
    ("pwconv", "mlp.fc"),
    (r"grn\.gamma", "mlp.grn.weight"),
    (r"grn\.beta", "mlp.grn.bias"),
    ("kernel$", "weight"),
]


def build_mpmae(settings: MpmaeSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    stem = nn.Sequential(
        nn.Conv2d(len(MEAN), STEM_WIDTH, 3),
        LayerNorm2d(STEM_WIDTH),
        nn.GELU(),
        nn.Conv2d(STEM_WIDTH, STEM_WIDTH, 1, groups=STEM_WIDTH),
        LayerNorm2d(STEM_WIDTH),
    )
    atto: Any = timm.create_model("convnextv2_atto", conv_mlp=False)
    network = nn.Sequential(OrderedDict(stem=stem, stages=atto.stages))
    for module in network.modules():
        if isinstance(module, GlobalResponseNorm):
            module.eps = 1e-4
    if path := weights.get("weights"):
        load_strictly(network, _dense(read_weights(path)), path, "MP-MAE")
    bands = Bands(spec, settings.input, settings.bands)
    return ImageEncoder(bands, ZScores(MEAN, STD), network, MPMAE_WIDTH)


def _dense(sparse: Mapping[str, Tensor]) -> dict[str, Tensor]:
    dense = {}
    for full_name, tensor in sparse.items():
        name = full_name.removeprefix("encoder.")
        if name == full_name:
            continue
        for pattern, replacement in RENAMINGS:
            name = re.sub(pattern, replacement, name)
        if full_name.endswith("kernel"):
            dense[name] = _convolution_weight(tensor)
        else:
            dense[name] = tensor.flatten() if name.endswith(("bias", "grn.weight")) else tensor
    return dense


def _convolution_weight(kernel: Tensor) -> Tensor:
    """Convert (positions, in, out), or (positions, channels) if depthwise. Rows run fastest."""
    side = isqrt(len(kernel))
    by_position = kernel[:, None] if kernel.ndim == 2 else kernel
    return by_position.unflatten(0, (side, side)).permute(3, 2, 1, 0)
