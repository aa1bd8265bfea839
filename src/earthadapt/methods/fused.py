"""`fused`: boosted trees on every modality, averaged with the prediction of a `jt` checkpoint.

1. One set of trees is fitted as in `trees`. A second also sees the decoder's reconstruction losses,
   and summaries of series such as monthly rain. The two are averaged.
2. A tile that lacks a modality that nearly all training tiles have is predicted by a third set
   instead, fitted with modalities blanked at random.
3. The network's prediction is mixed in, with the share that is best on the validation tiles.

Probabilities are averaged as logits. No tree sees the network's prediction, which on training tiles
would be too good.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit, logit

from earthadapt.methods import features
from earthadapt.methods.features import Samples, shape_like_labels
from earthadapt.methods.interface import (
    Arrays,
    Context,
    Predictions,
    Predictor,
    prefix_arrays,
    select_arrays,
)
from earthadapt.methods.networks import TrainedModel
from earthadapt.methods.settings import FusedSettings
from earthadapt.methods.trees import Model, fit_boosted_trees, model_from_arrays
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS

MAX_FEATURES = 0.3  # of the second set's splits, so that it errs differently from the first
RARELY_MISSING = 0.05  # a share of the training rows
BLANKED_COPIES = 3
BLANKED_SHARE = 0.3
MIN_PROBABILITY = 1e-6


def predictor(settings: FusedSettings, context: Context) -> Predictor:
    """Fit the trees, and choose the network's share. A refit takes the median of its folds'."""
    fusion = _Fusion(settings, context)
    share: float | None = context.earlier_choice("encoder_share")
    if share is None:
        share = fusion.choose_encoder_share()

    def predict(tiles: Tiles) -> Predictions:
        for indices in tiles.batches(fusion.batch_size):
            yield indices, fusion.predict(tiles, indices, [share])[0]

    notes = {"encoder_share": share}
    return Predictor(predict, fusion.trained, notes, finish_fitting=lambda: fusion.with_blanks)


class _Fusion:
    """The network, and the sets of trees, which are fitted on construction."""

    def __init__(self, settings: FusedSettings, context: Context) -> None:
        train = context.data.train
        self._settings, self._context = settings, context
        self._modalities = features.non_location_modalities(train.modalities)
        self._has_classes = not TASK_KINDS[context.data.task_kind].is_regression
        self.trained = TrainedModel(context.job)
        self.batch_size = min(settings.batch_size, features.tiles_per_batch(train))
        arrays = context.fit_once("fused", self._fit_two_sets)
        self._rarely_missing = arrays["rarely_missing"].tolist()
        self._plain = self._model(select_arrays(arrays, "plain"))
        self._with_losses = self._model(select_arrays(arrays, "with_losses"))

    @cached_property
    def _training(self) -> tuple[list[Samples], dict[str, np.ndarray], np.ndarray]:
        """The training rows in batches, each modality's table of them, and their labels."""
        pixels = self._settings.pixels_per_tile
        batches, labels = features.training_samples(self._context, self.batch_size, pixels)
        tables = [self._tables(samples) for samples in batches]
        return batches, {name: np.vstack([t[name] for t in tables]) for name in tables[0]}, labels

    def _fit_two_sets(self) -> Arrays:
        batches, tables, labels = self._training
        rarely_missing = [
            name
            for name, table in tables.items()
            if np.isnan(table).all(axis=1).mean() <= RARELY_MISSING
        ]
        table = np.hstack(list(tables.values()))
        extras = np.vstack([self._run_network(samples)[1] for samples in batches])
        plain = self._fit(table, labels)
        with_losses = self._fit(np.hstack([table, extras]), labels, MAX_FEATURES)
        arrays = prefix_arrays(plain, "plain") | prefix_arrays(with_losses, "with_losses")
        return arrays | {"rarely_missing": np.array(rarely_missing, dtype=str)}

    def predict(self, tiles: Tiles, indices: np.ndarray, shares: Iterable[float]) -> list:
        """Return the predictions, shaped like labels, for each of the network's `shares`."""
        data = self._context.data
        samples = Samples.every(tiles, indices, data.label.per_pixel)
        tables = self._tables(samples)
        network, extras = self._run_network(samples)
        table = np.hstack(list(tables.values()))
        trees = (self._plain(table) + self._with_losses(np.hstack([table, extras]))) / 2
        # For each row, whether its whole tile lacks the modality.
        lacks = {
            name: np.isnan(values).reshape(len(indices), -1).all(axis=1)[samples.tile_of_row]
            for name, values in tables.items()
        }
        if len(rows := np.flatnonzero(sum(lacks[name] for name in self._rarely_missing))):
            trees[rows] = self.with_blanks(table[rows])
        difference = self._to_logits(np.moveaxis(network, 1, -1).reshape(trees.shape)) - trees
        if lacks_input := [lacks[name] for name in self.trained.encoder.inputs if name in lacks]:
            difference[np.logical_and.reduce(lacks_input)] = 0  # the encoder saw nothing
        mixes = (trees + share * difference for share in shares)
        return [shape_like_labels(expit(mix) if self._has_classes else mix, data) for mix in mixes]

    def choose_encoder_share(self) -> float:
        """Return the share with the least squared error on validation tiles."""
        val = self._context.data.val
        shares = np.linspace(0, self._settings.max_encoder_share, 5)
        errors = np.zeros(len(shares))
        for indices in val.batches(self.batch_size):
            labels = val.labels(indices)
            errors += [np.nansum((mix - labels) ** 2) for mix in self.predict(val, indices, shares)]
        return float(shares[errors.argmin()])

    @cached_property
    def with_blanks(self) -> Model:
        """The third set of trees, fitted to copies of the table in which modalities are blanked."""
        generator = np.random.default_rng(self._context.seed)

        def blank(table: np.ndarray) -> np.ndarray:
            return np.where(generator.random((len(table), 1)) < BLANKED_SHARE, np.nan, table)

        def fit() -> Arrays:
            _, tables, labels = self._training
            copies = [[blank(table) for table in tables.values()] for _ in range(BLANKED_COPIES)]
            return self._fit(np.block(copies), np.tile(labels, (BLANKED_COPIES, 1)))

        return self._model(self._context.fit_once("fused with blanks", fit))

    def _fit(self, table: np.ndarray, labels: np.ndarray, max_features: float = 1.0) -> Arrays:
        return fit_boosted_trees(table, labels, self._settings, self._context, max_features)

    def _model(self, arrays: Arrays) -> Model:
        model = model_from_arrays(arrays)
        return lambda rows: self._to_logits(model(rows))

    def _to_logits(self, values: np.ndarray) -> np.ndarray:
        """Convert probabilities, whose mean would let the least sure member rank rare classes."""
        values = values.astype(np.float64)
        if not self._has_classes:
            return values
        return logit(values.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))

    def _tables(self, samples: Samples) -> dict[str, np.ndarray]:
        """Return each modality's own (rows, features)."""
        return {m.name: features.summary_table([m], samples) for m in self._modalities}

    @torch.no_grad()
    def _run_network(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return its predictions for the tiles, and the second set's extra (rows, features)."""
        inputs, targets = self.trained.load(samples.tiles, samples.indices)
        encoded = self.trained.encoder(inputs)
        losses = self.trained.decoder.losses(encoded, targets)
        columns = [losses[modality.name].cpu().numpy()[:, None] for modality in self._modalities]
        for modality in self._modalities:
            if not (modality.per_pixel or modality.categorical) and modality.channels > 2:
                columns.append(features.summarise_bands(inputs[modality.name].cpu().numpy()))
        predictions = self.trained.head.predict(encoded).cpu().numpy()
        return predictions, np.hstack(columns)[samples.tile_of_row]
