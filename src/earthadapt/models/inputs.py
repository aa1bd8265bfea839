"""From source units to what networks see.

Steps that several encoders take between a batch and their network.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import isqrt

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.sentinel_settings import MultisensorSettings, PhotoSettings
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import Modality
from earthadapt.tiles.splits import Moments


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


class Bands(nn.Module):
    """Bands of one modality, by name. Without names, all of them."""

    def __init__(self, spec: ModelSpec, modality: str, names: Sequence[str] = ()) -> None:
        super().__init__()
        if spec.modalities[modality].categorical:
            raise UserError(
                f"encoders: {modality} has a colour table, and so holds classes. Give the encoder "
                "another input, or the layer `categorical: false`."
            )
        stored = spec.modalities[modality].bands
        self.modality = modality
        self.positions = [stored.index(name) for name in names or stored]

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return batch[self.modality][:, self.positions]


class ZScores(Standardise):
    """Standardises each band. No data becomes 0."""

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        super().__init__(Moments(np.asarray(mean), np.asarray(std)))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values).nan_to_num(0, 0, 0)


class UnitRange(nn.Module):
    """Scales from 0 to `full_scale`, or else between each tile and band's own extremes."""

    def __init__(self, full_scale: float | None) -> None:
        super().__init__()
        self.full_scale = full_scale

    def forward(self, image: Tensor) -> Tensor:
        if self.full_scale:
            return (image / self.full_scale).clamp(0, 1)
        least = image.nan_to_num(torch.inf).amin(dim=(2, 3), keepdim=True)
        span = image.nan_to_num(-torch.inf).amax(dim=(2, 3), keepdim=True) - least
        return (image - least) / torch.where(span > 0, span, 1)


def unit_range(settings: PhotoSettings, spec: ModelSpec) -> UnitRange:
    if settings.full_scale != "training":
        return UnitRange(None if settings.full_scale == "tile" else float(settings.full_scale))
    moments, bands = spec.statistics[settings.input], Bands(spec, settings.input, settings.bands)
    return UnitRange(float((moments.mean + 3 * moments.std)[bands.positions].max()))


class RadarPass(nn.Module):
    """VV and VH of each tile's pass with the most values, and of the first on a tie."""

    def __init__(self, spec: ModelSpec, settings: MultisensorSettings) -> None:
        super().__init__()
        self.passes = nn.ModuleList(Bands(spec, settings.radar, p) for p in settings.radar_passes)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        passes = torch.stack([bands(batch) for bands in self.passes], dim=1)
        best = passes.isfinite().flatten(2).sum(dim=2).argmax(dim=1)
        return passes[torch.arange(len(passes), device=best.device), best]


def channels(modality: Modality, values: Tensor) -> Tensor:
    """Return bands with 0 for no data, or one-hot classes with one more for no data."""
    if not modality.categorical:
        return values.nan_to_num(0, 0, 0)
    classes = modality.channels + 1
    return functional.one_hot(values % classes, classes).movedim(-1, 1).float()  # -1 comes last


def as_map(tokens: Tensor) -> Tensor:
    """Reshape (B, patches, width) to (B, width, h, w)."""
    side = isqrt(tokens.shape[1])
    return tokens.transpose(1, 2).unflatten(2, (side, side))
