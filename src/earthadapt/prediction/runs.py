"""Choosing the run that predicts, and loading it as a `StudyModel`.

After a study has been edited, its last finished run still predicts. That is right only while the
label, the layers and the trees are those that its validation measured, so `load_model` checks them.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
from pydantic_core import to_jsonable_python

from earthadapt.evaluation.conformal import calibrate_interval
from earthadapt.evaluation.evaluate import make_record, read_training_data
from earthadapt.evaluation.metrics import main_metric, score, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, key_of, with_upstream
from earthadapt.keys.input_files import cached_by_file, checksum
from earthadapt.keys.revisions import code_digest
from earthadapt.labels.point_set import Points
from earthadapt.methods.interface import Context
from earthadapt.methods.settings import ForestSettings, TreeSettings
from earthadapt.prediction.model import Model, log
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.job import Job, numbered_inputs
from earthadapt.runtime.settings import PluginSettings, plugins_of
from earthadapt.sources.extraction import Replacements
from earthadapt.sources.interface import Source
from earthadapt.storage.last_run import plan_with_results
from earthadapt.storage.manifests import manifest_of, verify_checksum
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.task_kinds import TASK_KINDS

BASELINE = "mean"
# These say how a file of points is saved and split, and not what its label means.
FORMAT_SETTINGS = (
    "chips", "decimal", "encoding", "group", "header", "lat", "lon", "regions", "separator",
    "sheet", "split",
)  # fmt: skip


class StudyModel(Model):
    """The model of a finished run, which reads its study's artifacts."""

    store: TileStore

    def __init__(
        self, plan: Plan, run: Run, layers: Replacements | None = None, as_given: Sequence[str] = ()
    ) -> None:
        study = plan.grid.study
        self.plan, self.study, self.run = plan, study.name, run
        self.artifact = plan.records[run]
        self.tiles = cast(Artifact, self.artifact.inputs["tiles"])
        inputs = self.artifact.input_paths
        self.require_files([*inputs.values(), self.artifact.path])
        self.store, record = TileStore(inputs["tiles"]), Record.read(self.artifact.path)
        self.method = study.settings_of(record.provenance.get("candidate", run.method))
        self.plugins = plugins_of(study.encoders.get(run.encoder))
        self.plugins += (self.method.plugin,) if isinstance(self.method, PluginSettings) else ()
        splits, bounds = Splits.read(inputs["splits"]), self.source.label_bounds
        self.interval = calibrate_interval(record, splits, self.store.label, bounds)
        self.held_out = study.splits_of(run.task).hold_out_name
        self.context = Context(
            Job.of_command("predict", inputs),
            read_training_data(inputs, run.budget),
            run.seed,
            record_key=self.artifact.key,
            is_scored=False,
            notes=record.provenance,
        )
        kept = [name for name in self.source.modalities if name not in (layers or {})]
        files = (file for name in kept for file in numbered_inputs(self.layer_files, name))
        super().__init__(layers, as_given, files)

    @cached_property
    def source(self) -> Source[Any, Any]:
        return self.plan.grid.study.source_of(self.run.task)

    @property
    def layer_files(self) -> Mapping[str, Path]:
        return self.tiles.input_paths

    @property
    def input_paths(self) -> set[Path]:
        return {artifact.path for artifact in self.plan.artifacts} | self.plan.named_paths

    @property
    def identity(self) -> list[str]:
        # A model can be trained again under its key, and an earlier key lacks today's code.
        return [self.artifact.key, checksum(self.artifact.path), code_digest(*self.artifact.code)]

    def require_files(self, paths: Sequence[Path]) -> None:
        require_files(self.plan, paths)


def require_files(plan: Plan, paths: Sequence[Path]) -> None:
    """Refuse artifacts that are missing or damaged, and say how to get them."""
    if missing := [str(path) for path in paths if not path.exists()]:
        targets = [] if plan.earlier_keys else missing  # only today's keys can be made
        command = shlex.join(["earthadapt", "run", *targets, "--config", f"study={plan.grid.file}"])
        raise UserError(f"{missing[0]} is missing. Fetch it with `dvc pull`, or make it: {command}")
    for path in paths:
        verify_checksum(path)


