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
from earthadapt.runtime.plugins import is_import_path


@dataclass(frozen=True)
class EncoderKind:
    settings: type[EncoderSettings]
    build: str


def _encoder(settings: type[EncoderSettings], module: str) -> EncoderKind:
    return EncoderKind(settings, f"earthadapt.models.encoders.{module}:build")


ENCODER_KINDS = {
    "cnn": _encoder(CnnSettings, "cnn"),
    "mlp": _encoder(MlpSettings, "mlp"),
    "presto": _encoder(PrestoSettings, "presto"),
    "timm": _encoder(TimmSettings, "timm_model"),
    "convnextv2": _encoder(sentinel_settings.ConvNextSettings, "convnextv2"),
    "convnextv2_mm": _encoder(sentinel_settings.MultimodalConvNextSettings, "convnextv2_mm"),
    "scale_mae": _encoder(sentinel_settings.ScaleMaeSettings, "scale_mae"),
    "dinov3": _encoder(sentinel_settings.Dinov3Settings, "dinov3"),
    "satlas": _encoder(sentinel_settings.SatlasSettings, "satlas"),
    "mpmae": _encoder(sentinel_settings.MpmaeSettings, "mpmae"),
    "terramind": _encoder(sentinel_settings.TerraMindSettings, "terramind"),
    "copernicus_fm": _encoder(sentinel_settings.CopernicusSettings, "copernicus_fm"),
    "galileo": _encoder(sentinel_settings.GalileoSettings, "galileo"),
    "dofa": _encoder(any_image_settings.DofaSettings, "dofa"),
    "croma": _encoder(any_image_settings.CromaSettings, "croma"),
    "clay": _encoder(any_image_settings.ClaySettings, "clay"),
    "prithvi": _encoder(any_image_settings.PrithviSettings, "prithvi"),
    "terrafm": _encoder(any_image_settings.TerraFmSettings, "terrafm"),
    "clip": _encoder(any_image_settings.ClipSettings, "clip"),
    "resnet50": _encoder(any_image_settings.ResNetSettings, "resnet50"),
    "vit_b": _encoder(any_image_settings.VitSettings, "vit_b"),
    "dinov3_image": _encoder(any_image_settings.Dinov3ImageSettings, "dinov3_image"),
    "terramind_image": _encoder(any_image_settings.TerraMindImageSettings, "terramind_image"),
    "galileo_image": _encoder(any_image_settings.GalileoImageSettings, "galileo_image"),
}
PLUGIN_ENCODER = _encoder(PluginEncoderSettings, "plugin")


def encoder_kind(kind: str) -> EncoderKind:
    return PLUGIN_ENCODER if is_import_path(kind) else ENCODER_KINDS[kind]
