"""`lp`, `ft` and `jt`: the predictions of a trained checkpoint, without adaptation.

`TrainedModel` loads the checkpoint, for these and for every method that starts from one.
`JointModel` also scores how well the decoder of a `jt` checkpoint reconstructs the test tiles.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earthadapt.adaptation.batching import geographic_batches, random_batches
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.settings import MethodSettings
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.device import device_name, prepare_device
from earthadapt.models.encoders.base import weight_paths
from earthadapt.models.inputs import ReconstructionTargets, as_tensors
from earthadapt.models.model import Checkpoint, Reconstruction
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.subset import Tiles

BATCH_SIZE = 64

Batch = dict[str, Tensor]  # by modality


def predictor(settings: MethodSettings, context: Context) -> Predictor:
    """`lp` and `ft`: predict with the encoder and the head."""
    trained = TrainedModel(context.job)

    def predict(tiles: Tiles) -> Predictions:
        for indices in tiles.batches(BATCH_SIZE):
            yield indices, trained.predict(trained.load_inputs(tiles, indices))

    return Predictor(predict, trained, trained.notes_with_curve())


def joint_predictor(settings: MethodSettings, context: Context) -> Predictor:
    """`jt`: predict with the encoder and the head, and score the decoder's reconstructions."""
    if not context.is_scored:  # the decoder would take half of a map's time, and serve nothing
        return predictor(settings, context)
    joint = JointModel(context)

    def predict(tiles: Tiles) -> Predictions:
        for indices in tiles.batches(BATCH_SIZE):
            yield indices, joint.predict_and_reconstruct(*joint.load(tiles, indices))

    return Predictor(predict, joint, joint.notes_with_curve(), joint.quality.take)


def adaptation_batches(tiles: Tiles, batching: str, size: int, seed: int) -> list[np.ndarray]:
    """Divide the tiles into "random" or "geographic" batches of indices."""
    if batching == "random":
        return random_batches(len(tiles), size, seed)
    try:
        return geographic_batches(tiles.lon, tiles.lat, size)
    except ValueError as error:
        raise UserError(f"methods: {error}. Use random batches, as ttt does.") from error


