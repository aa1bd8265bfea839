"""The user's own adaptation method, which a study names by its import path (docs/extending.md).

A function is called on each test batch, and the networks are restored after each call. A class is
built once from the labelled tiles (`LabelledData`), and keeps its state within a test split.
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

from earthadapt.adaptation.ttt import restored_afterwards
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import Batch, TrainedModel, adaptation_batches
from earthadapt.methods.settings import PluginMethodSettings
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.importing import METHOD_ARGUMENTS, load_plugin
from earthadapt.runtime.job import Job
from earthadapt.tiles.folds import distribute_blocks
from earthadapt.tiles.geography import unit_vectors
from earthadapt.tiles.modality import STAND_IN_SUFFIX, StoredModality
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.subset import LabelledTiles, Tiles

REGIONS = 6  # into which the labelled tiles are divided


def predictor(settings: PluginMethodSettings, context: Context) -> Predictor:
    """Load the user's function or class, and call it on each batch of test tiles."""
    method = load_plugin(settings.kind, METHOD_ARGUMENTS, settings.options)
    label = context.data.label
    trained = TrainedModel(context.job)
    decoder = trained.decoder if trained.checkpoint.part("decoder") else None
    modules = trained.encoder, trained.head, decoder
    networks = nn.ModuleList(module for module in modules if module is not None)
    torch.manual_seed(context.seed)
    is_class = inspect.isclass(method.func)
    if is_class:
        data = labelled_data(trained, context, settings.batch_size)
        instance = method(*modules, data)

    def start_split() -> AbstractContextManager[Callable]:
        if is_class:
            return _fresh_copy(instance, networks, data)
        return nullcontext(partial(method, *modules))

    def predict(tiles: Tiles) -> Predictions:
        pixels = (tiles.tile_size, tiles.tile_size) if label.per_pixel else ()
        batches = adaptation_batches(tiles, settings.batching, settings.batch_size, context.seed)
        with start_split() as predict_batch:
            for indices in batches:
                with nullcontext() if is_class else restored_afterwards(networks):
                    predictions = predict_batch(*trained.load(tiles, indices))
                    shape = (len(indices), label.channels, *pixels)
                    if not isinstance(predictions, Tensor) or predictions.shape != shape:
                        raise UserError(
                            f"kind: {settings.kind} must return a tensor of shape {shape}, as "
                            "head(encoder(inputs)) does."
                        )
                    values = predictions.detach().float().cpu().numpy().copy()
                yield indices, values

    read = (name for name in trained.encoder.inputs if not name.endswith(STAND_IN_SUFFIX))
    reads = tuple(dict.fromkeys([*context.data.train.modalities, *read])) if is_class else ()
    return Predictor(predict, trained, adapts_to=settings.batch_size, reads_training=reads)


class LabelledBatch(NamedTuple):
    """What `TrainedModel.load` returns for some tiles, with their labels and regions."""

    inputs: Batch
    targets: Batch
    labels: Tensor
    regions: Tensor  # (B,), numbered from 0


@dataclass(frozen=True)
class LabelledBatches:
    """Some labelled tiles, in batches on the device. It can be iterated any number of times."""

    _model: TrainedModel
    _tiles: LabelledTiles
    _regions: np.ndarray
    _size: int
    _job: Job

    def __iter__(self) -> Iterator[LabelledBatch]:
        for indices in self._tiles.batches(self._size):
            labels = torch.from_numpy(self._tiles.labels(indices)).to(self._model.device)
            regions = torch.from_numpy(self._regions[indices]).to(self._model.device)
            yield LabelledBatch(*self._model.load(self._tiles, indices), labels, regions)
            self._job.progress(indices[-1] + 1, len(self._tiles), "labelled tile")


class LabelledData(NamedTuple):
    """The argument `data` of a class plug-in."""

    train: LabelledBatches
    val: LabelledBatches
    task_kind: str
    modalities: dict[str, StoredModality]


def labelled_data(model: TrainedModel, context: Context, batch_size: int) -> LabelledData:
    """Return the training and validation tiles in batches, with a region for each tile."""
    data = context.data
    fitted = context.fit_once(
        "regions", lambda: {"of_tile": assign_regions(context, data.train, data.val)}
    )
    train_regions, val_regions = np.split(fitted["of_tile"], [len(data.train)])
    train = LabelledBatches(model, data.train, train_regions, batch_size, context.job)
    val = LabelledBatches(model, data.val, val_regions, batch_size, context.job)
    return LabelledData(train, val, data.task_kind, data.train.modalities)


def assign_regions(context: Context, *parts: Tiles) -> np.ndarray:
    """Return the region of each labelled tile in `parts`: by position, or else by group."""
    lon, lat = np.concatenate([[tiles.lon, tiles.lat] for tiles in parts], axis=1)
    if np.isfinite([lon, lat]).all():
        return _compact_regions(lon, lat, REGIONS)
    splits = Splits.read(context.job.inputs.get("whole splits", context.job.inputs["splits"]))
    groups = np.concatenate([tiles.rows for tiles in parts])  # without blocks, a tile is a group
    if splits.blocks is not None:
        groups = splits.blocks[np.searchsorted(splits.rows[SPATIAL_CV], groups)]
    groups = np.unique(groups, return_inverse=True)[1]
    return distribute_blocks(groups, min(REGIONS, groups.max() + 1), seed=0).astype(np.int64)


def _compact_regions(lon: np.ndarray, lat: np.ndarray, count: int) -> np.ndarray:
    """Return each point's region, of `count` equally large ones. The remainder joins the last."""
    vectors = unit_vectors(lon.astype(np.float64), lat.astype(np.float64))
    regions = np.zeros(len(lon), dtype=np.int64)
    parts = _bisect(vectors, np.arange(len(lon)), size=max(1, len(lon) // count))
    for number, indices in enumerate(parts):
        regions[indices] = min(number, count - 1)
    return regions


def _bisect(vectors: np.ndarray, indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Halve the points recursively into parts of `size`, across the line between two far ones."""
    if len(indices) < 2 * size:
        return [indices]
    points = vectors[indices]
    first = points[(points @ points.mean(axis=0)).argmin()]
    second = points[(points @ first).argmin()]
    indices = indices[np.argsort(points @ (second - first), kind="stable")]
    cut = size * (len(indices) // size // 2)
    return [*_bisect(vectors, indices[:cut], size), *_bisect(vectors, indices[cut:], size)]


@contextmanager
def _fresh_copy(instance: Any, networks: nn.Module, data: LabelledData) -> Iterator[Callable]:
    """Yield the `predict` of a copy, so that no test split sees what another left behind."""
    modes = [(module, module.training) for module in networks.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in networks.parameters()]
    # The copy shares the networks, so that its optimiser still moves them.
    shared = [*networks.modules(), *networks.parameters(), *networks.buffers(), data, *data]
    with restored_afterwards(networks):
        # That unfroze everything and set eval mode, but the class may have chosen otherwise.
        for module, training in modes:
            module.training = training
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)
        yield deepcopy(instance, {id(value): value for value in shared}).predict
