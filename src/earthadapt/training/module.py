"""The Lightning module that every way of training shares: the optimiser's step and validation.

`TrainingRun.fit` (fit.py) wraps an `Objective`, which defines the loss, in a `TrainingModule`. The
`StateSaver` callback saves that module's state from time to time, so that a job that is stopped
resumes at the next batch and reaches the same weights.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from math import ceil, cos, isfinite, pi
from time import monotonic
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, R2Score
from torchmetrics.classification import MulticlassJaccardIndex, MultilabelAveragePrecision

from earthadapt.models.device import DeterministicKernels
from earthadapt.models.encoders.base import Encoder
from earthadapt.models.inputs import Batch
from earthadapt.models.model import Head
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.training.settings import Training

STATE_FILE = "last_epoch.pt"
MIN_SECONDS_BETWEEN_SAVES = 60.0
MAX_SAVING_FRACTION = 0.005  # of a run's time, so a large model is saved less often


class Objective(nn.Module):
    """The networks to train, and their loss. A subclass sets `head` and defines `features`.

    All its parameters are optimised, and its state dict is what the checkpoint stores.
    """

    head: Head

    def __init__(self) -> None:
        super().__init__()
        self.loss_parts: dict[str, Tensor] = {}  # each a sum and a count, which `track` leaves

    def track(self, name: str, losses: Tensor) -> None:
        """Note a part of the loss, with a value for each tile, for the learning curve."""
        self.loss_parts[name] = torch.stack([losses.detach().nansum(), losses.isfinite().sum()])

    def features(self, batch: Batch) -> Tensor:
        """Return the head's input, of shape (B, width, h, w)."""
        raise NotImplementedError

    def loss(self, micro_batch: Batch, batch: Batch) -> Tensor:
        """Return the loss of `micro_batch`, weighted so that those of `batch` add up to its loss.

        Without gradient accumulation, `micro_batch` is `batch`.
        """
        return self.task_loss(self.features(micro_batch), micro_batch, batch)

    def task_loss(self, features: Tensor, micro_batch: Batch, batch: Batch) -> Tensor:
        weight = batch_fraction(lambda tiles: tiles[LABEL].isfinite().sum(), micro_batch, batch)
        loss = self.head.loss(features, micro_batch[LABEL])
        self.track("task_loss", loss.expand(len(features)))
        return weight * loss


def batch_fraction(
    count: Callable[[Batch], Tensor], micro_batch: Batch, batch: Batch
) -> Tensor | float:
    """Return the fraction of a batch's values that lie in a micro-batch, as `count` counts them."""
    return 1.0 if micro_batch is batch else count(micro_batch) / count(batch).clamp(min=1)


def encode(encoder: Encoder, batch: Batch, precision: str) -> Tensor:
    """Run the encoder in the given precision, and return its features in float32."""
    device = batch[encoder.inputs[0]].device
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
        return encoder(batch).float()


