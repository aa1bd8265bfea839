"""The plan of a study: every artifact that it needs, from its downloads to its report.

`Plan` asks `Recipes` for the record of each run in the grid, and adds the scores and the report.
All other artifacts are reached through the inputs of these. The Snakefile asks the plan for each
rule's inputs, and a job plans again to `find` the artifact that it is to make.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import Any, Protocol

from earthadapt.evaluation.settings import FEW_SHOT_ROLE, Roles, Run, paired_runs
from earthadapt.keys import stages
from earthadapt.keys.artifact import (
    Artifact,
    missing_artifacts,
    unique_by_path,
    with_keys,
    with_upstream,
)
from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.methods.settings import (
    AdaptationSettings,
    MethodSettings,
    TrainedSettings,
    TttSettings,
)
from earthadapt.methods.sweep import method_of
from earthadapt.report.settings import Ablation, ReportSettings
from earthadapt.runtime import locations
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.settings import paths_in
from earthadapt.study.grid import Grid
from earthadapt.study.recipes import Recipes
from earthadapt.tiles.settings import SEVERAL_REGIONS
from earthadapt.tiles.shift_settings import SHIFT_KINDS

LARGE_DOWNLOAD_BYTES = 10**9


class StudyWithFile(Protocol):
    """A study with the file that it came from: a `Grid`, or its counterpart for agents."""

    @property
    def file(self) -> Path: ...

    @property
    def study(self) -> Any:
        """The study, which has a `name` and a `machine`."""


class BasePlan(ABC):
    """What the workflow and the storage ask of a plan, of encoders (`Plan`) or of agents."""

    grid: StudyWithFile
    report_inputs: list[Artifact]  # all that the scores and figures are made from

    @property
    @abstractmethod
    def scores(self) -> Artifact:
        """The sentinel of the tables of scores under results/."""

    @property
    @abstractmethod
    def report(self) -> Artifact:
        """The sentinel of the report's page, figures and tables."""

    @cached_property
    def _by_folder(self) -> dict[Path, list[Artifact]]:
        by_folder = defaultdict(list)
        for artifact in with_upstream(self.report_inputs):
            by_folder[artifact.folder].append(artifact)
        return by_folder

    @property
    def artifacts(self) -> list[Artifact]:
        """All artifacts but the sentinels of the scores and the report."""
        return unique_by_path(chain.from_iterable(self._by_folder.values()))

    @property
    def data_files(self) -> set[Path]:
        """The paths of the artifacts under data/, which DVC tracks."""
        return {artifact.path for artifact in self.artifacts if artifact.stage.is_tracked}

    @cached_property
    def named_paths(self) -> set[Path]:
        """The study's file, and each file or folder that it names, even if no run needs it."""
        return {self.grid.file, *paths_in(self.grid.study)}

    @property
    def downloads(self) -> list[Artifact]:
        """The downloads that are still needed to finish the study."""
        missing = missing_artifacts(self.report_inputs)
        return [artifact for artifact in missing if not artifact.stage.is_tracked]

    @property
    def evaluations(self) -> list[Artifact]:
        """The final artifact of each run."""
        return self.report_inputs

    @property
    def temporary_checkpoints(self) -> list[Artifact]:
        """The checkpoints that `machine.checkpoints` drops once they are scored."""
        return []

    @property
    def hosted(self) -> list[Artifact]:
        """The jobs that call a model over the network."""
        return []

    @property
    def weight_checks(self) -> list[Artifact]:
        """The jobs that test-load each file of weights that an unfinished run needs."""
        return []

    def checks_before(self, download: Artifact) -> list[Artifact]:
        """Return the weight checks that a download waits for, so that bad weights fail early."""
        size = (download.expected_bytes or 0) if download.stage is stages.DOWNLOAD else 0
        is_large = download.stage in (stages.DATA_SET, stages.SHARD) or size >= LARGE_DOWNLOAD_BYTES
        return self.weight_checks if is_large and download.path not in self._weight_files else []

    @cached_property
    def _weight_files(self) -> set[Path]:
        return {path for check in self.weight_checks for path in check.input_paths.values()}

    def pending_readers_of(self, checkpoint: Artifact) -> list[Artifact]:
        """Return what must still be made from a temporary checkpoint before it is dropped."""
        if checkpoint not in self.temporary_checkpoints:
            return []
        readers = (artifact for artifact in self.artifacts if checkpoint in artifact.upstream)
        return [reader for reader in readers if not reader.path.exists()]

    def find(self, path: Path) -> Artifact:
        """Return the artifact with this path. Only the keys of its own folder are hashed."""
        if path.suffix == stages.SENTINEL.suffix:
            candidates = [self.scores if path.parent == self.scores.folder else self.report]
        elif path.suffix == stages.LOADED.suffix:
            candidates = self.weight_checks
        else:
            candidates = self._by_folder.get(path.parent, [])
        for artifact in candidates:
            if artifact.path == path:
                return artifact
        raise UserError(
            f"{path}: the study {self.grid.study.name} does not make this file. If its settings, "
            "inputs or code changed after the run began, start the run again."
        )


