"""A training that is stopped goes on to the same weights."""

import os
import signal
from multiprocessing import active_children

import pytest
import timm
import torch

from earthadapt.runtime.job import Job, Work
from earthadapt.training import module
from tests.support.tiny import checkpoint_of, plan_of
from tests.training.test_training import timm_entry, trained

pytestmark = pytest.mark.slow

BATCHES_PER_EPOCH = 3


@pytest.fixture
def changes(tiny, monkeypatch):
    """A study whose encoder has dropout and batch normalisation."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k, drop_path_rate=0.9))
    encoders = timm_entry(model="resnet10t", pretrained=False, stage=2)
    encoders["t"]["training"] = {"batch_size": 14}
    return {"encoders": encoders}


def stopped_and_resumed(changes, monkeypatch, stop, after_batches):
    """Return how many optimiser steps both attempts took together."""
    uninterrupted = trained("jt", **changes)
    checkpoint_of(plan_of(**changes), "jt").path.unlink()
    steps, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *a, **k: steps.append(step(*a, **k)))
    finished = []

    def stopping_once(self, work, tiles):
        finished.append(work)
        if work is Work.TRAINING and finished.count(work) == after_batches:
            stop()

    monkeypatch.setattr(Job, "finished", stopping_once)
    with pytest.raises(SystemExit):
        trained("jt", **changes)
    resumed = trained("jt", **changes)
    assert resumed.digest == uninterrupted.digest
    assert resumed.notes["curve"] == uninterrupted.notes["curve"]
    return len(steps)


@pytest.mark.parametrize(("after_batches", "workers"), [(3, 0), (4, 1), (9, 0)])
def test_after_a_sigterm_no_batch_is_learnt_twice(changes, monkeypatch, after_batches, workers):
    def as_slurm_does():
        assert len(active_children()) == 2 * workers  # those of validation have stayed too
        for process in (*(child.pid for child in active_children()), os.getpid()):
            os.kill(process, signal.SIGTERM)

    monkeypatch.setattr("earthadapt.training.data.MAX_CACHED_BYTES", 0)  # so tiles are cached
    changes |= {"machine": {"workers": workers}}
    steps = stopped_and_resumed(changes, monkeypatch, as_slurm_does, after_batches)
    assert steps == 3 * BATCHES_PER_EPOCH
    assert not active_children()


@pytest.mark.parametrize(("seconds", "repeated"), [(0, 0), (3600, 3)])
def test_after_a_crash_it_goes_on_from_the_last_save(changes, monkeypatch, seconds, repeated):
    def crash():
        raise KeyboardInterrupt

    monkeypatch.setattr(module, "MIN_SECONDS_BETWEEN_SAVES", seconds)
    monkeypatch.setattr(module, "MAX_SAVING_FRACTION", float("inf"))
    steps = stopped_and_resumed(changes, monkeypatch, crash, after_batches=6)
    assert steps == 3 * BATCHES_PER_EPOCH + repeated
