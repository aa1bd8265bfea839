"""The steps between a batch in source units and a network: choosing bands, and scaling them.

A batch maps each modality's name to a tensor. Continuous modalities are (B, C, H, W) or (B, C),
with NaN for no data. Categorical ones are (B, H, W) or (B,), with -1.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.sentinel_settings import MultisensorSettings, RgbSettings
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import Modality

Batch = Mapping[str, Tensor]


def as_tensors(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values).to(device) for name, values in arrays.items()}


class Bands(nn.Module):
    """Selects the named bands of one modality from a batch. Without names, it selects all."""

    def __init__(self, spec: ModelSpec, modality: str, names: Sequence[str] = ()) -> None:
        super().__init__()
        if spec.modalities[modality].categorical:
            raise UserError(
                f"encoders: {modality} has a colour table, and so holds classes. Give the encoder "
                "another input, or the layer `categorical: false`."
            )
        stored = spec.modalities[modality].bands
        self.modality = modality
        self.indices = [stored.index(name) for name in names or stored]

    def forward(self, batch: Batch) -> Tensor:
        return batch[self.modality][:, self.indices]


class RadarPass(nn.Module):
    """Selects VV and VH of each tile's pass with the most valid pixels, or the first on a tie."""

    def __init__(self, spec: ModelSpec, settings: MultisensorSettings) -> None:
        super().__init__()
        self.passes = nn.ModuleList(Bands(spec, settings.radar, p) for p in settings.radar_passes)

    def forward(self, batch: Batch) -> Tensor:
        passes = torch.stack([bands(batch) for bands in self.passes], dim=1)
        best = passes.isfinite().flatten(2).sum(dim=2).argmax(dim=1)
        return passes[torch.arange(len(passes), device=best.device), best]


class _Standardise(nn.Module):
    """Turns each band into z-scores. NaN stays NaN."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        super().__init__()
        register_constants(self, mean=mean, std=std)

    def forward(self, values: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (values.ndim - 2)
        return (values - self.mean.view(shape)) / self.std.view(shape)


class ZScores(_Standardise):
    """Turns each band into z-scores, with 0 for no data."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values).nan_to_num(0, 0, 0)


def training_z_scores(spec: ModelSpec, bands: Bands) -> ZScores:
    """Return the standardisation of these bands by their moments over the training tiles."""
    moments = spec.statistics[bands.modality]
    return ZScores(moments.mean[bands.indices], moments.std[bands.indices])


class UnitRange(nn.Module):
    """Maps 0 to `full_scale` onto 0 to 1. Without it, each tile's band is min-max scaled."""

    def __init__(self, full_scale: float | None) -> None:
        super().__init__()
        self.full_scale = full_scale

    def forward(self, image: Tensor) -> Tensor:
        if self.full_scale:
            return (image / self.full_scale).clamp(0, 1)
        minimum = image.nan_to_num(torch.inf).amin(dim=(2, 3), keepdim=True)
        span = image.nan_to_num(-torch.inf).amax(dim=(2, 3), keepdim=True) - minimum
        return (image - minimum) / torch.where(span > 0, span, 1)


def unit_range(settings: RgbSettings, spec: ModelSpec) -> UnitRange:
    """Return the scaling that an RGB encoder's setting `full_scale` asks for."""
    if settings.full_scale != "training":
        return UnitRange(None if settings.full_scale == "tile" else float(settings.full_scale))
    moments = spec.statistics[settings.input]
    bands = Bands(spec, settings.input, settings.bands)
    return UnitRange(float((moments.mean + 3 * moments.std)[bands.indices].max()))


class ReconstructionTargets(nn.Module):
    """Selects the named modalities, or all, and z-scores the measured ones. NaN stays NaN.

    Classes and encodings pass unchanged. The result is the decoder's targets, and also the input
    of the encoders that read any modality.
    """

    def __init__(self, spec: ModelSpec, names: Iterable[str] | None = None) -> None:
        super().__init__()
        self.names = list(spec.modalities if names is None else names)
        self.measured = [name for name in self.names if name in spec.statistics]
        moments = [spec.statistics[name] for name in self.measured]
        self.scalers = nn.ModuleList(_Standardise(m.mean, m.std) for m in moments)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        scalers = zip(self.measured, self.scalers, strict=True)
        return {n: batch[n] for n in self.names} | {n: scale(batch[n]) for n, scale in scalers}


def as_channels(modality: Modality, batch: Batch) -> Tensor:
    """Return a modality as float channels: bands with 0 for no data, or one-hot classes.

    Classes get one more channel, the last, for no data.
    """
    values = batch[modality.name]
    if not modality.categorical:
        return values.nan_to_num(0, 0, 0)
    classes = modality.channels + 1
    return functional.one_hot(values % classes, classes).movedim(-1, 1).float()


def count_channels(modalities: Iterable[Modality]) -> int:
    """Return how many channels `as_channels` gives for these modalities together."""
    return sum(m.channels + 1 if m.categorical else m.channels for m in modalities)


def register_constants(module: nn.Module, **constants: ArrayLike) -> None:
    """Add float32 buffers that move with the module, but stay out of its checkpoint."""
    for name, values in constants.items():
        module.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
