"""`ttt` and `ttt_geo`: a jointly trained checkpoint, adapted afresh to each batch.

`ttt_input` is not the paper's.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from earthadapt.adaptation.ttt import (
    Update,
    adapted_by,
    choose_step_count,
    exact_update,
    task_loss_by_step,
)
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import Batch, JointModel, batches_of
from earthadapt.methods.settings import (
    TttSettings,
    TttVariantSettings,
)
from earthadapt.models.device import device_name
from earthadapt.models.inputs import as_tensors
from earthadapt.runtime.job import Work
from earthadapt.tiles.folds import chosen_by_folds
from earthadapt.tiles.subset import LabelledTiles, Tiles


def random_predictor(settings: TttSettings, context: Context) -> Predictor:
    return Adapter(JointModel(context), settings, context, "random").validated()


def geographic_predictor(settings: TttSettings, context: Context) -> Predictor:
    return Adapter(JointModel(context), settings, context, "geographic").validated()


@dataclass(frozen=True)
class Adapter:
    joint: JointModel
    settings: TttSettings
    context: Context
    batching: str
    update: Update = exact_update
    only: Collection[str] | None = None  # the modalities to reconstruct, if not all

    def batches(self, tiles: Tiles) -> list[np.ndarray]:
        return batches_of(tiles, self.batching, self.settings.batch_size, self.context.seed)

    def used(self, targets: Batch) -> Batch:
        wanted = set(targets if self.only is None else self.only) - set(self.settings.without)
        return {name: target for name, target in targets.items() if name in wanted}

    def validated(self) -> Predictor:
        """Return a predictor with the paper's choice of a step count."""
        job, settings = self.context.job, self.settings
        steps = chosen_by_folds(job, "steps")
        if steps is None:
            losses = self.losses_by_step(self.context.data.val, settings.step_size, "validation")
            steps = choose_step_count(losses, settings.min_steps)
            job.log.info(f"validation chose {steps} of {settings.max_steps} steps")
        return self.predictor(steps, settings.step_size)

    def losses_by_step(
        self, tiles: LabelledTiles, step_size: float, purpose: str
    ) -> list[list[float]]:
        """Each batch's task loss after 0 to `max_steps` steps."""
        joint, batches, losses = self.joint, self.batches(tiles), []
        for positions in batches:
            inputs, targets = joint.load(tiles, positions)
            labels = torch.from_numpy(tiles.labels(positions)).to(joint.device)
            losses.append(
                task_loss_by_step(
                    joint.encoder,
                    joint.decoder,
                    inputs,
                    self.used(targets),
                    partial(joint.head.loss, labels=labels),
                    self.settings.max_steps,
                    step_size,
                    self.update,
                )
            )
            self.context.job.finished(Work.CHOOSING_STEPS, len(positions))
            self.context.job.progress(len(losses), len(batches), f"{purpose} batch")
        return losses

    def predictor(self, steps: int, step_size: float) -> Predictor:
        joint = self.joint
        adapted = partial(adapted_by, self.update, joint.encoder, joint.decoder)

        def predict(tiles: Tiles) -> Predictions:
            for positions in self.batches(tiles):
                inputs, targets = joint.load(tiles, positions)
                with adapted(inputs, self.used(targets), steps, step_size):
                    predictions = joint.predict_and_reconstruct(inputs, targets)
                yield positions, predictions

        def predict_after(tiles: Tiles, batch: np.ndarray, positions: np.ndarray) -> np.ndarray:
            inputs, targets = joint.load(tiles, batch)
            with adapted(inputs, self.used(targets), steps, step_size):
                served = tiles.read(joint.encoder.inputs, positions)
                return joint.predict(as_tensors(served, joint.device))

        return Predictor(
            predict,
            device_name(joint.device),
            joint.notes() | {"steps": steps},
            joint.quality.take,
            adapts_to=self.settings.batch_size if steps else 0,
            predict_after=predict_after,
        )


def input_predictor(settings: TttVariantSettings, context: Context) -> Predictor:
    joint = JointModel(context)
    return Adapter(
        joint, settings, context, settings.batching, only=joint.encoder.inputs
    ).validated()
