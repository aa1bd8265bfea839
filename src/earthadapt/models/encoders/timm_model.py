"""Any timm model that gives feature maps, cut off after one of its stages."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
from safetensors import SafetensorError
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, measured_z_scores
from earthadapt.models.encoders.inputs import Bands, ZScores
from earthadapt.models.encoders.settings import TimmSettings
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError


class FeatureMap(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.width = backbone.feature_info.channels()[-1]
        self.channels_come_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)[-1]
        return features.permute(0, 3, 1, 2) if self.channels_come_last else features


def build(settings: TimmSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    defaults: Any = timm.get_pretrained_cfg(settings.model)
    bands = Bands(spec, settings.input, settings.bands)
    count = len(bands.positions)
    options = {"in_chans": count, **size_options(settings.model, spec.tile_size)}
    if path := weights.get("weights"):
        overlay = {"file": str(path), "custom_load": False}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
        _require_matching_weights(settings.model, path, options)
    network = cut_off(settings.model, settings.stage, **options)
    normalise = measured_z_scores(spec, bands)
    if scale := settings.full_scale:
        normalise = ZScores(*(scale * np.resize(x, count) for x in (defaults.mean, defaults.std)))
    return ImageEncoder(bands, normalise, network, network.width)


def cut_off(model: str, stage: int, **options: Any) -> FeatureMap:
    return FeatureMap(timm.create_model(model, features_only=True, out_indices=(stage,), **options))


def size_options(model: str, tile_size: int) -> dict[str, Any]:
    defaults: Any = timm.get_pretrained_cfg(model)
    return {"img_size": tile_size} if defaults.fixed_input_size else {}


def _require_matching_weights(model: str, weights: Path, options: dict[str, Any]) -> None:
    # timm loads strictly only into the whole model, with its own classifier.
    try:
        timm.create_model(model, **options)
    except (RuntimeError, KeyError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{weights}: weights: these do not fit timm's {model} ({cause}). Give the whole "
            "model's weights, as timm publishes them."
        ) from error
