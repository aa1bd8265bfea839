"""A fitted `Model` that predicts new tiles, with intervals and a dissimilarity index.

`runs.StudyModel` is that of a study's finished run, and `export.ExportedModel` that of a file.
`points` and `sliding` pass it tiles through `assess`, and turn the result into named outputs, in
the label's own units, with `to_outputs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import isnan
from pathlib import Path
from timeit import repeat
from typing import Any, NamedTuple, Self

import numpy as np

from earthadapt.adaptation.local_labels import LocalCorrection
from earthadapt.evaluation.conformal import COVERAGE_PERCENT, Interval
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import InputWatch
from earthadapt.keys.revisions import code_digest, plugin_digests
from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import TablePoints
from earthadapt.methods.features import fit_summary_scales, scaled_summaries
from earthadapt.methods.interface import Arrays, Context, Predictor
from earthadapt.methods.kriging import MAX_EXACT_ROWS, fit_posterior, has_positions
from earthadapt.methods.registry import method_kind
from earthadapt.methods.settings import MethodSettings
from earthadapt.prediction import applicability
from earthadapt.prediction.schema import InputSchema, describe_values
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import format_duration
from earthadapt.runtime.logs import Logger
from earthadapt.runtime.settings import is_data
from earthadapt.sources.chips.source import ChipSource
from earthadapt.sources.extraction import ExtractionRequest, Replacements, TileExtractor
from earthadapt.sources.interface import Source
from earthadapt.sources.rasters.settings import RasterLayer
from earthadapt.sources.table.rasters import ColumnRasters
from earthadapt.sources.table.rows import RowExtractor
from earthadapt.storage.manifests import verify_checksum
from earthadapt.tiles.geography import unit_vectors
from earthadapt.tiles.memory import ArrayStore
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import MAX_SAMPLED_PLOTS, Coverage, bands_at_points

UNFAMILIAR, CLASS, MEAN = "unfamiliar", "class", "mean"  # three of the outputs' names
TRIAL_TILES = 48
ASSUMED_SECONDS_PER_REQUEST = 3

log = Logger("predict")


class Correction(NamedTuple):
    """What local labels do to a model's predictions."""

    correct: LocalCorrection
    widening: float  # of all intervals, at least 1
    label_count: int


