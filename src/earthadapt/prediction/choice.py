"""Which of a study's runs predicts."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

import numpy as np

from earthadapt.evaluation.metrics import main_metric, metrics_of, score
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.runs import NO_ENCODER, Run
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.storage.damage import require_whole
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.task_kinds import TASK_KINDS

BASELINE = "mean"


def choose_run(plan: Plan, say: Callable[[str], None], **wanted: str | int | None) -> Run:
    """Choose among the runs with the `wanted` fields by cross-validation, and never by a test."""
    if not wanted.get("task") and len(plan.grid.tasks) > 1:
        raise UserError(f"the study has several tasks. Give --task: {', '.join(plan.grid.tasks)}.")
    task = wanted.get("task") or plan.grid.tasks[0]
    runs = every = _narrowed(plan.records, task=task)
    runs = _narrowed(runs, **wanted)
    runs = [run for run in runs if run.budget == max(each.budget for each in runs)]
    validated = bool(plan.grid.study.splits_of(runs[0].task).folds)
    if not validated:
        if len({(run.method, run.encoder) for run in runs}) > 1:
            raise UserError(
                f"{task} has no cross-validation to choose by. Give --method and, if it has "
                "several, --encoder; or set splits.folds and run the study again."
            )
        return runs[0]
    finished = [run for run in runs if plan.records[run].path.exists()]
    if not finished:
        raise UserError(f"{plan.grid.file}: these runs have not finished. Run the study first.")
    if len(finished) < len(runs):
        say(f"warning: {len(runs) - len(finished)} runs have not finished, and do not compete.")
    baselines = [run for run in every if (run.method, run.budget) == (BASELINE, runs[0].budget)]
    metric, scores = _scores(plan, dict.fromkeys([*finished, *baselines]))
    # On a tie, the simpler method comes first.
    best = max(finished, key=lambda run: scores[run.method, run.encoder])
    ours, floor = scores[best.method, best.encoder], scores.get((BASELINE, NO_ENCODER))
    splits = plan.records[best].input_paths["splits"]
    require_whole(splits)
    validation = Splits.read(splits).validation_in_words
    say(f"using {describe(best)}: {metric} {ours:.3f} in {validation}")
    if floor is not None and not ours > floor:
        subject = "this run does not beat" if wanted.get("method") else "no method beats"
        say(
            f"warning: {subject} `{BASELINE}` ({floor:.3f}) in {validation}, so these "
            "predictions say nothing about differences between places. See the report; --method "
            "chooses another."
        )
    elif not ours > (constant := _best_constant(Record.read(plan.records[best].path))):
        say(
            f"warning: this beats `{BASELINE}` only because the folds differ. One value for every "
            f"plot scores {constant:.3f}, so do not rely on the differences between places."
        )
    return best


def describe(run: Run) -> str:
    encoder = "" if run.encoder == NO_ENCODER else f" on {run.encoder}"
    return f"{run.method}{encoder}, seed {run.seed}"


def _narrowed(runs: Iterable[Run], **wanted: str | int | None) -> list[Run]:
    left = list(runs)
    for field, value in wanted.items():
        known = dict.fromkeys(getattr(run, field) for run in left)
        if value is not None and value not in known:
            raise UserError(f"--{field}: {unknown_name(field, value, map(str, known))}")
        left = [run for run in left if value in (None, getattr(run, field))]
    return left


def _best_constant(record: Record) -> float:
    if TASK_KINDS[record.task_kind].is_regression:
        return 0.0
    columns = record.splits[SPATIAL_CV]
    if TASK_KINDS[record.task_kind].is_class_map:
        pixels = columns["labelled"].sum(axis=0)
        return float(pixels.max() / pixels.sum() / np.count_nonzero(pixels))
    shares = np.broadcast_to(columns["label"].mean(axis=0), columns["label"].shape)
    return score(
        metrics_of(record.task_kind)[main_metric(record.task_kind)],
        columns | {"prediction": shares},
    )


def _scores(plan: Plan, runs: Iterable[Run]) -> tuple[str, dict[tuple[str, str], float]]:
    """The metric's name, and its mean over seeds for each method and encoder."""
    by_seed = defaultdict(list)
    for run in (run for run in runs if plan.records[run].path.exists()):
        require_whole(plan.records[run].path)
        record = Record.read(plan.records[run].path)
        name = main_metric(record.task_kind)
        value = score(metrics_of(record.task_kind)[name], record.splits[SPATIAL_CV])
        by_seed[run.method, run.encoder].append(value)
    return name, {entry: fmean(values) for entry, values in by_seed.items()}
