"""Any timm model that gives feature maps, cut off after one of its stages."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
from safetensors import SafetensorError
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, band_positions
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.study.run_settings import TimmSettings
from earthadapt.tiles.statistics import Moments


class FeatureMap(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.width = backbone.feature_info.channels()[-1]
        self.channels_come_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)[-1]
        return features.permute(0, 3, 1, 2) if self.channels_come_last else features


def build(settings: TimmSettings, spec: ModelSpec, weights: Path | None) -> Encoder:
    """Without `weights` the network starts at random, or is about to be given a checkpoint."""
    defaults: Any = timm.get_pretrained_cfg(settings.model)
    bands = len(band_positions(spec))
    options = {"in_chans": bands, **size_options(settings.model, spec.tile_size)}
    if weights:
        overlay = {"file": str(weights), "custom_load": False}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
        _require_matching_weights(settings.model, weights, options)
    network = cut_off(settings.model, settings.stage, **options)
    moments = None
    if settings.full_scale:
        mean, std = (np.resize(x, bands) for x in (defaults.mean, defaults.std))
        moments = Moments(mean * settings.full_scale, std * settings.full_scale)
    return ImageEncoder(spec, network, network.width, moments)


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