class Plan(BasePlan):
    """The artifacts of a study of encoders and methods. `records` holds each run's record.

    With `finished_only`, the scores and the report use only the artifacts whose files exist. With
    `keys`, by slot, the artifacts take the keys that they had in an earlier run. `note` is put at
    the top of the report. Keys are hashed on first use, so planning is cheap.
    """

    grid: Grid

    def __init__(
        self, grid: Grid, finished_only: bool = False, keys: Mapping[str, str] = {}, note: str = ""
    ) -> None:
        self.grid = grid
        self.earlier_keys = keys
        self._note = note
        self.recipes = recipes = Recipes(grid)
        self.tiles = recipes.tiles
        rekey = with_keys(keys)
        self.records = {run: rekey(recipes.record(run, None)) for run in grid.runs}

        def is_usable(artifact: Artifact | None) -> bool:
            return artifact is None or not finished_only or rekey(artifact).path.exists()

        def usable(by_role: Mapping[str, Artifact | None]) -> dict[str, Artifact]:
            return {role: rekey(item) for role, item in by_role.items() if item and is_usable(item)}

        # The runs and tasks to report on.
        tasks = [task for task in grid.tasks if is_usable(recipes.splits(task))]
        tasks = [task for task in tasks if is_usable(recipes.shifts(task))]
        runs = [run for run in grid.runs if run.task in tasks and is_usable(self.records[run])]
        if not runs:
            raise UserError(f"{grid.file}: no run has finished. Run the study, or `dvc pull`.")
        self._runs = runs
        self._tasks = tasks = list(dict.fromkeys(run.task for run in runs))
        self._examples = examples = [run for run in grid.example_runs if run.task in tasks]

        # The inputs of both the scores and the report.
        self._results = {f"record {run.slot}": self.records[run] for run in runs}
        self._results |= usable({f"splits {task}": recipes.splits(task) for task in tasks})
        self._results |= usable({f"shifts {task}": recipes.shifts(task) for task in tasks})
        self._swept_runs = []
        for run in runs:
            if (validations := recipes.validations(run, None)) and all(
                map(is_usable, validations.values())
            ):
                self._results |= usable(validations)
                self._swept_runs.append(run)
        few_shot = {run: recipes.few_shot(run) for run in grid.few_shot_runs if run in runs}
        self._few_shot_runs = [run for run in few_shot if is_usable(few_shot[run])]
        self._results |= usable({f"{FEW_SHOT_ROLE} {run.slot}": few_shot[run] for run in few_shot})
        # Points name the regions, and the scores list a prediction for each of the user's own.
        own = [task for task in tasks if not grid.study.source_of(task).is_a_benchmark]
        with_points = []
        for task in tasks:
            ledger = recipes.ledger(task)
            is_needed = ledger and (task in own or _has_point_regions(grid, task))
            if is_needed and is_usable(ledger) and is_usable(points := recipes.points(task)):
                self._results |= usable({f"points {task}": points, f"ledger {task}": ledger})
                with_points.append(task)
        self._own_plots = [task for task in with_points if task in own]
        by_points = [task for task in with_points if _has_point_regions(grid, task)]
        self._with_regions = [t for t in tasks if t in by_points or grid.study.splits_of(t).in_turn]
        # Further inputs of the report.
        self._extras = usable({f"examples {run.slot}": recipes.examples(run) for run in examples})
        self._extras |= usable({f"summary {task}": recipes.summary(task) for task in tasks})
        self._extras |= usable({f"ledger {task}": recipes.ledger(task) for task in tasks})
        folds = [(task, fold) for task in tasks for fold in recipes.folds(task)]
        self._extras |= usable({f"fold {t} {n}": recipes.fold_splits(t, n) for t, n in folds})
        self.report_inputs = [*(self._results | self._extras).values()]

    def summary_of(self, task: str) -> Artifact | None:
        return self._extras.get(f"summary {task}")

    @cached_property
    def scores(self) -> Artifact:
        study, gaps = self.grid.study, self.report_settings.gaps
        files = [locations.scores_file(study.name), locations.tests_file(study.name)]
        files += [locations.claims_file(study.name), *locations.dvc_files(study.name)]
        files += [locations.validation_file(study.name)] if self._swept_runs else []
        files += locations.few_shot_files(study.name) if self._few_shot_runs else []
        files += [locations.predictions_file(study.name)] if self._own_plots else []
        files += [locations.regions_file(study.name)] if self._with_regions else []
        files += [locations.robustness_file(study.name)] if gaps else []
        return Artifact(
            stages.SENTINEL,
            f"{study.name}/scores",
            "earthadapt.evaluation.scoring:write_scores",
            settings={
                "study": study.name,
                "runs": self._runs,
                "comparisons": study.comparisons,
                "bootstrap": study.bootstrap,
                "gaps": gaps,
                "roles": claim_roles(self.grid),
                "own_tasks": {t: study.source_of(t).label_bounds for t in self._own_plots},
                "development": study.report.development,
            },
            inputs=self._results,
            exports=tuple(files),
        )

    @cached_property
    def report(self) -> Artifact:
        from earthadapt.report.build import report_paths  # slow, and other jobs do without

        files = {"continents": locations.CONTINENT_OUTLINES, "template": locations.PAGE_TEMPLATE}
        if published_scores := self.grid.study.report.published_scores:
            files["published scores"] = published_scores
        files |= {f"map {task}": preview for task, preview in self._previews.items()}
        return Artifact(
            stages.SENTINEL,
            f"{self.grid.study.name}/report",
            "earthadapt.report.build:write_report",
            settings={"settings": self.report_settings},
            inputs={**self._results, **self._extras, "scores": self.scores, **files},
            exports=report_paths(self.report_settings),
        )

    @cached_property
    def _previews(self) -> dict[str, Path]:
        """By task of the user's own, the preview of the latest map that one of its runs made."""
        runs = (run for run in self._runs if run.task in self._own_plots)
        files = {locations.preview_file(self.records[run].key): run.task for run in runs}
        latest_last = sorted(filter(Path.exists, files), key=lambda file: file.stat().st_mtime)
        return {files[file]: file for file in latest_last}

    @property
    def evaluations(self) -> list[Artifact]:
        return list(self.records.values())

    @cached_property
    def jobs_of_runs(self) -> dict[Artifact, Run]:
        """Every job that trains or evaluates, with its run. That of a candidate is its method's."""
        jobs = {}
        for artifact in with_upstream(self.evaluations):
            if artifact.stage in (stages.CHECKPOINT, stages.RECORD) and artifact.settings:
                run = Run.from_slot(artifact.name)
                jobs[artifact] = run._replace(method=method_of(run.method))
        return jobs

    @cached_property
    def weight_checks(self) -> list[Artifact]:
        missing = missing_artifacts(self.evaluations)
        runs = (self.jobs_of_runs[artifact] for artifact in missing if "weights" in artifact.inputs)
        task_of = {run.encoder: run.task for run in runs}
        by_file: dict[Path, Artifact] = {}
        for encoder in self.grid.encoders:
            if encoder in task_of:
                check = self.recipes.weight_check(encoder, task_of[encoder])
                by_file.setdefault(check.input_paths["weights"], check)
        return list(by_file.values())

    @property
    def temporary_checkpoints(self) -> list[Artifact]:
        return [
            artifact
            for artifact in with_upstream(self.evaluations)
            if artifact.stage is stages.CHECKPOINT
            and self.grid.drops_checkpoints_of(Run.from_slot(artifact.name).method)
        ]

    @cached_property
    def report_settings(self) -> ReportSettings:
        """All that the report is told of the study. It is part of the report's key."""
        study = self.grid.study
        tasks, runs = self._tasks, self._runs
        reported = dict.fromkeys(runs)
        methods = {run.method: study.methods[run.method] for run in self.grid.runs}
        sources = {task: study.source_of(task) for task in study.with_test_tasks(tasks)}
        kinds = {task: sources[task].task_kind for task in tasks}
        summarised = [task for task in tasks if f"summary {task}" in self._extras]
        own_tasks = [task for task in summarised if not sources[task].is_a_benchmark]
        one_class = [task for task in summarised if kinds[task].has_one_class]
        with_folds = [task for task in tasks if study.splits_of(task).folds]
        hold_outs = {study.splits_of(task).hold_out_name for task in tasks} - {""}
        shifts = {name: shift for task in tasks for name, shift in study.shifts_of(task).items()}
        gaps = [gap for task in tasks for gap in study.gaps_of(task)]
        layers = [pair for source in sources.values() for pair in source.modalities.items()]
        credits = {name: layer.credit for name, layer in layers}
        credits |= {task: study.tasks[task].credit for task in sources}
        # A built-in method's readable name would be untrue of another kind under its identifier.
        redefined = {n: n for n in methods if n in METHOD_KINDS and methods[n].kind != n}
        noted = f"{self._note} {study.description}".strip()

        def of_type(settings_class: type) -> dict[str, Any]:
            return {name: m for name, m in methods.items() if isinstance(m, settings_class)}

        adapting, ttt_methods = of_type(AdaptationSettings), of_type(TttSettings)
        return ReportSettings(
            study=study.name,
            description=noted if self._note else study.description,
            hold_out=SEVERAL_REGIONS if len(hold_outs) > 1 else next(iter(hold_outs), ""),
            with_regions=self._with_regions,
            has_every_task=len(tasks) == len(study.tasks),
            left_out=self.grid.left_out,
            tasks={task: study.tasks[task].description for task in tasks},
            credits=[(name, credit) for name, credit in credits.items() if credit],
            encoders={name: encoder.twin_of for name, encoder in study.encoders.items()},
            kinds={name: method.kind for name, method in methods.items()},
            changes={name: _changed_settings(method) for name, method in methods.items()},
            trained=list(of_type(TrainedSettings)),
            starting_points={name: method.starts_from for name, method in adapting.items()},
            ablations={
                name: Ablation(unablated, ", ".join(method.without))
                for name, method in ttt_methods.items()
                if (unablated := study.unablated_method(name))
            },
            step_choosers=list(ttt_methods),
            sweeps={
                run.method: {n: c.values for n, c in study.candidates[run.method].items()}
                for run in self._swept_runs
            },
            runs=runs,
            few_shot_runs=self._few_shot_runs,
            missing=[run for run in self.grid.runs if run not in reported],
            example_runs=[run for run in self._examples if f"examples {run.slot}" in self._extras],
            summarised=summarised,
            with_ledger=[task for task in tasks if f"ledger {task}" in self._extras],
            with_intervals=[task for task in with_folds if kinds[task].is_regression],
            bounds={task: sources[task].label_bounds for task in tasks},
            with_classes=[task for task in one_class if not kinds[task].per_pixel],
            order=[*study.encoders, *tasks],
            bootstrap=study.bootstrap,
            options=study.report.model_copy(update={"names": redefined | study.report.names}),
            has_tests=any(
                paired_runs(reported, task, method, comparison.baseline)
                for task, comparison in product(tasks, study.comparisons.values())
                for method in comparison.methods
            ),
            has_published_scores=bool(study.report.published_scores),
            published_tiles={task: sources[task].published_tile_count() for task in tasks},
            gaps=sorted(gaps, key=lambda gap: SHIFT_KINDS.index(gap.shift)),
            shifts={
                name: f"{shift.kind.capitalize()} shift. {shift.description}".strip()
                for name, shift in shifts.items()
            },
            own_tasks=own_tasks,
            mapped=[task for task in own_tasks if task in self._previews],
            unplaced=[task for task in tasks if not sources[task].has_positions()],
            with_folds=with_folds,
            with_whole_validation=list(filter(study.has_whole_validation, tasks)),
        )


