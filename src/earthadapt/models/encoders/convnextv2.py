"""The paper's three encoders on ConvNeXt V2 Atto.

ConvNeXtV2A and ConvNeXtV2A-MM train from scratch, on one image or on every modality. MP-MAE has
weights from pretraining on MMEarth.
"""

from collections import OrderedDict
from math import isqrt
from typing import Any

import timm
import torch
from timm.layers import LayerNorm2d
from timm.layers.grn import GlobalResponseNorm
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders import loading
from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.loading import StateDict, load_pretrained
from earthadapt.models.encoders.sentinel_settings import (
    ConvNextSettings,
    MpmaeSettings,
    MultimodalConvNextSettings,
)
from earthadapt.models.inputs import (
    Bands,
    Batch,
    ReconstructionTargets,
    ZScores,
    as_channels,
    count_channels,
    training_z_scores,
)
from earthadapt.models.spec import ModelSpec

WIDTH = 320
MPMAE_STEM_WIDTH = 40
MPMAE_MEAN = (
    1349.4, 1480.0, 1720.4, 1899.2, 2253.9, 2808.2,
    3003.4, 3149.5, 3110.8, 3213.8, 2399.1, 1811.8,
)  # fmt: skip
MPMAE_STD = (
    2340.3, 2375.9, 2256.9, 2354.2, 2293.0, 2033.2,
    1920.2, 1816.6, 1988.2, 1947.9, 1473.2, 1390.7,
)  # fmt: skip
# From the names of the sparse network that was pretrained to timm's, in this order.
MPMAE_NAMES = {
    r"\.(ln|linear)\.": ".",
    r"^stem\.(\d)": lambda match: f"stem.{int(match[1]) + 3}",
    r"^initial_conv": "stem",
    r"^stages\.(\d)\.(\d)": r"stages.\1.blocks.\2",
    r"^downsample_layers\.(\d)": lambda match: f"stages.{int(match[1]) + 1}.downsample",
    "dwconv": "conv_dw",
    "pwconv": "mlp.fc",
    r"grn\.gamma": "mlp.grn.weight",
    r"grn\.beta": "mlp.grn.bias",
}


def build_convnextv2(settings: ConvNextSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build ConvNeXtV2A, which reads the z-scored bands of one modality."""
    bands = Bands(spec, settings.input, settings.bands)
    return ImageEncoder(bands, training_z_scores(spec, bands), _atto(len(bands.indices)), WIDTH)


def _atto(channels: int) -> nn.Module:
    return timm.create_model("convnextv2_atto", in_chans=channels, num_classes=0, global_pool="")


class _MultimodalConvNext(Encoder):
    """ConvNeXtV2A-MM, which reads every modality: bands as z-scores, and classes one-hot.

    The paper repeats per-tile channels at every pixel. The stem has no padding, so they add the
    same vector everywhere, and that is computed once.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.inputs, self.width = tuple(spec.modalities), WIDTH
        self.maps = [m for m in spec.modalities.values() if m.per_pixel]
        self.vectors = [m for m in spec.modalities.values() if not m.per_pixel]
        self.scale = ReconstructionTargets(spec)
        network: Any = _atto(count_channels(spec.modalities.values()))
        self.stem: Any = network.stem[0]
        network.stem[0] = nn.Identity()
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        scaled = self.scale(batch)
        maps = torch.cat([as_channels(modality, scaled) for modality in self.maps], dim=1)
        map_weight, vector_weight = self.stem.weight.tensor_split([maps.shape[1]], dim=1)
        patches = functional.conv2d(maps, map_weight, self.stem.bias, self.stem.stride)
        if self.vectors:
            vector = torch.cat([as_channels(modality, scaled) for modality in self.vectors], dim=1)
            offset = functional.linear(vector, vector_weight.sum((2, 3)))
            patches = patches + offset[..., None, None]
        return self.network(patches)


def build_convnextv2_mm(
    settings: MultimodalConvNextSettings, spec: ModelSpec, weights: Weights
) -> Encoder:
    return _MultimodalConvNext(spec)


def build_mpmae(settings: MpmaeSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build MP-MAE, whose stem keeps the resolution, for 12 bands of Sentinel-2."""
    stem = nn.Sequential(
        nn.Conv2d(len(MPMAE_MEAN), MPMAE_STEM_WIDTH, 3),
        LayerNorm2d(MPMAE_STEM_WIDTH),
        nn.GELU(),
        nn.Conv2d(MPMAE_STEM_WIDTH, MPMAE_STEM_WIDTH, 1, groups=MPMAE_STEM_WIDTH),
        LayerNorm2d(MPMAE_STEM_WIDTH),
    )
    atto: Any = timm.create_model("convnextv2_atto", conv_mlp=False)
    network = nn.Sequential(OrderedDict(stem=stem, stages=atto.stages))
    for module in network.modules():
        if isinstance(module, GlobalResponseNorm):
            module.eps = 1e-4
    load_pretrained(network, weights, "MP-MAE", _sparse_to_dense)
    bands = Bands(spec, settings.input, settings.bands)
    return ImageEncoder(bands, ZScores(MPMAE_MEAN, MPMAE_STD), network, WIDTH)


def _sparse_to_dense(state: StateDict) -> StateDict:
    """Convert the tensors of MP-MAE's sparse encoder to the names and shapes of a dense one."""
    sparse = loading.rename_tensors(loading.strip_prefix(state, "encoder."), MPMAE_NAMES)
    dense = {}
    for name, tensor in sparse.items():
        if name.endswith("kernel"):
            # It is (taps, in, out), or (taps, channels) if depthwise. Among taps, rows run fastest.
            kernel = tensor[:, None] if tensor.ndim == 2 else tensor
            side = isqrt(len(kernel))
            weight = kernel.unflatten(0, (side, side)).permute(3, 2, 1, 0)
            dense[name.removesuffix("kernel") + "weight"] = weight
        else:
            dense[name] = tensor.flatten() if name.endswith(("bias", "grn.weight")) else tensor
    return dense
