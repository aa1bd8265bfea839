"""Settings that describe runs: training and methods."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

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

from earthadapt.runtime.plugins import Plugin
from earthadapt.study.base import FieldError, Names, Settings, as_list


def _sorted_once(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))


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
# Changes to the study's training settings; the key holds the merged result instead.
TrainingChanges = Annotated[dict[str, Any], Field(exclude=True)]


class Training(Settings):
    """The defaults are the paper's, except that the paper leaves labels in raw units."""

    epochs: PositiveInt = 100
    batch_size: PositiveInt = 64
    peak_rate: PositiveFloat = 1e-4
    floor_rate: NonNegativeFloat = 1e-6
    warmup_epochs: NonNegativeInt = 10
    weight_decay: NonNegativeFloat = 0.05
    standardise_labels: bool = True
    precision: Literal["float32", "bfloat16"] = "float32"
    accumulation_steps: PositiveInt = 1
    keep: Literal["best", "last"] = "best"
    head_norm: bool = True

    @model_validator(mode="after")
    def _schedule_is_possible(self) -> Self:
        if self.warmup_epochs > self.epochs:
            raise FieldError(
                "epochs",
                f"{self.epochs} is less than warmup_epochs ({self.warmup_epochs}). "
                "Lower warmup_epochs too.",
            )
        if self.accumulation_steps > self.batch_size:
            raise FieldError("accumulation_steps", f"is at most batch_size ({self.batch_size}).")
        if self.floor_rate > self.peak_rate:
            raise FieldError("peak_rate", f"must be at least floor_rate ({self.floor_rate}).")
        return self


class PluginSettings(Settings):
    """`kind` is an import path, `module:function`."""

    kind: Annotated[str, Field(pattern=r"^[^\W\d]\w*(\.\w+)*:[^\W\d]\w*$")]
    options: dict[str, Any] = {}
    folder: Annotated[Path, Field(exclude=True)] = Path()

    @property
    def plugin(self) -> Plugin:
        return Plugin(self.kind, self.folder)


class MethodSettings(Settings):
    kind: str
    budgets: Annotated[Budgets | None, Field(exclude=True)] = None
    encoders: Annotated[Names | None, Field(exclude=True)] = None


class TrainedSettings(MethodSettings):
    training: TrainingChanges = {}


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


class TreeSettings(MethodSettings):
    iterations: PositiveInt = 100
    pixels_per_tile: PositiveInt = 48


class FusedSettings(TreeSettings, AdaptationSettings):
    batch_size: PositiveInt = 64
    max_encoder_share: Annotated[float, Field(ge=0, le=1)] = 0.1
