"""The training job of `lp`, the linear probe: only the task head trains, on a frozen encoder.

The features are computed once and cached in the job's scratch folder, if the disk has room and
tiles are not augmented. The checkpoint holds the head alone, and a fingerprint of the encoder.
"""

import shutil
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.inputs import Batch, as_tensors
from earthadapt.models.model import Head, fingerprint
from earthadapt.runtime.job import Job, Work
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import MAX_DISK_FRACTION, Arrays, TileDataset
from earthadapt.training.fit import TrainingRun
from earthadapt.training.module import Objective, encode
from earthadapt.training.settings import Training

FEATURES = "features"  # their key in a batch


def train_probe(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    whole_validation: bool = False,
) -> None:
    """Train the task head on `budget` percent of the training tiles."""
    run = TrainingRun(job, encoder, training, budget, seed, whole_validation)
    frozen = run.model.encoder.to(run.device).eval()
    splits = {"train_features": run.data.train, "val_features": run.data.val}  # by cache file
    for file in splits:
        # An earlier attempt's file would count against the free space.
        (job.scratch / file).unlink(missing_ok=True)
    tile_bytes = _encode_tiles(run, run.data.train, np.arange(1)).nbytes
    size = tile_bytes * (len(run.data.train) + len(run.data.val))
    has_room = size <= MAX_DISK_FRACTION * shutil.disk_usage(job.scratch).free
    if has_room and not training.augment:
        objective = Probing(run.model.head, itemgetter(FEATURES))
        datasets: list[TileDataset] = [_CachedFeatures(run, splits[file], file) for file in splits]
    else:
        reason = (
            "tiles are augmented" if has_room else f"scratch/ has no room for {size / 1e9:.1f} GB"
        )
        job.log.info(f"features are computed in every epoch: {reason}.")
        objective = Probing(run.model.head, partial(_encode_batch, run))
        datasets = list(run.datasets())
    run.fit(objective, *datasets, frozen_encoder=fingerprint(frozen))


class Probing(Objective):
    """The task loss through the head alone. `features` gives the features of a batch."""

    def __init__(self, head: Head, features: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.head, self._features = head, features

    def features(self, batch: Batch) -> Tensor:
        return self._features(batch)


class _CachedFeatures(TileDataset):
    """Labels and precomputed features. Those of a pixel task take gigabytes, hence the file."""

    uses_workers = False

    def __init__(self, run: TrainingRun, tiles: LabelledTiles, file_name: str) -> None:
        super().__init__(tiles, modalities=())
        file = run.job.scratch / file_name
        with file.open("wb") as stream:
            for indices in tiles.batches(run.training.batch_size):
                features = _encode_tiles(run, tiles, indices)
                stream.write(features.cpu().numpy().tobytes())
                run.job.finished(Work.FEATURES, len(indices))
                run.job.progress(indices[-1] + 1, len(tiles), "features of tile")
        self.features = np.memmap(file, np.float32, "r", shape=(len(tiles), *features.shape[1:]))

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return super().__getitem__(indices) | {FEATURES: np.array(self.features[indices])}


def _encode_tiles(run: TrainingRun, tiles: LabelledTiles, indices: np.ndarray) -> Tensor:
    return _encode_batch(run, as_tensors(tiles.read(run.model.encoder.inputs, indices), run.device))


@torch.no_grad()
def _encode_batch(run: TrainingRun, batch: Batch) -> Tensor:
    features = encode(run.model.encoder, batch, run.training.precision)
    # The head of a tile task uses only the spatial mean.
    return features if run.data.label.per_pixel else features.mean(dim=(2, 3), keepdim=True)
