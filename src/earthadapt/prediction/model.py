"""A finished run as a `Model` that predicts new tiles, with intervals and a dissimilarity index.

`runs.load_model` makes one. `points` and `sliding` pass it tiles through `assess`, and turn the
result into named outputs, in the label's own units, with `to_outputs`.
"""

import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from math import ceil, isnan
from pathlib import Path
from timeit import repeat
from typing import NamedTuple, cast

import numpy as np

from earthadapt.evaluation.conformal import COVERAGE_PERCENT, calibrate_interval
from earthadapt.evaluation.evaluate import read_training_data
from earthadapt.evaluation.records import Record
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import InputWatch
from earthadapt.keys.revisions import plugin_digests
from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import TablePoints
from earthadapt.methods.features import non_location_modalities, tile_summaries
from earthadapt.methods.interface import Context, Predictor
from earthadapt.prediction.schema import InputSchema
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job, format_duration, numbered_inputs
from earthadapt.runtime.logs import Logger
from earthadapt.runtime.settings import is_data
from earthadapt.sources.chips.source import ChipSource
from earthadapt.sources.extraction import ExtractionRequest, Replacements, TileExtractor
from earthadapt.sources.rasters.settings import RasterLayer
from earthadapt.sources.table.rows import RowExtractor
from earthadapt.storage.manifests import verify_checksum
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import TRAIN, VAL, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles, TrainingData
from earthadapt.tiles.summary import Coverage

UNFAMILIAR, CLASS = "unfamiliar", "class"  # two of the outputs' names
FAMILIAR_QUANTILE = 0.95
MISSING_DISTANCE = 3  # a missing modality counts as three standard deviations
MAX_REFERENCE_TILES = 10_000
DISTANCES_PER_BLOCK = 200_000
TRIAL_TILES = 48
ASSUMED_SECONDS_PER_REQUEST = 3

log = Logger("predict")


