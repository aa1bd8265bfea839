"""What a training method optimises.

The Lightning module that all training methods share.

Saving a run's state by the clock, and going on from it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from math import ceil, cos, isfinite, pi
from time import monotonic
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, R2Score
from torchmetrics.classification import MulticlassJaccardIndex, MultilabelAveragePrecision

from earthadapt.models.device import RepeatableKernels
from earthadapt.models.encoders.base import Encoder
from earthadapt.models.model import Head
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.training.settings import Training

Batch = Mapping[str, Tensor]


class Objective(nn.Module):
    """What is trained: all its parameters. Its state is what the checkpoint stores."""

    head: Head

    def features(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def loss(self, part: Batch, whole: Batch) -> Tensor:
        """What `part` adds to the loss of the batch `whole`."""
        return self.task_loss(self.features(part), part, whole)

    def task_loss(self, features: Tensor, part: Batch, whole: Batch) -> Tensor:
        labelled = share(lambda batch: batch[LABEL].isfinite().sum(), part, whole)
        return labelled * self.head.loss(features, part[LABEL])


def share(count: Callable[[Batch], Tensor], part: Batch, whole: Batch) -> Tensor | float:
    """Return a part's share of a batch's values. Tiles differ in how many they hold."""
    return 1.0 if part is whole else count(part) / count(whole).clamp(min=1)


def encode(encoder: Encoder, batch: Mapping[str, Tensor], precision: str) -> Tensor:
    device = batch[encoder.inputs[0]].device
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
        return encoder(batch).float()


class TrainingModule(LightningModule):
    """Counts its own epochs and keeps the best one's weights, so that `state` is all of a run.

    With `kept_epoch`, as for a refit, which has no validation tiles, it ends at that one.
    """

    def __init__(
        self,
        objective: Objective,
        spec: ModelSpec,
        training: Training,
        steps_per_epoch: int,
        kept_epoch: int | None = None,
    ) -> None:
        super().__init__()
        # Lightning's own accumulation weighs parts alike, however few labels one holds.
        self.automatic_optimization = False
        self.objective = objective
        self.settings, self.seed, self.steps_per_epoch = training, spec.seed, steps_per_epoch
        self.kind, self.kept_epoch = TASK_KINDS[spec.task_kind], kept_epoch
        self.score_name, self.score = _validation_score(spec)
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.curve: list[dict[str, float]] = []
        self.best_epoch = 0
        self.best_weights: dict[str, Tensor] = {}
        self.batches_done = 0  # of the epoch that has begun
        self._kernels = RepeatableKernels()
        self._resumed_optimizer: dict[str, Any] | None = None
        self._generators: dict[str, Tensor] = {}

    @property
    def position(self) -> str:
        batches = f" and {self.batches_done} batches" if self.batches_done else ""
        return f"epoch {len(self.curve)}{batches}"

    def configure_optimizers(self) -> torch.optim.Optimizer:
        decay = self.settings.weight_decay
        self.adamw = torch.optim.AdamW(self.objective.parameters(), weight_decay=decay)
        if self._resumed_optimizer:
            self.adamw.load_state_dict(self._resumed_optimizer)
        return self.adamw

    def on_train_epoch_start(self) -> None:
        # Dropout then draws the same numbers in a resumed run.
        (seed,) = np.random.SeedSequence([self.seed, len(self.curve)]).generate_state(1)
        torch.manual_seed(int(seed))
        if self.batches_done:
            torch.set_rng_state(self._generators["cpu"])
            if self.device.type == "cuda" and "cuda" in self._generators:
                torch.cuda.set_rng_state(self._generators["cuda"])

    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> None:
        if batch_idx < self.batches_done:  # an earlier attempt has learnt from it
            return
        step = len(self.curve) * self.steps_per_epoch + batch_idx
        self.adamw.param_groups[0]["lr"] = learning_rate(step, self.steps_per_epoch, self.settings)
        optimizer: Any = self.optimizers()
        loss = self._kernels.run(partial(self._find_gradients, batch))
        optimizer.step()
        self.train_loss.update(loss, len(batch[LABEL]))
        self.batches_done += 1
        self._generators = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            self._generators["cuda"] = torch.cuda.get_rng_state()

    def _find_gradients(self, batch: Mapping[str, Tensor]) -> Tensor | int:
        self.adamw.zero_grad()
        return sum(self._backward(part, batch) for part in self._parts(batch))

    def _parts(self, batch: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
        size = ceil(self.settings.batch_size / self.settings.accumulation_steps)
        starts = range(0, len(batch[LABEL]), size)
        parts = [{name: each[i : i + size] for name, each in batch.items()} for i in starts]
        return [batch] if len(parts) == 1 else [*parts]

    def _backward(self, part: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> Tensor:
        with _normalising_single_values(self.objective) if len(part[LABEL]) == 1 else nullcontext():
            loss = self.objective.loss(part, whole)
        self.manual_backward(loss)
        return loss.detach()

    def validation_step(self, batch: Mapping[str, Tensor]) -> None:
        predictions = self.objective.head.predict(self.objective.features(batch))
        labels = batch[LABEL]
        if self.kind.has_several_classes:
            self.score.update(predictions, labels.long())
        elif self.kind.is_class_map:
            classes = torch.where(labels[:, 0].isnan(), MISSING_CLASS, labels.argmax(dim=1))
            self.score.update(predictions.argmax(dim=1), classes)
        elif self.kind.has_one_class:
            self.score.update(labels.gather(1, predictions.argmax(dim=1, keepdim=True)))
        else:
            labelled = labels.isfinite()
            self.score.update(predictions[labelled].double(), labels[labelled].double())

    def on_validation_epoch_end(self) -> None:
        score, loss = self.score.compute().item(), self.train_loss.compute().item()
        self.score.reset()
        self.train_loss.reset()
        self.batches_done = 0
        rate = self.adamw.param_groups[0]["lr"]
        epoch = len(self.curve) + 1
        self.curve.append({"epoch": epoch, "rate": rate, "loss": loss, self.score_name: score})
        best = self.curve[self.best_epoch - 1][self.score_name] if self.best_epoch else -np.inf
        if isfinite(loss) and (score > best or self.kept_epoch):
            self.best_epoch = epoch
            weights = self.objective.state_dict()
            self.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}

    def state(self) -> dict[str, Any]:
        return {
            "weights": self.objective.state_dict(),
            "optimizer": self.adamw.state_dict(),
            "curve": self.curve,
            "best_epoch": self.best_epoch,
            "best_weights": self.best_weights,
            "batches_done": self.batches_done,
            "generators": self._generators,
            "loss_so_far": dict(self.train_loss.metric_state),
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        self.objective.load_state_dict(state["weights"])
        self._resumed_optimizer = state["optimizer"]
        self.curve, self.best_epoch = state["curve"], state["best_epoch"]
        self.best_weights = state["best_weights"]
        # The first release saved between epochs only.
        self.batches_done, self._generators = (
            state.get("batches_done", 0),
            state.get("generators", {}),
        )
        for name, total in state.get("loss_so_far", {}).items():
            setattr(self.train_loss, name, total)


class MeanIou(MulticlassJaccardIndex):
    """Counts by `bincount`. In deterministic mode, torchmetrics builds pixels x classes² cells."""

    def update(self, preds: Tensor, target: Tensor) -> None:
        classes = self.num_classes
        cells = (target * classes + preds)[target != MISSING_CLASS]
        self.confmat += cells.bincount(minlength=classes**2).view(classes, classes)


@contextmanager
def _normalising_single_values(network: nn.Module) -> Iterator[None]:
    """Let batch normalisation use its running statistics where a channel has one value."""

    def if_single(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        layer.training = given[0].numel() > given[0].shape[1]

    with ExitStack() as undo:
        for layer in network.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(if_single))
                undo.callback(setattr, layer, "training", True)
        yield


def _validation_score(spec: ModelSpec) -> tuple[str, Metric]:
    metric = TASK_KINDS[spec.task_kind].main_metric
    if metric == "map":
        return "val_map", MultilabelAveragePrecision(spec.label.channels)
    if metric == "accuracy":
        return "val_accuracy", MeanMetric()
    if metric == "miou":
        return "val_miou", MeanIou(spec.label.channels, ignore_index=MISSING_CLASS)
    return "val_r2", R2Score().set_dtype(torch.float64)


def learning_rate(step: int, steps_per_epoch: int, training: Training) -> float:
    """Return a rate that rises linearly from floor to peak, and then falls as a cosine."""
    warmup = training.warmup_epochs * steps_per_epoch
    if step < warmup:
        height = step / warmup
    else:
        decay = max(1, training.epochs * steps_per_epoch - warmup)
        height = (1 + cos(pi * (step - warmup) / decay)) / 2
    return training.floor_rate + height * (training.peak_rate - training.floor_rate)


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
            self._job.log.info(f"resuming after {self._module.position}")

    def save(self) -> None:
        if self._saved_at == self._module.position:
            return
        began = monotonic()
        with atomic_write(self._file) as partial:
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
