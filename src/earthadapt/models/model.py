"""An encoder with its task head."""

from pkgutil import resolve_name

import torch
from torch import nn

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.heads import build_head
from earthadapt.models.registry import encoder_kind
from earthadapt.models.spec import ModelSpec


class TaskModel(nn.Module):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__()
        self.spec = spec
        build = resolve_name(encoder_kind(spec.encoder.kind).build)
        # Every method with this seed starts from the same encoder and head.
        torch.manual_seed(spec.seed)
        self.encoder: Encoder = build(spec.encoder, spec, weights)
        self.head = build_head(spec, self.encoder.width)
