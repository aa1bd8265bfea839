"""The modality decoder, which reconstructs a tile's modalities from its feature map.

Joint training learns it beside the task head, and test-time adaptation minimises its losses. The
bilinear upsampling that it shares with the per-pixel heads is here too.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.runtime.errors import unknown_name_message
from earthadapt.tiles.modality import MISSING_CLASS, Modality


class ModalityDecoder(nn.Module):
    """Reconstructs every modality from an encoder's feature map, with one linear layer.

    The paper upsamples the features to the tile and then maps them to all channels. Both steps
    are linear, so this maps first, upsamples the per-pixel channels alone, and takes the per-tile
    channels from a weighted mean of the features. The results are the same.

    `weight` is (all channels, width) and `bias` (all channels,), in the order of `modalities`.
    """

    _classes_are_checked = False

    def __init__(self, width: int, modalities: Sequence[Modality], tile_size: int) -> None:
        super().__init__()
        self.modalities = tuple(modalities)
        self.tile_size = tile_size
        names = [modality.name for modality in self.modalities]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"give at least one modality, each under its own name; got {names}")
        if width < 1 or tile_size < 1:
            raise ValueError(f"width and tile_size must be positive; got {width} and {tile_size}")
        # The same initialisation as that of the paper's 1x1 convolution.
        layer = nn.Linear(width, sum(modality.channels for modality in self.modalities))
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Map features (B, width, h, w) to each modality, as (B, C, H, W) or (B, C).

        A categorical modality comes as logits.
        """
        width = self.weight.shape[1]
        if not isinstance(features, Tensor) or features.ndim != 4 or features.shape[1] != width:
            shape = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise ValueError(f"the encoder must return (B, {width}, h, w); got {shape}")
        channels = [modality.channels for modality in self.modalities]
        pooled = _upsampled_mean(features, self.tile_size)
        outputs = {}
        # One product per modality, so that its backward pass skips all the others.
        for modality, weight, bias in zip(
            self.modalities, self.weight.split(channels), self.bias.split(channels), strict=True
        ):
            if modality.per_pixel:
                coarse = torch.einsum("cd,bdhw->bchw", weight, features) + bias[:, None, None]
                outputs[modality.name] = upsample(coarse, self.tile_size)
            else:
                outputs[modality.name] = functional.linear(pooled, weight, bias)
        return outputs

    def losses(self, features: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each modality's loss per tile, of shape (B,), with NaN where a tile lacks it.

        Continuous targets are float, (B, C, H, W) or (B, C), with NaN where missing. Categorical
        ones are int64, (B, H, W) or (B,), with -1. A modality left out is missing from all tiles.
        """
        outputs = self(features)
        check_targets(self.modalities, outputs, targets, classes=not self._classes_are_checked)
        results = {}
        for modality in self.modalities:
            output, target = outputs[modality.name], targets.get(modality.name)
            # A tile's sum overflows half precision, and the NaN would pass for a missing modality.
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            if target is None:
                count = total = output.new_zeros(len(output))
            else:
                error = _cross_entropy if modality.categorical else _squared_error
                total, count = (x.reshape(len(output), -1).sum(1) for x in error(output, target))
            results[modality.name] = torch.where(count > 0, total / count.clamp(min=1), torch.nan)
        return results

    @contextmanager
    def check_classes_once(self, targets: Mapping[str, Tensor]) -> Iterator[None]:
        """Check the targets' classes on entry, and skip that check inside: it stalls a GPU."""
        for modality in self.modalities:
            if modality.name in targets:
                _check_classes(modality, targets[modality.name])
        self._classes_are_checked = True
        try:
            yield
        finally:
            self._classes_are_checked = False


def check_targets(
    modalities: Sequence[Modality],
    outputs: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    classes: bool = True,
) -> None:
    """Raise a ValueError for a target with a wrong name or shape or, with `classes`, class."""
    if unknown := sorted(targets.keys() - outputs.keys()):
        raise ValueError(unknown_name_message("modality", unknown[0], outputs))
    for modality in modalities:
        if modality.name in targets:
            _check_shape(modality, outputs[modality.name], targets[modality.name])
            if classes:
                _check_classes(modality, targets[modality.name])


def _squared_error(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    valid = target.isfinite()
    # Mask before squaring. Masking afterwards would give a finite loss with a NaN gradient.
    return torch.where(valid, output - target, 0).square(), valid


def _cross_entropy(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    losses = functional.cross_entropy(output, target, ignore_index=MISSING_CLASS, reduction="none")
    return losses, target != MISSING_CLASS


def _check_shape(modality: Modality, output: Tensor, target: Tensor) -> None:
    shape = (len(output), *output.shape[2:]) if modality.categorical else tuple(output.shape)
    dtype_fits = target.dtype == torch.int64 if modality.categorical else target.is_floating_point()
    if tuple(target.shape) != shape or not dtype_fits:
        expected = "int64" if modality.categorical else "float"
        raise ValueError(
            f"target {modality.name!r} must be {expected} with shape {shape}; "
            f"got {target.dtype} with shape {tuple(target.shape)}"
        )


def _check_classes(modality: Modality, target: Tensor) -> None:
    holds_classes = modality.categorical and target.dtype == torch.int64
    if holds_classes and ((target < MISSING_CLASS) | (target >= modality.channels)).any():
        raise ValueError(
            f"target {modality.name!r} must hold classes 0 to {modality.channels - 1}, or -1 "
            f"where missing; got {int(target.min())} to {int(target.max())}"
        )


def upsample(maps: Tensor, size: int) -> Tensor:
    """Upsample (B, C, h, w) bilinearly to (B, C, size, size), by two matrix products.

    The result is that of torch's `interpolate`, but its gradient is deterministic on CUDA.
    """
    rows, columns = (_interpolation(n, size, maps.dtype, maps.device) for n in maps.shape[-2:])
    return rows @ (maps @ columns.T)


def _upsampled_mean(maps: Tensor, size: int) -> Tensor:
    """Return `upsample(maps, size).mean((2, 3))`. A plain mean differs for uneven factors."""
    rows, columns = (_interpolation(n, size, maps.dtype, maps.device) for n in maps.shape[-2:])
    return maps @ columns.mean(dim=0) @ rows.mean(dim=0)


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a tensor cached during inference could never join a backward pass
def _interpolation(length: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the matrix, of shape (size, length), that interpolates along one axis."""
    identity = torch.eye(length, dtype=torch.float64)[None]
    weights = functional.interpolate(identity, size, mode="linear", align_corners=False)
    return weights[0].T.to(device, dtype).contiguous()
