"""What a training method optimises."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from earthadapt.models.heads import Head
from earthadapt.tiles.store import LABEL

Batch = Mapping[str, Tensor]


class Objective(nn.Module):
    """All its parameters are trained, and its state is what the checkpoint stores."""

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
    """Tiles differ in how many values they hold, so equal parts do not weigh the same."""
    return 1.0 if part is whole else count(part) / count(whole).clamp(min=1)
