"""The settings that all encoders share, and those of `cnn`, `mlp`, `presto`, `timm` and plug-ins.

Planning asks them which modalities and weight files an encoder needs, so they import no torch.
sentinel_settings.py and any_image_settings.py hold the other kinds.
"""

from collections.abc import Mapping
from operator import not_
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import (
    Names,
    OptionalFile,
    PluginSettings,
    Settings,
    TrainingChanges,
)

WEIGHT_ROLES = ("weights", "embeddings", "config", "preprocessor")  # of pretrained files
PretrainingGroup = Literal["none", "unimodal", "multimodal"]
# "any" accepts every modality. The empty form also accepts `lon`, `lat` and `date`.
InputForm = Literal[
    "continuous per-pixel", "continuous per-tile", "categorical per-pixel", "per-tile", "any", ""
]
Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class RequiredInput(NamedTuple):
    """A modality that an encoder reads, which planning checks against the source.

    `field` and `bands_field` are the settings that name the modality and its bands, for messages.
    """

    field: str
    modality: str
    form: InputForm
    bands: tuple[str, ...] = ()
    bands_field: str = ""


class PublishedWeights(NamedTuple):
    """Weights at a revision of a Hugging Face repository, or at a URL."""

    origin: str
    file: str = ""
    revision: str | None = None
    licence: str = ""
    megabytes: int | None = None
    sha256: str | None = None  # of the file at a URL, which no revision pins

    @property
    def on_hub(self) -> bool:
        return bool(self.file)


class EncoderSettings(Settings):
    """Every encoder takes these keys."""

    libraries: ClassVar[tuple[str, ...]] = ()  # from the `encoders` extra
    patch_size: ClassVar[int] = 1
    millions: ClassVar[float | None] = None  # of parameters
    # Whether its pretraining drew on several sensors.
    multimodal_pretraining: ClassVar[bool] = False
    # Fixes to its code that change results, and so keys, only in bfloat16.
    corrections_in_bfloat16: ClassVar[tuple[str, ...]] = ()

    kind: str
    """One of the kinds of encoder, or `module:function` for your own."""
    training: TrainingChanges = {}
    """Changes to the study's `training` for this encoder. They win over the task's."""
    methods: Annotated[Names | None, Field(exclude=True)] = None
    """Limit it to these of the study's methods."""
    twin_of: Annotated[str | None, Field(exclude=True)] = None
    """The encoder of which this is a version on fewer modalities. The report compares the two, and
    gives them one colour."""

    def needs(self) -> list[RequiredInput]:
        """Return the modalities and bands that the encoder reads."""
        return []

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        """Return the pretrained files by role, each as a download or a local path."""
        return {}

    def millions_of_parameters(self) -> float | None:
        """Return the network's size, if known, for estimates of disk space."""
        return self.millions

    @property
    def pretraining_group(self) -> PretrainingGroup | None:
        """The encoder's group in the paper's comparisons of pretraining, if it is in one."""
        if "weights" not in self.weight_files():
            return "none"
        if self.twin_of:  # its weights count once, with all their inputs
            return None
        return "multimodal" if self.multimodal_pretraining else "unimodal"


class ImageSettings(EncoderSettings):
    input: str
    """The continuous per-pixel modality that it reads."""
    bands: Names = ()
    """The bands of `input` to use, in order. If it is empty, all are used."""

    def needs(self) -> list[RequiredInput]:
        return [RequiredInput("input", self.input, "continuous per-pixel", self.bands, "bands")]


class CnnSettings(ImageSettings):
    """A small network from scratch. Each layer is a 3x3 convolution, GroupNorm and ReLU. Inputs are
    z-scored with the training budget's statistics, and no data becomes 0."""

    widths: Widths = (16, 32, 64, 64)
    """The channels of each layer."""
    strides: tuple[PositiveInt, ...] = (1, 2, 2, 1)
    """The stride of each layer. Give one for each of `widths`."""
    further_inputs: Annotated[Names, Field(exclude_if=not_)] = ()
    """More modalities to read, of any kind. Per-pixel ones join the input's bands, and per-tile
    values are added after the first layer."""

    def needs(self) -> list[RequiredInput]:
        further = [RequiredInput("further_inputs", name, "any") for name in self.further_inputs]
        return super().needs() + further

    @model_validator(mode="after")
    def _check_strides(self) -> Self:
        if len(self.strides) != len(self.widths):
            raise FieldError("strides", f"give one stride for each of {len(self.widths)} widths.")
        return self


class MlpSettings(EncoderSettings):
    """A multilayer perceptron from scratch, for tables. It reads z-scores, one-hot classes and a
    flag for each missing number."""

    inputs: Annotated[Names, Field(min_length=1)]
    """The per-tile modalities that it reads."""
    widths: Widths = (128, 128)
    """The units of each layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of units that is dropped during training."""

    def needs(self) -> list[RequiredInput]:
        return [RequiredInput("inputs", name, "per-tile") for name in self.inputs]


PRESTO_WEIGHTS = PublishedWeights(
    "https://raw.githubusercontent.com/nasaharvest/presto/"
    "13173d028f035abcbcc3b13829314323a5c15d02/data/default_model.pt",
    licence="MIT",
    megabytes=4,
    sha256="559c9d76f525bdf2dd3774da8b1e7f1510769b73baacac12e9e4d8d5c67fbe65",
)


