"""From the layout of a published checkpoint to that of our network."""

import re
from collections.abc import Mapping
from typing import Any

from timm.layers import resample_abs_pos_embed
from torch import nn


def under(found: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {n.removeprefix(prefix): each for n, each in found.items() if n.startswith(prefix)}


def renamed(found: Mapping[str, Any], patterns: Mapping[str, str]) -> dict[str, Any]:
    """Each regular expression is replaced in turn."""
    names = list(found)
    for pattern, replacement in patterns.items():
        names = [re.sub(pattern, replacement, name) for name in names]
    return dict(zip(names, found.values(), strict=True))


def resize_positions(network: Any, side: int) -> None:
    """To `side` patches each way. Call it after loading, which checks the published shape."""
    positions = resample_abs_pos_embed(network.pos_embed.detach(), [side, side])
    network.pos_embed = nn.Parameter(positions.contiguous(), network.pos_embed.requires_grad)