class Model:
    """A finished run's predictor, with its training data and the layers that it will read.

    `layers` gives other files for some layers, or no files to leave one out. The layers in
    `as_given` are not checked against training. `watch` notices an edit to any layer's files.
    """

    def __init__(
        self, plan: Plan, run: Run, layers: Replacements | None = None, as_given: Sequence[str] = ()
    ) -> None:
        self.plan, self.run = plan, run
        self.replacements, self.as_given = layers or {}, as_given
        self.artifact = plan.records[run]
        self.tiles = cast(Artifact, self.artifact.inputs["tiles"])
        inputs = self.artifact.input_paths
        require_files(plan, [*inputs.values(), self.artifact.path])
        self.job = Job.of_command("predict", inputs)
        self.store, self._splits = TileStore(inputs["tiles"]), Splits.read(inputs["splits"])
        self.label = self.store.label
        self.source = plan.grid.study.source_of(run.task)
        self.reads_chips = isinstance(self.source, ChipSource)
        record = Record.read(self.artifact.path)
        bounds = self.source.label_bounds
        self.interval = calibrate_interval(record, self._splits, self.label, bounds)
        self.is_baseline = run.encoder == NO_ENCODER
        paths = self.tiles.input_paths
        trained = {name: numbered_inputs(paths, name) for name in self.source.modalities}
        files = chain.from_iterable({**trained, **self.replacements}.values())
        self.watch = InputWatch(filter(is_data, files))

    @cached_property
    def data(self) -> TrainingData:
        return read_training_data(self.job.inputs, self.run.budget)

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor that evaluation used. Trees that were not cached are fitted again."""
        for plugin in self.artifact.plugins:
            importing.allow_plugin(plugin)
        plugin_digests(self.artifact.plugins)  # reading them discards their outdated bytecode
        settings = self.artifact.settings
        context = Context(
            self.job, self.data, self.run.seed, record_key=self.artifact.key, is_scored=False
        )
        return importing.load(settings["predictor"])(settings["method"], context)

    @cached_property
    def applicability(self) -> "AreaOfApplicability":
        explain = self.predictor.explain
        features = (lambda tiles: explain(tiles).features) if explain else None
        return AreaOfApplicability(self.store, self._splits, features)

    @cached_property
    def coverage(self) -> Coverage:
        """The test of whether a location has enough layers to be predicted."""
        left_out = [name for name, files in self.replacements.items() if not files]
        return Coverage(self.data.train, left_out)

    @cached_property
    def schema(self) -> InputSchema:
        return InputSchema(self.store, self.data.train)

    def preload(self) -> None:
        """Compute the cached properties that threads will share."""
        _ = self.applicability, self.coverage

    def open_extractor(self, stack: ExitStack, points: TablePoints | None) -> TileExtractor:
        """Return the source's extractor for a file of `points`, or for a map if that is None."""
        require = partial(require_files, self.plan)
        inputs = self.tiles.input_paths
        request = ExtractionRequest(
            self.job, self.store, inputs, self.replacements, require, stack, points, self.as_given
        )
        return self.source.make_extractor(request)

    def check_new_layers(self, extractor: TileExtractor, points: Points) -> None:
        """Refuse replaced layers whose values, at the plots or at these points, do not fit."""
        names = [n for n, files in self.replacements.items() if files and n not in self.as_given]
        if not isinstance(extractor, RowExtractor):  # that one cannot cut at the plots
            self.schema.check_layers(extractor, names, points)

    def check_new_rows(self, tiles: Tiles) -> None:
        """Refuse new columns, chips or replaced layers whose values are out of range."""
        names = {
            name
            for name, modality in self.source.modalities.items()
            if name in self.replacements or not isinstance(modality, RasterLayer)
        }
        self.schema.check_ranges(tiles, sorted(names - set(self.as_given)))

    def predict(self, tiles: Tiles) -> np.ndarray:
        """Return predictions that are shaped like labels, in the tiles' order."""
        indices, values = zip(*self.predictor.predict(tiles), strict=True)
        return np.concatenate(values)[np.argsort(np.concatenate(indices))]

    def assess(self, tiles: Tiles, predictions: np.ndarray | None = None) -> np.ndarray:
        """Return (channels + 2, tiles): the predictions, their spread, and the dissimilarity.

        Give the (tiles, channels) `predictions` if they have been made already.
        """
        if self.predictor.explain:
            predictions, spread, features = self.predictor.explain(tiles)
        else:
            predictions = self.predict(tiles) if predictions is None else predictions
            spread, features = np.ones(len(tiles)), self.applicability.features(tiles)
        return np.vstack([predictions.T, spread, self.applicability.dissimilarity(features)])

    @property
    def output_names(self) -> list[str]:
        """The names of a map's bands, or of a table's columns."""
        novelty = [UNFAMILIAR, "dissimilarity"]
        probabilities = [f"p({name})" for name in self.label.bands]
        if self.label.categorical:
            return [CLASS, "probability", *novelty, *probabilities]
        if self.store.kind.has_several_classes:
            return [*probabilities, *novelty]
        return ["prediction", *(["lower", "upper"] if self.interval else []), *novelty]

    @property
    def output_units(self) -> list[str]:
        with_units = ("prediction", "lower", "upper")
        return [self.label.units if name in with_units else "" for name in self.output_names]

    def to_outputs(self, assessed: np.ndarray) -> np.ndarray:
        """Turn (channels + 2, ...) from `assess` into (`output_names`, ...). NaN stays NaN."""
        predictions, (spread, dissimilarity) = assessed[:-2], assessed[-2:]
        novelty = [dissimilarity > 1, dissimilarity]
        if self.label.categorical:
            bands = [predictions.argmax(axis=0), predictions.max(axis=0), *novelty, *predictions]
        else:
            if self.interval:
                bounds = self.interval.calibration.around(predictions[0], spread)
                predictions = np.concatenate([predictions, bounds])
            bands = [*to_label_units(predictions, self.label), *novelty]
        return np.where(np.isnan(assessed[0]), np.nan, bands)

    def describe_calibration(self) -> str:
        """Return a sentence on how far the intervals or probabilities can be trusted."""
        if not self.store.kind.is_regression:
            return "probabilities are not calibrated."
        if not self.interval:
            return "there is no interval, which takes splits.folds and at least 9 labelled tiles."
        inside, outside = self.interval.coverage_inside, self.interval.coverage_outside
        region = self.plan.grid.study.splits_of(self.run.task).hold_out_name
        covered = "too few labels to measure" if isnan(inside) else f"{inside:.1%} of the labels"
        held_out = (
            "outside it, coverage is unknown, as no region was held out"
            if isnan(outside)
            else f"in {region}, which was held out, {outside:.1%}"
        )
        return (
            f"the {COVERAGE_PERCENT}% interval covered {covered} in the training region; "
            f"{held_out}."
        )

    @cached_property
    def trial_tiles(self) -> Tiles:
        """A few training tiles, on which a prediction is timed."""
        return self.data.train.part(np.arange(min(TRIAL_TILES, len(self.data.train))))

    def seconds_per_tile(self) -> float:
        return time_warm(lambda: self.predict(self.trial_tiles)) / len(self.trial_tiles)


def time_warm(function: Callable[[], object]) -> float:
    """Return the seconds of a second call, since the first is far slower."""
    return repeat(function, number=1, repeat=2)[-1]


