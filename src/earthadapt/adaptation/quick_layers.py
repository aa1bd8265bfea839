"""Layers by other arithmetic, which makes the many backward passes of adaptation quicker.

On a CPU, timm's response norm is 40% of ConvNeXt V2's backward pass. On a GPU, the backward pass of
fused attention can be neither batched nor repeated exactly.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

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