def _has_point_regions(grid: Grid, task: str) -> bool:
    plots = grid.study.source_of(task).points_file
    return bool(plots and plots.regions)


def _changed_settings(method: MethodSettings) -> str:
    """Return the settings that differ from their defaults, but for a plug-in's free options."""
    hidden: dict[str, Any] = {"kind": True, "options": True, "objective": {"options"}}
    changed = method.model_dump(mode="json", exclude_defaults=True, exclude=hidden)
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in changed.items()}
    texts |= dict.fromkeys(method.sweep, "chosen on validation")
    return ", ".join(f"{key}: {text}" for key, text in texts.items())


def claim_roles(grid: Grid) -> Roles:
    """Return which of the grid's encoders and methods the paper's claims are about."""
    methods = {name: grid.study.methods[name] for name in grid.methods}
    groups = {name: grid.study.encoders[name].pretraining_group for name in grid.encoders}
    ttt_methods = {
        name: method
        for name, method in methods.items()
        if isinstance(method, TttSettings)
        and method.kind in ("ttt", "ttt_geo")
        and not method.without
    }
    return Roles(
        pretraining={name: group for name, group in groups.items() if group},
        fine_tuning=next((name for name, method in methods.items() if method.kind == "ft"), ""),
        trained=[name for name, method in methods.items() if isinstance(method, TrainedSettings)],
        adapting={name: method.starts_from for name, method in ttt_methods.items()},
        # Each `ttt_geo`, with the `ttt` that differs from it in nothing else.
        geographic={
            name: other_name
            for (name, method), (other_name, other) in product(ttt_methods.items(), repeat=2)
            if method.kind == "ttt_geo"
            and method.starts_from == other.starts_from
            and method.model_dump() | {"kind": "ttt"} == other.model_dump()
        },
    )
