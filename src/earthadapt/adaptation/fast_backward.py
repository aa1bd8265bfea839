"""Two ways to speed up the backward passes of TTT-MMR, which takes one per modality and step.

`batched_direction` takes all modalities' passes as one with `torch.vmap`, because a GPU spends most
of a small pass on launching kernels. `fast_layers` swaps in layers whose backward passes are faster
or can be batched. Neither changes the update, apart from rounding.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from earthadapt.runtime.logs import logger

NORM_EPSILON = 1e-6
HALF_PRECISION = (torch.float16, torch.bfloat16)
# For one chunk of modalities' gradients, which are held twice, beside the pass's own tensors.
GPU_MEMORY_SHARE = 0.1
CPU_MEMORY_BYTES = 2 * 10**9
# For each encoder whose batched pass has failed: how many modalities it may take at once.
_REDUCED_CHUNK_SIZES: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def at_least_float32(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALF_PRECISION else values


def batched_direction(
    encoder: nn.Module, parameters: Sequence[Tensor], features: Tensor, losses: Mapping[str, Tensor]
) -> list[Tensor] | None:
    """Return the mean of the modalities' unit gradients, with a tensor for each of `parameters`.

    Out of memory, it tries again with half as many modalities at once. It returns None if they
    cannot be batched at all.
    """
    present = [loss for loss in losses.values() if loss.requires_grad]
    if not present:
        return None
    while (chunk_size := _REDUCED_CHUNK_SIZES.get(encoder, _max_chunk_size(parameters))) > 1:
        try:
            return _mean_unit_gradient(parameters, features, present, chunk_size)
        except RuntimeError as error:  # usually a lack of memory, or a layer that refuses `vmap`
            lacks_memory = isinstance(error, torch.OutOfMemoryError)
            reduced = min(chunk_size, len(present)) // 2 if lacks_memory else 1
            _REDUCED_CHUNK_SIZES[encoder] = reduced
            if reduced <= 1:
                logger.warning(
                    "adapting one modality at a time, which is slower, as the batched backward "
                    "pass failed: %s",
                    " ".join(str(error).split()),
                )
    return None


def _mean_unit_gradient(
    parameters: Sequence[Tensor], features: Tensor, losses: list[Tensor], chunk_size: int
) -> list[Tensor]:
    """Backpropagate each loss to the features, and then all together through the encoder.

    A modality that no tile has adds zero. Skipping it would read a value back from the device.
    """
    tile_counts = torch.stack(losses).isnan().logical_not().sum(dim=1)
    grads = [torch.autograd.grad(loss.nansum(), features, retain_graph=True)[0] for loss in losses]
    # (modalities, B, width, h, w)
    feature_grads = torch.stack(grads) / tile_counts.clamp(min=1).view(-1, *[1] * features.ndim)

    def backpropagate(feature_grad: Tensor) -> Tensor:
        parts = torch.autograd.grad(
            features, parameters, feature_grad, retain_graph=True, allow_unused=True
        )
        flat = [
            parameter.new_zeros(parameter.numel()) if part is None else part.reshape(-1)
            for parameter, part in zip(parameters, parts, strict=True)
        ]
        return torch.cat(flat)

    total = features.new_zeros((), dtype=parameters[0].dtype)
    # torch loops over an operation that has no batched form, which gives the same values.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        for chunk in feature_grads.split(chunk_size):
            gradients = at_least_float32(torch.vmap(backpropagate)(chunk))
            # On a CPU, `vector_norm` of millions of values is off by a thousandth.
            norms = gradients.square().sum(dim=1, keepdim=True).sqrt()
            total = total + (gradients / (norms + NORM_EPSILON)).sum(dim=0)
    mean = total / tile_counts.count_nonzero().clamp(min=1)
    parts = mean.split([parameter.numel() for parameter in parameters])
    return [_with_layout_of(p, part) for p, part in zip(parameters, parts, strict=True)]


def _with_layout_of(parameter: Tensor, values: Tensor) -> Tensor:
    """Give flat values a parameter's shape and strides, which a foreach update needs to be fast."""
    shaped = values.view(parameter.shape)
    return shaped if parameter.is_contiguous() else torch.empty_like(parameter).copy_(shaped)


def _max_chunk_size(parameters: Sequence[Tensor]) -> int:
    """Return how many gradients fit in memory. Free memory varies, and so would the rounding."""
    device = parameters[0].device
    budget = CPU_MEMORY_BYTES
    if device.type == "cuda":
        budget = int(GPU_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return budget // sum(parameter.nbytes for parameter in parameters)


@contextmanager
def fast_layers(encoder: nn.Module) -> Iterator[None]:
    """Use `_ResponseNorm` for timm's layer and, on a GPU, plain attention, within the block.

    The backward pass of fused attention can be neither batched nor repeated exactly. A layer whose
    `forward` has been replaced already is left alone.
    """
    patched = []
    is_on_gpu = any(parameter.is_cuda for parameter in encoder.parameters())
    try:
        for module in encoder.modules():
            # By name, because the public interface does without timm.
            kind = type(module).__module__, type(module).__name__
            if kind == ("timm.layers.grn", "GlobalResponseNorm") and "forward" not in vars(module):
                vars(module)["forward"] = partial(_response_norm, module)
                patched.append(module)
        with sdpa_kernel(SDPBackend.MATH) if is_on_gpu else nullcontext():
            yield
    finally:
        for module in patched:
            del vars(module)["forward"]


def _response_norm(layer: Any, x: Tensor) -> Tensor:
    with torch.no_grad():
        norms = torch.linalg.vector_norm(x, dim=layer.spatial_dim, keepdim=True)
    weight, bias = layer.weight.view(layer.wb_shape), layer.bias.view(layer.wb_shape)
    return _ResponseNorm.apply(x, weight, bias, norms, layer.channel_dim, layer.eps)


class _ResponseNorm(torch.autograd.Function):
    """ConvNeXt V2's global response norm: `x * (1 + weight * norms / mean(norms)) + bias`.

    On a CPU, timm's version is 40% of the backward pass. This one reads `x` a third as often.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norms: Tensor, dim: int, eps: float
    ) -> Tensor:
        mean_norm = norms.mean(dim=dim, keepdim=True) + eps
        ctx.dim = dim
        ctx.save_for_backward(x, weight, norms, mean_norm)
        return torch.addcmul(bias, x, 1 + weight * norms / mean_norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, norms, mean_norm = ctx.saved_tensors
        ratio = norms / mean_norm
        grad_scale = (grad * x).sum_to_size(norms.shape)
        grad_ratio = grad_scale * weight
        grad_norms = (grad_ratio - (grad_ratio * ratio).mean(ctx.dim, keepdim=True)) / mean_norm
        grad_weight = (grad_scale * ratio).sum_to_size(weight.shape)
        grad_x = grad * (1 + weight * ratio)
        grad_x.addcmul_(x, torch.where(norms > 0, grad_norms / norms, 0))
        return grad_x, grad_weight, grad.sum_to_size(weight.shape), None, None, None
