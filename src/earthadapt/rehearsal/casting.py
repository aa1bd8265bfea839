"""Which runs are tried, and which of them stands for each run of the study."""

from collections.abc import Hashable

from earthadapt.evaluation.runs import Run
from earthadapt.methods.settings import AdaptationSettings, TrainedSettings
from earthadapt.study.grid import Grid


def stand_ins(grid: Grid) -> dict[Run, Run]:
    """Return, for each run, the one that is tried in its place.

    Every encoder and kind of method is tried once on each source. Every further task is tried with
    the first encoder alone.
    """
    on_the_source: dict[Hashable, Run] = {}
    on_the_task: dict[Hashable, Run] = {}
    chosen = {}
    for run in sorted(grid.runs, key=lambda run: -run.budget):
        kind = _kind_of(grid, run)
        own = on_the_task.setdefault((run.task, kind), run)
        source = grid.study.tasks[run.task].source
        shared = on_the_source.setdefault((source, run.encoder, kind), run)
        chosen[run] = own if own.encoder == run.encoder else shared
    return chosen


def _kind_of(grid: Grid, run: Run) -> Hashable:
    """Return what sets a method's cost, apart from the encoder and the tiles."""
    method = grid.study.methods[run.method]
    if isinstance(method, TrainedSettings):
        changes = method.training, grid.study.tasks[run.task].training, method.training_options
        return method.kind, repr(changes)
    start = method.starts_from if isinstance(method, AdaptationSettings) else ""
    return start, method.model_dump_json(exclude={"without", "min_steps", "max_steps"})
