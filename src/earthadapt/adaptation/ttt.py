"""The TTT-MMR update, and the context that undoes it.

Choosing the number of adaptation steps on validation batches.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import isfinite
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from earthadapt.adaptation.fast_backward import (
    HALF_PRECISION,
    NORM_EPSILON,
    at_least_float32,
    batched_direction,
    quick_layers,
)
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.runtime.errors import UserError

# One step of an encoder, given its features, the losses made from them and a step size.
Update = Callable[[nn.Module, Tensor, Mapping[str, Tensor], float], None]


class NoGradient(UserError, ValueError):
    """One message in a study, and a ValueError in a program."""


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

    Each step lowers the reconstruction loss of every modality in `targets` that at least one tile
    has. Both modules are in eval mode inside the block. On leaving it, also by an exception, they
    get back their modes, and the encoder its weights, buffers, `requires_grad` and gradients.

    With `batched`, all modalities' backward passes are taken as one, which gives the same update
    but for rounding. By default that is done on a GPU, where each pass launches many kernels.

    The encoder may be compiled, checkpointed or in half precision, freeze itself in `train()`, and
    change its input in place.
    """
    if steps < 0 or not (isfinite(step_size) and step_size >= 0):
        raise ValueError(f"steps and step_size cannot be negative; got {steps} and {step_size}")
    update = partial(exact_update, batched=batched, rounding=torch.Generator().manual_seed(0))
    with adapted_by(update, encoder, decoder, inputs, targets, steps, step_size):
        yield


@contextmanager
def adapted_by(
    update: Update,
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    steps: int,
    step_size: float,
) -> Iterator[None]:
    with restored_afterwards(encoder, decoder):
        # Callers often predict with gradients turned off.
        with torch.inference_mode(False), torch.enable_grad(), quick_layers(encoder):
            targets = _copied(dict(targets))
            with decoder.checking_classes_once(targets if steps else {}), _reusable_graphs():
                for _ in range(steps):
                    features = features_to_adapt(encoder, _copied(inputs))
                    update(encoder, features, decoder.losses(features, targets), step_size)
        yield


def features_to_adapt(encoder: nn.Module, inputs: Any) -> Tensor:
    features = encoder(inputs)
    is_cut_off = isinstance(features, Tensor) and not features.requires_grad
    if is_cut_off and any(parameter.requires_grad for parameter in encoder.parameters()):
        raise NoGradient(
            "no gradient reaches the encoder's parameters, so it cannot adapt. Take "
            "`torch.no_grad` and `detach` out of its forward pass."
        )
    return features


def exact_update(
    encoder: nn.Module,
    features: Tensor,
    losses: Mapping[str, Tensor],
    step_size: float,
    batched: bool | None = None,
    rounding: torch.Generator | None = None,
) -> None:
    batched = features.is_cuda if batched is None else batched
    if batched and (direction := batched_direction(encoder, features, losses)):
        parameters = [p for p in encoder.parameters() if p.requires_grad]
        descend(encoder, parameters, direction, step_size, rounding)
    else:
        take_step(encoder, losses, step_size, rounding)


def take_step(
    encoder: nn.Module,
    losses: Mapping[str, Tensor],
    step_size: float,
    rounding: torch.Generator | None = None,
) -> None:
    """Move against the mean of the modalities' gradients, each scaled to unit length."""
    parameters = [p for p in encoder.parameters() if p.requires_grad]
    present = list(present_losses(losses).values())
    if not present or not parameters:
        return
    # A running sum, where the reference keeps every modality's gradient.
    direction = [at_least_float32(torch.zeros_like(parameter)) for parameter in parameters]
    for loss in present:
        gradients = torch.autograd.grad(
            loss, parameters, retain_graph=loss is not present[-1], materialize_grads=True
        )
        gradients = tuple(map(at_least_float32, gradients))
        length = nn.utils.get_total_norm(gradients) + NORM_EPSILON
        torch._foreach_addcdiv_(direction, gradients, [length] * len(gradients))
    descend(encoder, parameters, direction, step_size / len(present), rounding)


