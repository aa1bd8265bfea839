"""A whole study, with the checks that span its sections."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationError, ValidationInfo, model_validator

from earthadapt.runtime.errors import unknown_name
from earthadapt.runtime.plugins import is_import_path
from earthadapt.study.base import FieldError, Name, Names, Settings
from earthadapt.study.data_settings import RasterSource, SplitSettings, Task
from earthadapt.study.datasets import DatasetSource, DatasetTask, dataset_task
from earthadapt.study.earth_engine import EarthEngineSource
from earthadapt.study.encoder_settings import EncoderSettings
from earthadapt.study.machine import Machine
from earthadapt.study.plugin_code import module_file
from earthadapt.study.points import POINT_ID, PointTask, TablePoints
from earthadapt.study.registry import (
    ENCODER_KINDS,
    METHOD_KINDS,
    NO_ENCODER,
    encoder_kind,
    method_kind,
)
from earthadapt.study.release import LABELS, ReleasedTask, ReleaseSource
from earthadapt.study.report_options import ALL_TASKS, TEST_SPLITS, ReportOptions
from earthadapt.study.run_settings import (
    AdaptationSettings,
    Budgets,
    MethodSettings,
    PluginSettings,
    Seeds,
    TrainedSettings,
    Training,
    TttSettings,
)
from earthadapt.study.shifts import GAP_METRICS, Gap, Shift

Source = RasterSource | ReleaseSource | EarthEngineSource | DatasetSource
AnyTask = Task | ReleasedTask | PointTask | DatasetTask
SOURCE_KINDS: dict[str, type[Settings]] = {
    "rasters": RasterSource,
    "release": ReleaseSource,
    "earth_engine": EarthEngineSource,
    "dataset": DatasetSource,
}


def _by_kind(what: str, kinds: Mapping[str, Any], look_up: Callable[[str], Any]) -> PlainValidator:
    def validate(entry: Any) -> Settings:
        kind = str(_as_mapping(entry).get("kind"))
        if kind not in kinds and not is_import_path(kind):
            message = unknown_name(f"{what} kind", kind, kinds)
            raise FieldError("kind", f"{message} Your own code goes by module:function.")
        settings = look_up(kind).settings.model_validate(entry)
        if isinstance(settings, PluginSettings):
            try:
                module_file(settings.plugin)
            except ValueError as error:
                raise FieldError("kind", str(error)) from error
        return settings

    return PlainValidator(validate)


def _source(entry: Any) -> Settings:
    kind = str(_as_mapping(entry).get("kind", "rasters"))
    if kind not in SOURCE_KINDS:
        raise FieldError("kind", unknown_name("source kind", kind, SOURCE_KINDS))
    return SOURCE_KINDS[kind].model_validate(entry)


def _task(entry: Any, so_far: ValidationInfo) -> Settings:
    sources, name = (so_far.data or {}).get("sources", {}), _as_mapping(entry).get("source")
    if name is not None and str(name) not in sources:
        raise FieldError("source", unknown_name("source", name, sources))
    source = sources.get(str(name))
    if isinstance(source, ReleaseSource):
        return ReleasedTask.model_validate(entry)
    if isinstance(source, DatasetSource):
        return dataset_task(entry, source)
    at_points = isinstance(source, EarthEngineSource) or "points" in entry
    return (PointTask if at_points else Task).model_validate(entry)


def _as_mapping(entry: Any) -> Mapping[str, Any]:
    if not isinstance(entry, Mapping):
        raise ValueError("expected settings, such as {kind: ...}.")
    return entry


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


class Study(Settings):
    """`tasks`, `encoders` and `methods` hold all that is defined; `Grid` holds what runs."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")]
    description: str = ""
    sources: dict[Name, Annotated[Source, PlainValidator(_source)]]
    tasks: Annotated[
        dict[Name, Annotated[AnyTask, PlainValidator(_task)]],
        Field(min_length=1),
    ]
    splits: SplitSettings = SplitSettings()
    shifts: dict[Name, Shift] = {}
    encoders: dict[
        Name, Annotated[EncoderSettings, _by_kind("encoder", ENCODER_KINDS, encoder_kind)]
    ] = {}
    methods: dict[Name, Annotated[MethodSettings, _by_kind("method", METHOD_KINDS, method_kind)]]
    budgets: Budgets = (5, 50, 100)
    seeds: Seeds = (41, 42, 43)
    training: Training = Training()
    comparisons: dict[Name, Comparison] = {}
    bootstrap: Bootstrap = Bootstrap()
    examples: Examples = Examples()
    report: ReportOptions = ReportOptions()
    machine: Machine = Machine()

    def source_of(self, task: str) -> Source:
        return self.sources[self.tasks[task].source]

    def splits_of(self, task: str) -> SplitSettings:
        if isinstance(self.tasks[task], DatasetTask):
            return SplitSettings(prescribed=True).model_copy(update={"hold_out": None})
        is_own = isinstance(getattr(self.tasks[task], "points", None), TablePoints)
        return self.splits.for_own_points() if is_own else self.splits

    def shifts_of(self, task: str) -> dict[str, Shift]:
        return {
            name: shift
            for name, shift in self.shifts.items()
            if (task in shift.tasks if shift.tasks else task not in self.test_only)
        }

    @property
    def test_only(self) -> set[str]:
        """Tasks that a shift tests on and none lists as trained, or without training tiles."""
        trained = {task for shift in self.shifts.values() for task in shift.tasks}
        tested = {shift.test_on for shift in self.shifts.values() if shift.test_on}
        stored = {
            name: getattr(task, "stored_splits", ["train"]) for name, task in self.tasks.items()
        }
        return (tested - trained) | {name for name in stored if "train" not in stored[name]}

    def home_test_of(self, task: str) -> str:
        return "spatial_cv" if self.splits_of(task).folds else "random_test"

    def gaps_of(self, task: str) -> list[Gap]:
        """The held-out region is the first shift."""
        main, inside = GAP_METRICS[self.tasks[task].kind][0], self.home_test_of(task)
        shifts = [("geographic_test", "geographic", main)] * bool(self.splits_of(task).hold_out)
        shifts += [(n, each.kind, each.metric or main) for n, each in self.shifts_of(task).items()]
        kinds = [kind for _, kind, _ in shifts]
        return [
            Gap(kind, task + f":{name}" * (kinds.count(kind) > 1), task, inside, name, metric)
            for name, kind, metric in shifts
        ]

    def training_of(self, task: str, encoder: str, method: TrainedSettings) -> Training:
        changes = self.tasks[task].training | self.encoders[encoder].training | method.training
        return Training.model_validate(self.training.model_dump() | changes)

    def with_every_modality(self, method: str) -> str | None:
        """For a method that leaves modalities out, the entry that differs in nothing else."""
        settings = self.methods[method]
        if not isinstance(settings, TttSettings) or not settings.without:
            return None
        whole = settings.model_dump() | {"without": ()}
        for name, other in self.methods.items():
            same_start = getattr(other, "starts_from", None) == settings.starts_from
            if same_start and other.model_dump() == whole:
                return name
        return None

    @model_validator(mode="after")
    def _tasks_fit_their_sources(self) -> Self:
        for name, task in self.tasks.items():
            source = self.source_of(name)
            dated = getattr(getattr(task, "points", None), "date", None)
            if not isinstance(source, RasterSource):
                if dated:
                    message = "Earth Engine's tiles have their scenes' dates. Remove this setting."
                    raise FieldError(f"tasks.{name}.points.date", message)
                continue
            if not dated and any(layer.timeline for layer in source.modalities.values()):
                message = "its source has a timeline, so it needs `points` with a `date` column."
                raise FieldError(f"tasks.{name}", message)
            if isinstance(task, Task):
                try:
                    source.grid.require_whole_tiles()
                except FieldError as error:
                    field = f"sources.{task.source}.grid.{error.location[0]}"
                    raise FieldError(field, str(error)) from error
                if task.label.within:
                    source.check_selection(task.label.within, f"tasks.{name}.label.within")
            elif POINT_ID in source.modalities:
                field = f"sources.{task.source}.modalities.{POINT_ID}"
                raise FieldError(field, "the tile store uses this name. Rename it.")
            elif isinstance(task, PointTask) and task.points.kind in ("gedi", "iucn"):
                raise FieldError(
                    f"tasks.{name}.points.kind", "this needs a source of kind earth_engine."
                )
        return self

    @model_validator(mode="after")
    def _entries_name_known_entries(self) -> Self:
        for name, encoder in self.encoders.items():
            _require(f"encoders.{name}.methods", "method", encoder.methods, self.methods)
            twins = [encoder.twin_of] if encoder.twin_of else []
            others = [other for other in self.encoders if other != name]
            _require(f"encoders.{name}.twin_of", "encoder", twins, others)
        for name, method in self.methods.items():
            _require(f"methods.{name}.encoders", "encoder", method.encoders, self.encoders)
        # A study that extends the paper's may drop a task, and still inherit its entries here.
        tasks = dict.fromkeys([*self.tasks, *LABELS])
        _require("report.label_bins", "task", self.report.label_bins, tasks)
        for task, by_split in self.report.label_bins.items():
            _require(f"report.label_bins.{task}", "split", by_split, TEST_SPLITS)
        _require("report.published_ranking", "split", self.report.published_ranking, TEST_SPLITS)
        for split, by_task in self.report.published_ranking.items():
            _require(f"report.published_ranking.{split}", "task", by_task, [*tasks, ALL_TASKS])
        return self

    @model_validator(mode="after")
    def _training_changes_are_valid(self) -> Self:
        if NO_ENCODER in self.encoders:
            raise FieldError(f"encoders.{NO_ENCODER}", "baselines use this name. Rename it.")
        trained = {n: m for n, m in self.methods.items() if isinstance(m, TrainedSettings)}
        by_task = {f"tasks.{n}": task.training for n, task in self.tasks.items()}
        for owner, of_task in {repr(each): (n, each) for n, each in by_task.items()}.values():
            self._check_training(owner, of_task)
            for encoder_name, encoder in self.encoders.items():
                changes = of_task | encoder.training
                self._check_training(f"encoders.{encoder_name}", changes)
                for name, method in trained.items():
                    self._check_training(f"methods.{name}", changes | method.training)
        return self

    @model_validator(mode="after")
    def _shifts_name_known_tasks(self) -> Self:
        for name, shift in self.shifts.items():
            if name in ("train", "val", "tuning", *TEST_SPLITS):
                raise FieldError(f"shifts.{name}", "a split has this name. Rename it.")
            _require(f"shifts.{name}.tasks", "task", shift.tasks, self.tasks)
            _require(f"shifts.{name}.test_on", "task", filter(None, [shift.test_on]), self.tasks)
            if not shift.tasks and shift.test_on and shift.test_on not in self.test_only:
                raise FieldError(
                    f"shifts.{name}.tasks", f"is required, because {shift.test_on} is trained too."
                )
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
        joint = [name for name, m in self.methods.items() if method_kind(m.kind).trains_decoder]
        for name, method in self.methods.items():
            if isinstance(method, AdaptationSettings) and method.starts_from not in joint:
                message = unknown_name("jointly trained method", method.starts_from, joint)
                raise FieldError(f"methods.{name}.starts_from", message)
        for family, comparison in self.comparisons.items():
            names = (*comparison.methods, comparison.baseline)
            _require(f"comparisons.{family}", "method", names, self.methods)
        return self


def _require(field: str, what: str, names: Iterable[str] | None, defined: Collection[str]) -> None:
    for name in names or ():
        if name not in defined:
            raise FieldError(field, unknown_name(what, name, defined))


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
