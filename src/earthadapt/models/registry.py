"""The kinds of encoder that a study can name, each with its settings and its `build` function.

Functions are named by import path, so that planning imports no torch.
"""

from dataclasses import dataclass

from earthadapt.models.encoders import any_image_settings as any_image
from earthadapt.models.encoders import sentinel_settings as sentinel
from earthadapt.models.encoders.settings import (
    CnnSettings,
    EncoderSettings,
    MlpSettings,
    PluginEncoderSettings,
    PrestoSettings,
    TimmSettings,
)
from earthadapt.runtime.importing import is_import_path


@dataclass(frozen=True)
class EncoderKind:
    """What the planner knows of a kind of encoder."""

    settings: type[EncoderSettings]
    build: str  # the import path of `build(settings, spec, weights) -> Encoder`


def _kind(settings: type[EncoderSettings], build: str) -> EncoderKind:
    return EncoderKind(settings, f"earthadapt.models.encoders.{build}")


ENCODER_KINDS = {
    "cnn": _kind(CnnSettings, "small:build_cnn"),
    "mlp": _kind(MlpSettings, "small:build_mlp"),
    "presto": _kind(PrestoSettings, "presto:build"),
    "timm": _kind(TimmSettings, "timm_model:build"),
    "huggingface": _kind(any_image.HuggingFaceSettings, "huggingface:build"),
    "convnextv2": _kind(sentinel.ConvNextSettings, "convnextv2:build_convnextv2"),
    "convnextv2_mm": _kind(sentinel.MultimodalConvNextSettings, "convnextv2:build_convnextv2_mm"),
    "scale_mae": _kind(sentinel.ScaleMaeSettings, "sentinel:build_scale_mae"),
    "dinov3": _kind(sentinel.Dinov3Settings, "dinov3:build_dinov3"),
    "satlas": _kind(sentinel.SatlasSettings, "sentinel:build_satlas"),
    "mpmae": _kind(sentinel.MpmaeSettings, "convnextv2:build_mpmae"),
    "terramind": _kind(sentinel.TerraMindSettings, "terramind:build_terramind"),
    "copernicus_fm": _kind(sentinel.CopernicusSettings, "sentinel:build_copernicus_fm"),
    "galileo": _kind(sentinel.GalileoSettings, "galileo:build_galileo"),
    "dofa": _kind(any_image.DofaSettings, "multispectral:build_dofa"),
    "croma": _kind(any_image.CromaSettings, "multispectral:build_croma"),
    "clay": _kind(any_image.ClaySettings, "multispectral:build_clay"),
    "prithvi": _kind(any_image.PrithviSettings, "multispectral:build_prithvi"),
    "terrafm": _kind(any_image.TerraFmSettings, "multispectral:build_terrafm"),
    "clip": _kind(any_image.ClipSettings, "natural_images:build_clip"),
    "resnet50": _kind(any_image.ResNetSettings, "natural_images:build_resnet50"),
    "vit_b": _kind(any_image.VitSettings, "natural_images:build_vit_b"),
    "dinov3_image": _kind(any_image.Dinov3ImageSettings, "dinov3:build_dinov3_image"),
    "terramind_image": _kind(any_image.TerraMindImageSettings, "terramind:build_terramind_image"),
    "galileo_image": _kind(any_image.GalileoImageSettings, "galileo:build_galileo_image"),
}
PLUGIN_ENCODER = _kind(PluginEncoderSettings, "plugin:build")


def encoder_kind(kind: str) -> EncoderKind:
    """Look up a built-in kind by its name. Any `module:function` is a plug-in."""
    return PLUGIN_ENCODER if is_import_path(kind) else ENCODER_KINDS[kind]
