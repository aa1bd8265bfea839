"""Every artifact of a study, from its downloads to its report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from earthadapt.runtime.errors import UserError
from earthadapt.study.artifact import Artifact, with_keys
from earthadapt.study.grid import Grid
from earthadapt.study.locations import (
    CONTINENT_OUTLINES,
    DATA,
    DOWNLOADS,
    PAGE_TEMPLATE,
    SCRATCH,
    robustness_file,
    scores_file,
    tests_file,
)
from earthadapt.study.recipes import Recipes
from earthadapt.study.report_settings import ReportSettings


class Named(Protocol):
    @property
    def file(self) -> Path: ...

    @property
    def study(self) -> Any:
        """It has a `name` and a `machine`."""


class BasePlan:
    """What the workflow and the storage ask of any study's plan."""

    grid: Named
    scores: Artifact
    report: Artifact
    report_inputs: list[Artifact]  # all that the scores and figures are made from

    @cached_property
    def _by_folder(self) -> dict[Path, list[Artifact]]:
        found = defaultdict(list)
        for artifact in _with_upstream([self.report], lambda _: True):
            found[artifact.folder].append(artifact)
        return found

    @property
    def artifacts(self) -> list[Artifact]:
        return _once_each(each for group in self._by_folder.values() for each in group)

    @property
    def data_files(self) -> set[Path]:
        return {each.path for each in self.artifacts if each.path.is_relative_to(DATA)}

    @property
    def downloads(self) -> list[Artifact]:
        """Those that it takes to finish the study."""
        return [each for each in to_make(self.report_inputs) if each.path.is_relative_to(DOWNLOADS)]

    @property
    def evaluations(self) -> list[Artifact]:
        return self.report_inputs

    @property
    def passing_checkpoints(self) -> list[Artifact]:
        return []

    def last_readers_of(self, artifact: Artifact) -> list[Artifact]:
        """For a checkpoint that the study drops, return what is still to be made from it."""
        if artifact not in self.passing_checkpoints:
            return []
        return [
            each for each in self.artifacts if artifact in each.upstream and not each.path.exists()
        ]

    def find(self, path: Path) -> Artifact:
        for artifact in self._by_folder.get(path.parent, []):
            if artifact.path == path:
                return artifact
        raise UserError(
            f"{path}: the study {self.grid.study.name} does not make this file. If its settings, "
            "inputs or code changed after the run began, start the run again."
        )


class Plan(BasePlan):
    """Keys are hashed on first use, so a job that wants one artifact pays for little else.

    With `finished_only`, the scores and the report are planned from the files that exist. With
    `keys`, it is the plan of an earlier run, whose artifacts had those keys. A `note` opens the
    report.
    """

    grid: Grid

    def __init__(
        self, grid: Grid, finished_only: bool = False, keys: Mapping[str, str] = {}, note: str = ""
    ) -> None:
        self.grid, study, recipes = grid, grid.study, Recipes(grid)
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
        settings = ReportSettings.of(
            grid,
            runs,
            [
                run
                for run in grid.example_runs
                if run.task in tasks and usable(recipes.examples(run))
            ],
            [task for task in tasks if usable(recipes.summary(task))],
            list(ledgers),
        )
        if note:
            settings = replace(settings, description=f"{note} {settings.description}".strip())
        results = {f"record {run.slot}": recipes.record(run, None) for run in runs}
        results |= {f"splits {task}": recipes.splits(task) for task in tasks}
        results |= {f"shifts {task}": each for task in tasks if (each := recipes.shifts(task))}
        extras = {f"examples {run.slot}": recipes.examples(run) for run in settings.example_runs}
        extras |= {f"summary {task}": recipes.summary(task) for task in settings.summarised}
        extras |= {f"ledger {task}": ledger for task, ledger in ledgers.items()}
        results, extras = ({role: keyed(each[role]) for role in each} for each in (results, extras))
        self.ledgers = list(map(keyed, ledgers.values()))
        self.report_inputs = [*results.values(), *extras.values()]

        stamps = SCRATCH / "stamps" / study.name
        self.scores = Artifact(
            stamps / "scores",
            ".stamp",
            "earthadapt.evaluation.scoring:write_scores",
            {
                "study": study.name,
                "runs": runs,
                "comparisons": study.comparisons,
                "bootstrap": study.bootstrap,
                "gaps": settings.gaps,
            },
            results,
            exports=(
                scores_file(study.name),
                tests_file(study.name),
                *[robustness_file(study.name)] * bool(settings.gaps),
            ),
        )
        published = study.report.published_scores
        self.report = Artifact(
            stamps / "report",
            ".stamp",
            "earthadapt.report.build:write_report",
            {"settings": settings},
            {
                **results,
                **extras,
                **({"published scores": published} if published else {}),
                "scores": self.scores,
                "continents": CONTINENT_OUTLINES,
                "template": PAGE_TEMPLATE,
            },
            exports=settings.files,
        )

    @property
    def evaluations(self) -> list[Artifact]:
        return list(self.records.values())

    @property
    def passing_checkpoints(self) -> list[Artifact]:
        """Those that `machine.checkpoints` drops once they are scored."""
        return [
            checkpoint
            for run, whole in self.records.items()
            if self.grid.drops_checkpoints_of(run.method)
            for record in (whole, *(each for each in whole.upstream if each.folder == whole.folder))
            if isinstance(checkpoint := record.inputs["checkpoint"], Artifact)
        ]


def to_make(wanted: Iterable[Artifact]) -> list[Artifact]:
    """What is missing of `wanted`, and of all that it takes to make that."""
    return _once_each(_with_upstream(wanted, lambda artifact: not artifact.path.exists()))


def _with_upstream(last: Iterable[Artifact], follow: Callable[[Artifact], bool]) -> list[Artifact]:
    found = dict.fromkeys(filter(follow, last))
    waiting = list(found)
    while waiting:
        new = [each for each in waiting.pop().upstream if each not in found and follow(each)]
        found |= dict.fromkeys(new)
        waiting += new
    return list(found)


def _once_each(artifacts: Iterable[Artifact]) -> list[Artifact]:
    return list({artifact.path: artifact for artifact in artifacts}.values())
