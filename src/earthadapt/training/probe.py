"""`lp`: only the task head trains, on features that are computed once."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earthadapt.models.checkpoint import fingerprint
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.heads import Head
from earthadapt.models.scaling import as_tensors
from earthadapt.runtime.job import Job
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import TileBatches
from earthadapt.training.fit import TrainingRun
from earthadapt.training.objective import Objective, encode
from earthadapt.training.settings import Training

FEATURES = "features"


class Probing(Objective):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def features(self, batch: Mapping[str, Tensor]) -> Tensor:
        return batch[FEATURES]


class FrozenFeatures(TileBatches):
    """An encoder's features, in a file, because those of a pixel task can take gigabytes."""

    worth_workers = False

    def __init__(self, tiles: LabelledTiles, run: TrainingRun, file: Path) -> None:
        super().__init__(tiles, modalities=())
        encoder = run.model.encoder.to(run.device).eval()
        with torch.no_grad(), file.open("wb") as stream:
            for positions in tiles.batches(run.training.batch_size):
                batch = as_tensors(tiles.read(encoder.inputs, positions), run.device)
                features = encode(encoder, batch, run.training.precision)
                if not run.data.label.per_pixel:
                    features = features.mean(dim=(2, 3), keepdim=True)  # all that the head uses
                stream.write(features.cpu().numpy().tobytes())
                run.job.progress(positions[-1] + 1, len(tiles), "features of tile")
        self.features = np.memmap(file, np.float32, "r", shape=(len(tiles), *features.shape[1:]))

    def __getitem__(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return super().__getitem__(positions) | {FEATURES: np.array(self.features[positions])}


def train(job: Job, encoder: EncoderSettings, training: Training, budget: int, seed: int) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    run.fit(
        Probing(run.model.head),
        FrozenFeatures(run.data.train, run, job.scratch / "train_features"),
        FrozenFeatures(run.data.val, run, job.scratch / "val_features"),
        frozen_encoder=fingerprint(run.model.encoder),
    )
