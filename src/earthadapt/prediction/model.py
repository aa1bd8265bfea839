"""A finished run, ready to predict in the label's own units."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from math import isnan
from pathlib import Path
from typing import cast

import numpy as np

from earthadapt.evaluation.conformal import PERCENT, interval_of
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.runs import Run
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.code import plugin_digests
from earthadapt.methods.interface import Context, Predictor
from earthadapt.prediction.familiarity import Familiarity
from earthadapt.runtime import plugins
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.sources.cutting import Cutter, CutterRequest, Replacements
from earthadapt.storage.damage import require_whole_files
from earthadapt.study.plan import Plan
from earthadapt.tiles.modality import LOGARITHM
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles, TrainingData

UNFAMILIAR, CLASS = "unfamiliar", "class"


def require_made(plan: Plan, paths: Sequence[Path]) -> None:
    """Refuse files that are missing or damaged."""
    if absent := [str(path) for path in paths if not path.exists()]:
        targets = [] if plan.earlier_keys else absent  # only today's keys can be made
        command = shlex.join(["earthadapt", "run", *targets, "--config", f"study={plan.grid.file}"])
        raise UserError(f"{absent[0]} is missing. Fetch it with `dvc pull`, or make it: {command}")
    require_whole_files(paths)


class Model:
    def __init__(self, plan: Plan, run: Run) -> None:
        self.plan, self.run, self.artifact = plan, run, plan.records[run]
        self.tiles = cast(Artifact, self.artifact.inputs["tiles"])
        inputs = self.artifact.input_paths
        require_made(plan, [*inputs.values(), self.artifact.path])
        self.job = Job.of_command("predict", inputs)
        self.store, self._splits = TileStore(inputs["tiles"]), Splits.read(inputs["splits"])
        self.label = self.store.label
        self.interval = interval_of(Record.read(self.artifact.path), self._splits)

    @cached_property
    def data(self) -> TrainingData:
        return TrainingData.of(self.store, self._splits, self.run.budget)

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor that evaluation used. Trees are fitted again, to the same result."""
        for plugin in self.artifact.plugins:
            plugins.allow(plugin)
        plugin_digests(self.artifact.plugins)  # reading them discards their outdated bytecode
        settings = self.artifact.settings
        context = Context(self.job, self.data, self.run.seed)
        return load(settings["predictor"])(settings["method"], context)

    @cached_property
    def familiarity(self) -> Familiarity:
        return Familiarity(self.store, self._splits)

    def cutter(self, replacements: Replacements, opened: ExitStack) -> Cutter:
        require, inputs = partial(require_made, self.plan), self.tiles.input_paths
        request = CutterRequest(self.job, self.store, inputs, replacements, require, opened)
        return self.plan.grid.study.source_of(self.run.task).cutter(request)

    def predict(self, tiles: Tiles) -> np.ndarray:
        """Return predictions that are shaped like labels, in the tiles' order."""
        positions, values = zip(*self.predictor.predict(tiles), strict=True)
        return np.concatenate(values)[np.argsort(np.concatenate(positions))]

    @property
    def names(self) -> list[str]:
        if self.label.categorical:
            return [CLASS, "probability", UNFAMILIAR]
        if self.store.kind.has_several_classes:
            return [*(f"p({name})" for name in self.label.bands), UNFAMILIAR]
        return ["prediction", *(["lower", "upper"] if self.interval else []), UNFAMILIAR]

    def outputs(self, predictions: np.ndarray, unfamiliar: np.ndarray) -> np.ndarray:
        """Turn (outputs, ...) into (`names`, ...), in the label's units. NaN stays NaN."""
        absent = np.isnan(predictions).any(axis=0)
        if self.label.categorical:
            predictions = np.stack([predictions.argmax(axis=0), predictions.max(axis=0)])
        elif self.interval:
            width = self.interval.half_width
            predictions = np.concatenate([predictions, predictions - width, predictions + width])
        if self.label.encodes == LOGARITHM:
            predictions = 10 ** predictions.astype(np.float64) - 1
        return np.where(absent, np.nan, np.concatenate([predictions, unfamiliar[None]]))

    def on_trust(self) -> str:
        if not self.store.kind.is_regression:
            return "probabilities are not calibrated."
        if not self.interval:
            return "there is no interval, which takes splits.folds and at least 9 labelled tiles."
        _, inside, outside = self.interval
        region = self.plan.grid.study.splits_of(self.run.task).hold_out
        at_home = "too few labels to measure" if isnan(inside) else f"{inside:.1%} of the labels"
        abroad = (
            "outside it, coverage is unknown, as no region was held out"
            if isnan(outside)
            else f"in {Path(str(region)).stem}, which was held out, {outside:.1%}"
        )
        return f"the {PERCENT}% interval covered {at_home} in the training region; {abroad}."
