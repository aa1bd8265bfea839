"""The built-in kinds of encoder. Code is named by import path, so planning imports no torch."""

from dataclasses import dataclass

from earthadapt.models.encoders import any_image_settings, sentinel_settings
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
    settings: type[EncoderSettings]
    build: str


ENCODER_KINDS = {
    "cnn": EncoderKind(CnnSettings, "earthadapt.models.encoders.small:build_cnn"),
    "mlp": EncoderKind(MlpSettings, "earthadapt.models.encoders.small:build_mlp"),
    "presto": EncoderKind(PrestoSettings, "earthadapt.models.encoders.presto:build"),
    "timm": EncoderKind(TimmSettings, "earthadapt.models.encoders.timm_model:build"),
    "convnextv2": EncoderKind(
        sentinel_settings.ConvNextSettings, "earthadapt.models.encoders.convnextv2:build_convnextv2"
    ),
    "convnextv2_mm": EncoderKind(
        sentinel_settings.MultimodalConvNextSettings,
        "earthadapt.models.encoders.convnextv2:build_convnextv2_mm",
    ),
    "scale_mae": EncoderKind(
        sentinel_settings.ScaleMaeSettings, "earthadapt.models.encoders.sentinel:build_scale_mae"
    ),
    "dinov3": EncoderKind(
        sentinel_settings.Dinov3Settings, "earthadapt.models.encoders.dinov3:build_dinov3"
    ),
    "satlas": EncoderKind(
        sentinel_settings.SatlasSettings, "earthadapt.models.encoders.sentinel:build_satlas"
    ),
    "mpmae": EncoderKind(
        sentinel_settings.MpmaeSettings, "earthadapt.models.encoders.convnextv2:build_mpmae"
    ),
    "terramind": EncoderKind(
        sentinel_settings.TerraMindSettings, "earthadapt.models.encoders.terramind:build_terramind"
    ),
    "copernicus_fm": EncoderKind(
        sentinel_settings.CopernicusSettings,
        "earthadapt.models.encoders.sentinel:build_copernicus_fm",
    ),
    "galileo": EncoderKind(
        sentinel_settings.GalileoSettings, "earthadapt.models.encoders.galileo:build_galileo"
    ),
    "dofa": EncoderKind(
        any_image_settings.DofaSettings, "earthadapt.models.encoders.multispectral:build_dofa"
    ),
    "croma": EncoderKind(
        any_image_settings.CromaSettings, "earthadapt.models.encoders.multispectral:build_croma"
    ),
    "clay": EncoderKind(
        any_image_settings.ClaySettings, "earthadapt.models.encoders.multispectral:build_clay"
    ),
    "prithvi": EncoderKind(
        any_image_settings.PrithviSettings, "earthadapt.models.encoders.multispectral:build_prithvi"
    ),
    "terrafm": EncoderKind(
        any_image_settings.TerraFmSettings, "earthadapt.models.encoders.multispectral:build_terrafm"
    ),
    "clip": EncoderKind(
        any_image_settings.ClipSettings, "earthadapt.models.encoders.natural_images:build_clip"
    ),
    "resnet50": EncoderKind(
        any_image_settings.ResNetSettings,
        "earthadapt.models.encoders.natural_images:build_resnet50",
    ),
    "vit_b": EncoderKind(
        any_image_settings.VitSettings, "earthadapt.models.encoders.natural_images:build_vit_b"
    ),
    "dinov3_image": EncoderKind(
        any_image_settings.Dinov3ImageSettings,
        "earthadapt.models.encoders.dinov3:build_dinov3_image",
    ),
    "terramind_image": EncoderKind(
        any_image_settings.TerraMindImageSettings,
        "earthadapt.models.encoders.terramind:build_terramind_image",
    ),
    "galileo_image": EncoderKind(
        any_image_settings.GalileoImageSettings,
        "earthadapt.models.encoders.galileo:build_galileo_image",
    ),
}
PLUGIN_ENCODER = EncoderKind(PluginEncoderSettings, "earthadapt.models.encoders.plugin:build")


def encoder_kind(kind: str) -> EncoderKind:
    return PLUGIN_ENCODER if is_import_path(kind) else ENCODER_KINDS[kind]
