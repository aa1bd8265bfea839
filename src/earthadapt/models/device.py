"""Choosing the device, and making it repeatable."""

import os

import torch


def prepare_device() -> torch.device:
    """The GPU if there is one. `CUDA_VISIBLE_DEVICES=` keeps a run on the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # As in the paper: deterministic kernels where they exist, and TF32 matrix products.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.benchmark = False
    torch.set_float32_matmul_precision("high")
    return torch.device("cuda")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
