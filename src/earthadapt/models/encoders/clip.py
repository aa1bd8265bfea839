"""The image tower of OpenAI's CLIP ViT-B/16."""

from typing import Any

import timm
from torch import Tensor

from earthadapt.models.encoders.any_image_settings import ClipSettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.loading import load_strictly, read_weights, renamed, under
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
)
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.wavelengths import RGB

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


def build(settings: ClipSettings, spec: ModelSpec, weights: Weights) -> Encoder:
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