def load_model(
    current: Plan,
    filters: dict[str, Any],
    replacements: Replacements | None,
    as_given: Sequence[str] = (),
) -> StudyModel:
    """Return the model of the best finished run, among those with the fields in `filters`.

    `filters` has a task, method, encoder, seed and budget, any of which may be None. So are the
    `replacements` if no layer is going to be read.
    """
    # The last finished run may have had another task, which is then not the one that is meant.
    if len(current.grid.tasks) == 1:
        filters = filters | {"task": filters["task"] or current.grid.tasks[0]}
    plan, note = plan_with_results(current, filters)
    if note:
        log.note(note)
    model = StudyModel(plan, _choose_run(plan, filters), replacements, as_given)
    if note and not _has_same_label(model, current):
        raise UserError(
            f"{current.grid.file}: its label is no longer that of {model.run.task} in the last "
            "finished run, so that run cannot predict it. Run the study first."
        )
    if replacements is not None:
        _require_same_layers(model)
    _require_same_trees(model)
    return model


def describe_run(run: Run) -> str:
    encoder = "" if run.encoder == NO_ENCODER else f" on {run.encoder}"
    return f"{run.method}{encoder}, seed {run.seed}"


def _choose_run(plan: Plan, filters: dict[str, Any]) -> Run:
    """Choose among the matching runs at the largest budget, by cross-validation alone."""
    if not filters["task"] and len(plan.grid.tasks) > 1:
        raise UserError(f"the study has several tasks. Give --task: {', '.join(plan.grid.tasks)}.")
    task = filters["task"] or plan.grid.tasks[0]
    task_runs = filter_runs(plan.records, {"task": task})
    runs = filter_runs(task_runs, filters)
    budget = max(run.budget for run in runs)
    runs = [run for run in runs if run.budget == budget]
    if not plan.grid.study.splits_of(task).folds:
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
        log.warning(f"{len(runs) - len(finished)} runs have not finished, and do not compete.")
    baselines = [run for run in task_runs if (run.method, run.budget) == (BASELINE, budget)]
    scores = _mean_scores(plan, dict.fromkeys([*finished, *baselines]))
    # On a tie, the simpler method comes first.
    best = max(finished, key=lambda run: scores[run.method, run.encoder])
    best_score, baseline = scores[best.method, best.encoder], scores.get((BASELINE, NO_ENCODER))
    record = Record.read(plan.records[best].path)
    splits = plan.records[best].input_paths["splits"]
    verify_checksum(splits)
    metric = main_metric(record.task_kind)
    validation = Splits.read(splits).cv_description
    log.info(f"using {describe_run(best)}: {metric} {best_score:.3f} in {validation}")
    if baseline is not None and not best_score > baseline:
        subject = "this run does not beat" if filters["method"] else "no method beats"
        log.warning(
            f"{subject} `{BASELINE}` ({baseline:.3f}) in {validation}, so these predictions say "
            "nothing about differences between places. See the report; --method chooses another."
        )
    elif not best_score > (constant := _best_constant_score(record)):
        log.warning(
            f"this beats `{BASELINE}` only because the folds differ. One value for every "
            f"plot scores {constant:.3f}, so do not rely on the differences between places."
        )
    return best


def filter_runs(runs: Iterable[Run], filters: Mapping[str, Any], prefix: str = "--") -> list[Run]:
    """Return the runs with these fields. An error names an unknown one, after `prefix`."""
    matching = list(runs)
    for field, value in filters.items():
        known = dict.fromkeys(getattr(run, field) for run in matching)
        if value is not None and value not in known:
            message = unknown_name_message(field, value, map(str, known))
            raise UserError(f"{prefix}{field}: {message}")
        matching = [run for run in matching if value in (None, getattr(run, field))]
    return matching


def _mean_scores(plan: Plan, runs: Iterable[Run]) -> dict[tuple[str, str], float]:
    """Return the cross-validation score of each method and encoder, as a mean over seeds."""
    scores = defaultdict(list)
    for run in runs:
        if (path := plan.records[run].path).exists():
            verify_checksum(path)
            record = Record.read(path)
            metric = task_metrics(record.task_kind)[main_metric(record.task_kind)]
            scores[run.method, run.encoder].append(score(metric, record.splits[SPATIAL_CV]))
    return {pair: fmean(by_seed) for pair, by_seed in scores.items()}


def _best_constant_score(record: Record) -> float:
    """Return the cross-validation score of the best single prediction for all plots."""
    kind, columns = record.task_kind, record.splits[SPATIAL_CV]
    if TASK_KINDS[kind].is_regression:
        return 0.0
    if TASK_KINDS[kind].is_class_map:
        pixels = columns["labelled"].sum(axis=0)
        return float(pixels.max() / pixels.sum() / np.count_nonzero(pixels))
    shares = np.broadcast_to(columns["label"].mean(axis=0), columns["label"].shape)
    return score(task_metrics(kind)[main_metric(kind)], columns | {"prediction": shares})


