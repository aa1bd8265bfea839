"""The built-in kinds of encoder and method.

Code is named by import path, so registering a kind imports nothing and changes no other key.
"""

from dataclasses import dataclass

from earthadapt.runtime.plugins import is_import_path
from earthadapt.study import earthshift_encoders, paper_encoders
from earthadapt.study.encoder_settings import (
    CnnSettings,
    EncoderSettings,
    PluginEncoderSettings,
    TimmSettings,
)
from earthadapt.study.run_settings import (
    AlignSettings,
    FastTttSettings,
    FusedSettings,
    MethodSettings,
    PluginMethodSettings,
    TrainedSettings,
    TreeSettings,
    TttSettings,
    TttVariantSettings,
    TunedTttSettings,
)

FULL_BUDGET = 100
NO_ENCODER = "none"


@dataclass(frozen=True)
class EncoderKind:
    settings: type[EncoderSettings]
    build: str


@dataclass(frozen=True)
class MethodKind:
    settings: type[MethodSettings]
    predictor: str
    train: str | None = None
    baseline: bool = False
    budgets: tuple[int, ...] | None = None  # None: every budget of the study
    stores_encoder: bool = True
    trains_decoder: bool = False
    on_request: bool = False  # runs only in a study that names it


def _encoder(settings: type[EncoderSettings], module: str) -> EncoderKind:
    return EncoderKind(settings, f"earthadapt.models.encoders.{module}:build")


ENCODER_KINDS = {
    "cnn": _encoder(CnnSettings, "cnn"),
    "timm": _encoder(TimmSettings, "timm_model"),
    "convnextv2": _encoder(paper_encoders.ConvNextSettings, "convnextv2"),
    "convnextv2_mm": _encoder(paper_encoders.MultimodalConvNextSettings, "convnextv2_mm"),
    "scale_mae": _encoder(paper_encoders.ScaleMaeSettings, "scale_mae"),
    "dinov3": _encoder(paper_encoders.Dinov3Settings, "dinov3"),
    "satlas": _encoder(paper_encoders.SatlasSettings, "satlas"),
    "mpmae": _encoder(paper_encoders.MpmaeSettings, "mpmae"),
    "terramind": _encoder(paper_encoders.TerraMindSettings, "terramind"),
    "copernicus_fm": _encoder(paper_encoders.CopernicusSettings, "copernicus_fm"),
    "galileo": _encoder(paper_encoders.GalileoSettings, "galileo"),
    "dofa": _encoder(earthshift_encoders.DofaSettings, "dofa"),
    "croma": _encoder(earthshift_encoders.CromaSettings, "croma"),
    "clay": _encoder(earthshift_encoders.ClaySettings, "clay"),
    "prithvi": _encoder(earthshift_encoders.PrithviSettings, "prithvi"),
    "terrafm": _encoder(earthshift_encoders.TerraFmSettings, "terrafm"),
    "clip": _encoder(earthshift_encoders.ClipSettings, "clip"),
    "resnet50": _encoder(earthshift_encoders.ResNetSettings, "resnet50"),
    "vit_b": _encoder(earthshift_encoders.VitSettings, "vit_b"),
    "dinov3_image": _encoder(earthshift_encoders.Dinov3ImageSettings, "dinov3_image"),
    "terramind_image": _encoder(earthshift_encoders.TerraMindImageSettings, "terramind_image"),
    "galileo_image": _encoder(earthshift_encoders.GalileoImageSettings, "galileo_image"),
}
PLUGIN_ENCODER = _encoder(PluginEncoderSettings, "plugin")


def _beyond_the_paper(settings: type[MethodSettings], predictor: str) -> MethodKind:
    path = f"earthadapt.methods.{predictor}"
    return MethodKind(settings, path, budgets=(FULL_BUDGET,), on_request=True)


_AS_TRAINED = "earthadapt.methods.trained:predictor"
METHOD_KINDS = {
    "mean": MethodKind(MethodSettings, "earthadapt.methods.mean:predictor", baseline=True),
    "trees": MethodKind(TreeSettings, "earthadapt.methods.trees:predictor", baseline=True),
    "lp": MethodKind(
        TrainedSettings, _AS_TRAINED, "earthadapt.training.probe:train", stores_encoder=False
    ),
    "ft": MethodKind(TrainedSettings, _AS_TRAINED, "earthadapt.training.fine_tune:train"),
    "jt": MethodKind(
        TrainedSettings,
        "earthadapt.methods.joint:predictor",
        "earthadapt.training.joint:train",
        budgets=(FULL_BUDGET,),
        trains_decoder=True,
    ),
    "ttt": MethodKind(
        TttSettings, "earthadapt.methods.ttt:random_predictor", budgets=(FULL_BUDGET,)
    ),
    "ttt_geo": MethodKind(
        TttSettings, "earthadapt.methods.ttt:geographic_predictor", budgets=(FULL_BUDGET,)
    ),
    "ttt_fast": _beyond_the_paper(FastTttSettings, "ttt_variants:fast_predictor"),
    "ttt_tuned": _beyond_the_paper(TunedTttSettings, "ttt_variants:tuned_predictor"),
    "ttt_input": _beyond_the_paper(TttVariantSettings, "ttt_variants:input_predictor"),
    "align": _beyond_the_paper(AlignSettings, "align:predictor"),
    "fused": _beyond_the_paper(FusedSettings, "fused:predictor"),
}
PLUGIN_METHOD = MethodKind(
    PluginMethodSettings, "earthadapt.methods.plugin:predictor", budgets=(FULL_BUDGET,)
)


def encoder_kind(kind: str) -> EncoderKind:
    return PLUGIN_ENCODER if is_import_path(kind) else ENCODER_KINDS[kind]


def method_kind(kind: str) -> MethodKind:
    return PLUGIN_METHOD if is_import_path(kind) else METHOD_KINDS[kind]
