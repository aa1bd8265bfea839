"""Choosing the device that a job runs on, and making its results reproducible on a GPU."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

import torch

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.logs import logger

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
NO_GPU = ("", "-1", "NoDevFiles")
CARDS = {50: "GTX 750", 60: "P100", 70: "V100", 75: "T4", 80: "A100", 90: "H100"}  # by `sm_` number
Result = TypeVar("Result")


def prepare_device() -> torch.device:
    """Return the GPU, set to deterministic kernels, or else the CPU.

    A GPU that torch cannot use is an error. An empty `CUDA_VISIBLE_DEVICES` selects the CPU.
    """
    variable = _gpu_variable()
    if not (variable or torch.cuda.is_available()):
        return torch.device("cpu")
    _check_gpu(variable)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # As in the paper: deterministic kernels where they exist, and TF32 matrix products.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.benchmark = False
    torch.set_float32_matmul_precision("high")
    return torch.device("cuda")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class DeterministicKernels:
    """Runs functions in torch's strict deterministic mode, until an operation has no such kernel.

    The function is then called again, and from then on torch only warns. The strict mode is worth
    trying because fused attention takes its deterministic backward pass only there.
    """

    def __init__(self) -> None:
        self._strict = torch.are_deterministic_algorithms_enabled()

    def run(self, function: Callable[[], Result]) -> Result:
        if not self._strict:
            return function()
        try:
            torch.use_deterministic_algorithms(True)
            return function()
        except RuntimeError as error:
            if "deterministic" not in str(error):
                raise
            cause = str(error).partition(",")[0]
            logger.warning(f"a repeat may give other weights: {cause}.")
            self._strict = False
        finally:
            torch.use_deterministic_algorithms(True, warn_only=True)
        return function()


def _gpu_variable() -> str | None:
    """Return the name of the environment variable that assigns this job a GPU, if one does."""
    for name in (VISIBLE_GPUS, *SLURM_GPUS):
        if name in os.environ:
            return None if os.environ[name] in NO_GPU else name
    return None


def _check_gpu(variable: str | None) -> None:
    """Run a kernel, because torch also calls a GPU available if it has no kernels for it."""
    try:
        torch.ones(1, device="cuda").item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the second
        cause = " ".join(str(error).split()).rstrip(".")
        origin = f"{variable}={os.environ[variable]} gives this job" if variable else "there is"
        raise UserError(
            f"{origin} a GPU, which torch cannot use: {cause}. This torch is built for "
            f"{_supported_hardware()}. Compare that with `nvidia-smi --query-gpu=name,compute_cap,"
            f"driver_version --format=csv`. To run on the CPU, set {VISIBLE_GPUS} to nothing."
        ) from error


def _supported_hardware() -> str:
    """Return the CUDA version and the oldest card of this build of torch, in words."""
    capabilities = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not capabilities:  # some versions list none unless the driver works
        return f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    oldest = min(map(int, capabilities))
    card = f" ({CARDS[oldest]} or newer)" if oldest in CARDS else ""
    return f"CUDA {torch.version.cuda} and compute capability {oldest / 10} or more{card}"