class TrainingModule(LightningModule):
    """Minimises an objective with AdamW, and keeps the weights of the best validated epoch.

    With `fixed_epoch`, training ends at that epoch and keeps its weights, whatever the scores.
    The module counts epochs and batches itself, because Lightning's counters restart on resuming.
    """

    def __init__(
        self,
        objective: Objective,
        spec: ModelSpec,
        training: Training,
        steps_per_epoch: int,
        fixed_epoch: int | None,
    ) -> None:
        super().__init__()
        # Lightning's own accumulation weighs micro-batches alike, however few labels one holds.
        self.automatic_optimization = False
        self.objective = objective
        self.settings = training
        self.seed = spec.seed
        self.task_kind = TASK_KINDS[spec.task_kind]
        self.steps_per_epoch = steps_per_epoch
        self.keeps_last = bool(fixed_epoch)
        self.last_epoch = fixed_epoch or training.epochs
        self.score_name, self.score = _validation_metric(spec)
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.curve: list[dict[str, float]] = []  # one row for each finished epoch
        self.loss_curves: dict[str, list[float]] = {}  # the parts of the loss, by epoch
        self._loss_parts: dict[str, Tensor] = {}  # their sums and counts in the current epoch
        self._maps = [m.name for m in (*spec.modalities.values(), spec.label) if m.per_pixel]
        self.best_epoch = 0  # epochs count from 1
        self.best_weights: dict[str, Tensor] = {}
        self.batches_done = 0  # in the current epoch
        self._kernels = DeterministicKernels()
        self._optimizer_state: dict[str, Any] | None = None
        self._rng_states: dict[str, Tensor] = {}  # by device type, after the last step

    @property
    def epochs_done(self) -> int:
        return len(self.curve)

    @property
    def epochs_left(self) -> int:
        return self.last_epoch - self.epochs_done

    @property
    def full_curve(self) -> list[dict[str, float]]:
        """The rows of `curve`, with each part of the loss as a column."""
        rows = [dict(row) for row in self.curve]
        for name, losses in self.loss_curves.items():
            for row, loss in zip(reversed(rows), reversed(losses), strict=False):
                row[name] = loss
        return rows

    @property
    def progress(self) -> str:
        """How far training has come, as in `epoch 3 and 12 batches`."""
        batches = f" and {self.batches_done} batches" if self.batches_done else ""
        return f"epoch {self.epochs_done}{batches}"

    def configure_optimizers(self) -> torch.optim.Optimizer:
        decay = self.settings.weight_decay
        self.adamw = torch.optim.AdamW(self.objective.parameters(), weight_decay=decay)
        if self._optimizer_state:
            self.adamw.load_state_dict(self._optimizer_state)
        return self.adamw

    def on_train_epoch_start(self) -> None:
        """Seed the epoch, so that dropout draws the same numbers in a resumed run."""
        (seed,) = np.random.SeedSequence([self.seed, self.epochs_done]).generate_state(1)
        torch.manual_seed(int(seed))
        if self.batches_done:  # resuming within the epoch
            torch.set_rng_state(self._rng_states["cpu"])
            if self.device.type == "cuda" and "cuda" in self._rng_states:
                torch.cuda.set_rng_state(self._rng_states["cuda"])

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        """Set the learning rate, compute the gradients, and take one step of AdamW."""
        if batch_idx < self.batches_done:  # an earlier attempt has trained on this batch
            return
        step = self.epochs_done * self.steps_per_epoch + batch_idx
        self.adamw.param_groups[0]["lr"] = learning_rate(step, self.steps_per_epoch, self.settings)
        if self.settings.augment:
            batch = flip_and_turn(batch, self._maps, np.random.default_rng([self.seed, step]))
        loss = self._kernels.run(lambda: self._compute_gradients(batch))
        optimizer: Any = self.optimizers()  # Lightning's wrapper of `self.adamw`
        optimizer.step()
        self.train_loss.update(loss, len(batch[LABEL]))
        self.batches_done += 1
        self._rng_states = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            self._rng_states["cuda"] = torch.cuda.get_rng_state()

    def _compute_gradients(self, batch: Batch) -> Tensor | int:
        """Accumulate the gradients of the batch's micro-batches, and return its loss."""
        self.adamw.zero_grad()
        size = ceil(self.settings.batch_size / self.settings.accumulation_steps)
        if len(batch[LABEL]) <= size:
            return self._backward(batch, batch)
        micro_batches = [
            {name: values[start : start + size] for name, values in batch.items()}
            for start in range(0, len(batch[LABEL]), size)
        ]
        return sum(self._backward(micro_batch, batch) for micro_batch in micro_batches)

    def _backward(self, micro_batch: Batch, batch: Batch) -> Tensor:
        is_single = len(micro_batch[LABEL]) == 1
        with _single_tile_batch_norm(self.objective) if is_single else nullcontext():
            loss = self.objective.loss(micro_batch, batch)
        self.manual_backward(loss)
        for name, part in self.objective.loss_parts.items():
            self._loss_parts[name] = part + self._loss_parts.get(name, 0 * part).to(part.device)
        return loss.detach()

    def validation_step(self, batch: Batch) -> None:
        predictions = self.objective.head.predict(self.objective.features(batch))
        labels = batch[LABEL]
        if self.task_kind.has_several_classes:
            self.score.update(predictions, labels.long())
        elif self.task_kind.is_class_map:
            classes = torch.where(labels[:, 0].isnan(), MISSING_CLASS, labels.argmax(dim=1))
            self.score.update(predictions.argmax(dim=1), classes)
        elif self.task_kind.has_one_class:  # labels are one-hot, so this is 1 where it is right
            self.score.update(labels.gather(1, predictions.argmax(dim=1, keepdim=True)))
        else:
            labelled = labels.isfinite()
            self.score.update(predictions[labelled].double(), labels[labelled].double())

    def on_validation_epoch_end(self) -> None:
        """Add the epoch to the learning curve, and copy its weights if it is the best so far."""
        score, loss = self.score.compute().item(), self.train_loss.compute().item()
        self.score.reset()
        self.train_loss.reset()
        self.batches_done = 0
        rate = self.adamw.param_groups[0]["lr"]
        epoch = self.epochs_done + 1
        self.curve.append({"epoch": epoch, "rate": rate, "loss": loss, self.score_name: score})
        for name, (total, count) in self._loss_parts.items():
            self.loss_curves.setdefault(name, []).append((total / count).item())
        self._loss_parts = {}
        best = self.curve[self.best_epoch - 1][self.score_name] if self.best_epoch else -np.inf
        if isfinite(loss) and (score > best or self.keeps_last):
            self.best_epoch = epoch
            weights = self.objective.state_dict()
            self.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}

    def training_state(self) -> dict[str, Any]:
        """Return everything that `load_training_state` needs to continue the run exactly."""
        return {
            "weights": self.objective.state_dict(),
            "optimizer": self.adamw.state_dict(),
            "curve": self.curve,
            "best_epoch": self.best_epoch,
            "best_weights": self.best_weights,
            "batches_done": self.batches_done,
            "generators": self._rng_states,
            "loss_so_far": dict(self.train_loss.metric_state),
            "loss_parts": (self.loss_curves, self._loss_parts),
        }

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        self.objective.load_state_dict(state["weights"])
        self._optimizer_state = state["optimizer"]
        self.curve = state["curve"]
        self.best_epoch, self.best_weights = state["best_epoch"], state["best_weights"]
        # A state that release 0.1.0 saved lacks these entries.
        self.batches_done = state.get("batches_done", 0)
        self._rng_states = state.get("generators", {})
        self.loss_curves, self._loss_parts = state.get("loss_parts", ({}, {}))
        for name, total in state.get("loss_so_far", {}).items():
            setattr(self.train_loss, name, total)


