"""Choosing the number of adaptation steps on validation batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from earthadapt.adaptation.quick_layers import quick_layers
from earthadapt.adaptation.ttt import Update, exact_update, features_to_adapt, restored_afterwards
from earthadapt.models.decoder import ModalityDecoder


def task_loss_by_step(
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    task_loss: Callable[[Tensor], Tensor],
    steps: int,
    step_size: float,
    update: Update = exact_update,
) -> list[float]:
    """One batch's task loss after 0 to `steps` steps."""
    with (
        restored_afterwards(encoder, decoder),
        torch.enable_grad(),
        quick_layers(encoder),
        decoder.checking_classes_once(targets),
    ):
        features = features_to_adapt(encoder, inputs)
        losses = [task_loss(features.detach()).detach()]
        for _ in range(steps):
            update(encoder, features, decoder.losses(features, targets), step_size)
            # One forward pass scores this step and starts the next.
            features = encoder(inputs)
            losses.append(task_loss(features.detach()).detach())
    return torch.stack(losses).tolist()


def choose_step_count(losses_by_batch: Sequence[Sequence[float]], min_steps: int) -> int:
    """The mean of each batch's best step (the first on a tie), rounded half to even."""
    losses = np.nan_to_num(np.array(losses_by_batch)[:, min_steps:], nan=np.inf)
    return round(float(np.mean(losses.argmin(axis=1) + min_steps)))


def choose_steps_and_size(
    losses_by_size: Mapping[float, Sequence[Sequence[float]]], min_steps: int
) -> tuple[int, float]:
    """The lowest mean loss over the batches; on a tie, the fewest and smallest steps."""
    sizes = sorted(losses_by_size)
    means = np.array([np.mean(losses_by_size[size], axis=0)[min_steps:] for size in sizes])
    steps, size = divmod(int(np.nan_to_num(means.T, nan=np.inf).argmin()), len(sizes))
    return min_steps + steps, sizes[size]
