"""`ttt` and `ttt_geo`: a jointly trained checkpoint, adapted afresh to each batch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from earthadapt.adaptation.batching import geographic_batches, random_batches
from earthadapt.adaptation.step_count import choose_step_count, task_loss_by_step
from earthadapt.adaptation.ttt import adapted
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.trained import TrainedModel
from earthadapt.models.device import device_name
from earthadapt.models.reconstruction import Reconstruction
from earthadapt.models.scaling import as_tensors
from earthadapt.runtime.errors import UserError
from earthadapt.study.run_settings import AdaptationSettings
from earthadapt.tiles.subset import Tiles

Batching = Callable[[Tiles], list[np.ndarray]]


def random_predictor(settings: AdaptationSettings, context: Context) -> Predictor:
    def batching(tiles: Tiles) -> list[np.ndarray]:
        return random_batches(len(tiles), settings.batch_size, context.seed)

    return _adapting_predictor(settings, context, batching)


def geographic_predictor(settings: AdaptationSettings, context: Context) -> Predictor:
    def batching(tiles: Tiles) -> list[np.ndarray]:
        try:
            return geographic_batches(tiles.lon, tiles.lat, settings.batch_size)
        except ValueError as error:
            raise UserError(f"methods: {error}. Use ttt in place of ttt_geo.") from error

    return _adapting_predictor(settings, context, batching)


def _adapting_predictor(
    settings: AdaptationSettings, context: Context, batching: Batching
) -> Predictor:
    trained = TrainedModel(context.job)
    encoder, head = trained.model.encoder, trained.model.head
    reconstruction = Reconstruction.restored(trained.checkpoint, trained.model)
    decoder = reconstruction.to(trained.device).requires_grad_(False).decoder

    def load(tiles: Tiles, positions: np.ndarray) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        batch = as_tensors(tiles.read(tiles.modalities, positions), trained.device)
        return batch, reconstruction.targets(batch)

    val, losses = context.data.val, []
    batches = batching(val)
    for positions in batches:
        labels = torch.from_numpy(val.labels(positions)).to(trained.device)
        losses.append(
            task_loss_by_step(
                encoder,
                decoder,
                *load(val, positions),
                partial(head.loss, labels=labels),
                settings.max_steps,
                settings.step_size,
            )
        )
        context.job.progress(len(losses), len(batches), "validation batch")
    steps = choose_step_count(losses)
    context.job.say(f"validation chose {steps} of {settings.max_steps} steps")

    def predict(tiles: Tiles) -> Predictions:
        for positions in batching(tiles):
            inputs, targets = load(tiles, positions)
            with adapted(encoder, decoder, inputs, targets, steps, settings.step_size):
                predictions = trained.predict(inputs)
            yield positions, predictions

    return Predictor(predict, device_name(trained.device), trained.notes() | {"steps": steps})
