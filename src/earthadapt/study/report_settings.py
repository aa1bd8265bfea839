"""What a study's report holds. The plan needs this to name the report's files beforehand."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from earthadapt.study.grid import Grid, Run, paired_runs
from earthadapt.study.locations import figure_file, ledger_file, macros_file, page_file, table_file
from earthadapt.study.registry import FULL_BUDGET, NO_ENCODER
from earthadapt.study.report_options import RANKED_METHOD, ReportOptions
from earthadapt.study.run_settings import AdaptationSettings, TrainedSettings, TttSettings
from earthadapt.study.schema import Bootstrap
from earthadapt.study.shifts import SHIFT_KINDS, Gap

FIGURE_SUFFIXES = (".pdf", ".png")


class Item(NamedTuple):
    """A figure or a table: what it shows, and of which method or task."""

    kind: str
    subjects: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "_".join((self.kind, *self.subjects))


class Ablation(NamedTuple):
    whole: str  # the same method with every modality
    without: str


@dataclass(frozen=True)
class ReportSettings:
    study: str
    description: str
    hold_out: str  # empty if there is none
    tasks: dict[str, str]  # with their descriptions
    credits: list[tuple[str, str]]
    # All that the study defines, so that an encoder keeps its colour in a slice of the grid.
    # One that is another on fewer modalities names that twin.
    encoders: dict[str, str | None]
    trained: list[str]
    starting_points: dict[str, str]
    ablations: dict[str, Ablation]
    step_choosers: list[str]
    runs: list[Run]
    missing: list[Run]
    example_runs: list[Run]
    summarised: list[str]  # tasks
    with_ledger: list[str]
    with_intervals: list[str]
    with_classes: list[str]
    bootstrap: Bootstrap
    options: ReportOptions
    has_tests: bool
    order: list[str]  # of encoders and tasks, which a key would miss in a mapping
    has_published_scores: bool
    gaps: list[Gap]
    shifts: dict[str, str]  # those that the study names, with their descriptions

    @classmethod
    def of(
        cls,
        grid: Grid,
        runs: list[Run],
        examples: list[Run],
        summarised: list[str],
        with_ledger: list[str],
    ) -> Self:
        study, present = grid.study, dict.fromkeys(runs)
        tasks = list(dict.fromkeys(run.task for run in runs))
        methods = {run.method: study.methods[run.method] for run in grid.runs}
        regions = (study.splits_of(task).hold_out for task in tasks)
        hold_out = next(filter(None, regions), "")
        shifts = {name: each for task in tasks for name, each in study.shifts_of(task).items()}
        used = [*tasks, *(each.test_on for each in shifts.values() if each.test_on)]
        layers = [pair for task in used for pair in study.source_of(task).modalities.items()]
        credited = {name: layer.credit for name, layer in layers}
        credited |= {task: study.tasks[task].credit for task in used}
        gaps = [gap for task in tasks for gap in study.gaps_of(task)]

        def of_type(wanted: type) -> list[str]:
            return [name for name, method in methods.items() if isinstance(method, wanted)]

        return cls(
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
                task
                for task in tasks
                if study.splits_of(task).folds and study.tasks[task].kind.endswith("regression")
            ],
            with_classes=[task for task in summarised if study.tasks[task].kind == "single_label"],
            order=[*study.encoders, *tasks],
            bootstrap=study.bootstrap,
            options=study.report,
            has_tests=any(
                paired_runs(present, task, method, comparison.baseline)
                for task, comparison in product(tasks, study.comparisons.values())
                for method in comparison.methods
            ),
            has_published_scores=bool(study.report.published_scores),
            gaps=sorted(gaps, key=lambda gap: SHIFT_KINDS.index(gap.shift)),
            shifts={
                name: f"{each.kind.capitalize()} shift. {each.description}".strip()
                for name, each in shifts.items()
            },
        )

    @property
    def figures(self) -> list[Item]:
        plain = {
            "random_vs_geographic": bool(self.hold_out or not self.shifts),
            "robustness": self._scores_shifts(self.runs),
            **self._about_shifts(),
            "gains": self.has_tests,
            "relative_gains": self.has_tests,
            "ranks": True,
            "cost": bool(self.adapted_pairs),
            "residuals": bool(self.adapted_pairs),
            "leave_one_out": bool(self.ablated_pairs),
            "published_scores": self.has_published_scores,
            "labels": bool(self.summarised),
            "missing_values": bool(self.summarised),
        }
        swept = [name for name in self.trained if len(self._distinct("budget", name)) > 1]
        only_baselines = not swept and len({run.budget for run in self.runs}) > 1
        return [
            Item("split_map"),
            *([Item("budgets")] if only_baselines else []),
            *(Item("budgets", (method,)) for method in swept),
            *(Item("gap", (method,)) for method in swept),
            *(Item("multimodal", (m,)) for m in swept or self.trained if self.twin_pairs(m)),
            *(Item(kind) for kind, wanted in plain.items() if wanted),
            *dict.fromkeys(Item("examples", (run.task,)) for run in self.example_runs),
        ]

    @property
    def tables(self) -> list[Item]:
        ranked = self._distinct("encoder", RANKED_METHOD, lambda run: run.budget == FULL_BUDGET)
        plain = {
            "scores": True,
            "tests": self.has_tests,
            **self._about_shifts(),
            "interquartile_means": len(self.tasks) > 1,
            "ranks": True,
            "adaptation_ranks": bool(self.adapted_pairs),
            "relative_gains": self.has_tests,
            "steps": any(run.method in self.step_choosers for run, _ in self.adapted_pairs),
            "reconstruction": bool(self.adapted_pairs),
            "encoder_ranking": len(ranked) > 1,
            "splits": bool(self.summarised),
            "modalities": bool(self.summarised),
            "overlap": bool(self.summarised),
            "intervals": bool(self.with_intervals),
            "ledger": bool(self.with_ledger),
        }
        return [
            *(Item(kind) for kind, wanted in plain.items() if wanted),
            *(Item("groups", (task,)) for task in self.summarised if self.options.group_by),
            *(Item("classes", (task,)) for task in self.with_classes),
            *(Item("budgets", (task,)) for task in self.tasks),
            *self._per_seed_tables(),
        ]

    @property
    def files(self) -> tuple[Path, ...]:
        figures = product(self.figures, FIGURE_SUFFIXES)
        return (
            page_file(self.study),
            macros_file(self.study),
            *(ledger_file(self.study, task) for task in self.with_ledger),
            *(figure_file(self.study, item.name, suffix) for item, suffix in figures),
            *(table_file(self.study, item.name) for item in self.tables),
        )

    @property
    def adapted_pairs(self) -> list[tuple[Run, Run]]:
        """Runs that adapt with every modality, each with the run that it starts from."""
        starts = {m: start for m, start in self.starting_points.items() if m not in self.ablations}
        return self._pairs(lambda run: run._replace(method=starts.get(run.method, "")))

    @property
    def ablated_pairs(self) -> list[tuple[Run, Run]]:
        wholes = {name: ablation.whole for name, ablation in self.ablations.items()}
        return self._pairs(lambda run: run._replace(method=wholes.get(run.method, "")))

    def twin_pairs(self, method: str) -> list[tuple[Run, Run]]:
        pairs = self._pairs(lambda run: run._replace(encoder=self.encoders.get(run.encoder) or ""))
        return [pair for pair in pairs if pair[0].method == method]

    def _about_shifts(self) -> dict[str, bool]:
        """Each is a figure and a table."""
        points = Counter(
            (gap.shift, run.method)
            for run in {run._replace(seed=0) for run in self.runs}
            for gap in self.gaps
            if (run.task, run.budget) == (gap.task, FULL_BUDGET) and run.encoder != NO_ENCODER
        )
        return {
            "shift_gaps": self._scores_shifts(self.runs),
            "effective_robustness": max(points.values(), default=0) >= 3,
            "recovery": self._scores_shifts(run for run, _ in self.adapted_pairs),
        }

    def _scores_shifts(self, runs: Iterable[Run]) -> bool:
        shifted = {gap.task for gap in self.gaps}
        return any(run.task in shifted and run.budget == FULL_BUDGET for run in runs)

    def _pairs(self, partner_of: Callable[[Run], Run]) -> list[tuple[Run, Run]]:
        present = set(self.runs)
        return [(run, partner) for run in self.runs if (partner := partner_of(run)) in present]

    def _distinct(
        self, field: str, method: str, wanted: Callable[[Run], bool] = lambda run: True
    ) -> set[object]:
        return {getattr(run, field) for run in self.runs if run.method == method and wanted(run)}

    def _per_seed_tables(self) -> Iterator[Item]:
        seeds: dict[tuple[str, str], set[int]] = {}
        for run in self.runs:
            if run.encoder != NO_ENCODER and run.method not in self.ablations:
                seeds.setdefault((run.method, run.task), set()).add(run.seed)
        return (Item("seeds", subjects) for subjects, found in seeds.items() if len(found) > 1)
