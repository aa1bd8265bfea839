"""Test-time training with multimodal reconstruction (TTT-MMR).

An encoder has been trained jointly with a task head and a decoder of every modality. A test batch
has no labels, but it has the modalities, so the encoder can take a few steps on it:

1. Encode the batch, and reconstruct every modality from the features.
2. For each modality that some tile has, compute the gradient of its mean reconstruction loss with
   respect to the encoder's parameters, and scale it to unit length.
3. Move the parameters by `step_size` against the mean of those unit gradients.

The head then predicts from the adapted encoder, which is reset before the next batch. `adapted`
does all this, and `choose_step_count` sets the number of steps from labelled validation batches.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import isfinite
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from earthadapt.adaptation import fast_backward
from earthadapt.adaptation.fast_backward import HALF_PRECISION, NORM_EPSILON, at_least_float32
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.runtime.errors import UserError


class NoGradientError(UserError, ValueError):
    """The encoder cannot adapt. A study prints one line, and a program can catch a ValueError."""


@contextmanager
def adapted(
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    steps: int = 5,
    step_size: float = 0.01,
    batched: bool | None = None,
) -> Iterator[None]:
    """Adapt all of `encoder`'s parameters to one batch, for the length of the block.

    `encoder(inputs)` must return features of shape (B, width, h, w). `targets` holds the modalities
    to reconstruct, as for `ModalityDecoder.losses`.

    Both modules are in eval mode inside the block. On leaving it, also by an exception, they get
    back their modes, and the encoder its weights, buffers, `requires_grad` and gradients.

    With `batched`, all modalities' backward passes are taken as one, which gives the same update
    but for rounding. By default that is done on a GPU, where each pass launches many kernels.

    The encoder may be compiled, checkpointed or in half precision, freeze itself in `train()`, and
    change its input in place.
    """
    if steps < 0 or not (isfinite(step_size) and step_size >= 0):
        raise ValueError(f"steps and step_size cannot be negative; got {steps} and {step_size}")
    rounding = torch.Generator().manual_seed(0)
    with restored_afterwards(encoder, decoder):
        # Callers often predict with gradients turned off.
        with torch.inference_mode(False), torch.enable_grad(), fast_backward.fast_layers(encoder):
            targets = _clone_tensors(dict(targets))
            with decoder.check_classes_once(targets if steps else {}), _reusable_graphs():
                for _ in range(steps):
                    features = _encode_with_grad(encoder, _clone_tensors(inputs))
                    losses = decoder.losses(features, targets)
                    take_step(encoder, features, losses, step_size, batched, rounding)
        yield


def take_step(
    encoder: nn.Module,
    features: Tensor,
    losses: Mapping[str, Tensor],
    step_size: float,
    batched: bool | None = None,
    rounding: torch.Generator | None = None,
) -> None:
    """Move the encoder's parameters against the mean of the modalities' unit gradients.

    `losses` are computed from `features`: for each modality (B,), with NaN where a tile lacks it.
    `rounding` draws the stochastic rounding of half-precision parameters.
    """
    parameters = [p for p in encoder.parameters() if p.requires_grad]
    if not parameters:
        return
    batched = features.is_cuda if batched is None else batched
    direction = None
    if batched:
        direction = fast_backward.batched_direction(encoder, parameters, features, losses)
    if direction is None:
        mean_losses = [loss.nanmean() for loss in losses.values() if not loss.isnan().all()]
        if not mean_losses:
            return
        direction = _sum_unit_gradients(mean_losses, parameters)
        step_size /= len(mean_losses)
    with torch.no_grad():
        if any(parameter.dtype in HALF_PRECISION for parameter in parameters):
            for parameter, grad in zip(parameters, direction, strict=True):
                exact = at_least_float32(parameter) - step_size * grad
                parameter.copy_(_round_stochastically(exact, parameter.dtype, rounding))
        else:
            torch._foreach_sub_(list(parameters), direction, alpha=step_size)
    _drop_cached_weights(encoder, training=False)


def _sum_unit_gradients(losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Take one backward pass for each scalar loss. A running sum holds one gradient at a time."""
    total = [at_least_float32(torch.zeros_like(parameter)) for parameter in parameters]
    for loss in losses:
        grads = torch.autograd.grad(
            loss, parameters, retain_graph=loss is not losses[-1], materialize_grads=True
        )
        grads = tuple(at_least_float32(grad) for grad in grads)
        norm = nn.utils.get_total_norm(grads) + NORM_EPSILON
        torch._foreach_addcdiv_(total, grads, [norm] * len(grads))
    return total