class PrestoSettings(EncoderSettings):
    """Presto (Tseng et al., 2023; MIT), for a pixel's time series in a table. It finds its bands by
    name, for up to 24 steps."""

    libraries = ("rslearn",)
    multimodal_pretraining = True
    millions = 0.4

    inputs: Annotated[Names, Field(min_length=1)]
    """The per-tile modalities that it reads."""
    months: tuple[Annotated[int, Field(ge=1, le=12)], ...] = ()
    """The month of each step, unless there are bands called `month`. By default the steps count
    from January."""
    full_scale: PositiveFloat = 10_000
    """The number that stands for a reflectance of 1."""
    location: bool = True
    """Give it each row's position."""
    pretrained: bool = True
    """Start from the official weights. `false` starts at random."""
    weights: OptionalFile = None
    """A local copy of `default_model.pt`, in place of the download."""

    def needs(self) -> list[RequiredInput]:
        return [RequiredInput("inputs", name, "per-tile") for name in self.inputs]

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        return {"weights": self.weights or PRESTO_WEIGHTS} if self.pretrained else {}

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and not self.pretrained:
            raise FieldError("weights", "would be ignored, because pretrained is false.")
        return self


class PretrainedSettings(ImageSettings):
    """Every pretrained encoder of images takes these keys. Its weights are fetched by a job of
    their own."""

    pretrained: bool = True
    """Start from the published weights. `false` starts at random."""
    revision: Annotated[str | None, Field(exclude=True)] = None
    """Another commit of the weights' repository on Hugging Face. By default it is a pinned one, but
    for `timm` and `huggingface` it is `main`. A branch or tag is resolved to a commit at its first
    download, and `results/weight_commits.txt` keeps that commit from then on. Weights from a plain
    URL take none."""
    weights: OptionalFile = None
    """A local file in the makers' layout, in place of the download. One that does not fit the
    network is an error. `timm` takes only `.safetensors`, and DINOv3 takes Meta's `.pth` or timm's
    `.safetensors`."""

    def published(self) -> PublishedWeights:
        """Return where the official weights are published."""
        raise NotImplementedError

    def millions_of_parameters(self) -> float | None:
        megabytes = self.published().megabytes
        return self.millions or (megabytes and megabytes / 4)  # at 4 bytes a parameter

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        if not self.pretrained:
            return {}
        published = self.published()
        revision = self.revision or published.revision
        return {"weights": self.weights or published._replace(revision=revision)}

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and not self.pretrained:
            raise FieldError("weights", "would be ignored, because pretrained is false.")
        published = self.published()
        if self.revision and not published.on_hub:
            raise FieldError("revision", f"{published.origin} has none. Remove this setting.")
        return self


class TimmSettings(PretrainedSettings):
    """Any model of timm that gives feature maps. Inputs are z-scored with the training budget's
    statistics, and no data becomes 0."""

    model: Annotated[str, AfterValidator(lambda name: name.removeprefix("timm/"))]
    """Its name in timm. To download weights, add their tag, as in `resnet18.a1_in1k`. They come
    from `timm/<model>` on Hugging Face."""
    stage: int = -1
    """The entry of timm's `feature_info` to stop at; -1 is the last. For a ResNet, 0 is the stem
    and 1 is `layer1`."""
    full_scale: PositiveFloat | None = None
    """The input value of white, such as 255. With it, the model's own normalisation is used in
    place of z-scores."""

    def published(self) -> PublishedWeights:
        return PublishedWeights(f"timm/{self.model}", "model.safetensors", "main")

    @model_validator(mode="after")
    def _check_weights_format(self) -> Self:
        if self.weights and self.weights.suffix != ".safetensors":
            raise FieldError("weights", "give a .safetensors file.")
        return self


class PluginEncoderSettings(PluginSettings, EncoderSettings):
    """A torch module that your own function builds. Give either `input` or `inputs`."""

    input: str | None = None
    """One continuous per-pixel modality. Your module gets a tensor."""
    bands: Names = ()
    """The bands of `input` to use, in order; by default all."""
    inputs: Names = ()
    """Any modalities, and `lon`, `lat` and `date` (days since 1970). `channels` is then a dict, and
    your module gets a dict."""
    normalise: bool = True
    """Give it z-scores, with 0 for no data. `false` gives source units, with NaN. Classes are
    always int64, with -1 for no data."""
    weights: OptionalFile = None
    """A state dict, as `.safetensors` or a torch file of tensors. It is loaded strictly into your
    module."""

    def needs(self) -> list[RequiredInput]:
        if self.input:
            return [RequiredInput("input", self.input, "continuous per-pixel", self.bands, "bands")]
        return [RequiredInput("inputs", name, "") for name in self.inputs]

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        return {"weights": self.weights} if self.weights else {}

    @property
    def pretraining_group(self) -> None:
        return None  # its code may load weights of its own

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if bool(self.input) == bool(self.inputs):
            raise FieldError(
                "input", "give either one modality as `input`, or several as `inputs`."
            )
        if self.bands and self.inputs:
            raise FieldError("bands", "goes with `input`. With `inputs`, every band is given.")
        return self
