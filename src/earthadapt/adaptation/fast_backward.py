"""Layers by other arithmetic, which makes the many backward passes of adaptation quicker.

On a CPU, timm's response norm is 40% of ConvNeXt V2's backward pass. On a GPU, the backward pass of
fused attention can be neither batched nor repeated exactly.

Every modality's backward pass as one. A GPU spends most of a small one on starting kernels.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def quick_layers(encoder: nn.Module) -> Iterator[None]:
    """Use quicker layers within the block. One with a `forward` of its own is left alone."""
    swapped = []
    on_a_gpu = any(parameter.is_cuda for parameter in encoder.parameters())
    try:
        for module in encoder.modules():
            # By name, because the public interface does without timm.
            kind = type(module).__module__, type(module).__name__
            if kind == ("timm.layers.grn", "GlobalResponseNorm") and "forward" not in vars(module):
                vars(module)["forward"] = partial(_response_norm, module)
                swapped.append(module)
        with sdpa_kernel(SDPBackend.MATH) if on_a_gpu else nullcontext():
            yield
    finally:
        for module in swapped:
            del vars(module)["forward"]


def _response_norm(layer: Any, values: Tensor) -> Tensor:
    """Apply the response norm as one scale and shift, with a third of the passes."""
    with torch.no_grad():
        lengths = torch.linalg.vector_norm(values, dim=layer.spatial_dim, keepdim=True)
    weight, bias = layer.weight.view(layer.wb_shape), layer.bias.view(layer.wb_shape)
    return _ResponseNorm.apply(values, weight, bias, lengths, layer.channel_dim, layer.eps)


class _ResponseNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        values: Tensor,
        weight: Tensor,
        bias: Tensor,
        lengths: Tensor,
        axis: int,
        epsilon: float,
    ) -> Tensor:
        usual = lengths.mean(dim=axis, keepdim=True) + epsilon
        context.axis = axis
        context.save_for_backward(values, weight, lengths, usual)
        return torch.addcmul(bias, values, 1 + weight * lengths / usual)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, lengths, usual = context.saved_tensors
        relative, of_scale = lengths / usual, (gradient * values).sum_to_size(lengths.shape)
        of_relative = of_scale * weight
        of_lengths = (
            of_relative - (of_relative * relative).mean(context.axis, keepdim=True)
        ) / usual
        of_weight = (of_scale * relative).sum_to_size(weight.shape)
        result = gradient * (1 + weight * relative)
        result.addcmul_(values, torch.where(lengths > 0, of_lengths / lengths, 0))
        return result, of_weight, gradient.sum_to_size(weight.shape), None, None, None


NORM_EPSILON = 1e-6
HALF_PRECISION = (torch.float16, torch.bfloat16)
# A chunk's gradients stand twice in memory, beside the backward pass's own tensors.
SHARE_OF_MEMORY = 0.1
BYTES_ON_A_CPU = 2 * 10**9
# For each encoder whose batched pass has failed: how many modalities it may take at once.
_LOWERED_CHUNKS: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def at_least_float32(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALF_PRECISION else values


def batched_direction(
    encoder: nn.Module, features: Tensor, losses: Mapping[str, Tensor]
) -> list[Tensor] | None:
    """Return the mean of the modalities' unit gradients, or None if they cannot be batched."""
    parameters = [p for p in encoder.parameters() if p.requires_grad]
    used = [loss for loss in losses.values() if loss.requires_grad]
    if not parameters or not used:
        return None
    while (at_once := _LOWERED_CHUNKS.get(encoder, _modalities_that_fit(parameters))) > 1:
        try:
            return _mean_unit_gradient(parameters, features, used, at_once)
        except RuntimeError as error:  # usually a lack of memory, or a layer that refuses `vmap`
            lacks_memory = isinstance(error, torch.OutOfMemoryError)
            _LOWERED_CHUNKS[encoder] = min(at_once, len(used)) // 2 if lacks_memory else 1
            if _LOWERED_CHUNKS[encoder] <= 1:
                logging.getLogger(__name__).warning(
                    "adapting one modality at a time, which is slower, as the batched backward "
                    "pass failed: %s",
                    " ".join(str(error).split()),
                )
    return None


def _mean_unit_gradient(
    parameters: Sequence[Tensor], features: Tensor, losses: list[Tensor], at_once: int
) -> list[Tensor]:
    """No value is read back from the device: a modality that no tile has adds zero."""
    counts = torch.stack(losses).isnan().logical_not().sum(dim=1)
    pulls = [torch.autograd.grad(loss.nansum(), features, retain_graph=True)[0] for loss in losses]
    of_means = torch.stack(pulls) / counts.clamp(min=1).view(-1, *[1] * features.ndim)

    def gradient_of(pull: Tensor) -> Tensor:
        parts = torch.autograd.grad(
            features, parameters, pull, retain_graph=True, allow_unused=True
        )
        return torch.cat(
            [
                parameter.new_zeros(parameter.numel()) if part is None else part.reshape(-1)
                for parameter, part in zip(parameters, parts, strict=True)
            ]
        )

    total = features.new_zeros((), dtype=parameters[0].dtype)
    with warnings.catch_warnings():
        # torch loops over an operation that has no batched form, which gives the same values.
        warnings.filterwarnings("ignore", "There is a performance drop")
        for chunk in of_means.split(at_once):
            gradients = at_least_float32(torch.vmap(gradient_of)(chunk))
            # On a CPU, `vector_norm` of millions of values is off by a thousandth.
            lengths = gradients.square().sum(dim=1, keepdim=True).sqrt()
            total = total + (gradients / (lengths + NORM_EPSILON)).sum(dim=0)
    mean = total / counts.count_nonzero().clamp(min=1)
    parts = mean.split([parameter.numel() for parameter in parameters])
    # In the parameters' own layout, or a foreach update would take them one by one.
    return [_laid_out_as(each, part) for part, each in zip(parts, parameters, strict=True)]


def _laid_out_as(parameter: Tensor, values: Tensor) -> Tensor:
    shaped = values.view(parameter.shape)
    return shaped if parameter.is_contiguous() else torch.empty_like(parameter).copy_(shaped)


def _modalities_that_fit(parameters: Sequence[Tensor]) -> int:
    """Go by the device's whole memory, and not by what is free, so that a repeat rounds alike."""
    device, room = parameters[0].device, BYTES_ON_A_CPU
    if device.type == "cuda":
        room = int(SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory)
    return room // sum(parameter.nbytes for parameter in parameters)
