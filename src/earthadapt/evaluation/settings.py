"""Settings of comparisons, their bootstrap, and the example tiles."""

from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Names, Settings


class Comparison(Settings):
    methods: Annotated[tuple[str, ...], Field(min_length=1)]
    baseline: str

    @model_validator(mode="after")
    def _methods_differ(self) -> Self:
        if len({*self.methods, self.baseline}) <= len(self.methods):
            raise FieldError("methods", "name each method once, and not the baseline.")
        return self


class Bootstrap(Settings):
    block_degrees: Annotated[float, Field(ge=1e-6, le=180)] = 10
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000
    seed: Annotated[int, Field(ge=0)] = 0


class Examples(Settings):
    modalities: tuple[str, ...] = ()
    bands: dict[str, Annotated[Names, Field(min_length=1, max_length=3)]] = {}  # by modality
    tiles_per_split: Annotated[int, Field(ge=1, le=8)] = 4


class Roles(NamedTuple):
    """The parts that a study's encoders and methods play in the paper's claims."""

    pretraining: dict[str, str]  # by encoder: none, unimodal or multimodal
    fine_tuning: str  # empty if the study has no such method
    trained: list[str]
    adapting: dict[str, str]  # each method of TTT-MMR, with the one that it starts from
    geographic: dict[str, str]  # each with geographic batches, with its equal with random ones


class Gap(NamedTuple):
    """A task's test set in distribution, and one under a shift."""

    shift: str  # the kind
    title: str  # the task, with the shift's name if the task has several of this kind
    task: str
    inside: str
    outside: str
    metric: str
