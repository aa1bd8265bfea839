"""TTT-MMR exactly as the paper states it: the tests' oracle and the benchmark's baseline.

It shares no logic with the package, only the decoder's weights and modality list.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt import ModalityDecoder

Losses = dict[str, dict[int, Tensor]]  # modality -> tile -> loss, where it is defined


def literal_losses(
    decoder: ModalityDecoder, features: Tensor, targets: Mapping[str, Tensor]
) -> Losses:
    upsampled = functional.interpolate(
        features, decoder.tile_size, mode="bilinear", align_corners=False
    )
    everything = functional.conv2d(upsampled, decoder.weight[:, :, None, None], decoder.bias)
    outputs = everything.split([modality.channels for modality in decoder.modalities], dim=1)
    losses: Losses = {}
    for modality, maps in zip(decoder.modalities, outputs, strict=True):
        predictions = maps if modality.per_pixel else maps.mean(dim=(2, 3))
        losses[modality.name] = {}
        for tile, (prediction, target) in enumerate(
            zip(predictions, targets[modality.name], strict=True)
        ):
            valid = target >= 0 if modality.categorical else ~target.isnan()
            if not valid.any():
                continue
            if modality.categorical:
                loss = functional.cross_entropy(prediction.movedim(0, -1)[valid], target[valid])
            else:
                loss = functional.mse_loss(prediction[valid], target[valid])
            losses[modality.name][tile] = loss
    return losses


def literal_ttt_step(
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    step_size: float,
) -> None:
    parameters = list(encoder.parameters())
    unit_gradients = []
    for by_tile in literal_losses(decoder, encoder(inputs), targets).values():
        if by_tile:
            mean = torch.stack(list(by_tile.values())).mean()
            parts = torch.autograd.grad(mean, parameters, retain_graph=True)
            gradient = torch.cat([part.flatten() for part in parts])
            unit_gradients.append(gradient / (gradient.norm() + 1e-6))
    if unit_gradients:
        update = step_size * torch.stack(unit_gradients).mean(dim=0)
        with torch.no_grad():
            for parameter, part in zip(
                parameters, update.split([p.numel() for p in parameters]), strict=True
            ):
                parameter -= part.view(parameter.shape)


def literal_reconstruction_loss(
    decoder: ModalityDecoder, features: Tensor, targets: Mapping[str, Tensor]
) -> Tensor:
    """What joint training adds to the task loss: the mean of all defined losses."""
    losses = literal_losses(decoder, features, targets)
    return torch.stack([loss for by_tile in losses.values() for loss in by_tile.values()]).mean()
