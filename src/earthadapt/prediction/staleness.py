"""Refusing a finished run that would answer another question than the study now asks.

The last finished run predicts after a study has been edited. That is right only while the label,
the layers and the trees are still those that its validation measured.
"""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from earthadapt.evaluation.evaluate import make_record
from earthadapt.evaluation.records import Record
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact, key_of, with_upstream
from earthadapt.keys.checksums import remembered
from earthadapt.labels.point_set import Points
from earthadapt.methods.settings import ForestSettings, TreeSettings
from earthadapt.prediction.model import Model, require_made
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.storage.first_release import has_first_key
from earthadapt.storage.manifests import Manifest
from earthadapt.study.plan import Plan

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
        job.say("scikit-learn has changed, so the validation is repeated in part")
        make_record(job, **artifact.settings)
        then, now = Record.read(artifact.path).splits, Record.read(job.output).splits
    return all(
        np.allclose(values, now[split][name], rtol=1e-4, atol=1e-6, equal_nan=True)
        for split, columns in then.items()
        for name, values in columns.items()
    )
