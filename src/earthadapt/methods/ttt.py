"""`ttt` and `ttt_geo`: a jointly trained checkpoint, adapted afresh to each batch."""

from functools import partial

import torch

from earthadapt.adaptation.step_count import choose_step_count, task_loss_by_step
from earthadapt.adaptation.ttt import adapted
from earthadapt.methods.batches import batches_of
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.joint import Batch, JointModel
from earthadapt.models.device import device_name
from earthadapt.study.run_settings import TttSettings
from earthadapt.tiles.subset import Tiles


def random_predictor(settings: TttSettings, context: Context) -> Predictor:
    return _adapting_predictor(settings, context, "random")


def geographic_predictor(settings: TttSettings, context: Context) -> Predictor:
    return _adapting_predictor(settings, context, "geographic")


def _adapting_predictor(settings: TttSettings, context: Context, batching: str) -> Predictor:
    joint = JointModel(context.job)
    encoder, decoder = joint.encoder, joint.decoder

    def used(targets: Batch) -> Batch:
        return {name: target for name, target in targets.items() if name not in settings.without}

    val, losses = context.data.val, []
    batches = batches_of(val, batching, settings.batch_size, context.seed)
    for positions in batches:
        inputs, targets = joint.load(val, positions)
        labels = torch.from_numpy(val.labels(positions)).to(joint.device)
        losses.append(
            task_loss_by_step(
                encoder,
                decoder,
                inputs,
                used(targets),
                partial(joint.head.loss, labels=labels),
                settings.max_steps,
                settings.step_size,
            )
        )
        context.job.progress(len(losses), len(batches), "validation batch")
    steps = choose_step_count(losses, settings.min_steps)
    context.job.say(f"validation chose {steps} of {settings.max_steps} steps")

    def predict(tiles: Tiles) -> Predictions:
        for positions in batches_of(tiles, batching, settings.batch_size, context.seed):
            inputs, targets = joint.load(tiles, positions)
            with adapted(encoder, decoder, inputs, used(targets), steps, settings.step_size):
                predictions = joint.predict_and_reconstruct(inputs, targets)
            yield positions, predictions

    notes = joint.notes() | {"steps": steps}
    return Predictor(predict, device_name(joint.device), notes, joint.quality.take)
