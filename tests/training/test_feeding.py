"""How tiles reach the device, and which device that is."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from earthadapt.models.device import DeterministicKernels, prepare_device
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.logs import logger
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training import data
from earthadapt.training.data import TileDataModule, TileDataset, workers_that_fit
from tests.support.tiny import build, plan_of, tiles_of


@pytest.fixture
def batches(tiny, monkeypatch):
    """Tiles that are too large to stay in memory, with a disk to keep them on."""
    for module in ("tiles.subset", "training.data"):
        monkeypatch.setattr(f"earthadapt.{module}.MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(data.psutil, "disk_partitions", lambda all: [])
    store = TileStore(build(tiles_of(plan_of())))
    return TileDataset(LabelledTiles(store, np.arange(3, 40)), [*store.modalities, "lon"])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_from_the_second_epoch_on_equal_tiles_come_from_the_cache(batches, monkeypatch, workers):
    epochs = [0]
    orders = []
    expected = batches[np.arange(len(batches))]
    batches.cache_on_disk(logger)
    assert batches.cache
    loader = TileDataModule(batches, batches, 8, 1, lambda: epochs[0], workers).train_dataloader()
    for epochs[0] in range(2):
        orders.append(np.concatenate([*loader.sampler]))
        read = list(loader)
        for name, values in expected.items():
            joined = torch.cat([batch[name] for batch in read]).numpy()
            np.testing.assert_array_equal(joined, values[orders[-1]], strict=True)
        monkeypatch.setattr(TileStore, "read", pytest.fail)
        batches[np.arange(len(batches))]  # what the workers read is there for this process too
    assert not np.array_equal(*orders)


def test_nothing_is_cached_in_memory_or_on_a_full_disk(batches, monkeypatch, capsys):
    capsys.readouterr()
    monkeypatch.setattr(data, "MAX_DISK_FRACTION", 0)
    batches.cache_on_disk(logger)
    in_memory = [SimpleNamespace(mountpoint="/", fstype="tmpfs")]
    monkeypatch.setattr(data.psutil, "disk_partitions", lambda all: in_memory)
    batches.cache_on_disk(logger)
    messages = capsys.readouterr().err.splitlines()
    assert "has no room" in messages[0] and "lies in memory" in messages[1]
    assert batches.cache is None


@pytest.mark.parametrize(("batches_of_room", "workers"), [(1, 0), (6, 2), (100, 4)])
def test_workers_are_as_many_as_shared_memory_holds(batches, monkeypatch, batches_of_room, workers):
    free = batches_of_room * data.total_bytes(batches[np.arange(8)])
    monkeypatch.setattr(data.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert workers_that_fit(4, batches, batch_size=8) == workers


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_a_job_that_cannot_use_its_gpu_stops(monkeypatch, variable):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(variable, "0")
    with pytest.raises(UserError, match=f"{variable}=0 gives this job a GPU, which torch cannot"):
        prepare_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert prepare_device().type == "cpu"


def test_training_insists_on_repeatable_kernels_until_an_operation_has_none(capsys):
    def without_such_a_kernel():
        return torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        kernels = DeterministicKernels()
        assert not kernels.run(torch.is_deterministic_algorithms_warn_only_enabled)
        with pytest.warns(UserWarning, match="deterministic"):
            assert kernels.run(without_such_a_kernel)[0] == 1
        assert kernels.run(torch.is_deterministic_algorithms_warn_only_enabled)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "a repeat may give other weights: put_" in capsys.readouterr().err
