"""How unlike a tile is to all that the model has learnt from.

After Meyer and Pebesma's area of applicability: a tile is unfamiliar if it is further from every
training tile than nearly all validated tiles were from theirs.

A finished run, ready to predict in the label's own units.
"""

import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from math import isnan
from pathlib import Path
from typing import cast

import numpy as np

from earthadapt.evaluation.conformal import PERCENT, interval_of
from earthadapt.evaluation.evaluate import training_data
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.scoring import in_its_units
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.revisions import plugin_digests
from earthadapt.labels.settings import TablePoints
from earthadapt.methods.features import summaries_of, usable
from earthadapt.methods.interface import Context, Predictor
from earthadapt.prediction.schema import InputSchema
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.sources.extraction import ExtractionRequest, Replacements, TileExtractor
from earthadapt.storage.manifests import verify_checksums
from earthadapt.study.plan import Plan
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import TRAIN, VAL, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles, TrainingData
from earthadapt.tiles.summary import Coverage

FAMILIAR_SHARE = 0.95
ABSENCE = 3  # as far as three standard deviations
MOST_REFERENCES = 10_000
DISTANCES_AT_ONCE = 200_000
Places = Callable[[Tiles], np.ndarray]  # gives (tiles, features)


class AreaOfApplicability:
    """Distances are between a method's own `places`, or else between summaries of the tiles."""

    def __init__(self, store: TileStore, splits: Splits, places: Places | None) -> None:
        step = -(-len(splits.rows[TRAIN]) // MOST_REFERENCES)
        references = Tiles(store, splits.rows[TRAIN][::step])
        self.places_of = places or SummaryPlaces(references)
        self._known = known = self.places_of(references)
        if splits.folds is None:
            validated = _nearest(self.places_of(Tiles(store, splits.rows[VAL])), known)
        else:
            folds = splits.folds[::step]
            validated = np.concatenate(
                [_nearest(known[folds == f], known[folds != f]) for f in np.unique(folds)]
            )
        self._limit = np.quantile(validated, FAMILIAR_SHARE) + 1e-6

    def dissimilarity(self, places: np.ndarray) -> np.ndarray:
        """Return the distance to the nearest training tile. Above 1, a tile is unfamiliar."""
        return _nearest(places, self._known) / self._limit


class SummaryPlaces:
    def __init__(self, references: Tiles) -> None:
        self._modalities = usable(references.modalities)
        known = self._summaries(references)
        self._centres = [np.ma.masked_invalid(each).mean(axis=0).filled(0) for each in known]
        self._scales = [self._scale(*pair) for pair in zip(self._modalities, known, strict=True)]

    def __call__(self, tiles: Tiles) -> np.ndarray:
        """Return features: a missing value stands at the mean, and absence is one more."""
        summaries = self._summaries(tiles)
        parts = zip(summaries, self._centres, self._scales, strict=True)
        scaled = [np.nan_to_num((each - centre) / scale) for each, centre, scale in parts]
        absent = [ABSENCE * np.isnan(each).mean(axis=1, keepdims=True) for each in summaries]
        return np.concatenate([*scaled, *absent], axis=1)

    def _summaries(self, tiles: Tiles) -> list[np.ndarray]:
        return [summaries_of(tiles, each) for each in self._modalities]

    @staticmethod
    def _scale(modality: StoredModality, known: np.ndarray) -> np.ndarray:
        """Return scales that make each modality weigh alike. Class shares stay unscaled."""
        if modality.categorical:
            return np.ones(known.shape[1])
        spread = np.ma.masked_invalid(known).std(axis=0).filled(0)
        size = np.abs(np.nan_to_num(known)).max(axis=0)
        return np.where(spread > 1e-9 * size, spread, 1) * np.sqrt(known.shape[1])


def _nearest(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    """One product finds the nearest. Its distance is then taken exactly."""
    halves, columns = (others**2).sum(axis=1) / 2, np.ascontiguousarray(others.T)
    step, nearest = max(64, DISTANCES_AT_ONCE // len(others)), np.empty(len(places), dtype=int)
    for start in range(0, len(places), step):
        closeness = places[start : start + step] @ columns
        closeness -= halves
        nearest[start : start + step] = closeness.argmax(axis=1)
    differences = others[nearest] - places
    return np.sqrt(np.einsum("ij,ij->i", differences, differences), dtype=np.float64)


UNFAMILIAR, CLASS = "unfamiliar", "class"


def require_made(plan: Plan, paths: Sequence[Path]) -> None:
    """Refuse files that are missing or damaged."""
    if absent := [str(path) for path in paths if not path.exists()]:
        targets = [] if plan.earlier_keys else absent  # only today's keys can be made
        command = shlex.join(["earthadapt", "run", *targets, "--config", f"study={plan.grid.file}"])
        raise UserError(f"{absent[0]} is missing. Fetch it with `dvc pull`, or make it: {command}")
    verify_checksums(paths)


class Model:
    def __init__(self, plan: Plan, run: Run, without: Collection[str] = ()) -> None:
        self.plan, self.run, self.artifact = plan, run, plan.records[run]
        self.tiles = cast(Artifact, self.artifact.inputs["tiles"])
        inputs = self.artifact.input_paths
        require_made(plan, [*inputs.values(), self.artifact.path])
        self.job = Job.of_command("predict", inputs)
        self.store, self._splits = TileStore(inputs["tiles"]), Splits.read(inputs["splits"])
        self.label = self.store.label
        record = Record.read(self.artifact.path)
        self.source, self._without = plan.grid.study.source_of(run.task), without
        self.interval = interval_of(record, self._splits, self.label, self.source.label_bounds)
        self.is_baseline = run.encoder == NO_ENCODER

    @cached_property
    def data(self) -> TrainingData:
        return training_data(self.job.inputs, self.run.budget)

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor that evaluation used. Trees that were not kept are fitted again."""
        for plugin in self.artifact.plugins:
            importing.allow(plugin)
        plugin_digests(self.artifact.plugins)  # reading them discards their outdated bytecode
        settings = self.artifact.settings
        context = Context(
            self.job, self.data, self.run.seed, record_key=self.artifact.key, is_scored=False
        )
        return load(settings["predictor"])(settings["method"], context)

    @cached_property
    def familiarity(self) -> AreaOfApplicability:
        explain = self.predictor.explain
        places = (lambda tiles: explain(tiles).places) if explain else None
        return AreaOfApplicability(self.store, self._splits, places)

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.data.train, self._without)

    @cached_property
    def schema(self) -> InputSchema:
        return InputSchema(self.store, self.data.train)

    def prepare(self) -> None:
        """Load all that threads will share."""
        _ = self.familiarity, self.coverage

    def cutter(
        self,
        replacements: Replacements,
        opened: ExitStack,
        places: TablePoints | None = None,
        as_given: Collection[str] = (),
    ) -> TileExtractor:
        require, inputs = partial(require_made, self.plan), self.tiles.input_paths
        request = ExtractionRequest(
            self.job, self.store, inputs, replacements, require, opened, places, as_given
        )
        return self.source.cutter(request)

    def predict(self, tiles: Tiles) -> np.ndarray:
        """Return predictions that are shaped like labels, in the tiles' order."""
        positions, values = zip(*self.predictor.predict(tiles), strict=True)
        return np.concatenate(values)[np.argsort(np.concatenate(positions))]

    def assess(self, tiles: Tiles, predictions: np.ndarray | None = None) -> np.ndarray:
        """Return a column for each tile: its outputs, their spread, and its dissimilarity."""
        if self.predictor.explain:
            predictions, spread, places = self.predictor.explain(tiles)
        else:
            predictions = self.predict(tiles) if predictions is None else predictions
            spread, places = np.ones(len(tiles)), self.familiarity.places_of(tiles)
        return np.vstack([predictions.T, spread, self.familiarity.dissimilarity(places)])

    @property
    def names(self) -> list[str]:
        trust, shares = [UNFAMILIAR, "dissimilarity"], [f"p({n})" for n in self.label.bands]
        if self.label.categorical:
            return [CLASS, "probability", *trust, *shares]
        if self.store.kind.has_several_classes:
            return [*shares, *trust]
        return ["prediction", *(["lower", "upper"] if self.interval else []), *trust]

    @property
    def units(self) -> list[str]:
        return [
            self.label.units if n in ("prediction", "lower", "upper") else "" for n in self.names
        ]

    def outputs(self, assessed: np.ndarray) -> np.ndarray:
        """Turn what `assess` gives into (`names`, ...), in the label's units. NaN stays NaN."""
        predictions, (spread, dissimilarity) = assessed[:-2], assessed[-2:]
        trust = [dissimilarity > 1, dissimilarity]
        if self.label.categorical:
            bands = [predictions.argmax(axis=0), predictions.max(axis=0), *trust, *predictions]
        else:
            if self.interval:
                ends = self.interval.calibration.around(predictions[0], spread)
                predictions = np.concatenate([predictions, ends])
            bands = [*in_its_units(predictions, self.label), *trust]
        return np.where(np.isnan(assessed[0]), np.nan, bands)

    def on_trust(self) -> str:
        if not self.store.kind.is_regression:
            return "probabilities are not calibrated."
        if not self.interval:
            return "there is no interval, which takes splits.folds and at least 9 labelled tiles."
        inside, outside = self.interval.coverage_inside, self.interval.coverage_outside
        region = self.plan.grid.study.splits_of(self.run.task).hold_out
        at_home = "too few labels to measure" if isnan(inside) else f"{inside:.1%} of the labels"
        abroad = (
            "outside it, coverage is unknown, as no region was held out"
            if isnan(outside)
            else f"in {Path(str(region)).stem}, which was held out, {outside:.1%}"
        )
        return f"the {PERCENT}% interval covered {at_home} in the training region; {abroad}."
