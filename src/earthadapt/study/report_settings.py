"""What a study's report holds. The plan needs this to name the report's files beforehand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from earthadapt.study.grid import Grid, Run, paired_runs
from earthadapt.study.locations import figure_file, page_file, table_file
from earthadapt.study.registry import METHOD_KINDS
from earthadapt.study.schema import Bootstrap

FIGURE_SUFFIXES = (".pdf", ".png")
MOST_EXAMPLE_ENCODERS = 3


@dataclass(frozen=True)
class ReportSettings:
    study: str
    description: str
    hold_out: str
    tasks: dict[str, str]  # with their descriptions
    credits: list[tuple[str, str]]
    # All that the study defines, so that an encoder keeps its colour in a slice of the grid.
    encoders: list[str]
    runs: list[Run]
    example_runs: list[Run]
    bootstrap: Bootstrap
    has_tests: bool

    @classmethod
    def of(cls, grid: Grid) -> Self:
        study, runs = grid.study, dict.fromkeys(grid.runs)
        hold_out = study.splits.hold_out
        layers = [pair for task in grid.tasks for pair in study.source_of(task).modalities.items()]
        credited = {name: layer.credit for name, layer in layers}
        credited |= {task: study.tasks[task].label.credit for task in grid.tasks}
        return cls(
            study=study.name,
            description=study.description,
            hold_out=hold_out.stem if isinstance(hold_out, Path) else hold_out,
            tasks={task: study.tasks[task].description for task in grid.tasks},
            credits=[(name, credit) for name, credit in credited.items() if credit],
            encoders=list(study.encoders),
            runs=grid.runs,
            example_runs=_example_runs(grid),
            bootstrap=study.bootstrap,
            has_tests=any(
                paired_runs(runs, grid.tasks[0], method, comparison.baseline)
                for comparison in study.comparisons.values()
                for method in comparison.methods
            ),
        )

    @property
    def figures(self) -> list[str]:
        return [
            "split_map",
            *(["budgets"] if len({run.budget for run in self.runs}) > 1 else []),
            "random_vs_geographic",
            *(["gains"] if self.has_tests else []),
            "ranks",
            *dict.fromkeys(f"examples_{run.task}" for run in self.example_runs),
        ]

    @property
    def tables(self) -> list[str]:
        return [
            "scores",
            *(["tests"] if self.has_tests else []),
            "ranks",
            *(f"budgets_{task}" for task in self.tasks),
        ]

    @property
    def files(self) -> tuple[Path, ...]:
        return (
            page_file(self.study),
            *(figure_file(self.study, n, end) for n in self.figures for end in FIGURE_SUFFIXES),
            *(table_file(self.study, name) for name in self.tables),
        )


def _example_runs(grid: Grid) -> list[Run]:
    """For each task and the first few encoders, one run that trains a modality decoder."""
    chosen: dict[tuple[str, str], Run] = {}
    by_falling_budget = sorted(grid.runs, key=lambda run: -run.budget)
    for run in filter(None, map(grid.starting_point, by_falling_budget)):
        has_decoder = METHOD_KINDS[grid.study.methods[run.method].kind].trains_decoder
        if has_decoder and run.encoder in grid.encoders[:MOST_EXAMPLE_ENCODERS]:
            chosen.setdefault((run.task, run.encoder), run)
    return list(chosen.values())
