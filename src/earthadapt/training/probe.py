"""`lp`: only the task head trains, on features that are computed once."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from earthadapt.models.checkpoint import fingerprint
from earthadapt.models.heads import Head
from earthadapt.models.scaling import as_tensors
from earthadapt.runtime.job import Job
from earthadapt.study.run_settings import EncoderSettings, Training
from earthadapt.tiles.subset import LabelledTiles
from earthadapt.training.data import TileBatches
from earthadapt.training.fit import TrainingRun
from earthadapt.training.objective import Objective

FEATURES = "features"


class Probing(Objective):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def features(self, batch: Mapping[str, Tensor]) -> Tensor:
        return batch[FEATURES]


class FrozenFeatures(TileBatches):
    def __init__(self, tiles: LabelledTiles, run: TrainingRun) -> None:
        super().__init__(tiles, modalities=())
        encoder = run.model.encoder.to(run.device).eval()
        parts = []
        with torch.no_grad():
            for positions in tiles.batches(run.training.batch_size):
                features = encoder(as_tensors(tiles.read(encoder.inputs, positions), run.device))
                if not run.data.label.per_pixel:
                    features = features.mean(dim=(2, 3), keepdim=True)  # all that the head uses
                parts.append(features.cpu().numpy())
        self.features = np.concatenate(parts)

    def __getitem__(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return super().__getitem__(positions) | {FEATURES: self.features[positions]}


def train(job: Job, encoder: EncoderSettings, training: Training, budget: int, seed: int) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    run.fit(
        Probing(run.model.head),
        FrozenFeatures(run.data.train, run),
        FrozenFeatures(run.data.val, run),
        frozen_encoder=fingerprint(run.model.encoder),
    )
