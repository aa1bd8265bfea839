"""Choosing the device, and making it repeatable."""

import os
import sys
from collections.abc import Callable
from typing import TypeVar

import torch

from earthadapt.runtime.errors import UserError

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
NO_GPU = ("", "-1", "NoDevFiles")
Result = TypeVar("Result")


def prepare_device() -> torch.device:
    """The GPU if there is one. `CUDA_VISIBLE_DEVICES=` keeps a run on the CPU."""
    if given_by := _variable_that_gives_a_gpu():
        _require_a_working_gpu(given_by)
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


class RepeatableKernels:
    """Runs work with deterministic kernels only, until it meets an operation that has none.

    Fused attention takes its deterministic backward pass only if torch is told to insist.
    """

    def __init__(self) -> None:
        self._insists = torch.are_deterministic_algorithms_enabled()

    def run(self, work: Callable[[], Result]) -> Result:
        if not self._insists:
            return work()
        try:
            torch.use_deterministic_algorithms(True)
            return work()
        except RuntimeError as error:
            if "deterministic" not in str(error):
                raise
            cause = str(error).partition(",")[0]
            print(f"warning: a repeat may give other weights: {cause}.", file=sys.stderr)
            self._insists = False
        finally:
            torch.use_deterministic_algorithms(True, warn_only=True)
        return work()


def _variable_that_gives_a_gpu() -> str | None:
    for name in (VISIBLE_GPUS, *SLURM_GPUS):
        if name in os.environ:
            return None if os.environ[name] in NO_GPU else name
    return None


def _require_a_working_gpu(given_by: str) -> None:
    try:
        torch.ones(1, device="cuda").item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the second
        cause = " ".join(str(error).split()).rstrip(".")
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        raise UserError(
            f"{given_by}={os.environ[given_by]} gives this job a GPU, which torch cannot use: "
            f"{cause}. This torch is built for {build}; compare that with `nvidia-smi`. To run on "
            f"the CPU, set {VISIBLE_GPUS} to nothing."
        ) from error
