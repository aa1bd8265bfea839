"""A model, which is an encoder with a task head, and the checkpoints that store it.

Training builds a `TaskModel` from a `ModelSpec`, and writes a `Checkpoint`. Methods and
`earthadapt predict` rebuild the model from that. The heads come last in this file.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isclose
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.decoder import ModalityDecoder, upsample
from earthadapt.models.encoders.base import Encoder, Weights, read_configs, weight_paths
from earthadapt.models.encoders.loading import strip_prefix
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.inputs import ReconstructionTargets
from earthadapt.models.registry import encoder_kind
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_known_format, unreadable_error
from earthadapt.runtime.importing import allow_plugin, require_library
from earthadapt.runtime.job import Job
from earthadapt.runtime.settings import PluginSettings
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import Moments
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS

FORMAT_VERSION = 1  # of checkpoints
SEGMENTATION_WIDTH = 256  # channels of the hidden layer in a segmentation head


class TaskModel(nn.Module):
    """An `encoder` and a task `head`. `weights` are the encoder's pretrained files, if any."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__()
        self.spec = spec
        build = resolve_name(encoder_kind(spec.encoder.kind).build)
        # Every method with this seed starts from the same encoder and head.
        torch.manual_seed(spec.seed)
        self.encoder: Encoder = build(spec.encoder, spec, weights)
        self.head = _build_head(spec, self.encoder.width)


class Reconstruction(nn.Module):
    """A model's modality `decoder`, and the module that makes its `targets` from a batch."""

    def __init__(self, model: TaskModel) -> None:
        super().__init__()
        modalities = list(model.spec.modalities.values())
        self.decoder = ModalityDecoder(model.encoder.width, modalities, model.spec.tile_size)
        self.targets = ReconstructionTargets(model.spec)

    @classmethod
    def from_checkpoint(cls, checkpoint: "Checkpoint", model: TaskModel) -> Self:
        """Return the trained decoder that a checkpoint of joint training holds, in eval mode."""
        reconstruction = cls(model)
        reconstruction.decoder.load_state_dict(checkpoint.part("decoder"))
        return reconstruction.eval()


@dataclass(frozen=True)
class Checkpoint:
    """A trained model, stored as a safetensors file.

    The names in `tensors` begin with `encoder`, `head` or `decoder`. `notes` holds the best epoch,
    the learning curve and the provenance.
    """

    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    notes: dict[str, Any]

    @cached_property
    def digest(self) -> str:
        """A hash of the weights alone, so that an exact repeat of a run has the same one."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(name.encode())
            digest.update(self.tensors[name].reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def part(self, prefix: str) -> dict[str, Tensor]:
        """Return the state dict of `encoder`, `head` or `decoder`. It is empty if not stored."""
        return strip_prefix(self.tensors, f"{prefix}.")

    def model(self, weights: Weights) -> TaskModel:
        """Rebuild the model, in eval mode. A probe's encoder comes from `weights` or the seed."""
        model = TaskModel(self.spec, weights)
        model.head.load_state_dict(self.part("head"))
        if self.part("encoder"):
            model.encoder.load_state_dict(self.part("encoder"))
        elif not isclose(fingerprint(model.encoder), self.notes["frozen_encoder"], rel_tol=1e-6):
            raise UserError(
                "the frozen encoder is not the one that this linear probe was trained on: its "
                "weights or a library changed. Delete the probe's checkpoint and run again."
            )
        return model.eval()

    def write(self, path: Path) -> None:
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "spec": json.dumps(self.spec.to_json()),
            "notes": json.dumps(self.notes),
            "digest": self.digest,
        }
        path.touch()
        mode = path.stat().st_mode
        save_file({name: t.contiguous() for name, t in self.tensors.items()}, path, metadata)
        path.chmod(mode)  # safetensors makes its files private, whatever the umask

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = int(metadata["format_version"])
                require_known_format(path, "checkpoint", version, FORMAT_VERSION)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, KeyError, SafetensorError) as error:
            raise unreadable_error(path, "checkpoint", error) from error
        spec = ModelSpec.from_json(json.loads(metadata["spec"]))
        checkpoint = cls(spec, tensors, json.loads(metadata["notes"]))
        if metadata.get("digest", checkpoint.digest) != checkpoint.digest:
            cause = "its weights are not those that were written"
            raise unreadable_error(path, "checkpoint", cause)
        return checkpoint


def fingerprint(module: nn.Module) -> float:
    """Return the sum of the absolute weights, by which a probe recognises its frozen encoder.

    A hash would not do, because seeded weights differ in their last bits between processors.
    """
    return sum(p.detach().abs().sum(dtype=torch.float64).item() for p in module.parameters())