class TrainedModel:
    """A job's checkpoint, in eval mode on the device."""

    def __init__(self, job: Job) -> None:
        self.device = prepare_device()
        self.device_name = device_name(self.device)
        self.checkpoint = Checkpoint.read(job.inputs["checkpoint"])
        self.model = self.checkpoint.model(weight_paths(job)).to(self.device)
        self.encoder, self.head = self.model.encoder, self.model.head
        self._targets = ReconstructionTargets(self.model.spec).to(self.device)

    @cached_property
    def decoder(self) -> ModalityDecoder:
        """The frozen decoder, which only a jointly trained checkpoint has."""
        decoder = Reconstruction.from_checkpoint(self.checkpoint, self.model).decoder
        return decoder.to(self.device).requires_grad_(False)

    def load_inputs(self, tiles: Tiles, indices: np.ndarray) -> Batch:
        """Return only what the encoder reads."""
        return as_tensors(tiles.read(self.encoder.inputs, indices), self.device)

    def load(self, tiles: Tiles, indices: np.ndarray) -> tuple[Batch, Batch]:
        """Return every modality twice: in source units as inputs, and standardised as targets."""
        names = dict.fromkeys([*tiles.modalities, *self.encoder.inputs])
        batch = as_tensors(tiles.read(names, indices), self.device)
        return batch, self._targets(batch)

    @torch.no_grad()
    def predict(self, inputs: Mapping[str, Tensor]) -> np.ndarray:
        return self.head.predict(self.encoder(inputs)).cpu().numpy()

    @torch.no_grad()
    def embed(self, tiles: Tiles) -> np.ndarray:
        """Return (tiles, width): the mean of the encoder's features over each tile."""
        batches = (self.load_inputs(tiles, indices) for indices in tiles.batches(BATCH_SIZE))
        return torch.cat([self.encoder(batch).mean(dim=(2, 3)).cpu() for batch in batches]).numpy()

    def predict_and_embed(
        self, predictor: Predictor, tiles: Tiles
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `predictor`'s results and `embed`'s. One pass gives both, unless it adapts."""
        if predictor.adapts_to:
            return predictor.predict_all(tiles), self.embed(tiles)
        pooled: list[np.ndarray] = []

        def keep(encoder: Any, inputs: Any, features: Tensor) -> None:
            pooled.append(features.mean(dim=(2, 3)).cpu().numpy())

        with self.encoder.register_forward_hook(keep):
            batches = [(*batch, pooled.pop()) for batch in predictor.predict(tiles)]
        indices, predictions, embeddings = map(np.concatenate, zip(*batches, strict=True))
        return predictions[np.argsort(indices)], embeddings[np.argsort(indices)]

    def notes(self) -> dict[str, Any]:
        """Return what a record's provenance says of the checkpoint."""
        notes = self.checkpoint.notes
        identity = {"digest": self.checkpoint.digest, "best_epoch": notes["best_epoch"]}
        return {"checkpoint": identity | notes["provenance"]}

    def notes_with_curve(self) -> dict[str, Any]:
        """Return `notes` with the learning curve's columns, so the report needs no checkpoint."""
        rows, parts = self.checkpoint.notes["curve"], self.checkpoint.notes.get("loss_curves", {})
        curve = {name: [row[name] for row in rows] for name in rows[0]}
        parts = {name: losses for name, losses in parts.items() if len(losses) == len(rows)}
        if "task_loss" in parts:
            curve["task_loss"] = parts.pop("task_loss")
        elif not self.checkpoint.part("decoder"):
            curve["task_loss"] = curve["loss"]
        if parts:
            means = np.ma.masked_invalid(list(parts.values())).mean(axis=0).filled(np.nan)
            curve["reconstruction_loss"] = means.tolist()
        return {"checkpoint": self.notes()["checkpoint"] | {"curve": curve}}

    def save(self, path: Path) -> None:
        """Write a checkpoint that needs no other file: a linear probe's gains its encoder."""
        encoder = {
            f"encoder.{name}": t.cpu().clone() for name, t in self.encoder.state_dict().items()
        }
        notes = self.checkpoint.notes
        notes = notes | {"provenance": notes["provenance"] | {"recipe": {}}}
        Checkpoint(self.model.spec, encoder | {**self.checkpoint.tensors}, notes).write(path)


class JointModel(TrainedModel):
    """A jointly trained checkpoint, whose reconstructions are scored in `quality`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.job)
        modalities = list(self.model.spec.modalities.values())
        self.quality = ReconstructionQuality(modalities, context.authors_scores)

    @torch.no_grad()
    def predict_and_reconstruct(self, inputs: Batch, targets: Mapping[str, Tensor]) -> np.ndarray:
        features = self.encoder(inputs)
        self.quality.add(self.decoder(features), targets)
        return self.head.predict(features).cpu().numpy()


class ReconstructionQuality:
    """A running score for each modality: R² of its z-scores, or the mean recall of its classes.

    `as_authors` follows the paper's code: the R² of an encoded location or date is the mean of its
    channels', and a class that is only predicted counts as 0. Sums stay on the device until `take`.
    """

    def __init__(self, modalities: Sequence[StoredModality], as_authors: bool = False) -> None:
        self._modalities = modalities
        self._as_authors = as_authors
        self._sums: dict[str, Tensor] = {}

    def add(self, outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
        for modality in self._modalities:
            summarise = _class_counts if modality.categorical else _channel_sums
            sums = summarise(outputs[modality.name], targets[modality.name])
            self._sums[modality.name] = self._sums.get(modality.name, 0) + sums

    def take(self) -> dict[str, dict[str, float]]:
        """Return the scores, and reset. A modality without values or variation has no score."""
        scores = {modality.name: self._pop_score(modality) for modality in self._modalities}
        return {"reconstruction": {name: s for name, s in scores.items() if s is not None}}

    def _pop_score(self, modality: StoredModality) -> float | None:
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
    target, output = (torch.where(valid, values, 0).double() for values in (target, output))
    axes = [0, *range(2, target.ndim)]
    terms = valid, target, target.square(), (output - target).square()
    return torch.stack([term.sum(axes, dtype=torch.float64) for term in terms])


def _class_counts(logits: Tensor, target: Tensor) -> Tensor:
    """Return (3, classes): how often each class is predicted correctly, labelled and predicted."""
    true, predicted = target.flatten(), logits.argmax(dim=1).flatten()
    known = true != MISSING_CLASS
    zeros = true.new_zeros(logits.shape[1])
    counted = (predicted, predicted == true), (true.clamp(min=0), known), (predicted, known)
    return torch.stack([zeros.index_add(0, classes, mask.long()) for classes, mask in counted])
