"""Task heads: from a feature map to a prediction, with the task's loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.spec import ModelSpec
from earthadapt.models.upsampling import upsample
from earthadapt.tiles.store import LABEL
from earthadapt.tiles.task_kinds import TASK_KINDS

SEGMENTATION_WIDTH = 256


class TileLayers(nn.Module):
    def __init__(self, width: int, outputs: int, norm: bool = True) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6) if norm else nn.Identity()
        self.linear = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.norm(features.mean(dim=(2, 3))))


class PixelLayers(nn.Module):
    """A map's layers. The paper upsamples first; both steps are linear, and this is far cheaper."""

    def __init__(self, width: int, tile_size: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, 1, kernel_size=1)
        self.tile_size = tile_size

    def forward(self, features: Tensor) -> Tensor:
        return upsample(self.convolution(features), self.tile_size)


class SegmentationLayers(nn.Module):
    """A class map's layers, as in EarthShift."""

    def __init__(self, width: int, classes: int, tile_size: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(width, SEGMENTATION_WIDTH, kernel_size=3, padding=1)
        self.convolution = nn.Conv2d(SEGMENTATION_WIDTH, classes, kernel_size=1)
        self.tile_size = tile_size

    def forward(self, features: Tensor) -> Tensor:
        return upsample(self.convolution(self.hidden(features).relu()), self.tile_size)


class Head(nn.Module):
    """A task head. Labels and predictions are (B, outputs) or (B, outputs, H, W), with NaN."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor) -> Tensor:
        return self.predict(features)

    def predict(self, features: Tensor) -> Tensor:
        return self.from_logits(self.logits(features))

    def logits(self, features: Tensor) -> Tensor:
        """Return the scores of classes, or a regression's prediction in the label's units."""
        return self.layers(features)

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean over all labelled values of the batch, and 0 if there is none."""
        labelled = labels.isfinite()
        errors = self.errors(self.layers(features), torch.where(labelled, labels, 0))
        return (errors * labelled).sum() / labelled.sum().clamp(min=1)

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError


class RegressionHead(Head):
    def __init__(self, layers: nn.Module, mean: float, std: float) -> None:
        super().__init__(layers)
        self.mean, self.std = mean, std

    def logits(self, features: Tensor) -> Tensor:
        return self.layers(features) * self.std + self.mean

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - (labels - self.mean) / self.std).square()


class MultilabelHead(Head):
    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")


class SingleLabelHead(Head):
    """One class for each tile, or for each pixel."""

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        # Their mean over the classes is the cross-entropy.
        return -labels * outputs.log_softmax(dim=1) * labels.shape[1]


def build_head(spec: ModelSpec, width: int) -> Head:
    outputs, kind = spec.label.channels, TASK_KINDS[spec.task_kind]
    if kind.is_class_map:
        return SingleLabelHead(SegmentationLayers(width, outputs, spec.tile_size))
    layers = (
        PixelLayers(width, spec.tile_size)
        if spec.label.per_pixel
        else TileLayers(width, outputs, spec.head_norm)
    )
    if kind.has_one_class:
        return SingleLabelHead(layers)
    if kind.has_several_classes:
        return MultilabelHead(layers)
    if not spec.standardise_labels:
        return RegressionHead(layers, mean=0, std=1)
    moments = spec.statistics[LABEL]
    return RegressionHead(layers, moments.mean.item(), moments.std.item())
