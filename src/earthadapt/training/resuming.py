"""Saving a run's state by the clock, and going on from it."""

from time import monotonic
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from earthadapt.runtime.files import replacing
from earthadapt.runtime.job import Job
from earthadapt.training.module import TrainingModule

RESUME_FILE = "last_epoch.pt"
SECONDS_BETWEEN_SAVES = 60.0
# A large model is saved less often, so that saving takes at most this share of its time.
SHARE_OF_TIME = 0.005


class Resumption(Callback):
    """The first callback, since after a SIGTERM the log that others write to may be gone."""

    def __init__(self, job: Job, module: TrainingModule) -> None:
        self._job, self._module, self._file = job, module, job.scratch / RESUME_FILE
        self._due, self._saved_at = monotonic() + SECONDS_BETWEEN_SAVES, ""

    def resume(self) -> None:
        if self._file.exists():
            state = torch.load(self._file, "cpu", weights_only=True)
            self._module.resume(state)
            self._job.started -= state.get("seconds", 0)  # so that its time is the whole run's
            self._job.say(f"resuming after {self._module.position}")

    def save(self) -> None:
        if self._saved_at == self._module.position:
            return
        began = monotonic()
        with replacing(self._file) as partial:
            torch.save(self._module.state() | {"seconds": began - self._job.started}, partial)
        ended, self._saved_at = monotonic(), self._module.position
        self._due = ended + max(SECONDS_BETWEEN_SAVES, (ended - began) / SHARE_OF_TIME)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.received_sigterm or monotonic() >= self._due:
            self.save()

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        # The first save shows early whether the state fits the disk, and how long it takes.
        if trainer.received_sigterm or monotonic() >= self._due or not self._file.exists():
            self.save()
