"""The job that reconstructs a few test tiles with a `jt` checkpoint, for the report's figure."""

import numpy as np
import torch

from earthadapt.evaluation.records import ExampleTiles
from earthadapt.evaluation.settings import Examples
from earthadapt.methods.networks import TrainedModel
from earthadapt.runtime.job import Job
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles

# How many are drawn, unless the study names them.
MAX_MODALITIES = 3
MAX_BANDS = 3


def make_examples(job: Job, settings: Examples) -> None:
    """Write `ExampleTiles`. With folds, the checkpoint is the refit, trained on these tiles."""
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    count = settings.tiles_per_split
    rows = np.concatenate([_evenly_spaced(splits.rows[name], count) for name in splits.test_splits])
    trained = TrainedModel(job)
    with torch.no_grad():
        inputs = trained.load_inputs(Tiles(store, rows), np.arange(len(rows)))
        features = trained.encoder(inputs)
        outputs, predictions = trained.decoder(features), trained.head.predict(features)

    maps = [name for name, modality in store.modalities.items() if modality.per_pixel]
    observed, reconstructed = {}, {}
    for name in [n for n in settings.modalities if n != LABEL] or maps[:MAX_MODALITIES]:
        truth, output = store.read(name, rows), outputs[name].cpu().numpy()
        if store.modalities[name].categorical:
            observed[name], reconstructed[name] = truth, output.argmax(axis=1)
        else:
            moments = trained.model.spec.statistics[name]
            in_source_units = output * moments.std[:, None, None] + moments.mean[:, None, None]
            bands = store.modalities[name].bands
            shown = [bands.index(band) for band in settings.bands.get(name, bands[:MAX_BANDS])]
            observed[name] = truth[:, shown]
            reconstructed[name] = in_source_units[:, shown].astype(np.float32)
    modalities = [store.modalities[name] for name in observed]
    if store.label.per_pixel and settings.draws_label:  # a record holds no map
        modalities.append(store.label)
        observed[LABEL], reconstructed[LABEL] = store.read_labels(rows), predictions.cpu().numpy()
    ExampleTiles(rows, modalities, observed, reconstructed).write(job.output)


def _evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    """Choose rows by a fixed rule, so that nobody picks flattering ones."""
    return np.unique(rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)])
