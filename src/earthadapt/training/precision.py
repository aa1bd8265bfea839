"""Mixed precision, for the encoder alone: heads and losses may be in raw label units."""

from collections.abc import Mapping

import torch
from torch import Tensor

from earthadapt.models.encoders.base import Encoder


def encode(encoder: Encoder, batch: Mapping[str, Tensor], precision: str) -> Tensor:
    device = batch[encoder.inputs[0]].device
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
        return encoder(batch).float()
