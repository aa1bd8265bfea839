"""The built-in kinds of method.

Code is named by import path, so registering a kind imports nothing and changes no other key.
"""

from dataclasses import dataclass

from earthadapt.methods.settings import (
    AlignSettings,
    AssimilationSettings,
    FastTttSettings,
    FineTuningSettings,
    ForestSettings,
    FusedSettings,
    JointSettings,
    MethodSettings,
    PluginMethodSettings,
    TrainedSettings,
    TreeSettings,
    TttSettings,
    TttVariantSettings,
    TunedTttSettings,
)
from earthadapt.runtime.plugins import is_import_path

FULL_BUDGET = 100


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


def _beyond_the_paper(settings: type[MethodSettings], predictor: str) -> MethodKind:
    path = f"earthadapt.methods.{predictor}"
    return MethodKind(settings, path, budgets=(FULL_BUDGET,), on_request=True)


_AS_TRAINED = "earthadapt.methods.trained:predictor"
METHOD_KINDS = {
    "mean": MethodKind(MethodSettings, "earthadapt.methods.mean:predictor", baseline=True),
    "trees": MethodKind(TreeSettings, "earthadapt.methods.trees:predictor", baseline=True),
    "forest": MethodKind(
        ForestSettings, "earthadapt.methods.forest:predictor", baseline=True, on_request=True
    ),
    "lp": MethodKind(
        TrainedSettings, _AS_TRAINED, "earthadapt.training.probe:train", stores_encoder=False
    ),
    "ft": MethodKind(FineTuningSettings, _AS_TRAINED, "earthadapt.training.fine_tune:train"),
    "jt": MethodKind(
        JointSettings,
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
    "assimilate": _beyond_the_paper(AssimilationSettings, "assimilate:predictor"),
    "ttt_fast": _beyond_the_paper(FastTttSettings, "ttt_variants:fast_predictor"),
    "ttt_tuned": _beyond_the_paper(TunedTttSettings, "ttt_variants:tuned_predictor"),
    "ttt_input": _beyond_the_paper(TttVariantSettings, "ttt_variants:input_predictor"),
    "align": _beyond_the_paper(AlignSettings, "align:predictor"),
    "fused": _beyond_the_paper(FusedSettings, "fused:predictor"),
}
PLUGIN_METHOD = MethodKind(
    PluginMethodSettings, "earthadapt.methods.plugin:predictor", budgets=(FULL_BUDGET,)
)


def method_kind(kind: str) -> MethodKind:
    return PLUGIN_METHOD if is_import_path(kind) else METHOD_KINDS[kind]
