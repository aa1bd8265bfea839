"""The settings of each kind of method: the entries under a study's `methods`.

The docstrings of the classes and their fields become docs/settings.md.
"""

from operator import not_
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

from earthadapt.methods.sweep import read_sweep
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Names, PluginSettings, Settings, TrainingChanges, as_list


def _sorted_unique(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))


Budgets = Annotated[
    tuple[Annotated[int, Field(ge=1, le=100)], ...],
    Field(min_length=1),
    AfterValidator(_sorted_unique),
    BeforeValidator(as_list),
]
Seeds = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**32)], ...],
    Field(min_length=1),
    AfterValidator(_sorted_unique),
    BeforeValidator(as_list),
]
Batching = Literal["random", "geographic"]


class MethodSettings(Settings):
    """Every method takes these keys. The baselines `mean` and `ridge` take no others."""

    kind: str
    """One of the kinds of method, or `module:function` for your own. An entry that is named after a
    kind needs none."""
    budgets: Annotated[Budgets | None, Field(exclude=True)] = None
    """Limit it to these of the study's budgets. By default the baselines, `lp` and `ft` run at all
    of them, and every other kind at 100 alone."""
    encoders: Annotated[Names | None, Field(exclude=True)] = None
    """Limit it to these of the study's encoders."""
    tasks: Annotated[Names | None, Field(exclude=True)] = None
    """Limit it to these of the study's tasks."""
    seeds: Annotated[Seeds | None, Field(exclude=True)] = None
    """Limit it to these of the study's seeds."""
    most_seeds: Annotated[PositiveInt | None, Field(exclude=True)] = None
    """Limit it to the first so many of its seeds."""
    sweep: Annotated[dict[str, Any], AfterValidator(read_sweep), Field(exclude=True)] = {}
    """Lists of values for its other settings, as in `{training: {peak_rate: [1.0e-4, 1.0e-3]}}`.
    Every combination is run, up to 200. The best on the validation tiles is the one that is
    tested."""

    @property
    def needs_positions(self) -> bool:
        """Whether the method batches neighbours, and so needs the tiles' positions."""
        batchings = self.sweep.get("batching", [vars(self).get("batching")])
        return self.kind in ("ttt_geo", "ttt_smooth") or "geographic" in batchings


class TrainedSettings(MethodSettings):
    """Linear probing: the head is trained on the features of the frozen encoder."""

    training: TrainingChanges = {}
    """Changes to the study's `training` for this method. They win over the encoder's and the
    task's."""

    @property
    def training_options(self) -> dict[str, Any]:
        """Further arguments of the training job. Those at their defaults are left out of keys."""
        return {}


class FineTuningSettings(TrainedSettings):
    """Fine-tuning: the encoder and the head are trained on the task's loss."""

    objective: Annotated[PluginSettings | None, Field(exclude_if=not_)] = None
    """A loss of your own to minimise, in place of the built-in one."""

    @property
    def training_options(self) -> dict[str, Any]:
        return {"objective": self.objective} if self.objective else {}


class JointSettings(FineTuningSettings):
    """Joint training: the encoder, the head and a decoder of every modality are trained
    together."""

    reconstruction_weight: Annotated[NonNegativeFloat, Field(exclude_if=lambda w: w == 1)] = 1
    """The weight of the reconstruction loss beside the task's. With an `objective`, it must stay
    1."""

    @property
    def training_options(self) -> dict[str, Any]:
        weight = self.reconstruction_weight
        return super().training_options if weight == 1 else {"reconstruction_weight": weight}

    @model_validator(mode="after")
    def _check_single_objective(self) -> Self:
        if self.objective and self.reconstruction_weight != 1:
            message = "the objective makes the whole loss. Give it the weight under its `options`."
            raise FieldError("reconstruction_weight", message)
        return self


class AdaptationSettings(MethodSettings):
    starts_from: Annotated[str, Field(exclude=True)] = "jt"
    """The method whose checkpoint it starts from, which must be of kind `jt`. `tent` and a plug-in
    may start from any trained method."""
    batch_size: PositiveInt = 8
    """Test tiles in one batch."""


