"""Watching a training run: its messages, its learning curve as CSV, and `machine.logger`."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job, Work
from earthadapt.runtime.locations import LOGS
from earthadapt.tiles.store import LABEL

FLUSH_SECONDS = 10
# Left to itself, wandb also uploads the machine's name, paths, packages, output and crash reports.
WANDB_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "host": "earthadapt",
    "silent": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


@contextmanager
def open_logger(job: Job) -> Iterator[Logger | None]:
    """Yield the Lightning logger that the study names, if any. A resumed job continues its run."""
    if not job.logger:
        yield None
    elif job.logger.kind == "tensorboard":
        yield TensorBoardLogger(
            job.curves.parent, "", job.key, default_hp_metric=False, flush_secs=FLUSH_SECONDS
        )
    else:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        name = job.label.removeprefix("checkpoints/")
        logger = WandbLogger(
            name,
            LOGS,
            id=job.key,
            group=name.rpartition("/")[0],
            project=job.logger.project,
            offline=job.logger.offline,
            config=job.recipe["settings"],
            settings=WANDB_SETTINGS,
        )
        try:
            run = logger.experiment
        except wandb.Error as error:
            raise UserError(
                f"machine.logger: Weights & Biases says: {error} Run `wandb login`, or set "
                "`offline: true`."
            ) from error
        with run:  # a forked job would end without wandb's own handler, which uploads the rest
            yield logger


class ProgressLogger(Callback):
    """Reports each batch and epoch to the job and the logger, and rewrites the curve's CSV file."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_batch_end(self, trainer: Any, module: Any, _: Any, batch: Any, *__: Any) -> None:
        self.job.finished(Work.TRAINING, len(batch[LABEL]))

    def on_validation_batch_end(
        self, trainer: Any, module: Any, _: Any, batch: Any, *__: Any
    ) -> None:
        self.job.finished(Work.VALIDATION, len(batch[LABEL]))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        curve = module.full_curve
        last = curve[-1]
        with atomic_write(self.job.curves) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(last), lineterminator="\n")
            writer.writeheader()
            writer.writerows(curve)
        if trainer.logger:
            trainer.logger.log_metrics(last, step=last["epoch"])
        self.job.finished(Work.END_OF_EPOCH, 1)
        detail = f"loss {last['loss']:.4f}, {module.score_name} {last[module.score_name]:.3f}"
        self.job.progress(module.epochs_done, module.last_epoch, "epoch", detail)
