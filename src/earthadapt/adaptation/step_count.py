"""Choosing the number of adaptation steps on validation batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from earthadapt.adaptation.ttt import restored_afterwards, take_step
from earthadapt.models.decoder import ModalityDecoder


def task_loss_by_step(
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    task_loss: Callable[[Tensor], Tensor],
    steps: int,
    step_size: float,
) -> list[float]:
    """One batch's task loss after 0 to `steps` steps."""
    with restored_afterwards(encoder, decoder), torch.enable_grad():
        features = encoder(inputs)
        losses = [task_loss(features.detach()).item()]
        for _ in range(steps):
            take_step(encoder, decoder.losses(features, targets), step_size)
            # One forward pass scores this step and starts the next.
            features = encoder(inputs)
            losses.append(task_loss(features.detach()).item())
    return losses


def choose_step_count(losses_by_batch: Sequence[Sequence[float]], min_steps: int) -> int:
    """The mean of each batch's best step (the first on a tie), rounded half to even."""
    losses = np.nan_to_num(np.array(losses_by_batch)[:, min_steps:], nan=np.inf)
    return round(float(np.mean(losses.argmin(axis=1) + min_steps)))