def load_weights(
    job: Job, encoder: EncoderSettings, tile_size: int, modalities: Sequence[StoredModality]
) -> None:
    """The job that tries an encoder's weights, so a bad file fails before the large downloads."""
    for library in encoder.libraries:
        require_library(library, f"encoders.{job.label}")
    if isinstance(encoder, PluginSettings):
        allow_plugin(encoder.plugin)
    measured = (m for m in modalities if not m.categorical and not m.encodes)
    spec = ModelSpec(
        encoder=encoder,
        task_kind="tile_regression",
        tile_size=tile_size,
        modalities={modality.name: modality for modality in modalities},
        label=StoredModality(LABEL, channels=1, per_pixel=False),
        statistics={m.name: Moments(np.zeros(m.channels), np.ones(m.channels)) for m in measured},
        standardise_labels=False,
        seed=0,
        configs=read_configs(job),
    )
    TaskModel(spec, weight_paths(job))
    job.log.info("the weights load")
    job.output.touch()


class Head(nn.Module):
    """A task head: `layers` on a feature map, with the task's activation and loss.

    Labels and predictions have the shape (B, outputs) or (B, outputs, H, W). Classes are one-hot,
    and a missing label is NaN.
    """

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor) -> Tensor:
        return self.predict(features)

    def predict(self, features: Tensor) -> Tensor:
        """Return the probabilities of classes, or a regression's prediction."""
        return self.from_logits(self.logits(features))

    def logits(self, features: Tensor) -> Tensor:
        """Return the scores of classes, or a regression's prediction in the label's units."""
        return self.layers(features)

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss over the batch's labelled values, or 0 if there are none."""
        labelled = labels.isfinite()
        losses = self.elementwise_loss(self.layers(features), torch.where(labelled, labels, 0))
        return (losses * labelled).sum() / labelled.sum().clamp(min=1)

    def elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError


class RegressionHead(Head):
    """Squared error. The layers predict z-scores of the label, by `mean` and `std`."""

    def __init__(self, layers: nn.Module, mean: float, std: float) -> None:
        super().__init__(layers)
        self.mean, self.std = mean, std

    def logits(self, features: Tensor) -> Tensor:
        return self.layers(features) * self.std + self.mean

    def elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - (labels - self.mean) / self.std).square()


class MultilabelHead(Head):
    """Binary cross-entropy, for any number of classes in a tile."""

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")


class SingleLabelHead(Head):
    """Cross-entropy, for one class in each tile or in each pixel."""

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        # Scaled so that the mean over the classes is the cross-entropy.
        return -labels * outputs.log_softmax(dim=1) * labels.shape[1]


def _build_head(spec: ModelSpec, width: int) -> Head:
    outputs = spec.label.channels
    kind = TASK_KINDS[spec.task_kind]
    if kind.is_class_map:
        return SingleLabelHead(SegmentationLayers(width, outputs, spec.tile_size))
    if spec.label.per_pixel:
        layers: nn.Module = PixelLayers(width, spec.tile_size)
    else:
        layers = TileLayers(width, outputs, spec.head_norm)
    if kind.has_one_class:
        return SingleLabelHead(layers)
    if kind.has_several_classes:
        return MultilabelHead(layers)
    if not spec.standardise_labels:
        return RegressionHead(layers, mean=0, std=1)
    moments = spec.statistics[LABEL]
    return RegressionHead(layers, moments.mean.item(), moments.std.item())


class TileLayers(nn.Module):
    """The layers of a tile task: mean pooling, LayerNorm and a linear layer."""

    def __init__(self, width: int, outputs: int, norm: bool = True) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6) if norm else nn.Identity()
        self.linear = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.norm(features.mean(dim=(2, 3))))


class PixelLayers(nn.Module):
    """The layers of per-pixel regression: a 1x1 convolution, and then upsampling.

    The paper upsamples first. Both steps are linear, so the result is the same, and far cheaper.
    """

    def __init__(self, width: int, tile_size: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, 1, kernel_size=1)
        self.tile_size = tile_size

    def forward(self, features: Tensor) -> Tensor:
        return upsample(self.convolution(features), self.tile_size)


class SegmentationLayers(nn.Module):
    """The layers of segmentation, as in EarthShift: two convolutions, and then upsampling."""

    def __init__(self, width: int, classes: int, tile_size: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(width, SEGMENTATION_WIDTH, kernel_size=3, padding=1)
        self.convolution = nn.Conv2d(SEGMENTATION_WIDTH, classes, kernel_size=1)
        self.tile_size = tile_size

    def forward(self, features: Tensor) -> Tensor:
        return upsample(self.convolution(self.hidden(features).relu()), self.tile_size)