class Model(ABC):
    """A fitted method, with the layers that it will read. A subclass sets the attributes below.

    `layers` gives other files for some layers, or no files to leave one out. The layers in
    `as_given` are not checked against training. `watch` notices an edit to any layer's files.
    All that is learnt from the training tiles goes through `context.fit_once`.
    """

    study: str
    run: Run
    method: MethodSettings
    plugins: tuple[importing.Plugin, ...]
    context: Context
    store: TileStore | ArrayStore
    interval: Interval | None
    held_out: str  # the region in which the interval's coverage was measured
    correction: Correction | None = None  # which `assess` applies

    def __init__(
        self, layers: Replacements | None, as_given: Sequence[str], trained_files: Iterable[Path]
    ) -> None:
        self.replacements, self.as_given = layers or {}, as_given
        self.job, self.label = self.context.job, self.store.label
        self.is_baseline = self.run.encoder == NO_ENCODER
        self.watch = InputWatch(filter(is_data, chain(trained_files, *self.replacements.values())))

    @property
    @abstractmethod
    def source(self) -> Source[Any, Any]:
        """What cuts new tiles, and reads a file of points."""

    @property
    @abstractmethod
    def layer_files(self) -> Mapping[str, Path]:
        """The files of the layers that no option replaces, as a tile job's inputs."""

    @property
    @abstractmethod
    def input_paths(self) -> set[Path]:
        """The files that the model consists of, which no output may replace."""

    @property
    @abstractmethod
    def identity(self) -> list[str]:
        """Hashes of all that its predictions depend on, apart from the layers."""

    @property
    def downloads(self) -> Mapping[str, Artifact]:
        """The layers that a command has to fetch before it cuts tiles."""
        return {}

    def require_files(self, paths: Sequence[Path]) -> None:
        """Refuse layers' files that are damaged."""
        for path in paths:
            verify_checksum(path)

    def __deepcopy__(self, memo: dict) -> Self:
        """A copy of a network in Python shares its model, which holds open files."""
        return self

    @property
    def reads_chips(self) -> bool:
        return isinstance(self.source, ChipSource)

    @property
    def code_digest(self) -> str:
        return code_digest((method_kind(self.method.kind).predictor,), self.plugins)

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor that evaluation used. What was neither cached nor exported is refitted."""
        for plugin in self.plugins:
            importing.allow_plugin(plugin)
        plugin_digests(self.plugins)  # reading them discards their outdated bytecode
        return importing.load(method_kind(self.method.kind).predictor)(self.method, self.context)

    def features(self, tiles: Tiles) -> np.ndarray:
        """Return (tiles, features), in which distance measures how unlike two tiles are."""
        if self.predictor.explain:
            return self.predictor.explain(tiles).features
        scales = self.context.fit_once("summaries", lambda: fit_summary_scales(self._training[2]))
        return scaled_summaries(scales, tiles)

    def dissimilarity(self, features: np.ndarray) -> np.ndarray:
        return applicability.dissimilarity(self._applicability, features)

    @property
    def _applicability(self) -> Arrays:
        return self.context.fit_once(
            "applicability", lambda: applicability.fit_applicability(*self._training, self.features)
        )

    @cached_property
    def _training(self) -> tuple[TileStore, Splits, Tiles]:
        """A study's tiles and splits, and the references. An exported model never needs them."""
        store, splits = TileStore(self.job.inputs["tiles"]), Splits.read(self.job.inputs["splits"])
        return store, splits, applicability.reference_tiles(store, splits)

    @cached_property
    def coverage(self) -> Coverage:
        """The test of whether a location has enough layers to be predicted."""
        train = self.context.data.train
        counts = self.context.fit_once(
            "coverage", lambda: bands_at_points(train.subsample(MAX_SAMPLED_PLOTS))
        )
        return Coverage(train, [n for n, files in self.replacements.items() if not files], counts)

    @cached_property
    def schema(self) -> InputSchema:
        train = self.context.data.train
        values = self.context.fit_once("values", lambda: describe_values(self.context.data))
        return InputSchema(train, values, self.store if isinstance(self.store, TileStore) else None)

    def fit_plot_process(self) -> Arrays:
        """Return the arrays of a `kriging.Posterior` of the plots, or none without positions."""

        def fit() -> Arrays:
            train = self.context.data.train
            positions = unit_vectors(train.lon, train.lat)
            if self.label.per_pixel or not (len(train) and has_positions(positions)):
                return {}
            indices = np.sort(np.random.default_rng(0).permutation(len(train))[:MAX_EXACT_ROWS])
            labels = train.labels(indices)[:, 0].astype(np.float64)
            return fit_posterior(self.features(train.part(indices)), positions[indices], labels)

        return self.context.fit_once("plots", fit)

    def preload(self) -> None:
        """Compute the cached properties that threads will share."""
        _ = self.predictor, self._applicability, self.coverage

    def finish_fitting(self) -> None:
        """Fit all that any prediction may need, so that `context.fitted` can replace the tiles."""
        self.preload()
        _ = self.schema, self.predictor.finish_fitting()
        # No export gives away the plots' positions for the sake of zones alone.
        if self.predictor.reads_positions and self.store.kind.is_regression:
            self.fit_plot_process()

    def open_extractor(self, stack: ExitStack, points: TablePoints | None) -> TileExtractor:
        """Return the source's extractor for a file of `points`, or for a map if that is None."""
        request = ExtractionRequest(
            self.job,
            self.store,
            lambda name: self.schema.real_fill_values(name),
            self.layer_files,
            self.replacements,
            self.require_files,
            stack,
            points,
            self.as_given,
        )
        return self.source.make_extractor(request)

    def check_new_layers(self, extractor: TileExtractor, points: Points) -> None:
        """Refuse replaced layers whose values, at the plots or at these points, do not fit."""
        given = [name for name, files in self.replacements.items() if files]
        given = list(extractor.groups) if isinstance(extractor, ColumnRasters) else given
        names = [name for name in given if name not in self.as_given]
        if names and not isinstance(extractor, RowExtractor):  # that one cannot cut at the plots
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
        return self.predictor.predict_all(tiles)

    def describe(
        self, tiles: Tiles, predictions: np.ndarray | None = None, with_embeddings: bool = False
    ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the predictions, their spread, and blocks of features: `features`, and any others.

        Give the (tiles, channels) `predictions` if they have been made already.
        """
        if self.predictor.explain:
            predictions, spread, features = self.predictor.explain(tiles)
            return predictions, spread, [features]
        blocks = [self.features(tiles)]
        network = self.predictor.network if with_embeddings else None
        if network and predictions is None:
            predictions, embeddings = network.predict_and_embed(self.predictor, tiles)
            blocks.append(embeddings)
        elif network:
            blocks.append(network.embed(tiles))
        predictions = self.predict(tiles) if predictions is None else predictions
        return predictions, np.ones(len(tiles)), blocks

    def warn_without_positions(self, tiles: Tiles) -> None:
        if self.predictor.reads_positions and np.isnan(tiles.lon).any():
            log.warning(
                "the rows have no positions, so they are predicted as if far from every plot. The "
                "validation had positions, and its scores and intervals may be too good for them."
            )

    def assess(self, tiles: Tiles, predictions: np.ndarray | None = None) -> np.ndarray:
        """Return (channels + 2, tiles): the predictions, their spread, and the dissimilarity."""
        self.warn_without_positions(tiles)
        predictions, spread, blocks = self.describe(tiles, predictions, bool(self.correction))
        if self.correction:
            correct, widening, _ = self.correction
            try:
                predictions, left = correct.with_spread(predictions, blocks, tiles.lon, tiles.lat)
            except ValueError as error:
                raise UserError(f"--local-labels: {error}.") from error
            offset = self.interval.calibration.offset if self.interval else 0
            spread = (spread + offset) * left * widening - offset
        return np.vstack([predictions.T, spread, self.dissimilarity(blocks[0])])

    @property
    def output_names(self) -> list[str]:
        """The names of a map's bands, or of a table's columns."""
        novelty = [UNFAMILIAR, "dissimilarity"]
        probabilities = [f"p({name})" for name in self.label.bands]
        if self.label.categorical:
            return [CLASS, "probability", *novelty, *probabilities]
        if self.store.kind.has_several_classes:
            return [*probabilities, *novelty]
        ends = ["lower", "upper"] if self.interval else []
        mean = [MEAN] if self.interval and self.interval.smearing else []
        return ["prediction", *ends, *novelty, *mean]

    @property
    def output_units(self) -> list[str]:
        with_units = ("prediction", "lower", "upper", MEAN)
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
            if self.interval and self.interval.smearing:
                bands.append(self.interval.smearing * (1 + bands[0]) - 1)
        return np.where(np.isnan(assessed[0]), np.nan, bands)

    def describe_calibration(self) -> str:
        """Return a sentence on how far the intervals or probabilities can be trusted."""
        if not self.store.kind.is_regression:
            return "probabilities are not calibrated."
        if not self.interval:
            return "there is no interval, which takes splits.folds and at least 9 labelled tiles."
        if self.correction:
            return (
                f"the {COVERAGE_PERCENT}% interval narrows near the local labels, and is scaled by "
                f"{self.correction.widening:.2f} to cover them when each is left out."
            )
        inside, outside = self.interval.coverage_inside, self.interval.coverage_outside
        covered = "too few labels to measure" if isnan(inside) else f"{inside:.1%} of the labels"
        held_out = (
            "outside it, coverage is unknown, as no region was held out"
            if isnan(outside)
            else f"in {self.held_out}, which was held out, {outside:.1%}"
        )
        return (
            f"the {COVERAGE_PERCENT}% interval covered {covered} in the training region; "
            f"{held_out}."
        )

    @cached_property
    def trial_tiles(self) -> Tiles:
        """A few made-up tiles like those of training, on which a prediction is timed."""
        generator, store = np.random.default_rng(0), self.empty_store
        arrays = {name: generator.random(TRIAL_TILES) for name in COORDINATES}
        for name, modality in store.modalities.items():
            shape = TRIAL_TILES, *store.shape_of(name)
            arrays[name] = np.zeros(shape, dtype=int if modality.categorical else np.float32)
            if moments := self.context.data.statistics.get(name):
                bands_last = generator.normal(moments.mean, moments.std, (*shape[2:], *shape[:2]))
                arrays[name] = np.moveaxis(bands_last, (-2, -1), (0, 1))
        return Tiles(replace(store, arrays=arrays), np.arange(TRIAL_TILES))

    @property
    def empty_store(self) -> ArrayStore:
        """A store with the model's modalities and no tiles, to `replace` the arrays of."""
        store = self.store
        return ArrayStore(store.task_kind, store.tile_size, store.modalities, store.label)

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
