"""Batches for Lightning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from earthadapt.tiles.store import LABEL
from earthadapt.tiles.subset import LabelledTiles


class TileBatches(Dataset):
    """A data set that is indexed by an array of positions, so that one item is a whole batch."""

    worth_workers = True

    def __init__(self, tiles: LabelledTiles, modalities: Sequence[str]) -> None:
        self.tiles, self.modalities = tiles, modalities

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        return self.tiles.read(self.modalities, positions) | {LABEL: self.tiles.labels(positions)}


@dataclass(eq=False)
class EpochBatches(LightningDataModule):
    """Each epoch's batches. Only the seed and epoch decide them, so a resumed run repeats them."""

    train: TileBatches
    val: TileBatches
    batch_size: int
    seed: int
    current_epoch: Callable[[], int]
    workers: int = 0
    start_method: str | None = None  # of the workers; None is the platform's

    def __post_init__(self) -> None:
        super().__init__()

    def train_dataloader(self) -> DataLoader:
        shuffler = np.random.default_rng([self.seed, self.current_epoch()])
        return self._loader(self.train, shuffler.permutation(len(self.train)))

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val, np.arange(len(self.val)))

    def _loader(self, dataset: TileBatches, order: np.ndarray) -> DataLoader:
        batches = np.split(order, range(self.batch_size, len(order), self.batch_size))
        workers = self.workers * dataset.worth_workers
        if workers:
            dataset[order[:1]]  # what stays in memory is read now, and not by each worker
        # Its own generator, or every loader would draw from the stream that dropout uses.
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=batches,
            generator=torch.Generator(),
            num_workers=workers,
            multiprocessing_context=self.start_method if workers else None,
        )
