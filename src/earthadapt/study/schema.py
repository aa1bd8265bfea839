"""The settings of a whole study, with the checks that span its sections.

Each section's own settings live in the package that uses them. Only `machine` is defined here,
with the links to the folders that it moves.
"""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from earthadapt.evaluation.settings import (
    NO_ENCODER,
    Bootstrap,
    Comparison,
    Examples,
    Gap,
    LocalLabels,
)
from earthadapt.keys.revisions import module_file
from earthadapt.methods.registry import METHOD_KINDS, MethodKind, method_kind
from earthadapt.methods.settings import (
    AdaptationSettings,
    Budgets,
    MethodSettings,
    PluginMethodSettings,
    Seeds,
    TentSettings,
    TrainedSettings,
    TttSettings,
)
from earthadapt.methods.sweep import Candidate, candidates_of, method_of
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.registry import ENCODER_KINDS, encoder_kind
from earthadapt.report.settings import ALL_TASKS, TEST_SPLITS, ReportOptions
from earthadapt.runtime.errors import FieldError, UserError, require_known, unknown_name_message
from earthadapt.runtime.importing import is_import_path
from earthadapt.runtime.locations import DATA, DOWNLOADS, SCRATCH
from earthadapt.runtime.settings import (
    Name,
    PluginSettings,
    Settings,
    as_mapping,
    first_error,
    prefix_field_errors,
)
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.interface import Source, SourceSettings, TaskSettings
from earthadapt.sources.registry import SOURCE_KINDS
from earthadapt.sources.release.settings import LABELS
from earthadapt.tiles.settings import SplitSettings
from earthadapt.tiles.shift_settings import Shift
from earthadapt.training.settings import LoggerSettings, Training, read_logger

RUNS_PER_GPU = 2


class Machine(Settings):
    """The folders, processes and connections of the machine. None of these changes an artifact's
    key."""

    data_folder: Path | None = None
    """Another place for `data/`, which becomes a link to it. The link stays for other studies. If
    `data/` holds files already, it is refused: move them first. `dvc cache dir --local PATH` moves
    DVC's copy."""
    downloads_folder: Path | None = None
    """Another place for `downloads/`, under the same rules as `data_folder`."""
    scratch_folder: Path | None = None
    """Another place for `scratch/`, under the same rules as `data_folder`."""
    parallel_runs: PositiveInt | None = None
    """The most runs at once on this machine. By default it is 2 where there is a GPU, since all use
    the first one, and otherwise one for each core. They share out the cores. The study `paper` sets
    1."""
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """How many further processes read each run's training batches. With 0, the run reads them
    itself. The study `paper` sets 4."""
    checkpoints: Literal["keep", "keep_joint", "drop"] = "keep"
    """`drop` deletes the checkpoints of `ft` and `jt` once the run has scored them. `keep_joint`
    keeps those of `jt`, so that a new adaptation method needs no training. Another study's
    checkpoints are spared. `earthadapt prune` deletes those that were scored earlier."""
    logger: Annotated[LoggerSettings | None, BeforeValidator(read_logger)] = None
    """Where to send each epoch's losses and score: `tensorboard`, `wandb`, or the settings of
    either. By default they go only to a CSV file under `logs/`."""
    earth_engine: Connection = Connection()
    """The connection to Earth Engine."""

    @cached_property
    def runs_at_once(self) -> int | None:
        """The most runs at once, or None for one on each core."""
        return self.parallel_runs or (RUNS_PER_GPU if _has_a_gpu() else None)


