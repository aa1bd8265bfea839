"""`fused`: trees on every modality and on the encoder's reconstruction errors, and the encoder.

The trees never see a prediction of the label, which on training tiles would be too good.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit, logit

from earthadapt.methods import trees
from earthadapt.methods.features import across_bands, usable
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import JointModel
from earthadapt.methods.settings import FusedSettings
from earthadapt.models.device import device_name
from earthadapt.tiles.folds import chosen_by_folds
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS

COLUMNS_PER_SPLIT = 0.3  # a share, so that the two sets of trees err differently
BLANKED_COPIES, BLANKED_SHARE = 3, 0.3
LEAST_PROBABILITY = 1e-6
Blocks = dict[str, np.ndarray]  # by modality, its columns: a row for each tile or pixel


def predictor(settings: FusedSettings, context: Context) -> Predictor:
    fusion = Fusion(settings, context)
    share: float | None = chosen_by_folds(context.job, "encoder_share")
    if share is None:
        share = fusion.validated_share()

    def predict(tiles: Tiles) -> Predictions:
        for positions in tiles.batches(fusion.batch_size):
            yield positions, fusion.predict(tiles, positions, [share])[0]

    notes = fusion.joint.notes() | {"encoder_share": share}
    return Predictor(predict, device_name(fusion.joint.device), notes)


class Fusion:
    def __init__(self, settings: FusedSettings, context: Context) -> None:
        self._settings, self._context, train = settings, context, context.data.train
        self.joint, self._modalities = JointModel(context), usable(train.modalities)
        self.batch_size = min(settings.batch_size, trees.batch_size(train))
        self._of_classes = not TASK_KINDS[context.data.task_kind].is_regression
        parts, extras, labels = [], [], []
        for positions, pixels, values in trees.training_rows(settings, context, self.batch_size):
            parts.append(self._blocks(train, positions, pixels))
            extras.append(self._encode(train, positions)[1][self._tile_of(positions, pixels)])
            labels.append(values)
        self._labels = np.concatenate(labels)
        self._training = {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
        # The trees know what to do without these, having learnt from tiles that lack them.
        self._often_absent = {
            name for name, block in self._training.items() if _absent(block).mean() > 0.05
        }
        table = _joined(self._training.values())
        self._plain = self._fit(table, self._labels)
        self._with_errors = self._fit(
            _joined([table, np.concatenate(extras)]), self._labels, COLUMNS_PER_SPLIT
        )

    def predict(
        self, tiles: Tiles, positions: np.ndarray, shares: Iterable[float]
    ) -> list[np.ndarray]:
        """Return the predictions for each share that the encoder might have."""
        blocks, (encoded, extras) = self._blocks(tiles, positions), self._encode(tiles, positions)
        tile_of, table = self._tile_of(positions), _joined(blocks.values())
        lacks = {
            name: np.asarray(_absent(block).reshape(len(positions), -1).all(axis=1))[tile_of]
            for name, block in blocks.items()
        }
        values = (self._plain(table) + self._with_errors(_joined([table, extras[tile_of]]))) / 2
        unusual = sum(lacks[name] for name in lacks.keys() - self._often_absent)
        if len(rows := np.flatnonzero(unusual)):
            values[rows] = self._for_gaps(table[rows])
        correction = self._linear(np.moveaxis(encoded, 1, -1).reshape(values.shape)) - values
        if inputs := [lacks[name] for name in self.joint.encoder.inputs if name in lacks]:
            correction[np.logical_and.reduce(inputs)] = 0  # the encoder saw nothing
        mixed = (values + share * correction for share in shares)
        return [
            trees.shaped_like_labels(
                expit(each) if self._of_classes else each, len(positions), self._context
            )
            for each in mixed
        ]

    def validated_share(self) -> float:
        """Choose the share by the squared error on validation tiles, which no member has fitted."""
        val, shares = self._context.data.val, np.linspace(0, self._settings.max_encoder_share, 5)
        errors = np.zeros(len(shares))
        for positions in val.batches(self.batch_size):
            labels = val.labels(positions)
            errors += [
                np.nansum((each - labels) ** 2) for each in self.predict(val, positions, shares)
            ]
        return float(shares[errors.argmin()])

    @cached_property
    def _for_gaps(self) -> Callable[[np.ndarray], np.ndarray]:
        """Trees that have met each modality's absence, in copies with some blanked at random."""
        generator = np.random.default_rng(self._context.seed)
        copies = [
            _joined(
                np.where(generator.random((len(block), 1)) < BLANKED_SHARE, np.nan, block)
                for block in self._training.values()
            )
            for _ in range(BLANKED_COPIES)
        ]
        return self._fit(np.concatenate(copies), np.tile(self._labels, (BLANKED_COPIES, 1)))

    def _fit(
        self, table: np.ndarray, labels: np.ndarray, columns_per_split: float = 1
    ) -> Callable[[np.ndarray], np.ndarray]:
        model = trees.fit(table, labels, self._settings, self._context, columns_per_split)
        return lambda rows: self._linear(model(rows))

    def _linear(self, values: np.ndarray) -> np.ndarray:
        """Return logits to average, or the least sure member would rank the rare classes."""
        values = values.astype(np.float64)
        return (
            logit(values.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))
            if self._of_classes
            else values
        )

    def _blocks(
        self, tiles: Tiles, positions: np.ndarray, pixels: np.ndarray | None = None
    ) -> Blocks:
        per_pixel = self._context.data.label.per_pixel
        return {
            each.name: trees.table_of([each], tiles, positions, per_pixel, pixels)
            for each in self._modalities
        }

    def _tile_of(self, positions: np.ndarray, pixels: np.ndarray | None = None) -> np.ndarray:
        data = self._context.data
        rows_a_tile = data.train.tile_size**2 if data.label.per_pixel else 1
        return (
            np.arange(len(positions) * rows_a_tile) if pixels is None else pixels
        ) // rows_a_tile

    @torch.no_grad()
    def _encode(self, tiles: Tiles, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The encoder's predictions, and each tile's further columns."""
        inputs, targets = self.joint.load(tiles, positions)
        features = self.joint.encoder(inputs)
        losses = self.joint.decoder.losses(features, targets)
        columns = [losses[each.name].cpu().numpy()[:, None] for each in self._modalities]
        columns += [
            across_bands(inputs[each.name].cpu().numpy())
            for each in self._modalities
            if not (each.per_pixel or each.categorical) and each.channels > 2
        ]
        return self.joint.head.predict(features).cpu().numpy(), _joined(columns)


def _joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(blocks), axis=1)


def _absent(block: np.ndarray) -> np.ndarray:
    return np.asarray(np.isnan(block).all(axis=1))
