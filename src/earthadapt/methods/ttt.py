"""`ttt` and its variants: a `jt` checkpoint, adapted afresh to each batch of test tiles.

The algorithm, TTT-MMR, is in `adaptation.ttt`. This module forms the batches, chooses the number of
steps on the validation tiles, and predicts each batch after its last step.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import softmax

from earthadapt.adaptation.ttt import adapted, choose_step_count, task_loss_by_step
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import Batch, JointModel, adaptation_batches
from earthadapt.methods.settings import SmoothingSettings, TttInputSettings, TttSettings
from earthadapt.runtime.job import Work
from earthadapt.tiles.geography import unit_vectors
from earthadapt.tiles.subset import Tiles

SMOOTHING_ROUNDS = 5


def random_predictor(settings: TttSettings, context: Context) -> Predictor:
    """`ttt`: adapt to random batches."""
    return _build_predictor(settings, context, "random")


def geographic_predictor(settings: TttSettings, context: Context) -> Predictor:
    """`ttt_geo`: adapt to batches of neighbours."""
    return _build_predictor(settings, context, "geographic")


def input_predictor(settings: TttInputSettings, context: Context) -> Predictor:
    """`ttt_input`, a control that is not in the paper: reconstruct only the encoder's input."""
    return _build_predictor(settings, context, settings.batching, only_inputs=True)


def smoothing_predictor(settings: SmoothingSettings, context: Context) -> Predictor:
    """`ttt_smooth`, which is not in the paper: `ttt_geo`, and then `smooth` over all the tiles."""
    adapting = _build_predictor(settings, context, "geographic")

    def predict(tiles: Tiles) -> Predictions:
        vectors = unit_vectors(tiles.lon, tiles.lat)
        probabilities = adapting.predict_all(tiles)
        yield (
            np.arange(len(tiles)),
            smooth(probabilities, vectors, settings.neighbours, settings.pull),
        )

    return replace(adapting, predict=predict, predict_after=None, adapts_to=settings.batch_size)


def smooth(
    probabilities: np.ndarray, vectors: np.ndarray, neighbours: int, pull: float
) -> np.ndarray:
    """Draw each tile's probabilities towards its nearest neighbours', by mean-field updates.

    It is akin to LAME (Boudiaf et al., arXiv:2201.05718), with neighbours on the ground.
    """
    if not (count := min(neighbours, len(vectors) - 1)):
        return probabilities
    nearest = KDTree(vectors).query(vectors, count + 1)[1][:, 1:]
    own, smoothed = np.log(probabilities + 1e-9), probabilities
    for _ in range(SMOOTHING_ROUNDS):
        smoothed = softmax(own + pull * smoothed[nearest].mean(axis=1), axis=1)
    return smoothed


def _build_predictor(
    settings: TttSettings, context: Context, batching: str, only_inputs: bool = False
) -> Predictor:
    """Choose the number of steps, and return the predictor that takes them on each batch."""
    job = context.job
    step_size = settings.step_size
    joint = JointModel(context)
    encoder, decoder = joint.encoder, joint.decoder
    names = encoder.inputs if only_inputs else joint.model.spec.modalities
    reconstructed = set(names) - set(settings.without)

    def select(targets: Batch) -> Batch:
        return {name: target for name, target in targets.items() if name in reconstructed}

    def validate_step_count() -> int:
        val = context.data.val
        batches = adaptation_batches(val, batching, settings.batch_size, context.seed)
        losses = []
        for indices in batches:
            inputs, targets = joint.load(val, indices)
            labels = torch.from_numpy(val.labels(indices)).to(joint.device)
            task_loss = partial(joint.head.loss, labels=labels)
            by_step = task_loss_by_step(
                encoder, decoder, inputs, select(targets), task_loss, settings.max_steps, step_size
            )
            losses.append(by_step)
            job.finished(Work.CHOOSING_STEPS, len(indices))
            job.progress(len(losses), len(batches), "validation batch")
        return choose_step_count(losses, settings.min_steps)

    steps = context.earlier_choice("steps")
    if not settings.max_steps:
        steps = 0
    elif steps is None:
        steps = validate_step_count()
        job.log.info(f"validation chose {steps} of {settings.max_steps} steps")

    def predict(tiles: Tiles) -> Predictions:
        for indices in adaptation_batches(tiles, batching, settings.batch_size, context.seed):
            inputs, targets = joint.load(tiles, indices)
            with adapted(encoder, decoder, inputs, select(targets), steps, step_size):
                predictions = joint.predict_and_reconstruct(inputs, targets)
            yield indices, predictions

    def predict_after(tiles: Tiles, batch: np.ndarray, indices: np.ndarray) -> np.ndarray:
        inputs, targets = joint.load(tiles, batch)
        with adapted(encoder, decoder, inputs, select(targets), steps, step_size):
            return joint.predict(joint.load_inputs(tiles, indices))

    return Predictor(
        predict,
        joint,
        {"steps": steps},
        joint.quality.take,
        adapts_to=settings.batch_size if steps else 0,
        predict_after=predict_after,
    )
