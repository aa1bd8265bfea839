"""`lp`: only the task head trains, on features that are computed once if the disk can hold them."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.inputs import as_tensors
from earthadapt.models.model import Head, fingerprint
from earthadapt.runtime.job import Job, Work
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import SHARE_OF_FREE_DISK, TileBatches
from earthadapt.training.fit import TrainingRun
from earthadapt.training.module import Objective, encode
from earthadapt.training.settings import Training

FEATURES = "features"


class Probing(Objective):
    def __init__(self, head: Head, features: Callable[[Mapping[str, Tensor]], Tensor]) -> None:
        super().__init__()
        self.head, self._features = head, features

    def features(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self._features(batch)


class FrozenFeatures(TileBatches):
    """An encoder's features, in a file, because those of a pixel task can take gigabytes."""

    worth_workers = False

    def __init__(self, tiles: LabelledTiles, run: TrainingRun, file: Path) -> None:
        super().__init__(tiles, modalities=())
        with file.open("wb") as stream:
            for positions in tiles.batches(run.training.batch_size):
                features = _features_at(run, tiles, positions)
                stream.write(features.cpu().numpy().tobytes())
                run.job.finished(Work.FEATURES, len(positions))
                run.job.progress(positions[-1] + 1, len(tiles), "features of tile")
        self.features = np.memmap(file, np.float32, "r", shape=(len(tiles), *features.shape[1:]))

    def __getitem__(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return super().__getitem__(positions) | {FEATURES: np.array(self.features[positions])}


def train(job: Job, encoder: EncoderSettings, training: Training, budget: int, seed: int) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    frozen, data = run.model.encoder.to(run.device).eval(), run.data
    files = job.scratch / "train_features", job.scratch / "val_features"
    for file in files:
        file.unlink(missing_ok=True)  # an earlier attempt's would count against the free disk
    size = _features_at(run, data.train, np.arange(1)).nbytes * (len(data.train) + len(data.val))
    batches: list[TileBatches]
    if size <= SHARE_OF_FREE_DISK * shutil.disk_usage(job.scratch).free:
        objective = Probing(run.model.head, itemgetter(FEATURES))
        batches = [
            FrozenFeatures(data.train, run, files[0]),
            FrozenFeatures(data.val, run, files[1]),
        ]
    else:
        job.log.info(
            f"features are computed in every epoch: scratch/ has no room for {size / 1e9:.1f} GB."
        )
        objective = Probing(run.model.head, partial(_features_of, run))
        batches = [TileBatches(tiles, frozen.inputs) for tiles in (data.train, data.val)]
    run.fit(objective, *batches, frozen_encoder=fingerprint(frozen))


def _features_at(run: TrainingRun, tiles: LabelledTiles, positions: np.ndarray) -> Tensor:
    return _features_of(
        run, as_tensors(tiles.read(run.model.encoder.inputs, positions), run.device)
    )


@torch.no_grad()
def _features_of(run: TrainingRun, batch: Mapping[str, Tensor]) -> Tensor:
    features = encode(run.model.encoder, batch, run.training.precision)
    # The mean is all that a tile's head uses.
    return features if run.data.label.per_pixel else features.mean(dim=(2, 3), keepdim=True)
