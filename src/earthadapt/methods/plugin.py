"""What a method that is a class may see before it predicts: the labelled tiles, in batches.

The user's own adaptation method, named by import path: a function, or a class.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from earthadapt.adaptation.batching import great_circle_batches
from earthadapt.adaptation.ttt import restored_afterwards
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import Batch, TrainedModel, batches_of
from earthadapt.methods.settings import PluginMethodSettings
from earthadapt.models.device import device_name
from earthadapt.models.model import Reconstruction
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import METHOD_ARGUMENTS, with_options
from earthadapt.runtime.job import Job
from earthadapt.tiles.folds import deal
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.subset import LabelledTiles, Tiles

REGIONS = 6


class LabelledBatch(NamedTuple):
    inputs: Batch
    targets: Batch
    labels: Tensor
    regions: Tensor  # of each tile, numbered from 0


@dataclass(frozen=True)
class LabelledBatches:
    """It can be gone through any number of times."""

    _model: TrainedModel
    _tiles: LabelledTiles
    _regions: np.ndarray
    _size: int
    _job: Job

    def __iter__(self) -> Iterator[LabelledBatch]:
        for positions in self._tiles.batches(self._size):
            known = self._tiles.labels(positions), self._regions[positions]
            labels, regions = (torch.from_numpy(each).to(self._model.device) for each in known)
            yield LabelledBatch(*self._model.load(self._tiles, positions), labels, regions)
            self._job.progress(positions[-1] + 1, len(self._tiles), "labelled tile")


class SeenData(NamedTuple):
    train: LabelledBatches
    val: LabelledBatches
    task_kind: str
    modalities: dict[str, StoredModality]


def seen_data(model: TrainedModel, context: Context, batch_size: int) -> SeenData:
    data = context.data
    both = data.train, data.val
    regions = np.split(_regions(context), [len(data.train)])
    train, val = (
        LabelledBatches(model, tiles, own, batch_size, context.job)
        for tiles, own in zip(both, regions, strict=True)
    )
    return SeenData(train, val, data.task_kind, data.train.modalities)


def _regions(context: Context) -> np.ndarray:
    """Divide the training and validation tiles by position, or else by their groups."""
    train, val, inputs = context.data.train, context.data.val, context.job.inputs
    lon, lat = np.concatenate([[train.lon, train.lat], [val.lon, val.lat]], axis=1)
    if np.isfinite(lon).all():
        regions = np.zeros(len(lon), dtype=np.int64)
        for number, members in enumerate(
            great_circle_batches(lon, lat, max(1, len(lon) // REGIONS))
        ):
            regions[members] = min(number, REGIONS - 1)
        return regions
    whole, groups = (
        Splits.read(inputs.get("whole splits", inputs["splits"])),
        np.r_[train.rows, val.rows],
    )
    if whole.blocks is not None:
        groups = whole.blocks[np.searchsorted(whole.rows[SPATIAL_CV], groups)]
    groups = np.unique(groups, return_inverse=True)[1]
    return deal(groups, min(REGIONS, groups.max() + 1), seed=0).astype(np.int64)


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