class Cost(NamedTuple):
    """What a prediction will take, as estimated before it begins."""

    tiles: int
    cached_tiles: int
    seconds: float  # without Earth Engine's
    requests: int  # to Earth Engine

    def describe(self, parallel_requests: int) -> str:
        cached = f", besides {self.cached_tiles:,} that are finished" if self.cached_tiles else ""
        text = f"{self.tiles:,} tiles to predict{cached}: about {format_duration(self.seconds)}"
        if not self.requests:
            return text
        seconds = self.requests * ASSUMED_SECONDS_PER_REQUEST / parallel_requests
        return (
            f"{text}, and up to {self.requests:,} Earth Engine requests, which take "
            f"{format_duration(seconds)} more at an assumed {ASSUMED_SECONDS_PER_REQUEST} s each"
        )


class AreaOfApplicability:
    """Meyer and Pebesma's dissimilarity index: how far a tile is from the training tiles.

    A tile is unfamiliar if it is further from every training tile than nearly all validation tiles
    were from theirs. `features` maps tiles to (tiles, features), and defaults to their summaries.
    """

    def __init__(
        self, store: TileStore, splits: Splits, features: Callable[[Tiles], np.ndarray] | None
    ) -> None:
        step = ceil(len(splits.rows[TRAIN]) / MAX_REFERENCE_TILES)
        references = Tiles(store, splits.rows[TRAIN][::step])
        self.features = features or _SummaryFeatures(references)
        self._train = train = self.features(references)
        if splits.folds is None:
            distances = _nearest_distances(self.features(Tiles(store, splits.rows[VAL])), train)
        else:
            folds = splits.folds[::step]
            distances = np.concatenate(
                [_nearest_distances(train[folds == f], train[folds != f]) for f in np.unique(folds)]
            )
        self._threshold = np.quantile(distances, FAMILIAR_QUANTILE) + 1e-6

    def dissimilarity(self, features: np.ndarray) -> np.ndarray:
        """Return the scaled distance to the nearest training tile. Above 1, it is unfamiliar."""
        return _nearest_distances(features, self._train) / self._threshold


class _SummaryFeatures:
    """Standardised summaries of each modality, for methods that have no features of their own."""

    def __init__(self, references: Tiles) -> None:
        self._modalities = non_location_modalities(references.modalities)
        self._means, self._scales = [], []
        for modality in self._modalities:
            summary = tile_summaries(references, modality)
            self._means.append(np.ma.masked_invalid(summary).mean(axis=0).filled(0))
            if modality.categorical:  # class shares stay unscaled
                self._scales.append(np.ones(summary.shape[1]))
            else:
                std = np.ma.masked_invalid(summary).std(axis=0).filled(0)
                varies = std > 1e-9 * np.abs(np.nan_to_num(summary)).max(axis=0)
                # The root of the number of features gives each modality the same weight.
                self._scales.append(np.where(varies, std, 1) * np.sqrt(summary.shape[1]))

    def __call__(self, tiles: Tiles) -> np.ndarray:
        """Return (tiles, features): the summaries, then how much of each modality is missing."""
        scaled, missing = [], []
        for modality, mean, scale in zip(self._modalities, self._means, self._scales, strict=True):
            summary = tile_summaries(tiles, modality)
            scaled.append(np.nan_to_num((summary - mean) / scale))
            missing.append(MISSING_DISTANCE * np.isnan(summary).mean(axis=1, keepdims=True))
        return np.concatenate([*scaled, *missing], axis=1)


def _nearest_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each query's distance to its nearest reference, which a matrix product finds."""
    half_norms = (references**2).sum(axis=1) / 2
    transposed = np.ascontiguousarray(references.T)
    step = max(64, DISTANCES_PER_BLOCK // len(references))
    nearest = np.empty(len(queries), dtype=int)
    for start in range(0, len(queries), step):
        closeness = queries[start : start + step] @ transposed
        closeness -= half_norms
        nearest[start : start + step] = closeness.argmax(axis=1)
    differences = references[nearest] - queries
    return np.sqrt(np.einsum("ij,ij->i", differences, differences), dtype=np.float64)


def require_files(plan: Plan, paths: Sequence[Path]) -> None:
    """Refuse artifacts that are missing or damaged, and say how to get them."""
    if missing := [str(path) for path in paths if not path.exists()]:
        targets = [] if plan.earlier_keys else missing  # only today's keys can be made
        command = shlex.join(["earthadapt", "run", *targets, "--config", f"study={plan.grid.file}"])
        raise UserError(f"{missing[0]} is missing. Fetch it with `dvc pull`, or make it: {command}")
    for path in paths:
        verify_checksum(path)
