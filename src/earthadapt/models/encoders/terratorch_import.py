"""Importing terratorch's backbones, without its side effects."""

import os
from importlib import import_module
from types import ModuleType

import torch


def backbone_module(name: str) -> ModuleType:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    # Importing terratorch lowers the precision of matrix products for the whole process.
    precision = torch.get_float32_matmul_precision()
    module = import_module(f"terratorch.models.backbones.{name}")
    torch.set_float32_matmul_precision(precision)
    return module
