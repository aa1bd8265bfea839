"""The user's own adaptation method, named by import path: a function, or a class."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from earthadapt.adaptation.ttt import restored_afterwards
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.joint import batches_of
from earthadapt.methods.seen_data import seen_data
from earthadapt.methods.settings import PluginMethodSettings
from earthadapt.methods.trained import TrainedModel
from earthadapt.models.device import device_name
from earthadapt.models.reconstruction import Reconstruction
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.plugins import METHOD_ARGUMENTS, with_options
from earthadapt.tiles.subset import Tiles


def predictor(settings: PluginMethodSettings, context: Context) -> Predictor:
    method = with_options(settings.kind, METHOD_ARGUMENTS, settings.options)
    model, label = TrainedModel(context.job), context.data.label
    decoder = None
    if model.checkpoint.part("decoder"):
        decoder = Reconstruction.restored(model.checkpoint, model.model).decoder
        decoder.to(model.device).requires_grad_(False)
    modules = model.encoder, model.head, decoder
    networks = nn.ModuleList(each for each in modules if each is not None)
    restored = partial(restored_afterwards, networks, decoder or nn.Identity())
    torch.manual_seed(context.seed)
    keeps_state = inspect.isclass(method.func)
    if keeps_state:
        data = seen_data(model, context, settings.batch_size)
        prepared = method(*modules, data)

    def for_a_split() -> AbstractContextManager[Callable[..., Any]]:
        if keeps_state:
            return _afresh(prepared, networks, [data, *data])
        return nullcontext(partial(method, *modules))

    def predict(tiles: Tiles) -> Predictions:
        pixels = (tiles.tile_size, tiles.tile_size) if label.per_pixel else ()
        batches = batches_of(tiles, settings.batching, settings.batch_size, context.seed)
        with for_a_split() as predict_a_batch:
            for positions in batches:
                with nullcontext() if keeps_state else restored():
                    predictions = predict_a_batch(*model.load(tiles, positions))
                    shape = (len(positions), label.channels, *pixels)
                    if not isinstance(predictions, Tensor) or predictions.shape != shape:
                        raise UserError(
                            f"kind: {settings.kind} must return a tensor of shape {shape}, as "
                            "head(encoder(inputs)) does."
                        )
                    values = predictions.detach().float().cpu().numpy().copy()
                yield positions, values

    return Predictor(
        predict, device_name(model.device), model.notes(), adapts_to=settings.batch_size
    )


@contextmanager
def _afresh(prepared: Any, networks: nn.Module, shared: list[Any]) -> Iterator[Callable[..., Any]]:
    """Give the `predict` of a copy, so that no test split sees what another left behind."""
    modes = [(module, module.training) for module in networks.modules()]
    learning = [(parameter, parameter.requires_grad) for parameter in networks.parameters()]
    # The copy keeps the same networks, so that its optimiser still moves them.
    kept = [*networks.modules(), *networks.parameters(), *networks.buffers(), *shared]
    with restored_afterwards(networks, nn.Identity()):
        for module, training in modes:
            module.training = training
        for parameter, requires_grad in learning:
            parameter.requires_grad_(requires_grad)
        yield deepcopy(prepared, {id(each): each for each in kept}).predict