def task_loss_by_step(
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    task_loss: Callable[[Tensor], Tensor],
    steps: int,
    step_size: float,
) -> list[float]:
    """Return `task_loss(features)` of one labelled batch after 0, 1, ..., `steps` steps."""
    rounding = torch.Generator().manual_seed(0)
    with (
        restored_afterwards(encoder, decoder),
        torch.enable_grad(),
        fast_backward.fast_layers(encoder),
        decoder.check_classes_once(targets),
        _reusable_graphs(),
    ):
        features = _encode_with_grad(encoder, _clone_tensors(inputs))
        losses = [task_loss(features.detach()).detach()]
        for _ in range(steps):
            reconstruction = decoder.losses(features, targets)
            take_step(encoder, features, reconstruction, step_size, rounding=rounding)
            # One forward pass scores this step and starts the next.
            features = encoder(_clone_tensors(inputs))
            losses.append(task_loss(features.detach()).detach())
    return torch.stack(losses).tolist()


def choose_step_count(losses_by_batch: Sequence[Sequence[float]], min_steps: int) -> int:
    """Return the mean of the batches' best step counts, rounded half to even.

    Each batch has the losses of `task_loss_by_step`. On a tie, its smaller count is the best.
    """
    losses = np.nan_to_num(np.array(losses_by_batch)[:, min_steps:], nan=np.inf)
    return round(float(np.mean(losses.argmin(axis=1) + min_steps)))


@contextmanager
def restored_afterwards(encoder: nn.Module, *others: nn.Module) -> Iterator[None]:
    """Put the modules in eval mode and unfreeze the encoder, for the length of the block.

    Afterwards the encoder gets back its whole state, and the `others` their modes.
    """
    modes = [(module, module.training) for root in (encoder, *others) for module in root.modules()]
    parameters = [(p, p.requires_grad, p.grad) for p in encoder.parameters()]
    buffers = [(m, *named) for m in encoder.modules() for named in m.named_buffers(recurse=False)]
    values = [(t, t.detach().clone()) for t in (*encoder.parameters(), *encoder.buffers())]
    was_training = encoder.training
    try:
        _drop_cached_weights(encoder, training=False)
        for module in others:
            module.eval()
        for parameter, _, _ in parameters:
            parameter.requires_grad_(parameter.is_floating_point())
            parameter.grad = None
        yield
    finally:
        _drop_cached_weights(encoder, was_training)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        with torch.no_grad():
            for tensor, value in values:
                # An expanded buffer cannot be written to, and so cannot have changed.
                if 0 not in tensor.stride() or not torch.equal(tensor, value):
                    tensor.copy_(value)
        for parameter, requires_grad, grad in parameters:
            parameter.requires_grad_(requires_grad)
            parameter.grad = grad
        for module, training in modes:
            module.training = training


def _encode_with_grad(encoder: nn.Module, inputs: Any) -> Tensor:
    features = encoder(inputs)
    is_detached = isinstance(features, Tensor) and not features.requires_grad
    if is_detached and any(parameter.requires_grad for parameter in encoder.parameters()):
        raise NoGradientError(
            "no gradient reaches the encoder's parameters, so it cannot adapt. Take "
            "`torch.no_grad` and `detach` out of its forward pass."
        )
    return features


def _round_stochastically(
    exact: Tensor, dtype: torch.dtype, generator: torch.Generator | None
) -> Tensor:
    """Round to one of the two neighbours in `dtype`, so that the expected value is exact.

    A step is mostly smaller than the spacing of half precision, and rounding to nearest loses it.
    """
    nearest = exact.to(dtype)
    if dtype not in HALF_PRECISION:
        return nearest
    error = exact - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    draws = torch.rand(exact.shape, generator=generator).to(exact.device)
    return torch.where(draws < error / (other.float() - nearest), other, nearest)


@contextmanager
def _reusable_graphs() -> Iterator[None]:
    """Have each forward pass build a graph that `autograd.grad` can use once for each modality.

    A compiled graph frees its buffers in the first backward pass, and a reentrant checkpoint
    refuses `autograd.grad`. So the first runs uncompiled, and the second as a non-reentrant one.
    """

    def non_reentrant(function: Any, preserve_rng: bool, *args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng)

    with patch.object(CheckpointFunction, "apply", non_reentrant), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # it takes seconds to import, and compiling imports it
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _drop_cached_weights(encoder: nn.Module, training: bool) -> None:
    """Drop what was computed from the old weights, and leave the encoder in the mode `training`.

    Autocast caches its casts, and some encoders, such as TinyViT, cache tables until `train()`.
    """
    torch.clear_autocast_cache()
    unfrozen = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    encoder.train()
    encoder.train(training)
    for parameter in unfrozen:  # some encoders freeze their stages in `train()`
        parameter.requires_grad_(True)


def _clone_tensors(value: Any) -> Any:
    """Clone every tensor in a nested value.

    An encoder may change its input in place, and a backward pass cannot save a tensor that was made
    in inference mode.
    """
    return tree_map_only(Tensor, Tensor.clone, value)