class TttSettings(AdaptationSettings):
    """Test-time training (TTT-MMR): the encoder takes steps on each batch's reconstruction losses.
    `ttt` batches the tiles at random, and `ttt_geo` by place."""

    step_size: PositiveFloat = 0.01
    """The size of a step against the mean of the modalities' normalised gradients."""
    min_steps: NonNegativeInt = 0
    """The fewest steps that validation may choose. With 0 it may decline to adapt; the paper takes
    1."""
    max_steps: PositiveInt = 5
    """The most steps that validation may choose."""
    without: Names = ()
    """Modalities to leave out of the loss."""

    @model_validator(mode="after")
    def _check_step_range(self) -> Self:
        if self.min_steps > self.max_steps:
            raise FieldError("min_steps", f"must be at most max_steps ({self.max_steps}).")
        return self


class TttInputSettings(TttSettings):
    """`ttt_geo` that reconstructs only the encoder's input. It is the control for whether the other
    modalities matter."""

    batching: Batching = "geographic"
    """How test tiles are put into batches: at `random`, or with their neighbours (`geographic`), by
    halving their area recursively in plain degrees."""


class SmoothingSettings(TttSettings):
    """`ttt_geo`, after which each tile's probabilities are drawn towards those of its neighbours on
    the ground. It is for one class a tile, where classes cluster in space."""

    max_steps: NonNegativeInt = 5
    """The most steps that validation may choose. 0 gives its control: the smoothing of `jt`."""
    neighbours: Annotated[int, Field(ge=1, le=48)] = 8
    """How many of the nearest tiles count."""
    pull: PositiveFloat = 3
    """What the neighbours' mean probability of a class adds to its log-probability."""


class TentSettings(AdaptationSettings):
    """Tent (Wang et al., 2021), for tasks of classes: the normalisation layers take steps towards
    confident predictions. It may start from any trained method."""

    batch_size: PositiveInt = 64
    """Test tiles in one batch, which are drawn at random."""
    rate: PositiveFloat = 1e-3
    """Adam's learning rate."""
    steps: PositiveInt = 1
    """The steps on each batch."""
    episodic: bool = False
    """Start each batch from the trained weights. By default the changes add up over a split."""


class PluginMethodSettings(PluginSettings, AdaptationSettings):
    """Your own function or class, which is given a trained model and each batch of test tiles."""

    batching: Batching = "random"
    """How test tiles are put into batches, as for `ttt_input`."""


class AssimilationSettings(AdaptationSettings):
    """Corrects the prediction of `jt` by a ridge regression, which predicts the head's error from
    the other modalities and the decoder's errors on them. It takes no gradient step."""

    batch_size: PositiveInt = 64
    """Tiles in one pass through the network. A tile's prediction does not depend on the others."""


class TreeSettings(MethodSettings):
    """A baseline without an encoder: gradient-boosted trees on summaries of every modality but the
    location."""

    iterations: PositiveInt = 100
    """The rounds of boosting."""
    pixels_per_tile: PositiveInt = 48
    """For a pixel task, how many pixels of each tile are sampled to train on."""


class ForestSettings(MethodSettings):
    """The mapper's baseline, without an encoder: two forests, a ridge regression and a Gaussian
    process on the pixel under the point, its surroundings and its position."""

    trees: Annotated[int, Field(ge=1, le=5000)] = 50
    """The trees in each of its two forests."""
    position: bool = True
    """Whether it learns from nearby plots. If so, an exported model holds their positions."""
    pixels_per_tile: PositiveInt = 48
    """For a pixel task, how many pixels of each tile are sampled to train on."""


class FusedSettings(TreeSettings, AdaptationSettings):
    """Two sets of boosted trees on every modality, averaged with the encoder's prediction. It takes
    no gradient step."""

    batch_size: PositiveInt = 64
    """Tiles in one pass through the network."""
    max_encoder_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The largest share that the encoder may get in the average. Validation chooses from 0 to this,
    in five steps."""
