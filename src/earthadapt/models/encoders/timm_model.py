"""Any timm model that gives feature maps, cut off after one of its stages.

Before a run, the workflow checks a study's timm models with `python -m` on this module, and a JSON
object of the arguments of `_find_error`. That keeps torch out of Snakemake's process.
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

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.settings import TimmSettings
from earthadapt.models.inputs import Bands, ZScores, training_z_scores
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError, unknown_name_message


def build(settings: TimmSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build the model for the data's number of bands. timm loads the weights itself."""
    config: Any = timm.get_pretrained_cfg(settings.model)
    bands = Bands(spec, settings.input, settings.bands)
    count = len(bands.indices)
    options = {"in_chans": count, **_size_options(settings.model, spec.tile_size)}
    if path := weights.get("weights"):
        overlay = {"file": str(path), "custom_load": False}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
        _check_weights(settings.model, path, options)
    network = _FeatureMap(settings.model, settings.stage, **options)
    normalise = training_z_scores(spec, bands)
    if scale := settings.full_scale:
        normalise = ZScores(*(scale * np.resize(x, count) for x in (config.mean, config.std)))
    return ImageEncoder(bands, normalise, network, network.width)


class _FeatureMap(nn.Module):
    """A timm model up to `stage`, whose output is (B, `width`, h, w)."""

    def __init__(self, model: str, stage: int, **options: Any) -> None:
        super().__init__()
        options |= {"features_only": True, "out_indices": (stage,)}
        backbone: Any = timm.create_model(model, **options)
        self.backbone = backbone
        self.width = backbone.feature_info.channels()[-1]
        self.channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)[-1]
        return features.permute(0, 3, 1, 2) if self.channels_last else features


def _size_options(model: str, tile_size: int) -> dict[str, Any]:
    config: Any = timm.get_pretrained_cfg(model)
    return {"img_size": tile_size} if config.fixed_input_size else {}


def _check_weights(model: str, weights: Path, options: dict[str, Any]) -> None:
    # timm loads strictly only into the whole model, with its own classifier.
    try:
        timm.create_model(model, **options)
    except (RuntimeError, KeyError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{weights}: weights: these do not fit timm's {model} ({cause}). Give the whole "
            "model's weights, as timm publishes them."
        ) from error


def _find_error(model: str, stage: int, tile_size: int, needs_download: bool) -> str | None:
    """Return why timm cannot build this model for such tiles, or None if it can."""
    known = timm.list_pretrained() + ([] if needs_download else timm.list_models())
    if model not in known:
        kind = "pretrained timm model (name.tag)" if needs_download else "timm model"
        tagged = [name for name in known if name.startswith(f"{model}.")]
        return f"model: {unknown_name_message(kind, model, tagged or known)}"
    try:
        network = _FeatureMap(model, stage, in_chans=3, **_size_options(model, tile_size))
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, tile_size, tile_size))
    except Exception as error:  # each family of models refuses in its own way
        return (
            f"stage: {model} gives no feature map at stage {stage} for {tile_size} px tiles "
            f"({' '.join(str(error).split())}). Choose an earlier stage, or another model."
        )
    return None


if __name__ == "__main__":
    if message := _find_error(**json.loads(sys.argv[1])):
        print(message)
        sys.exit(USER_ERROR_STATUS)
