"""The training jobs of `ft` and `jt`: from a tile store and its splits to a checkpoint.

The workflow's rule `train` calls `fine_tune` or `train_jointly`. Each makes a `TrainingRun`, which
holds the data and a new model, and an `Objective`, which computes the loss. `TrainingRun.fit` then
has Lightning call `TrainingModule.training_step` (module.py) on every batch, and writes the
checkpoint.
"""

import logging
import signal
import sys
import warnings
from collections.abc import Iterable, Mapping
from math import ceil
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.device import device_name, prepare_device
from earthadapt.models.encoders.base import read_configs, weight_paths
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.inputs import Batch, ReconstructionTargets
from earthadapt.models.model import Checkpoint, Reconstruction, TaskModel
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import OBJECTIVE_ARGUMENTS, load_plugin
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance
from earthadapt.runtime.settings import PluginSettings
from earthadapt.tiles.folds import median_over_folds
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import TrainingData
from earthadapt.training.data import TileDataModule, TileDataset, workers_that_fit
from earthadapt.training.module import Objective, StateSaver, TrainingModule, batch_fraction, encode
from earthadapt.training.progress import ProgressLogger, open_logger
from earthadapt.training.settings import Training


def fine_tune(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    objective: PluginSettings | None = None,
    whole_validation: bool = False,
) -> None:
    """Train the encoder and the task head on `budget` percent of the training tiles (`ft`).

    `objective` names a loss function of the user's, which replaces the task loss.
    """
    run = TrainingRun(job, encoder, training, budget, seed, whole_validation)
    if objective:
        _fit_plugin(run, objective, decoder=None)
    else:
        run.fit(_FineTuning(run.model, training.precision), *run.datasets())


def train_jointly(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    objective: PluginSettings | None = None,
    reconstruction_weight: float = 1,
    whole_validation: bool = False,
) -> None:
    """Train as `fine_tune` does, while a decoder learns to reconstruct every modality (`jt`)."""
    run = TrainingRun(job, encoder, training, budget, seed, whole_validation)
    if objective:
        _fit_plugin(run, objective, Reconstruction(run.model).decoder)
    else:
        joint = _JointTraining(run.model, training.precision, reconstruction_weight)
        run.fit(joint, *run.datasets(run.model.spec.modalities))


class TrainingRun:
    """One run's `data`, `device` and untrained `model`, and the loop that trains the model.

    With `whole_validation`, all validation tiles choose the epoch at any budget, as in the paper.
    """

    def __init__(
        self,
        job: Job,
        encoder: EncoderSettings,
        training: Training,
        budget: int,
        seed: int,
        whole_validation: bool = False,
    ) -> None:
        self.job = job
        self.training = training
        self.device = prepare_device()
        store = TileStore(job.inputs["tiles"])
        splits = Splits.read(job.inputs["splits"])
        self.data = TrainingData.of(store, splits, budget, whole_validation)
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
            configs=read_configs(job),
        )
        self.model = TaskModel(spec, weight_paths(job))

    def datasets(self, loss_inputs: Iterable[str] = ()) -> tuple[TileDataset, TileDataset]:
        """Return the training and validation sets, which read the label and the encoder's inputs.

        The training set also reads the modalities in `loss_inputs`.
        """
        inputs = self.model.encoder.inputs
        train_inputs = list(dict.fromkeys([*loss_inputs, *inputs]))
        return TileDataset(self.data.train, train_inputs), TileDataset(self.data.val, inputs)

    def fit(self, objective: Objective, train: TileDataset, val: TileDataset, **notes: Any) -> None:
        """Minimise `objective`, and write the best epoch's weights and `notes` as the checkpoint.

        If an earlier attempt at this job saved its state, training resumes from there.
        """
        job = self.job
        training = self.training
        spec = self.model.spec
        # The refit after cross-validation stops at the median of the folds' best epochs.
        fixed_epoch = median_over_folds(job, "checkpoint", "best_epoch")
        if training.keep == "last":
            fixed_epoch = training.epochs
        steps_per_epoch = ceil(len(train) / training.batch_size)
        module = TrainingModule(objective, spec, training, steps_per_epoch, fixed_epoch)
        saver = StateSaver(job, module)
        saver.resume()
        if module.epochs_left > 0:
            datamodule = self._datamodule(train, val, module)
            try:
                self._run_trainer(module, datamodule, saver)
            except SIGTERMException:  # uncaught, it would end the process with status 0
                saver.save()
                job.log.info(f"told to stop; the next attempt resumes after {module.progress}")
                sys.exit(128 + signal.SIGTERM)
        if not module.best_epoch:
            raise UserError("training.peak_rate: training diverged at once. Lower the rate.")
        notes |= {
            "best_epoch": module.best_epoch,
            "curve": module.curve,
            "loss_curves": module.loss_curves,
            "provenance": provenance(job, device_name(self.device)),
        }
        Checkpoint(spec, module.best_weights, notes).write(job.output)

    def _datamodule(
        self, train: TileDataset, val: TileDataset, module: TrainingModule
    ) -> TileDataModule:
        job, size = self.job, self.training.batch_size
        if module.epochs_left > 1:
            train.cache_on_disk(job.log)
            val.cache_on_disk(job.log)
        workers = min(workers_that_fit(job.workers, dataset, size) for dataset in (train, val))
        if workers < job.workers:
            job.log.info(
                f"/dev/shm has room for the batches of {workers} of {job.workers} workers."
            )
        on_gpu = self.device.type == "cuda"
        return TileDataModule(
            train, val, size, module.seed, lambda: module.epochs_done, workers, pin_memory=on_gpu
        )

    def _run_trainer(self, module: TrainingModule, data: TileDataModule, saver: StateSaver) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        with warnings.catch_warnings(), open_logger(self.job) as logger:
            # Lightning advises on loader workers, and itself makes deprecated torch calls.
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "No positive samples")  # such a class scores 0
            warnings.filterwarnings("ignore", ".*MeanMetric was called before")  # after resuming
            Trainer(
                accelerator=self.device.type,
                devices=1,
                max_epochs=module.epochs_left,
                num_sanity_val_steps=0,
                # The saver comes first, because logging may fail after a SIGTERM.
                callbacks=[saver, ProgressLogger(self.job)],
                # Train in one process, whatever Slurm or MPI variables are set.
                plugins=[LightningEnvironment()],
                logger=logger or False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            ).fit(module.train(), datamodule=data)


