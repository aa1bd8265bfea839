"""One training run, from a job's inputs to its checkpoint."""

import csv
import logging
import signal
import sys
import warnings
from math import ceil
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from earthadapt.models.checkpoint import Checkpoint
from earthadapt.models.device import device_name, prepare_device
from earthadapt.models.encoders.base import weights_of
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.model import TaskModel
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import replacing
from earthadapt.runtime.job import Job, Work
from earthadapt.runtime.provenance import provenance
from earthadapt.tiles.folds import chosen_by_folds
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import TrainingData
from earthadapt.training.data import EpochBatches, TileBatches, workers_that_fit
from earthadapt.training.module import TrainingModule
from earthadapt.training.objective import Objective
from earthadapt.training.resuming import Resumption
from earthadapt.training.settings import Training


class TrainingRun:
    def __init__(
        self, job: Job, encoder: EncoderSettings, training: Training, budget: int, seed: int
    ) -> None:
        self.job, self.training = job, training
        self.device = prepare_device()
        store = TileStore(job.inputs["tiles"])
        self.data = TrainingData.of(store, Splits.read(job.inputs["splits"]), budget)
        spec = ModelSpec(
            encoder=encoder,
            task_kind=store.task_kind,
            tile_size=store.tile_size,
            modalities=store.modalities,
            label=store.label,
            statistics=self.data.statistics,
            standardise_labels=training.standardise_labels,
            seed=seed,
            head_norm=training.head_norm,
        )
        self.model = TaskModel(spec, weights_of(job))

    def fit(self, objective: Objective, train: TileBatches, val: TileBatches, **notes: Any) -> None:
        """Train, or go on from the last saved state, and store the best epoch's weights."""
        job, training, spec = self.job, self.training, self.model.spec
        steps_per_epoch = ceil(len(train) / training.batch_size)
        kept_epoch = chosen_by_folds(job, "checkpoint", "best_epoch")
        if training.keep == "last":
            kept_epoch = training.epochs
        module = TrainingModule(objective, spec, training, steps_per_epoch, kept_epoch)
        resumption = Resumption(job, module)
        resumption.resume()
        if (remaining := (kept_epoch or training.epochs) - len(module.curve)) > 0:
            batches = self._batches(train, val, module, remaining)
            try:
                self._run_epochs(module, batches, remaining, resumption)
            except SIGTERMException:  # it would end the process as a success
                resumption.save()
                job.say(f"told to stop; the next attempt resumes after {module.position}")
                sys.exit(128 + signal.SIGTERM)
        if not module.best_epoch:
            raise UserError("training.peak_rate: training diverged at once. Lower the rate.")
        notes |= {
            "best_epoch": module.best_epoch,
            "curve": module.curve,
            "provenance": provenance(job, device_name(self.device)),
        }
        Checkpoint(spec, module.best_weights, notes).write(job.output)

    def _batches(
        self, train: TileBatches, val: TileBatches, module: TrainingModule, epochs: int
    ) -> EpochBatches:
        job, size = self.job, self.training.batch_size
        if epochs > 1:
            train.keep_uncompressed(job.say)
            val.keep_uncompressed(job.say)
        workers = min(workers_that_fit(job.workers, each, size) for each in (train, val))
        if workers < job.workers:
            job.say(f"/dev/shm has room for the batches of {workers} of {job.workers} workers.")
        pinned = self.device.type == "cuda"
        return EpochBatches(
            train, val, size, module.seed, lambda: len(module.curve), workers, pinned=pinned
        )

    def _run_epochs(
        self, module: TrainingModule, batches: EpochBatches, epochs: int, resumption: Resumption
    ) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        with warnings.catch_warnings():
            # Its advice on loader workers, and its own use of deprecated torch calls.
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "No positive samples")  # such a class scores 0
            warnings.filterwarnings("ignore", ".*MeanMetric was called before")  # it was resumed
            Trainer(
                accelerator=self.device.type,
                devices=1,
                max_epochs=epochs,
                num_sanity_val_steps=0,
                callbacks=[resumption, Progress(self.job)],
                # One process, whatever Slurm or MPI variables it inherits.
                plugins=[LightningEnvironment()],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            ).fit(module.train(), datamodule=batches)


class Progress(Callback):
    """Tells the job of each batch, and rewrites the curve after each epoch."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, _: Any, batch: Any, *__: Any
    ) -> None:
        self.job.finished(Work.TRAINING, len(batch[LABEL]))

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, _: Any, batch: Any, *__: Any
    ) -> None:
        self.job.finished(Work.VALIDATION, len(batch[LABEL]))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, TrainingModule)
        last = module.curve[-1]
        with replacing(self.job.curves) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(last), lineterminator="\n")
            writer.writeheader()
            writer.writerows(module.curve)
        self.job.finished(Work.END_OF_EPOCH, 1)
        detail = f"loss {last['loss']:.4f}, {module.score_name} {last[module.score_name]:.3f}"
        self.job.progress(
            len(module.curve), module.kept_epoch or module.settings.epochs, "epoch", detail
        )
