"""Any timm model that gives feature maps, cut off after one of its stages.

Says whether timm can build a model for some tiles. The workflow runs it.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, measured_z_scores
from earthadapt.models.encoders.settings import TimmSettings
from earthadapt.models.inputs import Bands, ZScores
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError, unknown_name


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


def fault(model: str, stage: int, tile_size: int, needs_download: bool) -> str | None:
    known = timm.list_pretrained() + ([] if needs_download else timm.list_models())
    if model not in known:
        what = "pretrained timm model (name.tag)" if needs_download else "timm model"
        tagged = [name for name in known if name.startswith(f"{model}.")]
        return f"model: {unknown_name(what, model, tagged or known)}"
    try:
        network = cut_off(model, stage, in_chans=3, **size_options(model, tile_size))
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, tile_size, tile_size))
    except Exception as error:  # each family of models refuses in its own way
        return (
            f"stage: {model} gives no feature map at stage {stage} for {tile_size} px tiles "
            f"({' '.join(str(error).split())}). Choose an earlier stage, or another model."
        )
    return None


if __name__ == "__main__":
    if message := fault(**json.loads(sys.argv[1])):
        print(message)
        sys.exit(USER_ERROR_STATUS)
