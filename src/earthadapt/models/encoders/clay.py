"""Clay v1: a ViT-B/8 that is told wavelengths and the ground resolution."""

import warnings
from typing import Any

from torch import Tensor

from earthadapt.models.encoders.any_image_settings import ClaySettings
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.inputs import as_map
from earthadapt.models.encoders.loading import backbone_module, load_strictly, read_weights, under
from earthadapt.models.encoders.resized import (
    WavelengthEncoder,
)
from earthadapt.models.spec import ModelSpec


class Clay(WavelengthEncoder):
    def __init__(self, settings: ClaySettings, spec: ModelSpec, network: Any) -> None:
        super().__init__(settings, spec, network, network.dim)
        self.resolution = settings.resolution

    def feature_map(self, z_scores: Tensor, wavelengths: Tensor) -> Tensor:
        unknown = z_scores.new_zeros(len(z_scores), 4)
        cube = {"pixels": z_scores, "waves": wavelengths, "gsd": self.resolution}
        return as_map(self.network(cube | {"time": unknown, "latlon": unknown})[-1][:, 1:])


def build(settings: ClaySettings, spec: ModelSpec, weights: Weights) -> Encoder:
    library = backbone_module("clay_v1.modules")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")  # of a path that is never taken
        network = library.EmbeddingEncoder(
            img_size=settings.size,
            patch_size=settings.stride,
            dim=768,
            depth=12,
            heads=12,
            dim_head=64,
            mlp_ratio=4,
        )
    if path := weights.get("weights"):
        found = under(read_weights(path), "model.encoder.")
        load_strictly(network, found, path, "Clay v1 base", spare=None)
    return Clay(settings, spec, network)
