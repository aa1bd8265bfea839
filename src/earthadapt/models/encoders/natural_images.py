"""EarthShift's encoders with pretraining on photographs: ResNet-50, ViT-B/16 and CLIP.

All are timm's networks, for RGB on resized tiles. Other publishers' weights are renamed to timm's
layout as they are loaded.
"""

from functools import partial
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from earthadapt.models.encoders import loading
from earthadapt.models.encoders.any_image_settings import ClipSettings, ResNetSettings, VitSettings
from earthadapt.models.encoders.base import Encoder, FixedBandEncoder, Weights
from earthadapt.models.encoders.loading import StateDict, load_pretrained
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import RGB

# From each publisher's tensor names to timm's, in this order.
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
OPEN_CLIP_NAMES = {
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


def build_resnet50(settings: ResNetSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build ResNet-50, from timm's weights or torchvision's, which name their tensors alike."""
    network: Any = timm.create_model("resnet50", num_classes=0)
    # Older files lack these counters, which no result depends on.
    counters = {n: b for n, b in network.named_buffers() if n.endswith("num_batches_tracked")}
    load_pretrained(network, weights, "ResNet-50", lambda state: {**counters, **state})
    return _ResNet(settings, spec, network, network.num_features, RGB)


class _ResNet(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        # A ResNet trains markedly faster in this layout on a CPU.
        return self.network.forward_features(z_scores.contiguous(memory_format=torch.channels_last))


def build_vit_b(settings: VitSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build ViT-B/16, from Google's ImageNet weights or torchvision's."""
    from_google = settings.pretrained and settings.publisher == "google"
    norm = partial(nn.LayerNorm, eps=1e-12 if from_google else 1e-6)
    network: Any = timm.create_model("vit_base_patch16_224", num_classes=0, norm_layer=norm)
    from_torchvision = partial(loading.rename_tensors, patterns=TORCHVISION_NAMES)
    convert = _from_google if from_google else from_torchvision
    load_pretrained(network, weights, f"ViT-B/16 from the publisher {settings.publisher}", convert)
    network.set_input_size(img_size=(settings.size, settings.size))
    encoder_class = _GoogleVit if from_google else FixedBandEncoder
    return encoder_class(settings, spec, network, network.embed_dim, RGB)


class _GoogleVit(FixedBandEncoder):
    """Google's ViT, which was trained on ImageNet's pixels from -1 to 1, and not on z-scores."""

    def feature_map(self, z_scores: Tensor) -> Tensor:
        mean = z_scores.new_tensor(IMAGENET_DEFAULT_MEAN)[:, None, None]
        std = z_scores.new_tensor(IMAGENET_DEFAULT_STD)[:, None, None]
        return super().feature_map(2 * (mean + std * z_scores) - 1)


def _from_google(state: StateDict) -> StateDict:
    """Rename, and fuse query, key and value. Unequal ones stay apart, so loading refuses them."""
    state = loading.rename_tensors(state, GOOGLE_NAMES)
    for query in [name for name in state if ".query." in name]:
        names = [query.replace("query", part) for part in ("query", "key", "value")]
        parts = [state[name] for name in names if isinstance(state.get(name), Tensor)]
        if len(parts) == len(names) and all(p.ndim and p.shape == parts[0].shape for p in parts):
            state[query.replace("query", "qkv")] = torch.cat([state.pop(name) for name in names])
    return state


def build_clip(settings: ClipSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build the image tower of OpenAI's CLIP ViT-B/16, which was trained with QuickGELU."""
    network: Any = timm.create_model("vit_base_patch16_clip_quickgelu_224", num_classes=0)
    load_pretrained(network, weights, "CLIP ViT-B/16", _from_open_clip)
    network.set_input_size(img_size=(settings.size, settings.size))
    return FixedBandEncoder(settings, spec, network, network.embed_dim, RGB)


def _from_open_clip(state: StateDict) -> StateDict:
    state = loading.rename_tensors(loading.strip_prefix(state, "visual."), OPEN_CLIP_NAMES)
    for name, leading_axes in (("cls_token", (None, None)), ("pos_embed", (None,))):
        if isinstance(state.get(name), Tensor):
            state[name] = state[name][leading_axes]
    return state
