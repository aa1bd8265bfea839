"""The built-in kinds of encoder and method.

Code is named by import path, so registering a kind imports nothing and changes no other key.
"""

from dataclasses import dataclass

from earthadapt.study.run_settings import (
    AdaptationSettings,
    CnnSettings,
    EncoderSettings,
    MethodSettings,
    TimmSettings,
    TrainedSettings,
    TreeSettings,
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


ENCODER_KINDS = {
    "cnn": EncoderKind(CnnSettings, "earthadapt.models.encoders.cnn:build"),
    "timm": EncoderKind(TimmSettings, "earthadapt.models.encoders.timm_model:build"),
}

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
        _AS_TRAINED,
        "earthadapt.training.joint:train",
        budgets=(FULL_BUDGET,),
        trains_decoder=True,
    ),
    "ttt": MethodKind(
        AdaptationSettings, "earthadapt.methods.ttt:random_predictor", budgets=(FULL_BUDGET,)
    ),
    "ttt_geo": MethodKind(
        AdaptationSettings, "earthadapt.methods.ttt:geographic_predictor", budgets=(FULL_BUDGET,)
    ),
}
