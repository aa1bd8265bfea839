"""Every artifact of a study, from its downloads to its report."""

from collections import defaultdict
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.study.artifact import Artifact
from earthadapt.study.grid import Grid
from earthadapt.study.locations import (
    CONTINENT_OUTLINES,
    DATA,
    PAGE_TEMPLATE,
    SCRATCH,
    scores_file,
    tests_file,
)
from earthadapt.study.recipes import Recipes
from earthadapt.study.report_settings import ReportSettings


class Plan:
    """Keys are hashed on first use, so a job that wants one artifact pays for little else."""

    def __init__(self, grid: Grid) -> None:
        self.grid, study, recipes = grid, grid.study, Recipes(grid)
        self.records = {run: recipes.record(run) for run in grid.runs}
        results = {f"record {run.slot}": record for run, record in self.records.items()}
        results |= {f"splits {task}": recipes.splits(task) for task in grid.tasks}
        settings = ReportSettings.of(grid)
        examples = {f"examples {run.slot}": recipes.examples(run) for run in settings.example_runs}
        # All that the scores and figures are made from.
        self.report_inputs = [*results.values(), *examples.values()]

        stamps = SCRATCH / "stamps" / study.name
        self.scores = Artifact(
            stamps / "scores",
            ".stamp",
            "earthadapt.evaluation.scoring:write_scores",
            {
                "study": study.name,
                "runs": grid.runs,
                "comparisons": study.comparisons,
                "bootstrap": study.bootstrap,
            },
            results,
            exports=(scores_file(study.name), tests_file(study.name)),
        )
        self.report = Artifact(
            stamps / "report",
            ".stamp",
            "earthadapt.report.build:write_report",
            {"settings": settings},
            {
                **results,
                **examples,
                "scores": self.scores,
                "continents": CONTINENT_OUTLINES,
                "template": PAGE_TEMPLATE,
            },
            exports=settings.files,
        )
        self._by_folder: dict[Path, list[Artifact]] = defaultdict(list)
        for artifact in _with_all_upstream(self.report):
            self._by_folder[artifact.folder].append(artifact)

    @property
    def artifacts(self) -> list[Artifact]:
        unique = {each.path: each for group in self._by_folder.values() for each in group}
        return list(unique.values())

    @property
    def data_files(self) -> set[Path]:
        return {each.path for each in self.artifacts if each.path.is_relative_to(DATA)}

    def find(self, path: Path) -> Artifact:
        for artifact in self._by_folder.get(path.parent, []):
            if artifact.path == path:
                return artifact
        raise UserError(
            f"{path}: the study {self.grid.study.name} does not make this file. If its settings, "
            "inputs or code changed after the run began, start the run again."
        )


def _with_all_upstream(last: Artifact) -> list[Artifact]:
    found, waiting = {last: None}, [last]
    while waiting:
        new = [artifact for artifact in waiting.pop().upstream if artifact not in found]
        found |= dict.fromkeys(new)
        waiting += new
    return list(found)