def _has_same_label(model: StudyModel, current: Plan) -> bool:
    """Whether the model of an earlier run predicts the label that the study has now."""
    task, study = model.run.task, current.grid.study
    if task not in study.tasks:
        return False
    if _label_settings(model.plan, task) != _label_settings(current, task):
        return False
    if "label" in model.tiles.inputs:
        label_raster = current.tiles(task).recipe["inputs"]["label"]
        return _learnt_inputs(model.tiles).get("label") == [label_raster]
    source = study.source_of(task)
    if not (plots := source.points_file) or model.label.per_pixel:
        return True
    stored = next(step for step in with_upstream([model.tiles]) if step.stage is stages.POINTS)
    if stored.key == current.recipes.points(task).key:
        return True
    require_files(model.plan, [stored.path])
    old = _labels_by_location(Points.read(stored.path))
    new = _labels_by_location(source.read_points(plots)[0])
    agree = [label in new[lon_lat] for lon_lat in old.keys() & new.keys() for label in old[lon_lat]]
    # A few corrected values leave the label the same. New units change most of them.
    return 2 * sum(agree) >= len(agree)


def _label_settings(plan: Plan, task: str) -> Any:
    settings = to_jsonable_python(plan.grid.study.tasks[task])
    for name in FORMAT_SETTINGS:
        settings.get("points", {}).pop(name, None)
    return settings


def _labels_by_location(points: Points) -> dict[tuple[float, ...], set[object]]:
    labels = np.take(points.classes, points.labels.astype(int)) if points.classes else points.labels
    coordinates = np.nan_to_num(np.column_stack([points.lon, points.lat])).round(6)
    by_location = defaultdict(set)
    for lon_lat, label in zip(coordinates.tolist(), labels.tolist(), strict=True):
        by_location[tuple(lon_lat)].add(label)
    return by_location


def _require_same_layers(model: StudyModel) -> None:
    """Refuse layers that have changed since training, unless --layer or --without names them."""
    learnt, current = _learnt_inputs(model.tiles), _by_layer(model.tiles.recipe["inputs"])
    for name in model.source.modalities:
        if name in current and name not in model.replacements and learnt.get(name) != current[name]:
            raise UserError(
                f"the layer {name} may have other values than the last finished run learnt from, "
                "since its files have changed. Run the study again. Or, if it still has the same "
                f"bands and units, name its files with --layer {name}=FILE."
            )


def _learnt_inputs(tiles: Artifact) -> dict[str, list[object]]:
    """Return the checksums of the files that a store was cut from, as far as they are known."""
    if key_of(tiles.recipe) == tiles.key:
        return _by_layer(tiles.recipe["inputs"])
    return _by_layer(manifest_of(tiles.path).recipe.get("inputs", {}))


def _by_layer(inputs: Mapping[str, object]) -> dict[str, list[object]]:
    """Group a recipe's inputs, whose roles are `name`, or `name 0`, `name 1` and so on."""
    layers = defaultdict(list)
    for role in sorted(inputs):
        layers[role.partition(" ")[0]].append(inputs[role])
    return layers


def _require_same_trees(model: StudyModel) -> None:
    """Refuse a scikit-learn that fits other trees than those which the intervals come from."""
    if not isinstance(model.method, TreeSettings | ForestSettings):
        return
    scored = model.artifact.inputs.get("fold 0", model.artifact)
    assert isinstance(scored, Artifact)
    record = Record.read(scored.path if scored.path.exists() else model.artifact.path)
    recorded = record.provenance["versions"].get("scikit-learn")
    installed = version("scikit-learn")
    if recorded in (None, installed):
        return
    require_files(model.plan, [scored.path, *scored.input_paths.values()])
    if cached_by_file(scored.path, installed, lambda: str(_is_reproduced(scored))) != "True":
        rule = "baseline" if model.is_baseline else "evaluate"
        study = f"study={model.plan.grid.file}"
        raise UserError(
            f"{model.run.method} was validated with scikit-learn {recorded}, and {installed} fits "
            "other trees. Install that version, or validate again: "
            f"{shlex.join(['earthadapt', 'run', '--forcerun', rule, '--config', study])}"
        )


def _is_reproduced(record: Artifact) -> bool:
    """Whether a record, made again with the installed libraries, has the same predictions."""
    log.info("scikit-learn has changed, so the validation is repeated in part")
    with TemporaryDirectory() as folder:
        job = Job.of_command("predict", record.input_paths, Path(folder, record.path.name))
        make_record(job, **record.settings)
        old, new = Record.read(record.path).splits, Record.read(job.output).splits
    return all(
        np.allclose(values, new[split][name], rtol=1e-4, atol=1e-6, equal_nan=True)
        for split, columns in old.items()
        for name, values in columns.items()
    )
