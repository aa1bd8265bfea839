"""A study's `training` and `machine.logger`. Planning imports them, so they import no torch."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Settings, Switch


class Training(Settings):
    """How networks are trained. The defaults are the paper's, except that it leaves labels
    unscaled. A task, an encoder or a trained method can change any of these under its own
    `training`. The method's changes win over the encoder's, and those over the task's."""

    epochs: PositiveInt = 100
    """Passes over the training tiles. There is no early stopping."""
    batch_size: PositiveInt = 64
    """Tiles in one step of the optimiser."""
    peak_rate: PositiveFloat = 1e-4
    """AdamW's highest learning rate. The rate rises linearly from `floor_rate` to this, and then
    falls back along a cosine."""
    floor_rate: NonNegativeFloat = 1e-6
    """The learning rate at the start and at the end. It is at most `peak_rate`."""
    warmup_epochs: NonNegativeInt = 10
    """The epochs over which the rate rises to `peak_rate`. They are at most `epochs`."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay, on all parameters alike."""
    standardise_labels: bool = True
    """Z-score regression labels in the loss, so that its balance with the reconstruction loss does
    not depend on the label's units. The paper does not."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """`bfloat16` trains the encoder in mixed precision, which needs less memory. Weights, heads,
    losses, adaptation and testing stay in float32."""
    accumulation_steps: PositiveInt = 1
    """Pass each batch in this many parts, to save memory. The gradient is that of the whole batch,
    unless the encoder has batch normalisation. It is at most `batch_size`."""
    keep: Literal["best", "last"] = "best"
    """The epoch to test: the `best` by the main metric on the validation tiles, or the `last`."""
    head_norm: bool = True
    """`false` leaves LayerNorm out of a tile task's head."""
    augment: Switch = False
    """Flip each training tile and turn it by quarters, at random, with all its per-pixel modalities
    and labels alike. Values are not changed, so a band of directions, such as aspect, no longer
    agrees with the terrain. A linear probe then computes its features in every epoch."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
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


class LoggerSettings(Settings):
    """A logger of Lightning's, which needs the `loggers` extra. It changes no artifact's key."""

    kind: Literal["tensorboard", "wandb"]
    """TensorBoard, whose events go to `logs/checkpoints/`, or Weights & Biases."""
    project: str = "earthadapt"
    """For `wandb`: the project. The account is that of `wandb login`."""
    offline: bool = False
    """For `wandb`: only write under `logs/wandb/`, for `wandb sync` to upload later."""


def read_logger(entry: Any) -> Any:
    """Take a logger's bare name as its `kind`."""
    return {"kind": entry} if isinstance(entry, str) else entry