def present_losses(losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each modality's mean over the tiles that have it, if any has."""
    return {name: loss.nanmean() for name, loss in losses.items() if not loss.isnan().all()}


def descend(
    encoder: nn.Module,
    parameters: Sequence[Tensor],
    direction: Sequence[Tensor],
    rate: float,
    rounding: torch.Generator | None = None,
) -> None:
    """Take a step. Weights in half precision are rounded at random, by `rounding`."""
    with torch.no_grad():
        if any(parameter.dtype in HALF_PRECISION for parameter in parameters):
            for parameter, part in zip(parameters, direction, strict=True):
                exact = at_least_float32(parameter) - rate * part
                parameter.copy_(_rounded_at_random(exact, parameter.dtype, rounding))
        else:
            torch._foreach_sub_(list(parameters), list(direction), alpha=rate)
    _drop_cached_weights(encoder, training=False)


def _rounded_at_random(
    exact: Tensor, dtype: torch.dtype, generator: torch.Generator | None
) -> Tensor:
    """Round to one of the two neighbours, so that the expected value is exact.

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

    def non_reentrant(function: Any, keeps_seed: bool, *arguments: Any) -> Any:
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=keeps_seed)

    with ExitStack() as stack:
        stack.enter_context(patch.object(CheckpointFunction, "apply", non_reentrant))
        if "torch._dynamo" in sys.modules:  # it takes seconds to import, and compiling imports it
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def restored_afterwards(encoder: nn.Module, decoder: nn.Module) -> Iterator[None]:
    """Put both modules in eval mode and unfreeze the encoder; then undo everything."""
    modes = [(module, module.training) for module in (*encoder.modules(), *decoder.modules())]
    parameters = [(p, p.requires_grad, p.grad) for p in encoder.parameters()]
    buffers = [(m, *named) for m in encoder.modules() for named in m.named_buffers(recurse=False)]
    values = [(t, t.detach().clone()) for t in (*encoder.parameters(), *encoder.buffers())]
    was_training = encoder.training
    try:
        _drop_cached_weights(encoder, training=False)
        decoder.eval()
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
        for parameter, requires_grad, gradient in parameters:
            parameter.requires_grad_(requires_grad)
            parameter.grad = gradient
        for module, training in modes:
            module.training = training


def _drop_cached_weights(encoder: nn.Module, training: bool) -> None:
    """Drop the casts of the weights that autocast keeps, and tables kept until `train()`."""
    torch.clear_autocast_cache()
    unfrozen = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    encoder.train()
    encoder.train(training)
    for parameter in unfrozen:  # some encoders freeze their stages in `train()`
        parameter.requires_grad_(True)


def _copied(value: Any) -> Any:
    """Copy every tensor in a value.

    An encoder may change its input in place, and a backward pass cannot save a tensor that was made
    in inference mode.
    """
    return tree_map_only(Tensor, Tensor.clone, value)


def task_loss_by_step(
    encoder: nn.Module,
    decoder: ModalityDecoder,
    inputs: Any,
    targets: Mapping[str, Tensor],
    task_loss: Callable[[Tensor], Tensor],
    steps: int,
    step_size: float,
    update: Update = exact_update,
) -> list[float]:
    """One batch's task loss after 0 to `steps` steps."""
    with (
        restored_afterwards(encoder, decoder),
        torch.enable_grad(),
        quick_layers(encoder),
        decoder.checking_classes_once(targets),
    ):
        features = features_to_adapt(encoder, inputs)
        losses = [task_loss(features.detach()).detach()]
        for _ in range(steps):
            update(encoder, features, decoder.losses(features, targets), step_size)
            # One forward pass scores this step and starts the next.
            features = encoder(inputs)
            losses.append(task_loss(features.detach()).detach())
    return torch.stack(losses).tolist()


def choose_step_count(losses_by_batch: Sequence[Sequence[float]], min_steps: int) -> int:
    """The mean of each batch's best step (the first on a tie), rounded half to even."""
    losses = np.nan_to_num(np.array(losses_by_batch)[:, min_steps:], nan=np.inf)
    return round(float(np.mean(losses.argmin(axis=1) + min_steps)))
