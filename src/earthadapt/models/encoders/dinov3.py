"""DINOv3 Web and DINOv3 Sat: ViTs for RGB, from timm's files or Meta's.

DINOv3 on any image.
"""

from typing import Any

import timm
import torch
from timm.models.eva import checkpoint_filter_fn
from torch import Tensor, nn

from earthadapt.models.encoders.any_image_settings import Dinov3ImageSettings
from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.encoders.sentinel_settings import DINOV3_TAGS, Dinov3Settings
from earthadapt.models.inputs import Bands, ZScores, as_map, unit_range
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.modality import RGB


class Dinov3(ImageEncoder):
    network: Any

    def feature_map(self, image: Tensor) -> Tensor:
        options = {"indices": 1, "norm": True, "intermediates_only": True}
        return self.network.forward_intermediates(image, **options)[0]


def dinov3_network(size: str, pretraining: str, weights: Weights) -> Any:
    name = f"vit_{size}_patch16_dinov3_qkvb.{DINOV3_TAGS[pretraining]}"
    network: Any = timm.create_model(name, num_classes=0)
    # Meta's model rescales positions at random while it trains.
    network.rope.rescale_coords, network.rope.aug_active = 2, True
    if path := weights.get("weights"):
        found = dict(read_weights(path))
        if "storage_tokens" in found:
            found = checkpoint_filter_fn(found, network)
        # timm's copies leave out these biases, which are zero in the originals.
        biases = {n: p for n, p in network.named_parameters() if n.endswith((".q_bias", ".v_bias"))}
        if not biases.keys() & found.keys():
            found |= {n: torch.zeros_like(bias) for n, bias in biases.items()}
        load_strictly(network, found, path, f"DINOv3 {size}")
    return network


def _fix_attention_biases(network: Any) -> None:
    """Turn them into buffers, which neither training nor adaptation moves. Meta masks them."""
    for block in network.blocks:
        for name in ("q_bias", "v_bias"):
            values = getattr(block.attn, name).detach()
            delattr(block.attn, name)
            block.attn.register_buffer(name, values)


def build_dinov3(settings: Dinov3Settings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = dinov3_network(settings.size, settings.pretraining, weights)
    if settings.fixed_attention_biases:
        _fix_attention_biases(network)
    if settings.bfloat16_periods:  # as Meta's files store them
        network.rope.periods.copy_(network.rope.periods.bfloat16())
    defaults = network.pretrained_cfg
    normalise = nn.Sequential(
        unit_range(settings, spec), ZScores(defaults["mean"], defaults["std"])
    )
    return Dinov3(
        Bands(spec, settings.input, settings.bands), normalise, network, network.embed_dim
    )


class Dinov3Image(FixedBandEncoder):
    def feature_map(self, z_scores: Tensor) -> Tensor:
        return as_map(self.network.forward_features(z_scores)[:, self.network.num_prefix_tokens :])


def build_dinov3_image(settings: Dinov3ImageSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    network = dinov3_network(settings.variant, settings.pretraining, weights)
    return Dinov3Image(settings, spec, network, network.embed_dim, RGB)