def flip_and_turn(batch: Batch, names: Iterable[str], generator: np.random.Generator) -> Batch:
    """Give each tile one of the square's eight symmetries, in all the named maps alike."""
    draws = torch.from_numpy(generator.random((3, len(batch[LABEL]))) < 0.5)
    changed = dict(batch)
    for name in batch.keys() & set(names):
        maps = batch[name]
        across, down, diagonal = draws.to(maps.device).view(3, -1, *[1] * (maps.ndim - 1))
        maps = torch.where(across, maps.flip(-1), maps)
        maps = torch.where(down, maps.flip(-2), maps)
        changed[name] = torch.where(diagonal, maps.mT, maps)
    return changed


def learning_rate(step: int, steps_per_epoch: int, training: Training) -> float:
    """Return the rate at `step`: a linear warm-up from floor to peak, and then a cosine decay."""
    warmup_steps = training.warmup_epochs * steps_per_epoch
    if step < warmup_steps:
        fraction = step / warmup_steps
    else:
        decay_steps = max(1, training.epochs * steps_per_epoch - warmup_steps)
        fraction = (1 + cos(pi * (step - warmup_steps) / decay_steps)) / 2
    return training.floor_rate + fraction * (training.peak_rate - training.floor_rate)


@contextmanager
def _single_tile_batch_norm(network: nn.Module) -> Iterator[None]:
    """Use running statistics where a channel has one value, which batch norm would refuse."""

    def set_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as undo:
        for layer in network.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(set_mode))
                undo.callback(setattr, layer, "training", True)
        yield


def _validation_metric(spec: ModelSpec) -> tuple[str, Metric]:
    """Return the name of a column in the learning curve, and the task's main metric for it."""
    metric = TASK_KINDS[spec.task_kind].main_metric
    if metric == "map":
        return "val_map", MultilabelAveragePrecision(spec.label.channels)
    if metric == "accuracy":
        return "val_accuracy", MeanMetric()
    if metric == "miou":
        return "val_miou", MeanIou(spec.label.channels, ignore_index=MISSING_CLASS)
    return "val_r2", R2Score().set_dtype(torch.float64)


class MeanIou(MulticlassJaccardIndex):
    """Mean IoU by `bincount`. Deterministic torchmetrics needs pixels x classes² of memory."""

    def update(self, preds: Tensor, target: Tensor) -> None:
        classes = self.num_classes
        cells = (target * classes + preds)[target != MISSING_CLASS]
        self.confmat += cells.bincount(minlength=classes**2).view(classes, classes)


class StateSaver(Callback):
    """Saves the training state in the job's scratch folder, at intervals and on SIGTERM."""

    def __init__(self, job: Job, module: TrainingModule) -> None:
        self._job, self._module = job, module
        self._file = job.scratch / STATE_FILE
        self._next_save = monotonic() + MIN_SECONDS_BETWEEN_SAVES
        self._saved_progress = ""

    def resume(self) -> None:
        """Load the state that an earlier attempt saved, if there is one."""
        if self._file.exists():
            state = torch.load(self._file, "cpu", weights_only=True)
            self._module.load_training_state(state)
            self._job.started -= state.get("seconds", 0)  # the job's time covers all attempts
            self._job.log.info(f"resuming after {self._module.progress}")

    def save(self) -> None:
        if self._saved_progress == self._module.progress:
            return
        start = monotonic()
        state = self._module.training_state() | {"seconds": start - self._job.started}
        with atomic_write(self._file) as partial:
            torch.save(state, partial)
        end = monotonic()
        self._saved_progress = self._module.progress
        self._next_save = end + max(MIN_SECONDS_BETWEEN_SAVES, (end - start) / MAX_SAVING_FRACTION)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.received_sigterm or monotonic() >= self._next_save:
            self.save()

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        # The first epoch is always saved, which shows early whether the state fits on the disk.
        if trainer.received_sigterm or monotonic() >= self._next_save or not self._file.exists():
            self.save()
