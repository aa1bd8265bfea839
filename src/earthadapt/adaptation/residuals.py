"""What a tile's modalities, and the decoder's errors on them, say as columns of a regression."""

from collections.abc import Callable, Mapping
from math import ceil

import torch
from torch import Tensor

from earthadapt.tiles.modality import MISSING_CLASS, Modality

SIDE_OF_MEANS = 32  # a tile's means are taken on a grid of at most so many pixels a side
ROOT = 0.25  # of class shares, since a small share often matters most
Pair = tuple[Tensor, Tensor]  # a modality as observed, and as reconstructed
Pick = Callable[[Tensor], Tensor]  # from (B, C, H, W) to (B, C, some pixels)


def _values(modality: Modality, pair: Pair, pick: Pick) -> Pair:
    """Return both as (B, C, pixels), with classes as shares, and NaN for a missing target."""
    target, output = pair
    target = target[:, None] if modality.categorical else target.float()
    target, output = (
        pick(each) if modality.per_pixel else each[..., None] for each in (target, output)
    )
    if not modality.categorical:
        gaps = 0 * target  # NaN where the target is not finite
        return target + gaps, output + gaps
    gaps = torch.where(target == MISSING_CLASS, torch.nan, 0)
    classes = torch.arange(modality.channels, device=target.device)[:, None]
    return (target == classes) + gaps, output.softmax(dim=1).add_(gaps)


def tile_means(pairs: Mapping[Modality, Pair]) -> dict[Modality, Pair]:
    def on_a_grid(maps: Tensor) -> Tensor:
        step = ceil(maps.shape[-1] / SIDE_OF_MEANS)
        return maps[..., step // 2 :: step, step // 2 :: step].flatten(2)

    values = {modality: _values(modality, pair, on_a_grid) for modality, pair in pairs.items()}
    return {m: (seen.nanmean(dim=2), guess.nanmean(dim=2)) for m, (seen, guess) in values.items()}


def tile_columns(means: Mapping[Modality, Pair], outputs: Tensor) -> Tensor:
    """Return (B, columns): the observed means and the decoder's errors; then the head's outputs."""
    columns = []
    for modality, (seen, guess) in means.items():
        columns += [seen, seen - guess]
        if modality.categorical and modality.per_pixel:
            columns += [seen**ROOT, seen**ROOT - guess**ROOT]
    return torch.cat([*columns, outputs.reshape(*outputs.shape[:2], -1).mean(dim=2)], dim=1)


def pixel_columns(
    pairs: Mapping[Modality, Pair], means: Mapping[Modality, Pair], outputs: Tensor, pick: Pick
) -> list[Tensor]:
    """Return blocks of (B, columns, pixels): how each map there differs from its tile's mean."""
    blocks = []
    for modality, pair in pairs.items():
        if modality.per_pixel:
            if pair[1].shape[-2:] != outputs.shape[-2:]:
                raise ValueError("a map of outputs must have the decoder's tile_size")
            values = zip(_values(modality, pair, pick), means[modality], strict=True)
            blocks += [each.sub_(mean[..., None]) for each, mean in values]
    return [*blocks, pick(outputs) - outputs.mean(dim=(2, 3))[..., None]]
