"""What the workflow asks of an encoder."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from earthadapt.models.scaling import Standardise
from earthadapt.models.spec import ModelSpec
from earthadapt.tiles.statistics import Moments


class Encoder(nn.Module):
    """Maps the modalities in `inputs`, in source units, to features (B, `width`, h, w)."""

    inputs: tuple[str, ...]
    width: int


class ImageEncoder(Encoder):
    """Feeds chosen bands of one modality, normalised and with 0 for no data, to a network.

    Without `moments`, the bands are z-scored with the training budget's statistics.
    """

    def __init__(
        self, spec: ModelSpec, network: nn.Module, width: int, moments: Moments | None = None
    ) -> None:
        super().__init__()
        self.inputs, self.width = (spec.encoder.input,), width
        self.bands = band_positions(spec)
        measured = spec.statistics[spec.encoder.input]
        self.normalise = Standardise(
            moments or Moments(measured.mean[self.bands], measured.std[self.bands])
        )
        self.network = network

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        image = self.normalise(batch[self.inputs[0]][:, self.bands]).nan_to_num(0, 0, 0)
        # A ResNet trains markedly faster in this layout on a CPU.
        return self.network(image.contiguous(memory_format=torch.channels_last))


def band_positions(spec: ModelSpec) -> list[int]:
    stored = spec.modalities[spec.encoder.input].bands
    return [stored.index(band) for band in spec.encoder.bands or stored]
