"""Settings that describe runs: training, encoders and methods."""

from typing import Annotated, Any, Self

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

from earthadapt.study.base import ExistingFile, FieldError, Settings


def _as_list(given: object) -> object:
    return [given] if isinstance(given, int | str) else given


def _sorted_once(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))


Budgets = Annotated[
    tuple[Annotated[int, Field(ge=1, le=100)], ...],
    Field(min_length=1),
    AfterValidator(_sorted_once),
    BeforeValidator(_as_list),
]
Seeds = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**32)], ...],
    Field(min_length=1),
    AfterValidator(_sorted_once),
    BeforeValidator(_as_list),
]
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

    @model_validator(mode="after")
    def _schedule_is_possible(self) -> Self:
        if self.warmup_epochs > self.epochs:
            raise FieldError(
                "epochs",
                f"{self.epochs} is less than warmup_epochs ({self.warmup_epochs}). "
                "Lower warmup_epochs too.",
            )
        if self.floor_rate > self.peak_rate:
            raise FieldError("peak_rate", f"must be at least floor_rate ({self.floor_rate}).")
        return self


class EncoderSettings(Settings):
    kind: str
    input: str
    bands: tuple[str, ...] = ()
    training: TrainingChanges = {}


class CnnSettings(EncoderSettings):
    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (16, 32, 64, 64)
    strides: tuple[PositiveInt, ...] = (1, 2, 2, 1)

    @model_validator(mode="after")
    def _one_stride_a_layer(self) -> Self:
        if len(self.strides) != len(self.widths):
            raise FieldError("strides", f"give one stride for each of {len(self.widths)} widths.")
        return self


class TimmSettings(EncoderSettings):
    model: Annotated[str, AfterValidator(lambda name: name.removeprefix("timm/"))]
    pretrained: bool = True
    revision: Annotated[str, Field(exclude=True)] = "main"
    weights: Annotated[ExistingFile | None, Field(exclude=True)] = None
    stage: int = -1
    full_scale: PositiveFloat | None = None

    @model_validator(mode="after")
    def _weights_are_usable(self) -> Self:
        if self.weights and not self.pretrained:
            raise FieldError("weights", "would be ignored, because pretrained is false.")
        if self.weights and self.weights.suffix != ".safetensors":
            raise FieldError("weights", "give a .safetensors file.")
        return self


class MethodSettings(Settings):
    kind: str
    budgets: Annotated[Budgets | None, Field(exclude=True)] = None


class TrainedSettings(MethodSettings):
    training: TrainingChanges = {}


class AdaptationSettings(MethodSettings):
    starts_from: Annotated[str, Field(exclude=True)] = "jt"
    batch_size: PositiveInt = 8
    step_size: PositiveFloat = 0.01
    max_steps: PositiveInt = 5


class TreeSettings(MethodSettings):
    iterations: PositiveInt = 100
    pixels_per_tile: PositiveInt = 48
