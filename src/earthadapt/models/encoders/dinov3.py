"""DINOv3: vision transformers for RGB, pretrained on web or satellite images.

`dinov3` is the paper's encoder, and `dinov3_image` is the same network on resized tiles with any
bands. Both take timm's weight files or Meta's.
"""

from typing import Any

import timm
import torch
from timm.models.eva import checkpoint_filter_fn
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import Dinov3ImageSettings
from earthadapt.models.encoders.base import Encoder, FixedBandEncoder, ImageEncoder, Weights
from earthadapt.models.encoders.loading import StateDict, load_pretrained
from earthadapt.models.encoders.sentinel_settings import DINOV3_TAGS, Dinov3Settings
from earthadapt.models.inputs import Bands, ZScores, unit_range
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import RGB


def build_dinov3(settings: Dinov3Settings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build the paper's DINOv3, which gets RGB scaled as in pretraining."""
    network = _build_network(settings.size, settings.pretraining, weights)
    if settings.fixed_attention_biases:
        _freeze_attention_biases(network)
    if settings.bfloat16_periods:  # as Meta's files store them
        network.rope.periods.copy_(network.rope.periods.bfloat16())
    config = network.pretrained_cfg
    normalise = nn.Sequential(unit_range(settings, spec), ZScores(config["mean"], config["std"]))
    bands = Bands(spec, settings.input, settings.bands)
    return _Dinov3(bands, normalise, network, network.embed_dim)


def build_dinov3_image(settings: Dinov3ImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = _build_network(settings.variant, settings.pretraining, weights)
    return FixedBandEncoder(settings, spec, network, network.embed_dim, RGB)


class _Dinov3(ImageEncoder):
    def feature_map(self, image: Tensor) -> Tensor:
        options = {"indices": 1, "norm": True, "intermediates_only": True}
        return self.network.forward_intermediates(image, **options)[0]


def _build_network(size: str, pretraining: str, weights: Weights) -> Any:
    name = f"vit_{size}_patch16_dinov3_qkvb.{DINOV3_TAGS[pretraining]}"
    network: Any = timm.create_model(name, num_classes=0)
    # Meta's model rescales the rotary coordinates at random while it trains.
    network.rope.rescale_coords = 2
    network.rope.aug_active = True
    load_pretrained(network, weights, f"DINOv3 {size}", lambda state: _to_timm(state, network))
    return network


def _to_timm(state: StateDict, network: nn.Module) -> StateDict:
    if "storage_tokens" in state:  # Meta's layout
        state = checkpoint_filter_fn(dict(state), network)
    # timm's files leave out these biases, which are zero in Meta's.
    biases = {n: p for n, p in network.named_parameters() if n.endswith((".q_bias", ".v_bias"))}
    if biases.keys() & state.keys():
        return state
    return {**state, **{name: torch.zeros_like(bias) for name, bias in biases.items()}}


def _freeze_attention_biases(network: Any) -> None:
    """Turn the biases into buffers, which neither training nor adaptation changes."""
    for block in network.blocks:
        for name in ("q_bias", "v_bias"):
            values = getattr(block.attn, name).detach()
            delattr(block.attn, name)
            block.attn.register_buffer(name, values)
