"""One training run, from a job's inputs to its checkpoint."""

import csv
import logging
import signal
import sys
import warnings
from math import ceil
from typing import Any

import torch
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
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance
from earthadapt.tiles.folds import chosen_by_folds
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import TrainingData
from earthadapt.training.data import EpochBatches, TileBatches
from earthadapt.training.module import TrainingModule
from earthadapt.training.objective import Objective
from earthadapt.training.settings import Training

RESUME_FILE = "last_epoch.pt"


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
        """Train, or go on from the last whole epoch, and store the best epoch's weights."""
        job, training, spec = self.job, self.training, self.model.spec
        steps_per_epoch = ceil(len(train) / training.batch_size)
        kept_epoch = chosen_by_folds(job, "checkpoint", "best_epoch")
        if training.keep == "last":
            kept_epoch = training.epochs
        module = TrainingModule(objective, spec, training, steps_per_epoch, kept_epoch)
        if (job.scratch / RESUME_FILE).exists():
            module.resume(torch.load(job.scratch / RESUME_FILE, "cpu", weights_only=True))
            job.say(f"resuming after epoch {len(module.curve)}")
        batches = EpochBatches(
            train, val, training.batch_size, spec.seed, lambda: len(module.curve), job.workers
        )
        if remaining := (kept_epoch or training.epochs) - len(module.curve):
            try:
                self._run_epochs(module, batches, remaining)
            except SIGTERMException:  # it would end the process as a success
                job.say(f"told to stop; the next attempt resumes after epoch {len(module.curve)}")
                sys.exit(128 + signal.SIGTERM)
        if not module.best_epoch:
            raise UserError("training.peak_rate: training diverged at once. Lower the rate.")
        notes |= {
            "best_epoch": module.best_epoch,
            "curve": module.curve,
            "provenance": provenance(job, device_name(self.device)),
        }
        Checkpoint(spec, module.best_weights, notes).write(job.output)

    def _run_epochs(self, module: TrainingModule, batches: EpochBatches, epochs: int) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        with warnings.catch_warnings():
            # Its advice on loader workers, and its own use of deprecated torch calls.
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "No positive samples")  # such a class scores 0
            Trainer(
                accelerator=self.device.type,
                devices=1,
                max_epochs=epochs,
                reload_dataloaders_every_n_epochs=1,
                num_sanity_val_steps=0,
                callbacks=[EndOfEpoch(self.job)],
                # One process, whatever Slurm or MPI variables it inherits.
                plugins=[LightningEnvironment()],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            ).fit(module.train(), datamodule=batches)


class EndOfEpoch(Callback):
    """Saves the state to resume from, rewrites the curve and reports progress."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, TrainingModule)
        last = module.curve[-1]
        with replacing(self.job.curves) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(last), lineterminator="\n")
            writer.writeheader()
            writer.writerows(module.curve)
        with replacing(self.job.scratch / RESUME_FILE) as partial:
            torch.save(module.state(), partial)
        detail = f"loss {last['loss']:.4f}, {module.score_name} {last[module.score_name]:.3f}"
        self.job.progress(
            len(module.curve), module.kept_epoch or module.settings.epochs, "epoch", detail
        )
