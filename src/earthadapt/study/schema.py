"""A whole study, with the checks that span its sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationError, model_validator

from earthadapt.runtime.errors import unknown_name
from earthadapt.study.base import FieldError, Name, Settings
from earthadapt.study.data_settings import RasterSource, SplitSettings, Task
from earthadapt.study.registry import ENCODER_KINDS, METHOD_KINDS, NO_ENCODER
from earthadapt.study.run_settings import (
    AdaptationSettings,
    Budgets,
    EncoderSettings,
    MethodSettings,
    Seeds,
    TrainedSettings,
    Training,
)


def _by_kind(what: str, kinds: Mapping[str, Any]) -> PlainValidator:
    def validate(entry: Any) -> Settings:
        if not isinstance(entry, Mapping):
            raise ValueError("expected settings, such as {kind: ...}.")
        kind = str(entry.get("kind"))
        if kind not in kinds:
            raise FieldError("kind", unknown_name(f"{what} kind", kind, kinds))
        return kinds[kind].settings.model_validate(entry)

    return PlainValidator(validate)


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
    tiles_per_split: Annotated[int, Field(ge=1, le=8)] = 4


class Study(Settings):
    """`tasks`, `encoders` and `methods` hold all that is defined; `Grid` holds what runs."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")]
    description: str = ""
    sources: dict[Name, RasterSource]
    tasks: Annotated[dict[Name, Task], Field(min_length=1)]
    splits: SplitSettings = SplitSettings()
    encoders: dict[Name, Annotated[EncoderSettings, _by_kind("encoder", ENCODER_KINDS)]] = {}
    methods: dict[Name, Annotated[MethodSettings, _by_kind("method", METHOD_KINDS)]]
    budgets: Budgets = (5, 50, 100)
    seeds: Seeds = (41, 42, 43)
    training: Training = Training()
    comparisons: dict[Name, Comparison] = {}
    bootstrap: Bootstrap = Bootstrap()
    examples: Examples = Examples()

    def source_of(self, task: str) -> RasterSource:
        return self.sources[self.tasks[task].source]

    def training_of(self, encoder: str, method: TrainedSettings) -> Training:
        changes = self.encoders[encoder].training | method.training
        return Training.model_validate(self.training.model_dump() | changes)

    @model_validator(mode="after")
    def _tasks_fit_their_sources(self) -> Self:
        for name, task in self.tasks.items():
            if task.source not in self.sources:
                message = unknown_name("source", task.source, self.sources)
                raise FieldError(f"tasks.{name}.source", message)
            if task.label.within:
                field = f"tasks.{name}.label.within"
                self.source_of(name).check_selection(task.label.within, field)
        return self

    @model_validator(mode="after")
    def _training_changes_are_valid(self) -> Self:
        if NO_ENCODER in self.encoders:
            raise FieldError(f"encoders.{NO_ENCODER}", "baselines use this name. Rename it.")
        trained = {n: m for n, m in self.methods.items() if isinstance(m, TrainedSettings)}
        for encoder_name, encoder in self.encoders.items():
            self._check_training(f"encoders.{encoder_name}", encoder.training)
            for name, method in trained.items():
                self._check_training(f"methods.{name}", encoder.training | method.training)
        return self

    def _check_training(self, owner: str, changes: dict[str, Any]) -> None:
        try:
            Training.model_validate(self.training.model_dump() | changes)
        except ValidationError as error:
            location, message = first_fault(error)
            raise FieldError(".".join((owner, "training", *location)), message) from error

    @model_validator(mode="after")
    def _methods_name_known_methods(self) -> Self:
        for name, kind in METHOD_KINDS.items():
            if kind.baseline and name not in self.methods:
                raise FieldError(f"methods.{name}", "baselines stand in every table. Keep it.")
        joint = [name for name, m in self.methods.items() if METHOD_KINDS[m.kind].trains_decoder]
        for name, method in self.methods.items():
            if isinstance(method, AdaptationSettings) and method.starts_from not in joint:
                message = unknown_name("jointly trained method", method.starts_from, joint)
                raise FieldError(f"methods.{name}.starts_from", message)
        for family, comparison in self.comparisons.items():
            for name in (*comparison.methods, comparison.baseline):
                if name not in self.methods:
                    message = unknown_name("method", name, self.methods)
                    raise FieldError(f"comparisons.{family}", message)
        return self


def first_fault(error: ValidationError) -> tuple[tuple[str, ...], str]:
    """The location of the first fault, and a sentence about it."""
    fault = error.errors()[0]
    location = tuple(str(part) for part in fault["loc"] if part != "[key]")
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        return location + cause.location, str(cause)
    if isinstance(cause, ValueError):
        return location, str(cause)
    if fault["type"] == "missing":
        return location, "is required. Add it."
    if fault["type"] in ("tuple_type", "list_type"):
        return location, f"should be a list, such as [{fault['input']}]."
    if fault["type"] in ("dict_type", "model_type"):
        return location, f"should hold `key: value` settings, not {fault['input']!r:.80}."
    return location, f"{fault['msg']}, not {fault['input']!r:.80}."
