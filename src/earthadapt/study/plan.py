"""What the report is told of a study.

Every artifact of a study, from its downloads to its report.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from earthadapt.evaluation.settings import Roles, Run, paired_runs
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, to_make, unique_by_path, with_keys, with_upstream
from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.methods.settings import (
    AdaptationSettings,
    ForestSettings,
    TrainedSettings,
    TttSettings,
)
from earthadapt.report.settings import Ablation, ReportSettings
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import (
    CONTINENT_OUTLINES,
    PAGE_TEMPLATE,
    claims_file,
    predictions_file,
    robustness_file,
    scores_file,
    tests_file,
)
from earthadapt.runtime.settings import paths_in
from earthadapt.study.grid import Grid
from earthadapt.study.recipes import Recipes
from earthadapt.tiles.shift_settings import SHIFT_KINDS


def report_settings(
    grid: Grid,
    runs: list[Run],
    examples: list[Run],
    summarised: list[str],
    with_ledger: list[str],
) -> ReportSettings:
    study, present = grid.study, dict.fromkeys(runs)
    tasks = list(dict.fromkeys(run.task for run in runs))
    methods = {run.method: study.methods[run.method] for run in grid.runs}
    regions = (study.splits_of(task).hold_out for task in tasks)
    hold_out = next(filter(None, regions), "")
    shifts = {name: each for task in tasks for name, each in study.shifts_of(task).items()}
    used = study.with_their_test_sets(tasks)
    layers = [pair for task in used for pair in study.source_of(task).modalities.items()]
    credited = {name: layer.credit for name, layer in layers}
    credited |= {task: study.tasks[task].credit for task in used}
    kinds = {task: study.source_of(task).task_kind for task in tasks}
    gaps = [gap for task in tasks for gap in study.gaps_of(task)]

    own_tasks = [task for task in summarised if not study.source_of(task).is_a_benchmark]
    shuffling: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: -run.budget):
        is_validated = run.task in own_tasks and study.splits_of(run.task).folds
        if is_validated and isinstance(methods[run.method], ForestSettings):
            shuffling.setdefault(run.task, run)

    # A built-in method's readable name would be untrue of another kind under its identifier.
    redefined = {n: n for n, method in methods.items() if n in METHOD_KINDS and method.kind != n}

    def of_type(wanted: type) -> list[str]:
        return [name for name, method in methods.items() if isinstance(method, wanted)]

    return ReportSettings(
        study=study.name,
        description=study.description,
        hold_out=hold_out.stem if isinstance(hold_out, Path) else hold_out,
        tasks={task: study.tasks[task].description for task in tasks},
        credits=[(name, credit) for name, credit in credited.items() if credit],
        encoders={name: each.twin_of for name, each in study.encoders.items()},
        trained=of_type(TrainedSettings),
        starting_points={
            name: method.starts_from
            for name, method in methods.items()
            if isinstance(method, AdaptationSettings)
        },
        ablations={
            name: Ablation(whole, ", ".join(method.without))
            for name, method in methods.items()
            if isinstance(method, TttSettings) and (whole := study.with_every_modality(name))
        },
        step_choosers=of_type(TttSettings),
        runs=runs,
        missing=[run for run in grid.runs if run not in present],
        example_runs=examples,
        summarised=summarised,
        with_ledger=with_ledger,
        with_intervals=[
            task for task in tasks if study.splits_of(task).folds and kinds[task].is_regression
        ],
        bounds={task: study.source_of(task).label_bounds for task in tasks},
        with_classes=[
            task for task in summarised if kinds[task].has_one_class and not kinds[task].per_pixel
        ],
        order=[*study.encoders, *tasks],
        bootstrap=study.bootstrap,
        options=study.report.model_copy(update={"names": redefined | study.report.names}),
        has_tests=any(
            paired_runs(present, task, method, comparison.baseline)
            for task, comparison in product(tasks, study.comparisons.values())
            for method in comparison.methods
        ),
        has_published_scores=bool(study.report.published_scores),
        published_tiles={task: study.source_of(task).tiles_in_the_paper() for task in tasks},
        gaps=sorted(gaps, key=lambda gap: SHIFT_KINDS.index(gap.shift)),
        shifts={
            name: f"{each.kind.capitalize()} shift. {each.description}".strip()
            for name, each in shifts.items()
        },
        own_tasks=own_tasks,
        unplaced=[task for task in tasks if not study.source_of(task).has_positions()],
        shuffling_runs=list(shuffling.values()),
    )


def roles_in_claims(grid: Grid) -> Roles:
    study, methods = grid.study, {name: grid.study.methods[name] for name in grid.methods}
    groups = {name: study.encoders[name].pretraining_group for name in grid.encoders}
    papers = {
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
        adapting={name: method.starts_from for name, method in papers.items()},
        geographic={
            name: other_name
            for (name, method), (other_name, other) in product(papers.items(), repeat=2)
            if method.kind == "ttt_geo"
            and method.starts_from == other.starts_from
            and method.model_dump() | {"kind": "ttt"} == other.model_dump()
        },
    )


LARGE_DOWNLOAD = 10**9  # bytes


class Named(Protocol):
    @property
    def file(self) -> Path: ...

    @property
    def study(self) -> Any:
        """The study, which has a `name` and a `machine`."""


class BasePlan(ABC):
    """What the workflow and the storage ask of any study's plan."""

    grid: Named
    report_inputs: list[Artifact]  # all that the scores and figures are made from

    @property
    @abstractmethod
    def scores(self) -> Artifact: ...

    @property
    @abstractmethod
    def report(self) -> Artifact: ...

    @cached_property
    def _by_folder(self) -> dict[Path, list[Artifact]]:
        found = defaultdict(list)
        for artifact in with_upstream(self.report_inputs):
            found[artifact.folder].append(artifact)
        return found

    @property
    def artifacts(self) -> list[Artifact]:
        """All artifacts but the stamps of the scores and the report."""
        return unique_by_path(each for group in self._by_folder.values() for each in group)

    @property
    def data_files(self) -> set[Path]:
        return {each.path for each in self.artifacts if each.stage.is_tracked}

    @cached_property
    def named_paths(self) -> set[Path]:
        """The study's file, and each file or folder that it names, even if no run needs it."""
        return {self.grid.file, *paths_in(self.grid.study)}

    @property
    def downloads(self) -> list[Artifact]:
        """The downloads that it takes to finish the study."""
        return [each for each in to_make(self.report_inputs) if not each.stage.is_tracked]

    @property
    def evaluations(self) -> list[Artifact]:
        return self.report_inputs

    @property
    def temporary_checkpoints(self) -> list[Artifact]:
        return []

    @property
    def hosted(self) -> list[Artifact]:
        """The jobs that call a model over the network."""
        return []

    @property
    def weight_checks(self) -> list[Artifact]:
        """The jobs that load, once each, the files of weights that missing runs need."""
        return []

    def checks_before(self, download: Artifact) -> list[Artifact]:
        """Return the checks of weights, if this download is large enough to wait for them."""
        is_large = download.stage in (stages.DATA_SET, stages.SHARD) or (
            download.stage is stages.DOWNLOAD and (download.expected_bytes or 0) >= LARGE_DOWNLOAD
        )
        if not is_large or download.path in self._weight_files:
            return []
        return self.weight_checks

    @cached_property
    def _weight_files(self) -> set[Path]:
        return {path for check in self.weight_checks for path in check.input_paths.values()}

    def last_readers_of(self, artifact: Artifact) -> list[Artifact]:
        """For a checkpoint that the study drops, return what is still to be made from it."""
        if artifact not in self.temporary_checkpoints:
            return []
        return [
            each for each in self.artifacts if artifact in each.upstream and not each.path.exists()
        ]

    def find(self, path: Path) -> Artifact:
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
    """A study's artifacts. Keys are hashed on first use, so a job pays for little but its own.

    With `finished_only`, the scores and the report are planned from the files that exist. With
    `keys`, it is the plan of an earlier run, whose artifacts had those keys. A `note` opens the
    report.
    """

    grid: Grid

    def __init__(
        self, grid: Grid, finished_only: bool = False, keys: Mapping[str, str] = {}, note: str = ""
    ) -> None:
        self.grid, recipes = grid, Recipes(grid)
        self.earlier_keys, keyed = keys, with_keys(keys)

        def usable(artifact: Artifact) -> bool:
            return not finished_only or keyed(artifact).path.exists()

        self.records = {run: keyed(recipes.record(run, None)) for run in grid.runs}
        tasks = [
            task
            for task in grid.tasks
            if all(map(usable, filter(None, [recipes.splits(task), recipes.shifts(task)])))
        ]
        runs = [run for run in grid.runs if run.task in tasks and usable(recipes.record(run, None))]
        if not runs:
            raise UserError(f"{grid.file}: no run has finished. Run the study, or `dvc pull`.")
        tasks = list(dict.fromkeys(run.task for run in runs))
        ledgers = {task: each for task in tasks if (each := recipes.ledger(task)) and usable(each)}
        examples = [r for r in grid.example_runs if r.task in tasks and usable(recipes.examples(r))]
        summarised = [task for task in tasks if usable(recipes.summary(task))]
        self._note, self._reported = note, (runs, examples, summarised, list(ledgers))
        results = {f"record {run.slot}": recipes.record(run, None) for run in runs}
        results |= {f"splits {task}": recipes.splits(task) for task in tasks}
        results |= {f"shifts {task}": each for task in tasks if (each := recipes.shifts(task))}
        extras = {f"examples {run.slot}": recipes.examples(run) for run in examples}
        extras |= {f"summary {task}": recipes.summary(task) for task in summarised}
        extras |= {f"ledger {task}": ledger for task, ledger in ledgers.items()}
        self._results = {role: keyed(artifact) for role, artifact in results.items()}
        self._extras = {role: keyed(artifact) for role, artifact in extras.items()}
        self._own_plots = {
            f"{role} {task}": keyed(artifact)
            for task, ledger in ledgers.items()
            if not grid.study.source_of(task).is_a_benchmark and usable(recipes.points(task))
            for role, artifact in (("points", recipes.points(task)), ("ledger", ledger))
        }
        self.report_inputs = [*(self._results | self._extras | self._own_plots).values()]
        self.recipes, self.tiles = recipes, recipes.tiles

    @cached_property
    def report_settings(self) -> ReportSettings:
        settings = report_settings(self.grid, *self._reported)
        if self._note:
            return replace(settings, description=f"{self._note} {settings.description}".strip())
        return settings

    @cached_property
    def scores(self) -> Artifact:
        study, gaps = self.grid.study, self.report_settings.gaps
        files = [scores_file(study.name), tests_file(study.name), claims_file(study.name)]
        files += [predictions_file(study.name)] if self._own_plots else []
        files += [robustness_file(study.name)] if gaps else []
        return Artifact(
            stages.SENTINEL,
            f"{study.name}/scores",
            "earthadapt.evaluation.scoring:write_scores",
            {
                "study": study.name,
                "runs": self.report_settings.runs,
                "comparisons": study.comparisons,
                "bootstrap": study.bootstrap,
                "gaps": gaps,
                "roles": roles_in_claims(self.grid),
            },
            self._results | self._own_plots,
            exports=tuple(files),
        )

    @cached_property
    def report(self) -> Artifact:
        from earthadapt.report.build import files_of_report  # slow, and other jobs do without

        published = self.grid.study.report.published_scores
        return Artifact(
            stages.SENTINEL,
            f"{self.grid.study.name}/report",
            "earthadapt.report.build:write_report",
            {"settings": self.report_settings},
            {
                **self._results,
                **self._extras,
                **({"published scores": published} if published else {}),
                "scores": self.scores,
                "continents": CONTINENT_OUTLINES,
                "template": PAGE_TEMPLATE,
            },
            exports=files_of_report(self.report_settings),
        )

    @property
    def evaluations(self) -> list[Artifact]:
        return list(self.records.values())

    @cached_property
    def jobs_of_runs(self) -> dict[Artifact, Run]:
        """Every checkpoint and record, those of folds too, with the run that it belongs to."""
        jobs = {}
        for run, whole in self.records.items():
            for record in (
                whole,
                *(each for each in whole.upstream if each.stage is stages.RECORD),
            ):
                jobs[record] = run
                if isinstance(checkpoint := record.inputs.get("checkpoint"), Artifact):
                    jobs[checkpoint] = self.grid.starting_point(run) or run
        return jobs

    @cached_property
    def weight_checks(self) -> list[Artifact]:
        loading = (each for each in to_make(self.evaluations) if "weights" in each.inputs)
        task_of = {run.encoder: run.task for run in map(self.jobs_of_runs.__getitem__, loading)}
        by_file: dict[Path, Artifact] = {}
        for encoder in self.grid.encoders:
            if encoder in task_of:
                check = self.recipes.weight_check(encoder, task_of[encoder])
                by_file.setdefault(check.input_paths["weights"], check)
        return list(by_file.values())

    @property
    def temporary_checkpoints(self) -> list[Artifact]:
        """The checkpoints that `machine.checkpoints` drops once they are scored."""
        return [
            artifact
            for artifact, run in self.jobs_of_runs.items()
            if artifact.stage is stages.CHECKPOINT and self.grid.drops_checkpoints_of(run.method)
        ]
