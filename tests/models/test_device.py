"""Choosing the device, with a pretend GPU."""

import pytest
import torch

from earthadapt.models import device
from earthadapt.runtime.errors import UserError

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def old_gpu(monkeypatch):
    """torch sees a card for which it has no kernels, and no variable names a GPU."""

    def ones(*_, device):
        raise RuntimeError(NO_KERNEL)

    for name in (device.VISIBLE_GPUS, *device.SLURM_GPUS):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)


@pytest.mark.parametrize(
    ("architectures", "oldest"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", "7.5 or more (T4 or newer)"),  # the pinned torch
        ("sm_100 sm_90a compute_120", "9.0 or more (H100 or newer)"),
        ("sm_120", "12.0 or more."),
    ],
)
def test_a_gpu_without_kernels_is_refused_with_the_oldest_card_that_works(
    old_gpu, monkeypatch, architectures, oldest
):
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    with pytest.raises(UserError, match=f"a GPU, which torch cannot use: {NO_KERNEL}") as refusal:
        device.prepare_device()
    assert f"compute capability {oldest}" in str(refusal.value)


def test_no_kernel_is_tried_if_torch_sees_no_gpu(old_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.prepare_device().type == "cpu"
