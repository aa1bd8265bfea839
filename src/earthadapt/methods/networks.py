"""`lp` and `ft`: predictions of a checkpoint as it is.

How well the modalities of a split are reconstructed.

`jt`: predictions of a jointly trained checkpoint as it is, and what adaptation starts from.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earthadapt.adaptation.batching import geographic_batches, random_batches
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.settings import MethodSettings
from earthadapt.models.device import device_name, prepare_device
from earthadapt.models.encoders.base import weights_of
from earthadapt.models.inputs import ReconstructionTargets, as_tensors
from earthadapt.models.model import Checkpoint, Reconstruction
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.subset import Tiles

BATCH_SIZE = 64
Batch = dict[str, Tensor]


class TrainedModel:
    """A job's checkpoint, in eval mode on the device."""

    def __init__(self, job: Job) -> None:
        self.device = prepare_device()
        self.checkpoint = Checkpoint.read(job.inputs["checkpoint"])
        self.model = self.checkpoint.model(weights_of(job)).to(self.device)
        self.encoder, self.head = self.model.encoder, self.model.head
        self._targets = ReconstructionTargets(self.model.spec).to(self.device)

    def load(self, tiles: Tiles, positions: np.ndarray) -> tuple[Batch, Batch]:
        """The encoder's inputs, and a decoder's targets."""
        names = dict.fromkeys([*tiles.modalities, *self.encoder.inputs])
        batch = as_tensors(tiles.read(names, positions), self.device)
        return batch, self._targets(batch)

    @torch.no_grad()
    def predict(self, batch: Mapping[str, Tensor]) -> np.ndarray:
        return self.model.head.predict(self.model.encoder(batch)).cpu().numpy()

    def notes(self) -> dict[str, Any]:
        notes = self.checkpoint.notes
        return {
            "checkpoint": {
                "digest": self.checkpoint.digest,
                "best_epoch": notes["best_epoch"],
                **notes["provenance"],
            }
        }


def predictor(settings: MethodSettings, context: Context) -> Predictor:
    trained = TrainedModel(context.job)

    def predict(tiles: Tiles) -> Predictions:
        for positions in tiles.batches(BATCH_SIZE):
            inputs = tiles.read(trained.model.encoder.inputs, positions)
            yield positions, trained.predict(as_tensors(inputs, trained.device))

    return Predictor(predict, device_name(trained.device), trained.notes())


class ReconstructionQuality:
    """R² over a modality's valid z-scores, or the mean accuracy of the classes that occur.

    With `as_authors`, the R² of an encoding is the mean of its channels', and a class that is only
    predicted counts as 0. The sums stay on the device until `take`.
    """

    def __init__(self, modalities: Sequence[StoredModality], as_authors: bool = False) -> None:
        self._modalities, self._as_authors = modalities, as_authors
        self._sums: dict[str, Tensor] = {}

    def add(self, outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
        for modality in self._modalities:
            tally = _class_counts if modality.categorical else _channel_sums
            sums = tally(outputs[modality.name], targets[modality.name])
            self._sums[modality.name] = self._sums.get(modality.name, 0) + sums

    def take(self) -> dict[str, dict[str, float]]:
        """The scores since the last call. A modality without values or variation has none."""
        scores = {each.name: self._score(each) for each in self._modalities}
        return {"reconstruction": {name: s for name, s in scores.items() if s is not None}}

    def _score(self, modality: StoredModality) -> float | None:
        sums = self._sums.pop(modality.name).cpu().numpy()
        if modality.categorical:
            hits, labelled, predicted = sums
            counted = labelled + predicted > 0 if self._as_authors else labelled > 0
            return float(np.mean((hits / labelled.clip(1))[counted])) if counted.any() else None
        if self._as_authors and modality.encodes:
            return float(np.mean([_r2(*channel) or 0 for channel in sums.T]))
        return _r2(*sums.sum(axis=1))


def _r2(count: float, total: float, squares: float, squared_error: float) -> float | None:
    variation = squares - total**2 / max(count, 1)
    return float(1 - squared_error / variation) if variation > 1e-9 * squares else None


def _channel_sums(output: Tensor, target: Tensor) -> Tensor:
    """Return (4, channels), in the order of `_r2`'s arguments."""
    valid = target.isfinite()
    truth, guess = (torch.where(valid, each, 0).double() for each in (target, output))
    axes = [0, *range(2, target.ndim)]
    parts = valid, truth, truth.square(), (guess - truth).square()
    return torch.stack([part.sum(axes, dtype=torch.float64) for part in parts])


def _class_counts(logits: Tensor, target: Tensor) -> Tensor:
    """Return (3, classes): how often each class is hit, labelled and predicted."""
    truth, guess = target.flatten(), logits.argmax(dim=1).flatten()
    known, none = truth != MISSING_CLASS, truth.new_zeros(logits.shape[1])
    counted = (guess, guess == truth), (truth.clamp(min=0), known), (guess, known)
    return torch.stack([none.index_add(0, classes, taken.long()) for classes, taken in counted])


class JointModel(TrainedModel):
    def __init__(self, context: Context) -> None:
        super().__init__(context.job)
        reconstruction = Reconstruction.restored(self.checkpoint, self.model)
        self.decoder = reconstruction.to(self.device).requires_grad_(False).decoder
        modalities = list(self.model.spec.modalities.values())
        self.quality = ReconstructionQuality(modalities, context.authors_scores)

    @torch.no_grad()
    def predict_and_reconstruct(self, inputs: Batch, targets: Mapping[str, Tensor]) -> np.ndarray:
        features = self.encoder(inputs)
        self.quality.add(self.decoder(features), targets)
        return self.head.predict(features).cpu().numpy()


def joint_predictor(settings: MethodSettings, context: Context) -> Predictor:
    if not context.is_scored:  # the decoder would take half of a map's time, and serve nothing
        return predictor(settings, context)
    joint = JointModel(context)

    def predict(tiles: Tiles) -> Predictions:
        for positions in tiles.batches(BATCH_SIZE):
            yield positions, joint.predict_and_reconstruct(*joint.load(tiles, positions))

    return Predictor(predict, device_name(joint.device), joint.notes(), joint.quality.take)


def batches_of(tiles: Tiles, batching: str, size: int, seed: int) -> list[np.ndarray]:
    if batching == "random":
        return random_batches(len(tiles), size, seed)
    try:
        return geographic_batches(tiles.lon, tiles.lat, size)
    except ValueError as error:
        raise UserError(f"methods: {error}. Use random batches, as ttt does.") from error
