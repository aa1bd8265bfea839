"""How well the modalities of a split are reconstructed."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from earthadapt.tiles.modality import MISSING_CLASS, StoredModality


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
