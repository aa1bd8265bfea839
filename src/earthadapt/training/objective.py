"""What a training method optimises."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder
from earthadapt.models.heads import Head
from earthadapt.tiles.store import LABEL

Batch = Mapping[str, Tensor]


class Objective(nn.Module):
    """What is trained: all its parameters. Its state is what the checkpoint stores."""

    head: Head

    def features(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def loss(self, part: Batch, whole: Batch) -> Tensor:
        """What `part` adds to the loss of the batch `whole`."""
        return self.task_loss(self.features(part), part, whole)

    def task_loss(self, features: Tensor, part: Batch, whole: Batch) -> Tensor:
        labelled = share(lambda batch: batch[LABEL].isfinite().sum(), part, whole)
        return labelled * self.head.loss(features, part[LABEL])


def share(count: Callable[[Batch], Tensor], part: Batch, whole: Batch) -> Tensor | float:
    """Return a part's share of a batch's values. Tiles differ in how many they hold."""
    return 1.0 if part is whole else count(part) / count(whole).clamp(min=1)


def encode(encoder: Encoder, batch: Mapping[str, Tensor], precision: str) -> Tensor:
    device = batch[encoder.inputs[0]].device
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
        return encoder(batch).float()