def _has_a_gpu() -> bool:
    """Whether jobs can see a GPU, judged by the driver's tool, since planning imports no torch."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if is_hidden or not shutil.which("nvidia-smi"):
        return False
    result = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, check=False)
    return result.stdout.startswith(b"GPU ")


def link_folders(machine: Machine) -> None:
    """Make data/, downloads/ and scratch/ links to the folders that `machine` names for them."""
    targets = (machine.data_folder, machine.downloads_folder, machine.scratch_folder)
    for link, target in zip((DATA, DOWNLOADS, SCRATCH), targets, strict=True):
        try:
            if target:
                _link_folder(link, target.resolve())
        except OSError as error:
            raise UserError(f"machine.{link}_folder: cannot use {target}: {error}.") from error


def _link_folder(link: Path, target: Path) -> None:
    if link.resolve() == target:
        target.mkdir(parents=True, exist_ok=True)
        return
    if link.is_symlink() or (link.exists() and any(link.iterdir())):
        raise UserError(
            f"machine.{link}_folder: {link}/ is in use already, at {link.resolve()}. Move what "
            f"it holds to {target}, remove {link}, and run again."
        )
    if target.is_relative_to(link.resolve()):
        raise UserError(f"machine.{link}_folder: {target} lies inside {link}/. Choose another.")
    target.mkdir(parents=True, exist_ok=True)
    if link.exists():
        link.rmdir()
    link.symlink_to(target, target_is_directory=True)


def _by_kind(what: str, kinds: Mapping[str, Any], look_up: Callable[[str], Any]) -> PlainValidator:
    """Return a validator that reads an entry with the settings class of its `kind`."""

    def validate(entry: Any) -> Settings:
        kind = str(as_mapping(entry).get("kind"))
        if kind not in kinds and not is_import_path(kind):
            message = unknown_name_message(f"{what} kind", kind, kinds)
            raise FieldError("kind", f"{message} Your own code goes by module:function.")
        settings = look_up(kind).settings.model_validate(entry)
        objective = getattr(settings, "objective", None)
        for field, part in (("kind", settings), ("objective.kind", objective)):
            if isinstance(part, PluginSettings):
                try:
                    module_file(part.plugin)
                except ValueError as error:
                    raise FieldError(field, str(error)) from error
        return settings

    return PlainValidator(validate)


def _parse_source(entry: Any) -> Settings:
    kind = str(as_mapping(entry).get("kind", "rasters"))
    require_known("kind", "source kind", [kind], SOURCE_KINDS)
    return SOURCE_KINDS[kind].settings_class.model_validate(entry)


def _parse_task(entry: Any, info: ValidationInfo) -> Settings:
    sources = (info.data or {}).get("sources", {})
    name = as_mapping(entry).get("source")
    if name is None:
        raise FieldError("source", "is required. Add it.")
    if str(name) not in sources:
        raise FieldError("source", unknown_name_message("source", name, sources))
    source = sources[str(name)]
    return SOURCE_KINDS[source.kind].read_task(entry, source)


class Study(Settings):
    """A study of encoders and methods: the data, and the grid of runs on it.

    `tasks`, `encoders` and `methods` hold all that is defined; `Grid` selects.
    """

    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")]
    """The study's folder under `results/` and `paper/`. By default it is the file's name. It is
    never inherited, and two files may not share one."""
    description: str = ""
    """Text for the top of the report."""
    sources: dict[Name, Annotated[SourceSettings, PlainValidator(_parse_source)]]
    """Where tiles come from, by name."""
    tasks: dict[Name, Annotated[TaskSettings, PlainValidator(_parse_task)]] = Field(min_length=1)
    """What to predict, by name. A list of names selects among the tasks that are defined."""
    splits: SplitSettings = SplitSettings()
    """How each task's tiles are divided for training, validation and testing."""
    shifts: dict[Name, Shift] = {}
    """Further sets of test tiles, by name."""
    encoders: dict[
        Name, Annotated[EncoderSettings, _by_kind("encoder", ENCODER_KINDS, encoder_kind)]
    ] = {}
    """The networks that turn a tile into features, by name. A list of names selects among the
    encoders that are defined."""
    methods: dict[Name, Annotated[MethodSettings, _by_kind("method", METHOD_KINDS, method_kind)]]
    """The ways to predict, by name. The baselines and the paper's methods are defined already,
    under their kinds' names: `mean`, `trees`, `lp`, `ft`, `jt`, `ttt` and `ttt_geo`. The other
    kinds run once a study names them, as in `methods: [fused]`. A list of names selects, but the
    baselines always run, and so does any method that a selected one starts from."""
    budgets: Budgets = (5, 50, 100)
    """The shares of the training and validation labels to learn from, in whole percent. A smaller
    budget's tiles are among a larger one's."""
    seeds: Seeds = (41, 42, 43)
    """Each run is repeated with each seed. Seeds set the initial weights, the order of batches and
    dropout. They do not change the splits."""
    training: Training = Training()
    """How networks are trained."""
    comparisons: dict[Name, Comparison] = {}
    """Families of statistical tests, by name. The family `adaptation`, of `ttt` and `ttt_geo`
    against `jt`, is there by default. A plug-in or a method beyond the paper that no family names
    is tested against its starting point, in a family of its own. The family `control` tests
    `assimilate` against `ridge`, if the study has both."""
    local_labels: LocalLabels | None = None
    """Measure the correction by a few labels in each held-out region, and write `few_shot.csv`."""
    bootstrap: Bootstrap = Bootstrap()
    """How the intervals in `tests.csv` are computed."""
    examples: Examples = Examples()
    """What the figure of example tiles shows."""
    report: ReportOptions = ReportOptions()
    """What the report draws, and how."""
    machine: Machine = Machine()
    """This machine's folders, processes and connections."""

    def source_of(self, task: str) -> Source[Any, Any]:
        """Return the object that describes a task's tiles, and gives their recipe."""
        entry = self.tasks[task]
        settings = self.sources[entry.source]
        source_class = SOURCE_KINDS[settings.kind].for_task(entry)
        return source_class(task, entry, settings, self.machine.earth_engine)

    def kind_of(self, method: str) -> MethodKind:
        return method_kind(self.settings_of(method).kind)

    def settings_of(self, method: str) -> MethodSettings:
        """Return the settings of a method, or of one of its sweep's candidates."""
        return self.methods.get(method) or self.candidates[method_of(method)][method].settings

    @cached_property
    def candidates(self) -> dict[str, dict[str, Candidate]]:
        """For each method, the candidates of its sweep by name. Most methods have none."""
        candidates = {}
        for name, method in self.methods.items():
            with prefix_field_errors(f"methods.{name}.sweep"):
                candidates[name] = candidates_of(name, method, method.sweep)
        return candidates

    def splits_of(self, task: str) -> SplitSettings:
        """Return a task's split settings, which are the study's with its source's defaults."""
        return self.source_of(task).splits(self.splits)

    def held_out_folds(self, task: str) -> list[int | None]:
        """Return the folds that each test one region, or [None] if the final model tests one."""
        splits, plots = self.splits_of(task), self.source_of(task).points_file
        if splits.in_turn or (plots and plots.regions):
            return list(range(splits.fold_count))
        return [None] if splits.hold_out else []

    def has_whole_validation(self, task: str) -> bool:
        """Whether all validation tiles choose the epoch at any budget, as on the paper's splits."""
        return self.splits_of(task).prescribed and bool(self.source_of(task).predefined_budgets)

    def with_test_tasks(self, tasks: Collection[str]) -> list[str]:
        """Return the tasks, and then those that their shifts test on."""
        others = (shift.test_on for task in tasks for shift in self.shifts_of(task).values())
        return list(dict.fromkeys([*tasks, *filter(None, others)]))

    def shifts_of(self, task: str) -> dict[str, Shift]:
        return {
            name: shift
            for name, shift in self.shifts.items()
            if (task in shift.tasks if shift.tasks else task not in self.test_only)
        }

    @cached_property
    def test_only(self) -> set[str]:
        """Tasks that a shift tests on and none lists as trained, or without training tiles."""
        trained = {task for shift in self.shifts.values() for task in shift.tasks}
        tested = {shift.test_on for shift in self.shifts.values() if shift.test_on}
        return (tested - trained) | {task for task in self.tasks if not self.can_train_on(task)}

    def can_train_on(self, task: str) -> bool:
        own_splits = self.source_of(task).predefined_split_names()
        return not own_splits or "train" in own_splits

    def in_distribution_split(self, task: str) -> str:
        """Return the test split that a task's shifted test sets are compared with."""
        return "spatial_cv" if self.splits_of(task).folds else "random_test"

    def gaps_of(self, task: str) -> list[Gap]:
        """Return a task's pairs of in-distribution and shifted test sets, the hold-out's first."""
        main = self.source_of(task).task_kind.main_metric
        inside = self.in_distribution_split(task)
        shifts = [("geographic_test", "geographic", main)] if self.splits_of(task).hold_out else []
        shifts += [(name, s.kind, s.metric or main) for name, s in self.shifts_of(task).items()]
        counts = Counter(kind for _, kind, _ in shifts)
        return [
            Gap(kind, f"{task}:{name}" if counts[kind] > 1 else task, task, inside, name, metric)
            for name, kind, metric in shifts
        ]

    def training_of(self, task: str, encoder: str, method: TrainedSettings) -> Training:
        """Return the study's training settings, changed by the task, encoder and method in turn."""
        changes = self.tasks[task].training | self.encoders[encoder].training | method.training
        return Training.model_validate(self.training.model_dump() | changes)

    def unablated_method(self, method: str) -> str | None:
        """For a method that leaves modalities out, return the one that differs in nothing else."""
        settings = self.methods[method]
        if not isinstance(settings, TttSettings) or not settings.without:
            return None
        unablated = settings.model_dump() | {"without": ()}
        for name, other in self.methods.items():
            same_start = getattr(other, "starts_from", None) == settings.starts_from
            if same_start and other.model_dump() == unablated:
                return name
        return None

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        for task in self.tasks:
            self.source_of(task).check_task()
        _ = self.candidates  # building them checks the sweeps
        self._check_references()
        self._check_training_changes()
        self._check_shifts()
        self._check_methods()
        return self

    def _check_references(self) -> None:
        for name, encoder in self.encoders.items():
            require_known(f"encoders.{name}.methods", "method", encoder.methods, self.methods)
            if encoder.twin_of:
                others = [other for other in self.encoders if other != name]
                require_known(f"encoders.{name}.twin_of", "encoder", [encoder.twin_of], others)
        for name, method in self.methods.items():
            require_known(f"methods.{name}.encoders", "encoder", method.encoders, self.encoders)
            require_known(f"methods.{name}.tasks", "task", method.tasks, self.tasks)
        if self.local_labels:  # it may be inherited, and name a built-in method that was removed
            known = dict.fromkeys([*self.methods, *METHOD_KINDS])
            require_known("local_labels.methods", "method", self.local_labels.methods, known)
        # A study that extends the paper's may drop a task, and still inherit its entries here.
        tasks = dict.fromkeys([*self.tasks, *LABELS])
        require_known("report.label_bins", "task", self.report.label_bins, tasks)
        for task, by_split in self.report.label_bins.items():
            require_known(f"report.label_bins.{task}", "split", by_split, TEST_SPLITS)
        ranking = self.report.published_ranking
        require_known("report.published_ranking", "split", ranking, TEST_SPLITS)
        for split, by_task in ranking.items():
            require_known(f"report.published_ranking.{split}", "task", by_task, [*tasks, ALL_TASKS])
        if self.report.development:
            plots = [self.source_of(task).points_file for task in self.tasks]
            if not any(points and points.regions for points in plots):  # only a job knows theirs
                regions = self.splits.in_turn
                require_known("report.development", "region", self.report.development, regions)
        if NO_ENCODER in self.encoders:
            raise FieldError(f"encoders.{NO_ENCODER}", "baselines use this name. Rename it.")

    def _check_training_changes(self) -> None:
        """Check every combination of changes to `training`, and blame the entry that breaks it."""
        # Most tasks make the same changes, which are then checked once.
        distinct = {repr(task.training): name for name, task in self.tasks.items()}
        for task in distinct.values():
            self._check_training(f"tasks.{task}", self.tasks[task].training)
            for encoder_name, encoder in self.encoders.items():
                changes = self.tasks[task].training | encoder.training
                self._check_training(f"encoders.{encoder_name}", changes)
                for name, method in self.methods.items():
                    if isinstance(method, TrainedSettings):
                        self._check_training(f"methods.{name}", changes | method.training)
                        for _, swept in self.candidates[name].values():
                            self._check_training(f"methods.{name}.sweep", changes | swept.training)

    def _check_training(self, owner: str, changes: dict[str, Any]) -> None:
        try:
            Training.model_validate(self.training.model_dump() | changes)
        except ValidationError as error:
            location, message = first_error(error)
            raise FieldError(".".join((owner, "training", *location)), message) from error

    def _check_shifts(self) -> None:
        for name, shift in self.shifts.items():
            if name in ("train", "val", "tuning", *TEST_SPLITS):
                raise FieldError(f"shifts.{name}", "a split has this name. Rename it.")
            require_known(f"shifts.{name}.tasks", "task", shift.tasks, self.tasks)
            if shift.test_on:
                require_known(f"shifts.{name}.test_on", "task", [shift.test_on], self.tasks)
                if not shift.tasks and shift.test_on not in self.test_only:
                    message = f"is required, because {shift.test_on} is trained too."
                    raise FieldError(f"shifts.{name}.tasks", message)

    def _check_methods(self) -> None:
        for name, kind in METHOD_KINDS.items():
            if kind.baseline and not kind.on_request and name not in self.methods:
                raise FieldError(f"methods.{name}", "baselines stand in every table. Keep it.")
        joint = [name for name in self.methods if self.kind_of(name).trains_decoder]
        trained = [name for name, m in self.methods.items() if isinstance(m, TrainedSettings)]
        for name, method in self.methods.items():
            field = f"methods.{name}.starts_from"
            if isinstance(method, PluginMethodSettings | TentSettings):
                require_known(field, "trained method", [method.starts_from], trained)
            elif isinstance(method, AdaptationSettings):
                require_known(field, "jointly trained method", [method.starts_from], joint)
        for family, comparison in self.comparisons.items():
            names = (*comparison.methods, comparison.baseline)
            require_known(f"comparisons.{family}", "method", names, self.methods)
