"""Any vision model of the `transformers` library whose last hidden state is a grid of features.

The network is built from the repository's config.json by the library's own classes. The checkpoint
keeps that file's content, so a trained model needs no download.
"""

import inspect
from math import isqrt
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from earthadapt.models.encoders.any_image_settings import HuggingFaceSettings
from earthadapt.models.encoders.base import Encoder, FixedBandEncoder, Weights, tokens_to_map
from earthadapt.models.encoders.loading import REMEDY, read_weights
from earthadapt.models.inputs import ZScores, register_constants
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import RGB

# A config's fields that begin so could name code to fetch, or another precision.
IGNORED_FIELDS = ("_", "auto_map", "attn_implementation", "quantization", "dtype", "torch_dtype")


def build(settings: HuggingFaceSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build the model, or the image tower of one for images and text, and try it on one tile."""
    network = _build_network(settings.model, spec.configs["config"], weights)
    encoder = _HuggingFaceEncoder(settings, spec, network)
    try:
        with torch.no_grad():
            zeros = torch.zeros(1, len(RGB), settings.size, settings.size)
            encoder.width = encoder.eval().feature_map(zeros).shape[1]
    except Exception as error:  # each family of models refuses in its own way
        raise UserError(
            f"model: {settings.model} gives no grid of features for images of {settings.size} px "
            f"({' '.join(str(error).split())[:200]}). Choose another `size`, or another model."
        ) from error
    return encoder.train()


def _build_network(name: str, fields: dict[str, Any], weights: Weights) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the classifier's unused weights
    transformers.logging.disable_progress_bar()
    if (model_type := str(fields.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"model: {name} is of the type {model_type}, which transformers "
            f"{transformers.__version__} does not have. A repository's own code is never run: wrap "
            "it in a plug-in."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(_without(fields, IGNORED_FIELDS))
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most patches
        config.mask_ratio = 0.0
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    if not isinstance(model_class, type):
        raise UserError(f"model: {name} is no vision model that transformers builds by itself.")
    if path := weights.get("weights"):
        network, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(read_weights(path)),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        misfits = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        # A classifier's file lacks the pooler, which the last hidden state does not pass through.
        if misfits := sorted(key for key in misfits if "pooler" not in key):
            raise UserError(f"{path}: weights: they do not fit {name}, as {misfits[0]}. {REMEDY}.")
    else:
        network = model_class(config)
    return getattr(network, "vision_model", network)


def _without(fields: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields, at any depth, whose names begin with none of the prefixes."""
    return {
        name: _without(value, prefixes) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not name.startswith(prefixes)
    }


class _HuggingFaceEncoder(FixedBandEncoder):
    """Turns z-scores into pixels from 0 to 1 as if they were ImageNet's, and normalises those as
    the model's image processor does."""

    gain: Tensor
    offset: Tensor

    def __init__(self, settings: HuggingFaceSettings, spec: ModelSpec, network: Any) -> None:
        super().__init__(settings, spec, network, 0, RGB)
        mean, std = np.array(IMAGENET_DEFAULT_MEAN), np.array(IMAGENET_DEFAULT_STD)
        if scale := settings.full_scale:
            colours = self.adapter.argmax(dim=0).numpy()  # of each of the data's bands
            self.normalise = ZScores(scale * mean[colours], scale * std[colours])
        processor = spec.configs["preprocessor"]
        own_mean, own_std = np.zeros(3), np.ones(3)
        if processor.get("do_normalize", True):
            own_mean = np.array(processor.get("image_mean", mean))
            own_std = np.array(processor.get("image_std", std))
        register_constants(self, gain=std / own_std, offset=(mean - own_mean) / own_std)
        self.patch_size = getattr(network.config, "patch_size", None)
        can_resize = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if can_resize else {}
        if isinstance(self.patch_size, int) and self.size % self.patch_size:
            raise UserError(f"size: {settings.model} takes multiples of {self.patch_size} px.")

    def feature_map(self, z_scores: Tensor) -> Tensor:
        pixels = z_scores * self.gain[:, None, None] + self.offset[:, None, None]
        options: dict[str, Any] = dict(self.options)
        patches = (self.size // self.patch_size) ** 2 if isinstance(self.patch_size, int) else 0
        if hasattr(self.network.config, "mask_ratio"):  # it orders the patches by this noise
            options["noise"] = torch.arange(patches, device=pixels.device).expand(len(pixels), -1)
        hidden = self.network(pixel_values=pixels, **options).last_hidden_state
        if hidden.ndim == 4:
            return hidden
        # Class and register tokens come first. A hierarchical model has none, and fewer patches.
        count = patches if 0 < patches <= hidden.shape[1] else hidden.shape[1]
        if isqrt(count) ** 2 != count:
            raise ValueError(f"its {count} tokens form no square")
        return tokens_to_map(hidden[:, -count:])
