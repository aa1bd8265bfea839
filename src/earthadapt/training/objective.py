"""What a training method optimises."""

from collections.abc import Mapping

from torch import Tensor, nn

from earthadapt.models.heads import Head
from earthadapt.tiles.store import LABEL


class Objective(nn.Module):
    """All its parameters are trained, and its state is what the checkpoint stores."""

    head: Head

    def features(self, batch: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.head.loss(self.features(batch), batch[LABEL])
