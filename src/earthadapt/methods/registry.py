"""The built-in kinds of method, which `study` looks up to plan their jobs.

Code is named by import path, so registering a kind imports nothing and changes no other key.
"""

from dataclasses import dataclass

from earthadapt.methods.settings import (
    AssimilationSettings,
    FineTuningSettings,
    ForestSettings,
    FusedSettings,
    JointSettings,
    MethodSettings,
    PluginMethodSettings,
    SmoothingSettings,
    TentSettings,
    TrainedSettings,
    TreeSettings,
    TttInputSettings,
    TttSettings,
)
from earthadapt.runtime.importing import is_import_path

FULL_BUDGET = 100  # percent of the training tiles


@dataclass(frozen=True)
class MethodKind:
    """What the planner knows of a kind of method."""

    settings: type[MethodSettings]
    predictor: str  # the import path of `(settings, context) -> Predictor`
    train: str | None = None  # that of the job that trains its checkpoint, if it has its own
    baseline: bool = False  # it needs no encoder
    budgets: tuple[int, ...] | None = None  # None: every budget of the study
    stores_encoder: bool = True  # its checkpoint holds the encoder's weights
    trains_decoder: bool = False
    on_request: bool = False  # runs only in a study that names it


def _beyond_the_paper(settings: type[MethodSettings], predictor: str) -> MethodKind:
    return MethodKind(settings, predictor, budgets=(FULL_BUDGET,), on_request=True)


_UNADAPTED = "earthadapt.methods.networks:predictor"
METHOD_KINDS = {
    "mean": MethodKind(MethodSettings, "earthadapt.methods.mean:predictor", baseline=True),
    "trees": MethodKind(TreeSettings, "earthadapt.methods.trees:predictor", baseline=True),
    "forest": MethodKind(
        ForestSettings, "earthadapt.methods.forest:predictor", baseline=True, on_request=True
    ),
    "ridge": MethodKind(
        MethodSettings, "earthadapt.methods.ridge:predictor", baseline=True, on_request=True
    ),
    "lp": MethodKind(
        TrainedSettings, _UNADAPTED, "earthadapt.training.probe:train_probe", stores_encoder=False
    ),
    "ft": MethodKind(FineTuningSettings, _UNADAPTED, "earthadapt.training.fit:fine_tune"),
    "jt": MethodKind(
        JointSettings,
        "earthadapt.methods.networks:joint_predictor",
        "earthadapt.training.fit:train_jointly",
        budgets=(FULL_BUDGET,),
        trains_decoder=True,
    ),
    "ttt": MethodKind(
        TttSettings, "earthadapt.methods.ttt:random_predictor", budgets=(FULL_BUDGET,)
    ),
    "ttt_geo": MethodKind(
        TttSettings, "earthadapt.methods.ttt:geographic_predictor", budgets=(FULL_BUDGET,)
    ),
    "assimilate": _beyond_the_paper(
        AssimilationSettings, "earthadapt.methods.assimilate:predictor"
    ),
    "ttt_input": _beyond_the_paper(TttInputSettings, "earthadapt.methods.ttt:input_predictor"),
    "ttt_smooth": _beyond_the_paper(
        SmoothingSettings, "earthadapt.methods.ttt:smoothing_predictor"
    ),
    "tent": _beyond_the_paper(TentSettings, "earthadapt.methods.tent:predictor"),
    "fused": _beyond_the_paper(FusedSettings, "earthadapt.methods.fused:predictor"),
}
PLUGIN_METHOD = MethodKind(
    PluginMethodSettings, "earthadapt.methods.plugin:predictor", budgets=(FULL_BUDGET,)
)


def method_kind(kind: str) -> MethodKind:
    """Look up a built-in kind by its name. Any import path is a plug-in."""
    return PLUGIN_METHOD if is_import_path(kind) else METHOD_KINDS[kind]
