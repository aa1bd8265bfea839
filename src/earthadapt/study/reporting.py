"""What the report is told of a study."""

from itertools import product
from pathlib import Path

from earthadapt.evaluation.runs import Run, paired_runs
from earthadapt.evaluation.settings import Roles
from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.methods.settings import (
    AdaptationSettings,
    ForestSettings,
    TrainedSettings,
    TttSettings,
)
from earthadapt.report.settings import Ablation, ReportSettings
from earthadapt.study.grid import Grid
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
