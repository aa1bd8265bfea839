"""Bilinear upsampling as two small matrix products."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional


def upsample(maps: Tensor, size: int) -> Tensor:
    """Upsample as torch's bilinear `interpolate` does, but with a repeatable gradient on CUDA."""
    rows, columns = _axis_weights(maps, size)
    return rows @ (maps @ columns.T)


def mean_of_upsampled(maps: Tensor, size: int) -> Tensor:
    """`upsample(maps, size).mean((2, 3))`. A plain mean is off unless the grid divides `size`."""
    rows, columns = _axis_weights(maps, size)
    return maps @ columns.mean(dim=0) @ rows.mean(dim=0)


def _axis_weights(maps: Tensor, size: int) -> tuple[Tensor, Tensor]:
    height, width = maps.shape[-2:]
    return (
        _interpolation(height, size, maps.dtype, maps.device),
        _interpolation(width, size, maps.dtype, maps.device),
    )


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a tensor cached during inference could never join a backward pass
def _interpolation(length: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the matrix (size, length) that interpolates along one axis."""
    identity = torch.eye(length, dtype=torch.float64)[None]
    weights = functional.interpolate(identity, size, mode="linear", align_corners=False)
    return weights[0].T.to(device, dtype).contiguous()
