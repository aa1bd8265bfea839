"""How well the modalities of a split are reconstructed."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from earthadapt.tiles.modality import MISSING_CLASS, Modality


class ReconstructionQuality:
    """R² over a modality's valid z-scores, or the mean accuracy of the classes that occur."""

    def __init__(self, modalities: Sequence[Modality]) -> None:
        self._modalities = modalities
        self._sums: dict[str, np.ndarray] = {}

    def add(self, outputs: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
        for modality in self._modalities:
            tally = _hits if modality.categorical else _errors
            sums = tally(outputs[modality.name], targets[modality.name]).cpu().numpy()
            self._sums[modality.name] = self._sums.get(modality.name, 0) + sums

    def take(self) -> dict[str, dict[str, float]]:
        """The scores since the last call. A modality without values or variation has none."""
        scores = {}
        for modality in self._modalities:
            sums = self._sums.pop(modality.name)
            if modality.categorical:
                hits, counts = sums
                if counts.any():
                    scores[modality.name] = float(np.mean(hits[counts > 0] / counts[counts > 0]))
                continue
            count, total, squares, squared_error = sums
            variation = squares - total**2 / max(count, 1)
            if variation > 1e-9 * squares:
                scores[modality.name] = float(1 - squared_error / variation)
        return {"reconstruction": scores}


def _errors(output: Tensor, target: Tensor) -> Tensor:
    valid = target.isfinite()
    truth, guess = target[valid].double(), output[valid].double()
    return torch.stack(
        [valid.sum(), truth.sum(), truth.square().sum(), (guess - truth).square().sum()]
    )


def _hits(logits: Tensor, target: Tensor) -> Tensor:
    counted = (target[logits.argmax(dim=1) == target], target[target != MISSING_CLASS])
    return torch.stack([each.bincount(minlength=logits.shape[1]) for each in counted])
