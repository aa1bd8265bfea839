"""Settings of methods, and the budgets and seeds of their runs."""

from operator import not_
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Names, PluginSettings, Settings, TrainingChanges, as_list


def _sorted_once(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))


def _is_one(value: float) -> bool:
    return value == 1


Budgets = Annotated[
    tuple[Annotated[int, Field(ge=1, le=100)], ...],
    Field(min_length=1),
    AfterValidator(_sorted_once),
    BeforeValidator(as_list),
]
Seeds = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**32)], ...],
    Field(min_length=1),
    AfterValidator(_sorted_once),
    BeforeValidator(as_list),
]
Batching = Literal["random", "geographic", "great_circle"]


class MethodSettings(Settings):
    kind: str
    budgets: Annotated[Budgets | None, Field(exclude=True)] = None
    encoders: Annotated[Names | None, Field(exclude=True)] = None
    tasks: Annotated[Names | None, Field(exclude=True)] = None
    seeds: Annotated[Seeds | None, Field(exclude=True)] = None
    most_seeds: Annotated[PositiveInt | None, Field(exclude=True)] = None
    learns_from_every_plot: ClassVar[bool] = False  # outside the test fold

    @property
    def batches_by_place(self) -> bool:
        return self.kind == "ttt_geo" or vars(self).get("batching", "random") != "random"


class TrainedSettings(MethodSettings):
    training: TrainingChanges = {}

    @property
    def training_options(self) -> dict[str, Any]:
        """Further arguments of the training job. Those at their defaults are left out of keys."""
        return {}


class FineTuningSettings(TrainedSettings):
    objective: Annotated[PluginSettings | None, Field(exclude_if=not_)] = None

    @property
    def training_options(self) -> dict[str, Any]:
        return {"objective": self.objective} if self.objective else {}


class JointSettings(FineTuningSettings):
    reconstruction_weight: Annotated[NonNegativeFloat, Field(exclude_if=_is_one)] = 1

    @property
    def training_options(self) -> dict[str, Any]:
        weight = self.reconstruction_weight
        return super().training_options if weight == 1 else {"reconstruction_weight": weight}

    @model_validator(mode="after")
    def _has_one_objective(self) -> Self:
        if self.objective and self.reconstruction_weight != 1:
            message = "the objective makes the whole loss. Give it the weight under its `options`."
            raise FieldError("reconstruction_weight", message)
        return self


class AdaptationSettings(MethodSettings):
    starts_from: Annotated[str, Field(exclude=True)] = "jt"
    batch_size: PositiveInt = 8


class TttSettings(AdaptationSettings):
    step_size: PositiveFloat = 0.01
    min_steps: NonNegativeInt = 0
    max_steps: PositiveInt = 5
    without: Names = ()

    @model_validator(mode="after")
    def _some_step_count_is_allowed(self) -> Self:
        if self.min_steps > self.max_steps:
            raise FieldError("min_steps", f"must be at most max_steps ({self.max_steps}).")
        return self


class TttVariantSettings(TttSettings):
    batching: Batching = "geographic"


class FastTttSettings(TttVariantSettings):
    calibration_batches: PositiveInt = 8


class TunedTttSettings(FastTttSettings):
    step_factors: Annotated[
        tuple[PositiveFloat, ...], Field(min_length=1, max_length=20), BeforeValidator(as_list)
    ] = (0.25, 1, 4)


class AlignSettings(AdaptationSettings):
    batch_size: PositiveInt = 64
    batching: Batching = "random"
    strength: Annotated[float, Field(gt=0, le=1)] = 1


class PluginMethodSettings(PluginSettings, AdaptationSettings):
    batching: Batching = "random"


class AssimilationSettings(AdaptationSettings):
    batch_size: PositiveInt = 64


class TreeSettings(MethodSettings):
    iterations: PositiveInt = 100
    pixels_per_tile: PositiveInt = 48


class ForestSettings(MethodSettings):
    trees: Annotated[int, Field(ge=1, le=5000)] = 100  # in each of its two forests
    pixels_per_tile: PositiveInt = 48
    learns_from_every_plot: ClassVar[bool] = True


class FusedSettings(TreeSettings, AdaptationSettings):
    batch_size: PositiveInt = 64
    max_encoder_share: Annotated[float, Field(ge=0, le=1)] = 0.1