class _FineTuning(Objective):
    """The task loss, through the encoder and the head."""

    def __init__(self, model: TaskModel, precision: str) -> None:
        super().__init__()
        self.encoder, self.head = model.encoder, model.head
        self.precision = precision

    def features(self, batch: Batch) -> Tensor:
        return encode(self.encoder, batch, self.precision)


class _JointTraining(_FineTuning):
    """The task loss, plus `weight` times the mean reconstruction loss."""

    def __init__(self, model: TaskModel, precision: str, weight: float) -> None:
        super().__init__(model, precision)
        self.reconstruction_weight = weight
        reconstruction = Reconstruction(model)
        self.decoder, self.targets = reconstruction.decoder, reconstruction.targets

    def loss(self, micro_batch: Batch, batch: Batch) -> Tensor:
        features = self.features(micro_batch)
        losses = self.decoder.losses(features, self.targets(micro_batch))
        for name, by_tile in losses.items():
            self.track(f"reconstruction_loss/{name}", by_tile)
        weight = self.reconstruction_weight * batch_fraction(self._count_losses, micro_batch, batch)
        task_loss = self.task_loss(features, micro_batch, batch)
        return task_loss + weight * mean_reconstruction_loss(losses)

    def _count_losses(self, batch: Batch) -> Tensor:
        """Count the (tile, modality) pairs that have data, and so have a reconstruction loss."""
        masks = [
            batch[m.name] != MISSING_CLASS if m.categorical else batch[m.name].isfinite()
            for m in self.decoder.modalities
        ]
        return torch.stack([mask.reshape(len(mask), -1).any(dim=1) for mask in masks]).sum()


def mean_reconstruction_loss(losses: Mapping[str, Tensor]) -> Tensor:
    """Return the mean of `ModalityDecoder.losses`, skipping NaN. It is 0 if all are NaN."""
    stacked = torch.stack(list(losses.values()))
    return stacked.nansum() / (~stacked.isnan()).sum().clamp(min=1)


class _PluginObjective(_FineTuning):
    """The user's loss function, which the study names by its import path."""

    def __init__(
        self, run: TrainingRun, settings: PluginSettings, decoder: ModalityDecoder | None
    ) -> None:
        super().__init__(run.model, run.training.precision)
        self.decoder, self.targets = decoder, ReconstructionTargets(run.model.spec)
        self.kind = settings.kind
        self.function = load_plugin(settings.kind, OBJECTIVE_ARGUMENTS, settings.options)

    def loss(self, micro_batch: Batch, batch: Batch) -> Tensor:
        inputs = dict(micro_batch)
        labels = inputs.pop(LABEL)
        with torch.autocast(labels.device.type, torch.bfloat16, self.precision == "bfloat16"):
            loss = self.function(
                self.encoder, self.head, self.decoder, inputs, self.targets(inputs), labels
            )
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UserError(
                f"objective: {self.kind} must return one number with a gradient, as "
                "head.loss(encoder(inputs), labels) does."
            )
        return loss * len(labels) / len(batch[LABEL])


def _fit_plugin(run: TrainingRun, plugin: PluginSettings, decoder: ModalityDecoder | None) -> None:
    all_inputs = [*run.model.spec.modalities, *run.model.encoder.inputs, *COORDINATES]
    run.fit(_PluginObjective(run, plugin, decoder), *run.datasets(all_inputs))
