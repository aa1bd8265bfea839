"""Settings of the encoders that suit any data."""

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

PretrainingGroup = Literal["none", "unimodal", "multimodal"]
Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class Need(NamedTuple):
    """A modality that an encoder reads, with the settings that name it and its bands."""

    field: str
    modality: str
    # Empty takes `lon`, `lat` and `date` too.
    form: Literal[
        "continuous per-pixel",
        "continuous per-tile",
        "categorical per-pixel",
        "per-tile",
        "any",
        "",
    ]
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


PRESTO_WEIGHTS = PublishedWeights(
    "https://raw.githubusercontent.com/nasaharvest/presto/"
    "13173d028f035abcbcc3b13829314323a5c15d02/data/default_model.pt",
    licence="MIT",
    megabytes=4,
    sha256="559c9d76f525bdf2dd3774da8b1e7f1510769b73baacac12e9e4d8d5c67fbe65",
)


class EncoderSettings(Settings):
    libraries: ClassVar[tuple[str, ...]] = ()  # from the `encoders` extra
    patch_size: ClassVar[int] = 1
    # Whether its pretraining drew on several sensors.
    multimodal_pretraining: ClassVar[bool] = False
    corrections_in_bfloat16: ClassVar[tuple[str, ...]] = ()

    kind: str
    training: TrainingChanges = {}
    methods: Annotated[Names | None, Field(exclude=True)] = None
    twin_of: Annotated[str | None, Field(exclude=True)] = None

    def needs(self) -> list[Need]:
        return []

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        return {}

    def millions_of_parameters(self) -> float | None:
        return None

    @property
    def pretraining_group(self) -> PretrainingGroup | None:
        """Where the paper's claims about pretraining count it, if anywhere."""
        if not self.weight_files():
            return "none"
        if self.twin_of:  # its weights count once, with all their inputs
            return None
        return "multimodal" if self.multimodal_pretraining else "unimodal"


class ImageSettings(EncoderSettings):
    input: str
    bands: Names = ()

    def needs(self) -> list[Need]:
        return [Need("input", self.input, "continuous per-pixel", self.bands, "bands")]


class CnnSettings(ImageSettings):
    widths: Widths = (16, 32, 64, 64)
    strides: tuple[PositiveInt, ...] = (1, 2, 2, 1)
    further_inputs: Annotated[Names, Field(exclude_if=not_)] = ()

    def needs(self) -> list[Need]:
        return [*super().needs(), *(Need("further_inputs", n, "any") for n in self.further_inputs)]

    @model_validator(mode="after")
    def _one_stride_a_layer(self) -> Self:
        if len(self.strides) != len(self.widths):
            raise FieldError("strides", f"give one stride for each of {len(self.widths)} widths.")
        return self


class MlpSettings(EncoderSettings):
    inputs: Annotated[Names, Field(min_length=1)]
    widths: Widths = (128, 128)
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1

    def needs(self) -> list[Need]:
        return [Need("inputs", name, "per-tile") for name in self.inputs]


class PrestoSettings(EncoderSettings):
    libraries = ("rslearn",)
    multimodal_pretraining = True

    inputs: Annotated[Names, Field(min_length=1)]
    months: tuple[Annotated[int, Field(ge=1, le=12)], ...] = ()  # where no band month_1 says
    full_scale: PositiveFloat = 10_000  # a reflectance of 1
    location: bool = True
    pretrained: bool = True
    weights: OptionalFile = None

    def needs(self) -> list[Need]:
        return [Need("inputs", name, "per-tile") for name in self.inputs]

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        return {"weights": self.weights or PRESTO_WEIGHTS} if self.pretrained else {}

    def millions_of_parameters(self) -> float:
        return 0.4

    @model_validator(mode="after")
    def _weights_have_one_origin(self) -> Self:
        if self.weights and not self.pretrained:
            raise FieldError("weights", "would be ignored, because pretrained is false.")
        return self


class PretrainedSettings(ImageSettings):
    pretrained: bool = True
    revision: Annotated[str | None, Field(exclude=True)] = None
    weights: OptionalFile = None

    def published(self) -> PublishedWeights:
        raise NotImplementedError

    def millions_of_parameters(self) -> float | None:
        megabytes = self.published().megabytes
        return megabytes and megabytes / 4

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        if not self.pretrained:
            return {}
        published = self.published()
        revision = self.revision or published.revision
        return {"weights": self.weights or published._replace(revision=revision)}

    @model_validator(mode="after")
    def _weights_have_one_origin(self) -> Self:
        if self.weights and not self.pretrained:
            raise FieldError("weights", "would be ignored, because pretrained is false.")
        published = self.published()
        if self.revision and not published.on_hub:
            raise FieldError("revision", f"{published.origin} has none. Remove this setting.")
        return self


class TimmSettings(PretrainedSettings):
    model: Annotated[str, AfterValidator(lambda name: name.removeprefix("timm/"))]
    stage: int = -1
    full_scale: PositiveFloat | None = None

    def published(self) -> PublishedWeights:
        return PublishedWeights(f"timm/{self.model}", "model.safetensors", "main")

    @model_validator(mode="after")
    def _weights_are_safetensors(self) -> Self:
        if self.weights and self.weights.suffix != ".safetensors":
            raise FieldError("weights", "give a .safetensors file.")
        return self


class PluginEncoderSettings(PluginSettings, EncoderSettings):
    input: str | None = None
    bands: Names = ()
    inputs: Names = ()
    normalise: bool = True
    weights: OptionalFile = None

    def needs(self) -> list[Need]:
        if self.input:
            return [Need("input", self.input, "continuous per-pixel", self.bands, "bands")]
        return [Need("inputs", name, "") for name in self.inputs]

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        return {"weights": self.weights} if self.weights else {}

    @property
    def pretraining_group(self) -> None:
        return None  # its code may load weights of its own

    @model_validator(mode="after")
    def _says_what_it_reads(self) -> Self:
        if bool(self.input) == bool(self.inputs):
            raise FieldError(
                "input", "give either one modality as `input`, or several as `inputs`."
            )
        if self.bands and self.inputs:
            raise FieldError("bands", "goes with `input`. With `inputs`, every band is given.")
        return self
