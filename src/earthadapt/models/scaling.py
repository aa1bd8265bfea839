"""From source units to what networks see."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.statistics import Moments


class Standardise(nn.Module):
    """z-scores along the band axis. NaN stays NaN."""

    mean: Tensor
    std: Tensor

    def __init__(self, moments: Moments) -> None:
        super().__init__()
        for name, values in (("mean", moments.mean), ("std", moments.std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (values.ndim - 2)
        return (values - self.mean.view(shape)) / self.std.view(shape)


class ReconstructionTargets(nn.Module):
    """The decoder's targets: measured modalities as z-scores, classes and encodings as they are."""

    def __init__(self, spec: ModelSpec, names: Iterable[str] | None = None) -> None:
        super().__init__()
        self.names = list(spec.modalities if names is None else names)
        self.measured = [name for name in self.names if name in spec.statistics]
        self.scalers = nn.ModuleList(Standardise(spec.statistics[n]) for n in self.measured)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = zip(self.measured, self.scalers, strict=True)
        return {n: batch[n] for n in self.names} | {n: scale(batch[n]) for n, scale in scaled}


def as_tensors(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values).to(device) for name, values in arrays.items()}
