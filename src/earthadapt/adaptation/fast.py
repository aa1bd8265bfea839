"""A TTT-MMR update with one backward pass through the encoder.

The exact update needs a pass for each modality only to learn its gradient's length. Here that is
estimated at the features: the length that it would have in one more linear layer, times a ratio
that is measured once for each modality.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, Self

import torch
from torch import Tensor, nn

from earthadapt.adaptation.batched import NORM_EPSILON
from earthadapt.adaptation.ttt import (
    descend,
    features_to_adapt,
    present_losses,
    restored_afterwards,
)
from earthadapt.models.decoder import ModalityDecoder


@dataclass(frozen=True)
class FastUpdate:
    ratios: dict[str, float]

    @classmethod
    def calibrated(
        cls,
        encoder: nn.Module,
        decoder: ModalityDecoder,
        batches: Iterable[tuple[Any, Mapping[str, Tensor]]],
    ) -> Self:
        """Calibrate on batches of inputs and targets. Each costs as much as one exact step."""
        measured = defaultdict(list)
        with restored_afterwards(encoder, decoder), torch.enable_grad():
            parameters = [p for p in encoder.parameters() if p.requires_grad]
            for inputs, targets in batches if parameters else ():
                features = features_to_adapt(encoder, inputs)
                for name, loss in present_losses(decoder.losses(features, targets)).items():
                    pull, *gradients = torch.autograd.grad(
                        loss, [features, *parameters], retain_graph=True, materialize_grads=True
                    )
                    ratio = nn.utils.get_total_norm(gradients) / _length_in_a_layer(pull, features)
                    if ratio.isfinite() and ratio > 0:
                        measured[name].append(ratio.item())
        return cls({name: geometric_mean(ratios) for name, ratios in measured.items()})

    def __call__(
        self, encoder: nn.Module, features: Tensor, losses: Mapping[str, Tensor], step_size: float
    ) -> None:
        parameters = [p for p in encoder.parameters() if p.requires_grad]
        present = present_losses(losses)
        if not present or not parameters:
            return
        usual = geometric_mean(self.ratios.values() or [1])  # for one that calibration never saw
        total = torch.zeros_like(features)
        for name, loss in present.items():
            (pull,) = torch.autograd.grad(loss, features, retain_graph=True)
            length = self.ratios.get(name, usual) * _length_in_a_layer(pull, features)
            total += pull / (length + NORM_EPSILON)
        direction = torch.autograd.grad(features, parameters, total, materialize_grads=True)
        descend(encoder, parameters, direction, step_size / len(present))


def _length_in_a_layer(pull: Tensor, features: Tensor) -> Tensor:
    """Return a length of `pull` that grows when the pixels of a batch pull the same way."""
    return torch.einsum("bchw,bdhw->cd", pull.float(), features.detach().float()).norm()
