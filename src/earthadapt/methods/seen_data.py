"""What a method that is a class may see before it predicts: the labelled tiles, in batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earthadapt.adaptation.batching import great_circle_batches
from earthadapt.methods.interface import Context
from earthadapt.methods.trained import Batch, TrainedModel
from earthadapt.runtime.job import Job
from earthadapt.tiles.folds import deal
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.subset import LabelledTiles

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
