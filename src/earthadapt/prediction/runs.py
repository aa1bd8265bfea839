"""Which of a study's runs predicts.

Refusing a finished run that would answer another question than the study now asks.

The last finished run predicts after a study has been edited. That is right only while the label,
the layers and the trees are still those that its validation measured.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from earthadapt.evaluation.evaluate import make_record
from earthadapt.evaluation.metrics import main_metric, metrics_of, score
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, key_of, with_upstream
from earthadapt.keys.input_files import remembered
from earthadapt.labels.point_set import Points
from earthadapt.methods.settings import ForestSettings, TreeSettings
from earthadapt.prediction.model import Model, require_made
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import Job
from earthadapt.storage.manifests import Manifest, verify_checksum
from earthadapt.storage.migration import has_first_key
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
    verify_checksum(splits)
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
        verify_checksum(plan.records[run].path)
        record = Record.read(plan.records[run].path)
        name = main_metric(record.task_kind)
        value = score(metrics_of(record.task_kind)[name], record.splits[SPATIAL_CV])
        by_seed[run.method, run.encoder].append(value)
    return name, {entry: fmean(values) for entry, values in by_seed.items()}


# These settings say how a file of points is saved and split, and not what its label means.
NOT_OF_THE_LABEL = (
    "decimal", "encoding", "group", "header", "lat", "lon", "regions", "separator", "sheet",
)  # fmt: skip


def require_same_label(model: Model, present: Plan) -> None:
    """Refuse a model of an earlier run, if the `present` study has another label."""
    task = model.run.task
    if task not in present.grid.study.tasks or not _has_same_label(model, present):
        raise UserError(
            f"{present.grid.file}: its label is no longer that of {task} in the last finished "
            "run, so that run cannot predict it. Run the study first."
        )


def require_learnt_layers(model: Model, replaced: Collection[str]) -> None:
    """Refuse layers that have changed since the model learnt from them, unless `replaced`."""
    learnt, now = _learnt_inputs(model.tiles), _by_layer(model.tiles.recipe["inputs"])
    for name in model.source.modalities:
        if name in now and name not in replaced and learnt.get(name) != now[name]:
            raise UserError(
                f"the layer {name} may have other values than the last finished run learnt from, "
                "since its files have changed. Run the study again. Or, if it still has the same "
                f"bands and units, name its files with --layer {name}=FILE."
            )


def require_same_trees(model: Model) -> None:
    """Refuse a scikit-learn that fits other trees than those which the intervals come from."""
    if not isinstance(model.artifact.settings["method"], TreeSettings | ForestSettings):
        return
    scored = model.artifact.inputs.get("fold 0", model.artifact)
    assert isinstance(scored, Artifact)
    record = Record.read(scored.path if scored.path.exists() else model.artifact.path)
    then, now = record.provenance["versions"].get("scikit-learn"), version("scikit-learn")
    if then in (None, now):
        return
    require_made(model.plan, [scored.path, *scored.input_paths.values()])
    if remembered(scored.path, now, lambda: str(_scores_the_same(scored))) != str(True):
        rule = "baseline" if model.is_baseline else "evaluate"
        study = f"study={model.plan.grid.file}"
        raise UserError(
            f"{model.run.method} was validated with scikit-learn {then}, and {now} fits other "
            "trees. Install that version, or validate again: "
            f"{shlex.join(['earthadapt', 'run', '--forcerun', rule, '--config', study])}"
        )


def _has_same_label(model: Model, present: Plan) -> bool:
    task = model.run.task
    if _label_settings(model.plan, task) != _label_settings(present, task):
        return False
    if "label" in model.tiles.inputs:
        return _learnt_inputs(model.tiles).get("label") == [
            present.tiles(task).recipe["inputs"]["label"]
        ]
    if not (plots := present.grid.study.source_of(task).own_file):
        return True
    stored = next(step for step in with_upstream([model.tiles]) if step.stage is stages.POINTS)
    if stored.key == present.recipes.points(task).key:
        return True
    from earthadapt.labels.reader import read_points

    require_made(model.plan, [stored.path])
    then, now = _labels_by_place(Points.read(stored.path)), _labels_by_place(read_points(plots))
    agree = [label in now[place] for place in then.keys() & now.keys() for label in then[place]]
    # A few corrected values leave the label the same. New units change most of them.
    return 2 * sum(agree) >= len(agree)


def _label_settings(plan: Plan, task: str) -> dict[str, Any]:
    settings = to_jsonable_python(plan.grid.study.tasks[task])
    for name in NOT_OF_THE_LABEL:
        settings.get("points", {}).pop(name, None)
    return dict(settings)


def _labels_by_place(points: Points) -> dict[tuple[float, ...], set[object]]:
    labels = np.take(points.classes, points.labels.astype(int)) if points.classes else points.labels
    places = np.nan_to_num(np.column_stack([points.lon, points.lat])).round(6)
    found = defaultdict(set)
    for place, label in zip(places.tolist(), labels.tolist(), strict=True):
        found[tuple(place)].add(label)
    return found


def _learnt_inputs(tiles: Artifact) -> dict[str, list[object]]:
    """Return the checksums of the files that a store was cut from, as far as they are known."""
    if key_of(tiles.recipe) == tiles.key:
        return _by_layer(tiles.recipe["inputs"])
    if manifest := Manifest.read(tiles.path):
        return _by_layer(manifest.recipe["inputs"])
    return _by_layer(tiles.recipe["inputs"]) if has_first_key(tiles) else {}


def _by_layer(inputs: Mapping[str, object]) -> dict[str, list[object]]:
    """Group a recipe's inputs, whose roles are `name`, or `name 0`, `name 1` and so on."""
    layers = defaultdict(list)
    for role in sorted(inputs):
        layers[role.partition(" ")[0]].append(inputs[role])
    return layers


def _scores_the_same(artifact: Artifact) -> bool:
    """Whether a record, made again with today's libraries, has the same predictions."""
    with TemporaryDirectory() as folder:
        job = Job.of_command("predict", artifact.input_paths, Path(folder, artifact.path.name))
        job.log.info("scikit-learn has changed, so the validation is repeated in part")
        make_record(job, **artifact.settings)
        then, now = Record.read(artifact.path).splits, Record.read(job.output).splits
    return all(
        np.allclose(values, now[split][name], rtol=1e-4, atol=1e-6, equal_nan=True)
        for split, columns in then.items()
        for name, values in columns.items()
    )
