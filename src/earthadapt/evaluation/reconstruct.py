"""The job that reconstructs example tiles with a jointly trained checkpoint."""

import numpy as np
import torch

from earthadapt.evaluation.records import ExampleTiles
from earthadapt.evaluation.settings import Examples
from earthadapt.methods.networks import TrainedModel
from earthadapt.models.inputs import as_tensors
from earthadapt.models.model import Reconstruction
from earthadapt.runtime.job import Job
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

MOST_MODALITIES = 3  # when the study names none
MOST_BANDS = 3


def make_examples(job: Job, settings: Examples) -> None:
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    # With folds, the refit has learnt from those of SPATIAL_CV.
    rows = np.concatenate(
        [_spread(splits.rows[split], settings.tiles_per_split) for split in splits.test_splits]
    )
    trained = TrainedModel(job)
    encoder, statistics = trained.model.encoder, trained.model.spec.statistics
    decoder = Reconstruction.restored(trained.checkpoint, trained.model).decoder
    inputs = as_tensors(
        Tiles(store, rows).read(encoder.inputs, np.arange(len(rows))), trained.device
    )
    with torch.no_grad():
        outputs = decoder.to(trained.device)(encoder(inputs))

    maps = [name for name, modality in store.modalities.items() if modality.per_pixel]
    names = settings.modalities or maps[:MOST_MODALITIES]
    observed, reconstructed = {}, {}
    for name in names:
        truth, output = store.read(name, rows), outputs[name].cpu().numpy()
        if store.modalities[name].categorical:
            observed[name], reconstructed[name] = truth, output.argmax(axis=1)
        else:
            moments = statistics[name]
            in_source_units = output * moments.std[:, None, None] + moments.mean[:, None, None]
            stored = store.modalities[name].bands
            shown = [stored.index(band) for band in settings.bands.get(name, stored[:MOST_BANDS])]
            observed[name] = truth[:, shown]
            reconstructed[name] = in_source_units[:, shown].astype(np.float32)
    modalities = [store.modalities[name] for name in observed]
    ExampleTiles(rows, modalities, observed, reconstructed).write(job.output)


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Choose evenly spaced rows of the split, so that nobody picks flattering ones."""
    return np.unique(rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)])
