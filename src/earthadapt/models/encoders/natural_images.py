"""ResNet-50, from ImageNet or at random. timm and torchvision name its tensors alike.

ViT-B/16, from ImageNet or at random, in Google's or torchvision's layout.

The image tower of OpenAI's CLIP ViT-B/16.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import ClipSettings, ResNetSettings, VitSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import load_strictly, read_weights, renamed, under
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.inputs import as_map
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import RGB


class ResNet(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        # A ResNet trains markedly faster in this layout on a CPU.
        return self.network.forward_features(z_scores.contiguous(memory_format=torch.channels_last))


def build_resnet50(settings: ResNetSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network: Any = timm.create_model("resnet50", num_classes=0)
    if path := weights.get("weights"):
        # Older files lack these counters, which no result depends on.
        counters = {n: b for n, b in network.named_buffers() if n.endswith("num_batches_tracked")}
        load_strictly(network, {**counters, **read_weights(path)}, path, "ResNet-50")
    return ResNet(settings, spec, network, network.num_features, RGB)


GOOGLE_NAMES = {
    r"^vit\.embeddings\.cls_token$": "cls_token",
    r"^vit\.embeddings\.position_embeddings$": "pos_embed",
    r"^vit\.embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^vit\.layernorm\.": "norm.",
    r"^vit\.encoder\.layer\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
}
TORCHVISION_NAMES = {
    r"^class_token$": "cls_token",
    r"^encoder\.pos_embedding$": "pos_embed",
    r"^conv_proj\.": "patch_embed.proj.",
    r"^encoder\.ln\.": "norm.",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.self_attention\.in_proj_": ".attn.qkv.",
    r"\.self_attention\.out_proj\.": ".attn.proj.",
    # The published file is older than torchvision's present names.
    r"\.mlp\.(linear_1|0)\.": ".mlp.fc1.",
    r"\.mlp\.(linear_2|3)\.": ".mlp.fc2.",
}


class Vit(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[:, 1:])


class GoogleVit(Vit):
    """Google's ViT, which was trained on ImageNet's pixels from -1 to 1, and not on z-scores."""

    def feature_map(self, z_scores: Tensor) -> Tensor:
        mean, std = z_scores.new_tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[
            ..., None, None
        ]
        return super().feature_map(2 * (mean + std * z_scores) - 1)


def build_vit_b(settings: VitSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    googles = settings.pretrained and settings.publisher == "google"
    norm = partial(nn.LayerNorm, eps=1e-12 if googles else 1e-6)
    network: Any = timm.create_model("vit_base_patch16_224", num_classes=0, norm_layer=norm)
    if path := weights.get("weights"):
        found = renamed(read_weights(path), GOOGLE_NAMES if googles else TORCHVISION_NAMES)
        what = f"ViT-B/16 from the publisher {settings.publisher}"
        load_strictly(network, _with_joint_attention(found), path, what)
    network.set_input_size(img_size=(settings.size, settings.size))
    return (GoogleVit if googles else Vit)(settings, spec, network, network.embed_dim, RGB)


def _with_joint_attention(found: Mapping[str, Any]) -> dict[str, Any]:
    """Join queries, keys and values. Parts that do not fit stay, for the loading to refuse."""
    joined = dict(found)
    for query in (name for name in found if ".query." in name):
        names = [query.replace("query", part) for part in ("query", "key", "value")]
        parts = [found[name] for name in names if isinstance(found.get(name), Tensor)]
        if len(parts) == len(names) and all(p.ndim and p.shape == parts[0].shape for p in parts):
            joined[query.replace("query", "qkv")] = torch.cat([joined.pop(n) for n in names])
    return joined


TIMM_NAMES = {
    r"^conv1\.": "patch_embed.proj.",
    r"^class_embedding$": "cls_token",
    r"^positional_embedding$": "pos_embed",
    r"^ln_pre\.": "norm_pre.",
    r"^ln_post\.": "norm.",
    r"^transformer\.resblocks\.": "blocks.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.in_proj_": ".qkv.",
    r"\.out_proj\.": ".proj.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}


class Clip(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[:, 1:])


def build_clip(settings: ClipSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    # OpenAI trained with this approximation of GELU.
    network: Any = timm.create_model("vit_base_patch16_clip_quickgelu_224", num_classes=0)
    if path := weights.get("weights"):
        found = renamed(under(read_weights(path), "visual."), TIMM_NAMES)
        for name, leading_axes in (("cls_token", (None, None)), ("pos_embed", (None,))):
            if isinstance(found.get(name), Tensor):
                found[name] = found[name][leading_axes]
        load_strictly(network, found, path, "CLIP ViT-B/16")
    network.set_input_size(img_size=(settings.size, settings.size))
    return Clip(settings, spec, network, network.embed_dim, RGB)
