"""One training run, from a job's inputs to its checkpoint.

The user's own training objective, named by import path.

`ft`: the encoder and the task head train together.

`jt`: fine-tuning while a second decoder learns to reconstruct every modality.
"""

import csv
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Mapping
from math import ceil
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.device import device_name, prepare_device
from earthadapt.models.encoders.base import weights_of
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.inputs import ReconstructionTargets
from earthadapt.models.model import Checkpoint, Reconstruction, TaskModel
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.importing import OBJECTIVE_ARGUMENTS, with_options
from earthadapt.runtime.job import Job, Work
from earthadapt.runtime.provenance import provenance
from earthadapt.runtime.settings import PluginSettings
from earthadapt.tiles.folds import chosen_by_folds
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import TrainingData
from earthadapt.training.data import EpochBatches, TileBatches, workers_that_fit
from earthadapt.training.module import Batch, Objective, Resumption, TrainingModule, encode, share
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
                job.log.info(f"told to stop; the next attempt resumes after {module.position}")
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
            train.keep_uncompressed(job.log.info)
            val.keep_uncompressed(job.log.info)
        workers = min(workers_that_fit(job.workers, each, size) for each in (train, val))
        if workers < job.workers:
            job.log.info(
                f"/dev/shm has room for the batches of {workers} of {job.workers} workers."
            )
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
        with atomic_write(self.job.curves) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(last), lineterminator="\n")
            writer.writeheader()
            writer.writerows(module.curve)
        self.job.finished(Work.END_OF_EPOCH, 1)
        detail = f"loss {last['loss']:.4f}, {module.score_name} {last[module.score_name]:.3f}"
        self.job.progress(
            len(module.curve), module.kept_epoch or module.settings.epochs, "epoch", detail
        )


class PluginObjective(Objective):
    def __init__(
        self,
        model: TaskModel,
        decoder: ModalityDecoder | None,
        precision: str,
        settings: PluginSettings,
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.decoder = model.encoder, model.head, decoder
        self.targets = ReconstructionTargets(model.spec)
        self.precision, self.kind = precision, settings.kind
        self.function: Callable[..., Any] = with_options(
            settings.kind, OBJECTIVE_ARGUMENTS, settings.options
        )

    def features(self, batch: Batch) -> Tensor:
        return encode(self.encoder, batch, self.precision)

    def loss(self, part: Batch, whole: Batch) -> Tensor:
        inputs, labels = {name: part[name] for name in part if name != LABEL}, part[LABEL]
        with torch.autocast(labels.device.type, torch.bfloat16, self.precision == "bfloat16"):
            loss = self.function(
                self.encoder, self.head, self.decoder, inputs, self.targets(inputs), labels
            )
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UserError(
                f"objective: {self.kind} must return one number with a gradient, as "
                "head.loss(encoder(inputs), labels) does."
            )
        return loss * len(labels) / len(whole[LABEL])


def fit_with_plugin(
    run: TrainingRun, settings: PluginSettings, decoder: ModalityDecoder | None
) -> None:
    model = run.model
    everything = dict.fromkeys([*model.spec.modalities, *model.encoder.inputs, *COORDINATES])
    run.fit(
        PluginObjective(model, decoder, run.training.precision, settings),
        TileBatches(run.data.train, list(everything)),
        TileBatches(run.data.val, model.encoder.inputs),
    )


class FineTuning(Objective):
    def __init__(self, model: TaskModel, precision: str) -> None:
        super().__init__()
        self.encoder, self.head = model.encoder, model.head
        self.precision = precision

    def features(self, batch: Mapping[str, Tensor]) -> Tensor:
        return encode(self.encoder, batch, self.precision)


def fine_tune(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    objective: PluginSettings | None = None,
) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    if objective:
        fit_with_plugin(run, objective, decoder=None)
        return
    inputs = run.model.encoder.inputs
    run.fit(
        FineTuning(run.model, training.precision),
        TileBatches(run.data.train, inputs),
        TileBatches(run.data.val, inputs),
    )


class JointTraining(FineTuning):
    def __init__(self, model: TaskModel, precision: str, weight: float = 1) -> None:
        super().__init__(model, precision)
        self.reconstruction_weight = weight
        reconstruction = Reconstruction(model)
        self.decoder, self.targets = reconstruction.decoder, reconstruction.targets

    def loss(self, part: Batch, whole: Batch) -> Tensor:
        features = self.features(part)
        losses = self.decoder.losses(features, self.targets(part))
        weight = self.reconstruction_weight * share(self._defined_losses, part, whole)
        return self.task_loss(features, part, whole) + weight * mean_of_defined(losses)

    def _defined_losses(self, batch: Batch) -> Tensor:
        present = [
            batch[m.name] != MISSING_CLASS if m.categorical else batch[m.name].isfinite()
            for m in self.decoder.modalities
        ]
        return torch.stack([each.reshape(len(each), -1).any(dim=1) for each in present]).sum()


def mean_of_defined(losses: Mapping[str, Tensor]) -> Tensor:
    """Average over all pairs of a tile and a modality that it has; 0 if there is none."""
    stacked = torch.stack(list(losses.values()))
    return stacked.nansum() / (~stacked.isnan()).sum().clamp(min=1)


def train_jointly(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    objective: PluginSettings | None = None,
    reconstruction_weight: float = 1,
) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    if objective:
        fit_with_plugin(run, objective, Reconstruction(run.model).decoder)
        return
    inputs = run.model.encoder.inputs
    run.fit(
        JointTraining(run.model, training.precision, reconstruction_weight),
        TileBatches(run.data.train, list(dict.fromkeys([*run.model.spec.modalities, *inputs]))),
        TileBatches(run.data.val, inputs),
    )
