"""Settings of training."""

from typing import Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Settings


class Training(Settings):
    """Settings of training. The defaults are the paper's, except that it leaves labels unscaled."""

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
